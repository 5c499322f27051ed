"""nlpkit against its tuned peers, in turn, on the same weights and inputs.

NLPKIT_DATA names the data sets. Without it the weights are random and the texts are synthetic.
`--device gpu`, with no WORK, runs the tests that need a GPU and the main races in ten minutes.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from inputs import Inputs
from processes import Contender, Process
from rapidfuzz.distance import Prefix
from works import MAIN_WORKS, WORKS, Setting

from nlpkit.core.registry import registry
from nlpkit.testing.expecting import backend_names

# What holds each library to AVX2. The oneDNN inside CTranslate2 and OpenVINO reads its own.
AVX2_ALONE = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_DEBUG_CPU_TYPE": "5",
    "CT2_FORCE_CPU_ISA": "AVX2",
}
_COLUMNS = "per second × best peer  first s  peak MB  − import  of limit  against the first"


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


@cache
def matmul_rate(precision, device):
    """This machine's operations a second in one large matrix product."""
    ops = registry().load("backend", backend_names()[0])(device, precision)
    size, best = 1024 if device == "cpu" else 16384, math.inf
    x, weight = (ops.tensor(np.ones(shape, "f4")) for shape in ((size, 3072), (3072, 3072)))
    with ops.inference():
        x = ops.lower(x)
        for _ in range(12):
            started = time.perf_counter()
            float(ops.linear(x, weight)[0, 0])
            best = min(best, time.perf_counter() - started)
    return 2 * size * 3072**2 / best


@cache
def import_megabytes(*modules):
    code = f"import numpy, {', '.join(modules)}; print(open('/proc/self/status').read())"
    status = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000 if status else math.nan


class Race:
    def __init__(self, title, work, arguments, scratch, stack):
        self._title, self._work, self._arguments, self._stack = title, work, arguments, stack
        self._cases = {
            name: (function, {"device": arguments.device, "scratch": scratch} | work.case | changes)
            for name, (function, changes) in work.contenders.items()
            if not arguments.only or any(word in f"{name}." for word in arguments.only)
        }
        self._started = {}

    def _start(self, name):
        if name not in self._started:
            self._started[name] = Contender(name, *self._cases[name])
            self._stack.callback(self._started[name].stop)
        return self._started[name]

    def start_compiling(self):
        return [self._start(name) for name, (_, case) in self._cases.items() if "compile" in case]

    def run(self, seconds):
        """Preparing may take two thirds of the time. Returns whether nlpkit's own rows all ran."""
        now, contenders = time.monotonic(), []
        for name in self._cases:
            contenders.append(self._start(name))
            if not self._arguments.as_on_gpu:  # then they would compete for the cores
                contenders[-1].await_ready(now + seconds * 2 / 3)
        for contender in contenders:
            contender.await_ready(now + seconds * 2 / 3)
        for turn in range(self._arguments.repeats):
            for contender in contenders:
                if not turn or contender.name != "nlpkit fp32":
                    contender.take_turn(now + seconds)
        for contender in contenders:
            contender.stop()
        self._print(contenders)
        own = (c for c in contenders if c.name.startswith("nlpkit") and "paddle" not in c.name)
        return all(contender.rates for contender in own)

    def _print(self, contenders):
        ran, device = [own for own in contenders if own.rates], self._arguments.device
        best = max((c.rate for c in ran if not c.name.startswith("nlpkit")), default=np.nan)
        reference = ran[0].outputs if ran else None
        print(f"\n{self._title}\n{'':38} {_COLUMNS}")
        for own in contenders:
            if not own.rates:
                print(f"{own.name:38} did not run: {own.failure[:200]}", flush=True)
                continue
            precision, framework, peak = map(
                own.report.get, ("precision", "framework", "megabytes")
            )
            beyond = share = ""
            if framework and device == "cpu":
                beyond = f"{peak - import_megabytes(framework):.0f}"
            if precision and self._work.operations:
                share = f"{self._work.operations * own.rate / matmul_rate(precision, device):.0%}"
            print(
                f"{own.name:38}{own.rate:11.2f}{own.rate / best:12.2f}{own.report['first']:9.1f}"
                f"{peak:9.0f}{beyond:>10}{share:>10}  {agreement(own.outputs, reference)}",
                flush=True,
            )


