"""LoRA on SmolLM2 against transformers with peft, and a step on a random model of Qwen3-4B's size.

NLPKIT_DATA=DIR python benchmarks/lora.py race [--device gpu] | large
"""

import argparse
import math
import resource
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import ml_dtypes
import numpy as np

from nlpkit.core.backbone import Changes
from nlpkit.core.registry import registry
from nlpkit.engine.files import write_json
from nlpkit.engine.models.checkpoints import write_weights
from nlpkit.engine.models.loading import prepare_task
from nlpkit.engine.settings import TrainingSettings, choose
from nlpkit.engine.training.step import Trainer
from nlpkit.testing import tiny_model

RANK, BATCH = 16, 8
QWEN3_4B = {"model_type": "qwen3", "vocab_size": 151936, "tie_word_embeddings": True}
QWEN3_4B |= {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def prepared(case, ops):
    recipe = TrainingSettings(backbone=case["model"], lora=RANK, batch_size=BATCH, lr=1e-7)
    rows = [row for batch in case["rows"] for row in batch]
    task = prepare_task(choose("pegasus", {}), recipe, ops, rows)[0]
    batches = [sorted(task.encode(own), key=lambda one: one.tokens) for own in case["rows"]]
    return Trainer(task, batches[0], recipe), batches


def ours(case):
    kind = registry().load("backend", case.get("backend", "torch"))
    ops = kind(case["device"], "auto", kind.Settings(**case.get("settings", {})))
    trainer, batches = prepared(case, ops)

    def turn(warming):
        waiting, trainer.steps = iter(batches), 1 if warming else len(batches)
        trainer._batch = lambda *_: next(waiting)
        first, *_ = trainer
        return first.loss

    return turn, ops.training_precision


def theirs(case):
    """The same tokens. It has a bf16 base, fused AdamW, and logits only for the targets."""
    import peft
    import torch
    import transformers

    device, is_low = "cuda" if case["device"] == "gpu" else "cpu", case["precision"] == "bf16"
    base = transformers.AutoModelForCausalLM.from_pretrained(
        case["model"], dtype=torch.bfloat16 if is_low else torch.float32
    )
    settings = peft.LoraConfig(r=RANK, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(base, settings).to(device).train()
    if case.get("checkpoints"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    trained = [value for value in model.parameters() if value.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-7, fused=True)
    batches = [[torch.tensor(part, device=device) for part in own] for own in case["batches"]]

    def step(batch):
        ids, predicting, labels = batch  # Padding is at the end, so causal attention needs no mask.
        with torch.autocast(device, torch.bfloat16, enabled=is_low):
            states = base.model(ids, use_cache=False)[0].flatten(0, 1)[predicting]
            loss = torch.nn.functional.cross_entropy(base.lm_head(states), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def turn(warming):
        first, *_ = map(step, batches[: 1 if warming else None])
        return first

    return turn, case["precision"]


def race(arguments, scratch):
    from inputs import Inputs
    from processes import Contender

    from nlpkit.core.tokens import grid
    from nlpkit.engine.models.hub import find_model
    from nlpkit.engine.training.step import batches

    rows, ops = (
        Inputs(scratch, tiny=False).rows("scitldr/dev.jsonl"),
        registry().load("backend", "torch")(arguments.device),
    )
    rows = [(source, own if isinstance(own, str) else own[0]) for source, own in rows]
    case = {"model": str(find_model("smollm2-135m")), "device": arguments.device}
    # The first batches of an epoch, which are grouped by length for both.
    sizes = np.array([len(str(row)) for row in rows])
    chosen = [own for own in batches(sizes, BATCH, 0, 0) if len(own) == BATCH][: arguments.steps]
    case |= {"rows": [[rows[n] for n in own] for own in chosen], "items": BATCH * len(chosen)}
    trainer, encoded = prepared(case, ops)
    case |= {"batches": [], "precision": ops.training_precision, "scratch": scratch}
    for examples in encoded:
        task, targets = trainer.task, [example.data.target for example in examples]
        tokens, predicting = task.layout.whole(
            task.enclosed([e.data.source for e in examples]), targets
        )
        index, real = grid(tokens.starts, tokens.lengths)
        labels = np.concatenate([[*target, task.end_id] for target in targets])
        case["batches"].append((tokens.ids[index], np.flatnonzero(real)[predicting], labels))
    entries = {
        "transformers with peft": ("lora.theirs", {}),
        "nlpkit": ("lora.ours", {}),
        "peft, with checkpointing": ("lora.theirs", {"checkpoints": True}),
        "nlpkit, with recompute": ("lora.ours", {"settings": {"recompute": True}}),
    }
    with ExitStack() as stack:
        contenders = []
        for name, (function, changes) in list(entries.items())[: 4 if arguments.recompute else 2]:
            contenders.append(own := Contender(name, function, case | changes))
            stack.callback(own.stop)
            own.await_ready(math.inf)
        for own in contenders * arguments.repeats:
            own.take_turn(math.inf)
        print(f"{'LoRA on SmolLM2, in examples':30} per second  ratio  peak MB  ratio  first loss")
        for own in contenders:
            rate, megabytes, peer = own.rate, own.report["megabytes"], contenders[0]
            print(
                f"{own.name:30}{rate:11.2f}{rate / peer.rate:7.2f}{megabytes:9.0f}"
                f"{megabytes / peer.report['megabytes']:7.2f}{own.outputs:12.3f}"
            )


def large(arguments, scratch):
    """The model is written in bf16, a shard for each tensor. It needs 8 GB of disk."""
    folder, ops = (
        tiny_model(scratch / "large", "qwen3"),
        registry().load("backend", arguments.backend)(arguments.device),
    )
    (folder / "model.safetensors").unlink()
    kind, shards = registry().load("backbone", "qwen3"), {}
    describing = kind.__new__(kind)
    describing.config, describing.width = kind.config_kind(**QWEN3_4B), QWEN3_4B["hidden_size"]
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    for weight in describing.weight_table(lambda _: None, Changes()).values():
        for name, shape in weight.stored_shapes(False).items():
            values = np.resize(noise, shape) if shape[1:] else np.ones(shape, noise.dtype)
            shards[name] = f"model-{len(shards)}.safetensors"
            write_weights({name: values}, folder / shards[name])
    write_json(folder / "model.safetensors.index.json", {"weight_map": shards})
    write_json(folder / "config.json", QWEN3_4B)
    started, text = time.perf_counter(), "a b " * (arguments.tokens // 4)
    trainer, [batch] = prepared({"model": folder, "rows": [[(text, text)]]}, ops)
    loss = trainer.take_step(1).loss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{ops}: loading and a step on {batch[0].tokens} tokens took "
        f"{time.perf_counter() - started:.0f} s and {peak:.1f} GB. The loss was {loss:.2f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["race", "large"])
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--steps", type=int, default=4, help="race: in a turn")
    parser.add_argument("--repeats", type=int, default=3, help="race: turns")
    parser.add_argument("--recompute", action="store_true", help="race: also with checkpointing")
    parser.add_argument("--backend", default="torch", help="large")
    parser.add_argument("--tokens", type=int, default=256, help="large")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"race": race, "large": large}[arguments.work](arguments, Path(scratch))


if __name__ == "__main__":
    main()
