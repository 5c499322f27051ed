"""Embedding speed of nlpkit and sentence-transformers, each with its defaults.

NLPKIT_DATA=DIR python benchmarks/embed.py [--model NAME] [--backend NAME]
"""

import argparse
import os
import time
from pathlib import Path
from statistics import median

import numpy as np
from sentence_transformers import SentenceTransformer

import nlpkit
from nlpkit.engine.hub import find_model


def distinct_texts(name, column, count):
    lines = (Path(os.environ["NLPKIT_DATA"]) / name).read_text("utf-8").split("\n")
    return list(dict.fromkeys(line.split("\t")[column] for line in lines if line))[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="bert-base-chinese")
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    contenders = {
        "sentence-transformers": SentenceTransformer(str(find_model(arguments.model))).encode,
        "nlpkit": nlpkit.load(arguments.model, backend=arguments.backend).embed,
    }
    for work, texts in {
        "1,000 questions": distinct_texts("lcqmc/dev.txt", 0, 1000),
        "30 abstracts": distinct_texts("csl/titles_a.tsv", 1, 30),
        "1 question": distinct_texts("lcqmc/dev.txt", 0, 1),
    }.items():
        seconds, vectors = {name: [] for name in contenders}, {}
        for embed in contenders.values():
            embed(texts[:2])
        for _ in range(arguments.repeats):
            for name, embed in contenders.items():
                started = time.perf_counter()
                found = embed(texts)
                seconds[name].append(time.perf_counter() - started)
                vectors[name] = found / np.linalg.norm(found, axis=1, keepdims=True)
        theirs, ours = (len(texts) / median(times) for times in seconds.values())
        cosine = np.prod(list(vectors.values()), axis=0).sum(axis=1).min()
        print(
            f"{work:16} {theirs:7.1f}/s {ours:7.1f}/s {ours / theirs:5.2f}x  cosine ≥ {cosine:.5f}"
        )


if __name__ == "__main__":
    main()
