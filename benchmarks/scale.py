"""How time and memory grow, and what the parts around the model cost.

    NLPKIT_DATA=DIR python benchmarks/scale.py memory TINY_CLASSIFY_RUN
    NLPKIT_DATA=DIR python benchmarks/scale.py growth|pretraining|gaps
    NLPKIT_DATA=DIR python benchmarks/scale.py search|serve MODEL

Questions are synthetic: the start of one real question joined to the end of another.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import numpy as np
import rouge

import nlpkit
from nlpkit.plugins.tasks.pretraining import gaps as selections
from nlpkit.plugins.tasks.pretraining.passages import at_least, passages
from nlpkit.testing import tiny_model


def documents():
    path = Path(os.environ["NLPKIT_DATA"]) / "announcements/documents.txt"
    return path.read_text("utf-8").splitlines()


def measure(title, *command):
    # Through a small process, as a child's peak starts from its parent's.
    code = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    started, arguments = time.perf_counter(), [sys.executable, "-m", "nlpkit", *map(str, command)]
    megabytes = float(subprocess.check_output([sys.executable, "-c", code, *arguments]))
    print(f"{title:60}{megabytes:6.0f} MB{time.perf_counter() - started:7.1f} s", flush=True)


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
            measure(f"{command}, {count:,} lines", command, model, *files)


def growth(_, folder):
    """Ten times the rows, then ten times the length, on a tiny model."""
    text = "".join(documents())
    backbone = tiny_model(folder / "tiny", texts=[text])
    for rows, length in ((2000, 100), (20_000, 100), (2000, 1000)):
        texts = [f"{n}{text[n * 37 : n * 37 + length]}" for n in range(rows)]
        data, run = folder / "rows.jsonl", folder / f"run-{rows}-{length}"
        data.write_text(
            "".join(json.dumps({"text": t, "label": len(set(t)) % 2}) + "\n" for t in texts)
        )
        size = f"{rows:,} rows of {length:,} characters"
        common = ["classify", "--train", data, "--backbone", backbone]
        measure(f"check, {size}", "check", *common)
        measure(f"run, {size}", "run", *common, "--epochs", 1, "--out", run)
        measure(f"predict, {size}", "predict", run, "--input", data, "--output", folder / "out.csv")


def pretraining(_, folder):
    texts = documents()
    backbone = tiny_model(folder / "tiny", texts=texts)
    for task in ("pegasus-pretrain", "ernie-pretrain", "ernie-gen-pretrain"):
        for copies in (1, 10):
            corpus = folder / f"corpus{copies}.txt"
            corpus.write_text("".join(f"{n}{t}\n" for n in range(copies) for t in texts), "utf-8")
            flags = ["--backbone", backbone, "--max-steps", 5, "--out", folder / f"{task}{copies}"]
            measure(
                f"{task}, {copies * len(texts):,} documents", "run", task, "--train", corpus, *flags
            )
        steps = []
        settings = {
            "backbone": "bert-base-chinese",
            "layers": 3,
            "max_steps": 9,
            "out": folder / task,
        }
        nlpkit.run(task, texts[:20], on_step=steps.append, **settings)
        share = sum(s.preparing_seconds for s in steps[1:]) / sum(s.seconds for s in steps[1:])
        print(f"{task}: preparing examples is {share:.1%} of a step on 3 layers")


def gaps(_, folder):
    """The same selections written with the `rouge` package."""
    split = [at_least(2, part) for text in documents()[:12] for part in passages(text, 256)]
    units = [[selections.scoring_units(s, ()) or ["。"] for s in parts] for parts in split]

    def theirs(own, kind, greedy, is_enough):
        def score(chosen):
            sides = (
                [u for n, s in enumerate(own) if (n in chosen) == side for u in s]
                for side in (1, 0)
            )
            scorer = rouge.Rouge([kind], exclusive=False)
            return round(scorer.get_scores(*map(" ".join, sides))[0][kind]["f"], 6)

        chosen, rest = [], list(range(len(own)))
        alone = {} if greedy else {n: score([n]) for n in rest}
        while len(rest) > 1 and not is_enough(chosen, rest):
            chosen.append(max(rest, key=lambda n: score([*chosen, n]) if greedy else alone[n]))
            rest.remove(chosen[-1])
        return sorted(chosen), rest

    def count(own):
        return min(len(own) - 1, max(1, round(0.3 * len(own))))

    def by_rouge_1(greedy):
        return lambda own: theirs(own, "rouge-1", greedy, lambda a, _: len(a) == count(own))[0]

    def by_rouge_l(own):
        def size(part):
            return sum(len(own[n]) for n in part)

        return min(theirs(own, "rouge-l", True, lambda a, b: size(a) > 0.25 * size(b)), key=size)

    for name, slow, fast in (
        (
            "independent",
            by_rouge_1(False),
            lambda own: selections.independent(own, count(own), True),
        ),
        ("sequential", by_rouge_1(True), lambda own: selections.sequential(own, count(own), True)),
        (
            "rouge-l",
            by_rouge_l,
            lambda own: selections.by_rouge_l(own, list(map(len, own)), 0.25, True),
        ),
    ):
        results, seconds = [], []
        for select in (slow, fast):
            started = time.perf_counter()
            results.append(list(map(select, units)))
            seconds.append(time.perf_counter() - started)
        same = sum(a == b for a, b in zip(*results, strict=True))
        print(f"{name:12}{seconds[0] / seconds[1]:6.0f}x  {same} of {len(units)} passages the same")


def serve(model, folder, count=10_000):
    """32 clients, each with one input a request, against the same inputs offline, five times."""
    loaded, texts = nlpkit.load(model), list(dict.fromkeys(spliced(12_000)))[:count]
    if loaded.choices.task_name == "unilm-sms":
        messages = loaded.read_inputs(Path(os.environ["NLPKIT_DATA"]) / "sms/dev.csv")
        texts = [text for (text,) in messages.rows()][:count]
    part = len(texts) // 5
    embeds = loaded.choices.task_name == "sentence-transformer"
    offline = loaded.embed if embeds else loaded.predict
    offline(texts[:64])
    command = [sys.executable, "-m", "nlpkit", "serve", model, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        port = urlsplit(json.loads(server.stdout.readline())["url"]).port

        # A bare client, as it shares the machine's cores with the server.
        async def client(waiting):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            for text in waiting:
                body = json.dumps(
                    {"input": text} | ({"encoding_format": "base64"} if embeds else {})
                )
                path = "/v1/embeddings" if embeds else "/predict"
                headers = f"Content-Type: application/json\r\nContent-Length: {len(body)}"
                request = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n{body}"
                writer.write(request.encode())
                head = await reader.readuntil(b"\r\n\r\n")
                assert b" 200 " in head
                await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
            writer.close()

        async def load(waiting):
            await asyncio.gather(*(client(waiting) for _ in range(32)))

        try:
            for start in range(0, len(texts), part):
                started = time.perf_counter()
                offline(texts[start : start + part])
                rate = part / (time.perf_counter() - started)
                time.sleep(0.3)  # for its threads to stop spinning
                started = time.perf_counter()
                asyncio.run(load(iter(texts[start : start + part])))
                served = part / (time.perf_counter() - started)
                status = Path(f"/proc/{server.pid}/status").read_text()
                megabytes = int(status.partition("VmRSS:")[2].split()[0]) / 1024
                print(
                    f"{start + part:6} requests {served:5.0f}/s, "
                    f"{served / rate:.0%} of offline, {megabytes:.0f} MB"
                )
        finally:
            server.terminate()


def search(model, folder):
    index = nlpkit.Index(folder, model)
    started = time.perf_counter()
    index.add([{"id": n, "text": text} for n, text in enumerate(spliced(100_000))], id="id")
    print(f"Indexed 100,000 rows in {time.perf_counter() - started:.0f} s")
    started = time.perf_counter()
    index.add([{"id": n * 1000, "text": text} for n, text in enumerate(spliced(100, seed=2))])
    print(f"Replaced 100 of them in {time.perf_counter() - started:.1f} s")
    queries = list(spliced(200, seed=1))
    for name, work in (("Embedding", index.model.embed), ("Searching for", index.search)):
        times = []
        for query in queries:
            started = time.perf_counter()
            work(query)
            times.append(time.perf_counter() - started)
        print(f"{name} a query: {median(times) * 1000:.2f} ms")
    exact = index._snapshot().vectors.search(index.model.embed(queries), 10, exact=True).keys
    found = [[hit["index"] for hit in hits] for hits in index.search(queries)]
    print(
        f"Recall at 10: {np.mean([np.isin(*pair) for pair in zip(exact, found, strict=True)]):.3f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (memory, growth, pretraining, gaps, search, serve)}
    parser.add_argument("what", choices=parts)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--requests", type=int, help="For serve: 10,000")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[arguments.what](arguments.model, Path(scratch), *filter(None, [arguments.requests]))
