"""What a step asks of a GPU, counted with the GPU's code paths on CPU tensors. It needs no GPU.

python benchmarks/device.py [WORK...] [--list]
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from inputs import Inputs

from nlpkit.core.registry import registry
from nlpkit.engine.models.loading import prepare_task
from nlpkit.engine.settings import TrainingSettings, choose
from nlpkit.engine.training.step import Trainer
from nlpkit.testing import tiny_model

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulated import simulated_gpu, watching

# Counts don't depend on a model's width, so it has BERT's depth and is narrow.
BERT = {"num_hidden_layers": 12, "hidden_size": 64, "num_attention_heads": 2}
BERT |= {"max_position_embeddings": 512, "hidden_dropout_prob": 0.1}
BERT |= {"attention_probs_dropout_prob": 0.1}
TRAINING = {"unilm-sms": "sms/train.csv", "sentence-transformer": "lcqmc/train.csv"}


def training(arguments, scratch):
    print(f"{'A training step: 12 layers, bf16':44} operations  uploads  waits")
    for name, data in TRAINING.items():
        found = Inputs(scratch, tiny=False).rows(data)[:16]
        texts = (str(cell) for row in found for cell in row)
        backbone = tiny_model(scratch / name, "bert", texts, **BERT)
        recipe = TrainingSettings(backbone=backbone, batch_size=16, max_steps=3)
        for replay in (False, True):
            ops = simulated_gpu("torch", "bf16", replay=replay)
            task = prepare_task(choose(name, registry().task_defaults(name)), recipe, ops, found)[0]
            trainer = Trainer(task, task.encode(found), recipe)
            trainer.take_step(1), trainer.take_step(1)
            with watching(ops) as watch:
                trainer.start_step(1)
            title = name + ", replay=true" * replay
            print(f"{title:44}{watch.operations:11}{watch.uploads:9}{watch.reads:7}")
            if arguments.list:
                print(", ".join(f"{n} {own}" for own, n in Counter(watch.names).most_common()))


WORKS = {"training": training}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=", ".join(WORKS))
    parser.add_argument("--list", action="store_true", help="Count each kind of operation too")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.works or WORKS:
            WORKS[name](arguments, Path(scratch))


if __name__ == "__main__":
    main()
