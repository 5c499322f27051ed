"""Training speed of nlpkit and a peer, on the same real examples, after a step to warm up.

NLPKIT_DATA=DIR python benchmarks/train.py unilm-sms torch
NLPKIT_DATA=DIR NLPKIT_PADDLENLP_PYTHON=PYTHON python benchmarks/train.py unilm-sms paddle
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from nlpkit.core.registry import registry
from nlpkit.core.tokens import grid
from nlpkit.engine.data import labelled_rows
from nlpkit.engine.hub import find_model
from nlpkit.engine.loading import prepare_task
from nlpkit.engine.settings import TrainingSettings, choose
from nlpkit.engine.training import train
from nlpkit.plugins.backends.host import cpu_description, mkl_cpu_type, thread_count

FILES = {"unilm-sms": "sms/train.csv", "ernie-gen": "announcements/train.json"}
BACKBONE, BATCH_SIZE = "bert-base-chinese", 16


def sample_batches(name, steps):
    """Batches as an epoch grouped by length would have them, spread evenly over the lengths."""
    rows = labelled_rows(
        Path(os.environ["NLPKIT_DATA"]) / FILES[name], registry().load("task", name)
    )
    rows.sort(key=lambda row: sum(map(len, row)))
    starts = [int((n + 0.5) / steps * len(rows)) for n in range(steps)]
    return [rows[start : start + BATCH_SIZE] for start in starts]


def time_nlpkit(name, backend, steps, batch_file=None):
    """With a `batch_file`, do exactly the peer's work, and write the batches there."""
    grouped = sample_batches(name, steps)
    rows = [row for batch in grouped for row in batch]
    recipe = TrainingSettings(
        backbone=BACKBONE,
        tokenizer="pretrained" if batch_file else "lossless",
        batch_size=BATCH_SIZE,
        epochs=1,
    )
    choices = choose(name, {"copy": False} if batch_file else registry().task_defaults(name))
    task = prepare_task(choices, recipe, registry().load("backend", backend)(), rows)
    if batch_file:
        save_batches(task, map(task.encode, grouped), batch_file)
    list(train(task, task.encode(grouped[-1]), recipe))
    started = time.perf_counter()
    list(train(task, task.encode(rows), recipe))
    return time.perf_counter() - started


def save_batches(task, grouped, path):
    start, end = task.tokenizer.special_id("start"), task.tokenizer.special_id("end")
    arrays = {}
    for n, batch in enumerate(grouped):
        sources, targets = zip(*(example.data for example in batch), strict=True)
        tokens, predicting = task.layout.whole([[start, *s, end] for s in sources], targets)
        index, real = grid(tokens.starts, tokens.lengths)
        for field in ("ids", "positions", "segments"):
            arrays[f"{field}{n}"] = getattr(tokens, field)[index] * real
        arrays[f"mask{n}"] = np.where(tokens.visibility(), 0, -1e4).astype("f4")[:, None]
        arrays[f"predicting{n}"] = np.flatnonzero(real)[predicting]
        arrays[f"labels{n}"] = np.concatenate([[*target, end] for target in targets])
    np.savez(path, **arrays)


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(time_nlpkit, *arguments).result()


def time_peer(python, peer, batch_file, **environment):
    script = Path(__file__).with_name("train_peers.py")
    command = [python, script, peer, find_model(BACKBONE), batch_file]
    environment = os.environ | {"OMP_NUM_THREADS": str(thread_count())} | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=FILES)
    parser.add_argument("backend", choices=["torch", "paddle"])
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    job = arguments.task, arguments.backend, arguments.steps
    with tempfile.TemporaryDirectory() as folder:
        batch_file = Path(folder) / "batches.npz"
        ours = {"nlpkit, the peer's work": in_new_process(*job, batch_file)}
        ours["nlpkit, defaults"] = in_new_process(*job)
        if arguments.backend == "torch":
            peers = {"transformers": time_peer(sys.executable, "transformers", batch_file)}
        else:
            peer = os.environ["NLPKIT_PADDLENLP_PYTHON"], "paddlenlp", batch_file
            peers = {"PaddleNLP": time_peer(*peer)}
            if cpu_type := mkl_cpu_type(cpu_description()):
                peers["PaddleNLP, our MKL setting"] = time_peer(*peer, MKL_DEBUG_CPU_TYPE=cpu_type)
    rates = {
        name: arguments.steps * BATCH_SIZE / seconds for name, seconds in (peers | ours).items()
    }
    for name, rate in rates.items():
        print(f"{name:28} {rate:6.2f} examples/s  {rate / next(iter(rates.values())):5.2f}x")


if __name__ == "__main__":
    main()
