"""nlpkit against its tuned peers, in turn, on the same weights and inputs.

NLPKIT_DATA=DIR python benchmarks/run.py [WORK...] [--device gpu] [--sms-run RUN]
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
from rapidfuzz.distance import Prefix
from works import WORKS

from nlpkit.helpers.cores import thread_count


class Contender:
    """A process of its own, which sleeps between its turns."""

    def __init__(self, name, function, case, scratch):
        self.name, self.seconds, self.failure = name, [], None
        self.items = case.get("items", len(case.get("texts", ())))
        self._files = Path(tempfile.mkdtemp(dir=scratch))
        (self._files / "case").write_bytes(pickle.dumps(case))
        is_paddlenlp = function.startswith("peers.paddlenlp")
        python = os.environ.get("NLPKIT_PADDLENLP_PYTHON", "") if is_paddlenlp else sys.executable
        environment = os.environ | {"OMP_NUM_THREADS": str(thread_count())}
        with (self._files / "log").open("w") as log:
            self.process = subprocess.Popen(
                [
                    python or sys.executable,
                    Path(__file__).with_name("worker.py"),
                    function,
                    self._files,
                ],
                env=environment | case.get("environment", {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._listen()

    def _listen(self):
        if line := self.process.stdout.readline():
            self.report = json.loads(line)
        else:
            self.failure = (self._files / "log").read_text().strip().rpartition("\n")[2]

    def take_turn(self):
        if not self.failure:
            time.sleep(0.3)  # for the last one's threads to stop spinning
            print(file=self.process.stdin, flush=True)
            self._listen()
            self.seconds.append(self.report["seconds"])

    @property
    def rate(self):
        return self.items / median(self.seconds)

    @property
    def outputs(self):
        return pickle.loads((self._files / "outputs").read_bytes())


def agreement(found, expected):
    if found is None or expected is None:
        return ""
    if isinstance(found, float):
        return f"first loss {found:.3f}"
    if isinstance(found, np.ndarray):
        both = found[: len(expected)], expected[: len(found)]
        a, b = (v / np.linalg.norm(v, axis=1, keepdims=True) for v in both)
        return f"cosine {(a * b).sum(axis=1).mean():.4f}"
    shared = sum(map(Prefix.similarity, found, expected))
    return f"{shared / sum(map(len, expected[: len(found)])):.0%} before a difference"


def matmul_rate(precision, device, known={}):  # noqa: B006
    """This machine's operations a second in one large matrix product."""
    if precision not in known:
        import torch

        from nlpkit.core.registry import registry

        ops = registry().load("backend", "torch")(device, precision.replace("int8", "auto"))
        size, best = 1024 if device == "cpu" else 16384, float("inf")
        x, weight = (ops.tensor(np.ones(shape, "f4")) for shape in ((size, 3072), (3072, 3072)))
        x, whole = ops.lower(x), (x.to(torch.int8), weight.to(torch.int8))
        for _ in range(12):
            started = time.perf_counter()
            with ops.inference():
                float(
                    (torch._int_mm(*whole) if precision == "int8" else ops.linear(x, weight))[0, 0]
                )
            best = min(best, time.perf_counter() - started)
        known[precision] = 2 * size * 3072**2 / best
    return known[precision]


def race(title, work, arguments, scratch):
    with ExitStack() as stack:
        contenders = []
        for name, (function, changes) in work.contenders.items():
            if not arguments.only or any(word in f"{name}." for word in arguments.only):
                case = {"device": arguments.device, "scratch": scratch} | work.case | changes
                contenders.append(Contender(name, function, case, scratch))
                stack.enter_context(contenders[-1].process)
        for turn in range(arguments.repeats):
            for contender in contenders:
                if not turn or contender.name != "nlpkit fp32":
                    contender.take_turn()
        ran = [contender for contender in contenders if not contender.failure]
        best = max((c.rate for c in ran if not c.name.startswith("nlpkit")), default=np.nan)
        reference = next((c.outputs for c in ran if c.name == "nlpkit fp32"), ran[0].outputs)
    print(f"\n{title}\n{'':38} per second × best peer  peak MB of limit  against fp32")
    for own in contenders:
        if own.failure:
            print(f"{own.name:38} did not run: {own.failure[:200]}")
            continue
        precision = own.report["precision"]
        operations = work.operations * own.rate if precision else 0
        share = operations and operations / matmul_rate(precision, arguments.device)
        print(
            f"{own.name:38}{own.rate:11.2f}{own.rate / best:12.2f}{own.report['megabytes']:9.0f}"
            f"{f'{share:.0%}' if share else '':>9}  {agreement(own.outputs, reference)}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=", ".join(WORKS))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sms-run", help="A trained unilm-sms run, for the work `restore`")
    parser.add_argument(
        "--only", action="append", help="Run the contenders with this in their name; a dot ends it"
    )
    parser.add_argument("--titled", help="Run the races with this in their title")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.works or WORKS:
            for title, work in WORKS[name](arguments, Path(scratch)):
                if (arguments.titled or "") in title:
                    race(title, work, arguments, Path(scratch))


if __name__ == "__main__":
    main()
