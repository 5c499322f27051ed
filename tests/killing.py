"""Run one command again and again, killing it at random moments: BACKEND KILLS ARGUMENT...

Each try is a fork, so that the framework is imported only once. Prints where each was killed.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import pypinyin  # noqa: F401 (imported once, for every fork)
from nltk.translate import bleu_score  # noqa: F401

import nlpkit.engine.training.runs  # noqa: F401
from nlpkit.cli import main
from nlpkit.core.registry import registry

backend, kills, *arguments = sys.argv[1:]
registry().load("backend", backend)
log = Path(arguments[arguments.index("--out") + 1]) / "log.jsonl"
rng, steps = random.Random(0), []


def logged():
    return log.read_bytes().count(b'"loss"') if log.exists() else 0


for _ in range(int(kills)):
    reached = logged()
    if not (child := os.fork()):
        main(arguments)
    # A few tries die as they start. The rest get somewhere first, or none would.
    goal, deadline = rng.choice([0, *range(reached + 1, reached + 7)]), time.monotonic() + 60
    while logged() < goal and time.monotonic() < deadline:
        time.sleep(0.001)
    time.sleep(rng.uniform(0, 0.03 if goal else 0.3))
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    steps.append(logged())
print(json.dumps(steps))
