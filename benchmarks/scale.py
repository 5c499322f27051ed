"""Peak memory of `embed` and `predict` as a file grows, and a query's cost in a large index.

    NLPKIT_DATA=DIR python benchmarks/scale.py memory TINY_CLASSIFY_RUN
    NLPKIT_DATA=DIR python benchmarks/scale.py search MODEL

The texts are synthetic: the start of one real question joined to the end of another.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import nlpkit


def spliced(count, seed=0):
    lines = (Path(os.environ["NLPKIT_DATA"]) / "lcqmc/dev.txt").read_text("utf-8").splitlines()
    questions, rng = [text for line in lines for text in line.split("\t")[:2]], random.Random(seed)
    return (rng.choice(questions)[:6] + rng.choice(questions)[-4:] for _ in range(count))


def memory(model, folder):
    for count in (100_000, 1_000_000):
        with (folder / "texts.txt").open("w", encoding="utf-8") as file:
            file.writelines(text + "\n" for text in spliced(count))
        for command, output in (("embed", "out.npy"), ("predict", "out.jsonl")):
            files = ["--input", folder / "texts.txt", "--output", folder / output]
            arguments = [sys.executable, "-m", "nlpkit", command, model, *files]
            started = time.perf_counter()
            _, status, usage = os.wait4(os.posix_spawn(sys.executable, arguments, os.environ), 0)
            seconds = time.perf_counter() - started
            if status:
                sys.exit(f"{command} failed")
            print(f"{command:8} {count:9,} lines {usage.ru_maxrss / 1024:5.0f} MB {seconds:4.0f} s")


def search(model, folder):
    index = nlpkit.Index(folder, model)
    started = time.perf_counter()
    index.add(list(spliced(100_000)))
    print(f"Indexed 100,000 rows in {time.perf_counter() - started:.0f} s")
    queries = list(spliced(200, seed=1))
    for name, work in (("Embedding", index.model.embed), ("Searching for", index.search)):
        times = []
        for query in queries:
            started = time.perf_counter()
            work(query)
            times.append(time.perf_counter() - started)
        print(f"{name} a query: {median(times) * 1000:.2f} ms")
    exact = index._vectors.search(index.model.embed(queries), 10, exact=True).keys
    found = [[hit["index"] for hit in hits] for hits in index.search(queries)]
    print(
        f"Recall at 10: {np.mean([np.isin(*pair) for pair in zip(exact, found, strict=True)]):.3f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "search"])
    parser.add_argument("model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"memory": memory, "search": search}[arguments.what](arguments.model, Path(scratch))
