"""What a decoding step asks of the host, on a GPU's code paths with CPU tensors.

python benchmarks/decoding.py [DECODER...]

The model has BERT's 12 layers and the copy head, but is so thin that little time is arithmetic.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulated import simulated_gpu, watching
from support import make_task, save_tiny_bert

SOURCES, SOURCE_LENGTH, OUTPUT_LENGTH = 64, 48, 49


def decoding(folder, decoder, replay):
    """A backend, a function that begins a search, and the seconds of each replay's work."""
    backend, device_seconds = simulated_gpu("torch", "bf16", replay=replay), []
    capture = backend.capture

    def timed_capture(*arguments):
        run = capture(*arguments)

        def timed():
            started = time.perf_counter()
            run()
            device_seconds.append(time.perf_counter() - started)

        return timed

    backend.capture = timed_capture
    settings = {"decoder": decoder, "min_length": OUTPUT_LENGTH}
    task = make_task("unilm-sms", folder, backend, tokenizer="pretrained", **settings)
    sources = np.random.default_rng(0).integers(8, 40, (SOURCES, SOURCE_LENGTH)).tolist()

    def begin():
        step = task.step(sources, [OUTPUT_LENGTH] * SOURCES)
        search = task.decoder.search(step, task.decoder.settings, range(SOURCES))
        search.look()
        return search

    return backend, begin, device_seconds


def finish(search):
    while search.running:
        search.run()
        search.look()


def main():
    print(f"For each step of {SOURCES} sources, with the host's looks between steps:")
    print(f"{'':20}{'launches':>10}{'uploads':>9}{'waits':>7}{'host ms':>9}")
    steps = OUTPUT_LENGTH - 1
    with tempfile.TemporaryDirectory() as scratch:
        thin = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        folder = save_tiny_bert(Path(scratch), num_hidden_layers=12, **thin)
        for decoder in sys.argv[1:] or ["beam"]:
            for replay in (False, True):
                backend, begin, device_seconds = decoding(folder, decoder, replay)
                with backend.inference():
                    seconds = []
                    for _ in range(5):
                        search, started = begin(), time.perf_counter()
                        device_seconds.clear()
                        finish(search)
                        seconds.append(time.perf_counter() - started - sum(device_seconds))
                    search = begin()
                    with watching(backend) as watch:
                        finish(search)
                counts = np.array([watch.operations, watch.uploads, watch.reads]) / steps
                print(
                    f"{decoder + ', replayed' * replay:20}{counts[0]:10.1f}{counts[1]:9.2f}"
                    f"{counts[2]:7.2f}{median(seconds[2:]) / steps * 1000:9.2f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