def start_tests(scratch):
    """The tests that compare a GPU's results with other implementations'."""
    command = [sys.executable, "-m", "pytest", "-m", "gpu and not weights", "-q", "-rfE"]
    command += ["--tb=short", "-p", "no:cacheprovider"]
    if find_spec("xdist") and (workers := min(6, os.cpu_count() // 2)) > 1:
        command += ["-n", str(workers)]
    return Process(command, scratch, cwd=Path(__file__).parents[1])


def run_briefly(races, setting, stack, checks):
    """The tests run, and the peers compile, in the first half of the time. Nothing is timed."""
    tests = start_tests(setting.inputs.scratch) if checks else None
    if tests:
        stack.callback(tests.stop)
    started = [(race, race.start_compiling()) for race in races]
    passed = not tests or tests.succeeds_by(setting.halfway)
    if tests:
        print(f"The tests that need a GPU{'' if passed else ' FAILED, or did not finish'}:")
        print(*tests.log.split("\n")[-1 if passed else -150 :], sep="\n", flush=True)
    for contender in (contender for _, compiling in started for contender in compiling):
        contender.await_ready(setting.halfway)
    for n, (race, _) in enumerate(started):
        passed &= race.run((setting.deadline - time.monotonic()) / (len(started) - n))
    return passed


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("works", nargs="*", metavar="WORK", help=", ".join(WORKS))
    add("--device", choices=["cpu", "gpu"], default="cpu")
    add("--avx2", action="store_true", help="Hold every contender to the instructions of AVX2")
    add("--rehearse", action="store_true", help="Run what --device gpu does, tiny, on the CPU")
    add("--minutes", type=float, default=9.5, help="For --device gpu or --rehearse, with no WORK")
    add("--no-tests", action="store_true", help="Leave out the tests that need a GPU")
    add("--repeats", type=int, default=3)
    add("--sms-run", help="A trained unilm-sms run to restore with. Without it, one is trained")
    add("--baseline", help="A checkout of an earlier nlpkit, whose greedy decoder restores too")
    add("--only", action="append", help="Run contenders with this in their name; a dot ends it")
    add("--titled", default="", help="Run the races with this in their title")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - WORKS.keys():
        parser.error(f"no such work: {', '.join(unknown)}")
    if arguments.baseline and not Path(arguments.baseline, "nlpkit").is_dir():
        parser.error(f"{arguments.baseline} is no checkout of nlpkit")
    arguments.as_on_gpu = arguments.device == "gpu" or arguments.rehearse
    return arguments


def main():
    arguments, began = parse_arguments(), time.monotonic()
    os.environ.update(AVX2_ALONE if arguments.avx2 else {})
    is_brief = arguments.as_on_gpu and not arguments.works
    seconds = 60 * arguments.minutes if is_brief else math.inf
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        inputs = Inputs(scratch, tiny=arguments.rehearse)
        setting = Setting(arguments, inputs, is_brief, began + seconds / 2, began + seconds)
        races = (
            Race(title, work, arguments, scratch, stack)
            for name in arguments.works or (MAIN_WORKS if is_brief else WORKS)
            for title, work in WORKS[name](setting)
            if arguments.titled in title
        )
        if not inputs.are_real:
            print("The weights are random and the texts are synthetic.")
        if is_brief:
            passed = run_briefly(races, setting, stack, not arguments.no_tests)
        else:
            passed = all([race.run(math.inf) for race in races])  # noqa: C419 (each must run)
    if arguments.device == "cpu":
        numba = import_megabytes("numba") - import_megabytes("sys")
        print(f"\n'− import' leaves out the framework's import, but not Numba's {numba:.0f} MB.")
    print(f"That took {(time.monotonic() - began) / 60:.1f} minutes.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
