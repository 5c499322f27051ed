"""The pieces of work, and who runs each."""

import json
import os
import re
import sys
import tempfile
from argparse import Namespace
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import ours
from inputs import BERT, RANDENG, T5, Inputs
from processes import Process

import nlpkit
from nlpkit.engine.models.hub import find_model
from nlpkit.plugins.backends.host import cpu_flags, mkl_cpu_type
from nlpkit.plugins.tasks.generation.task import joined

# Multiplications and additions in the linear layers, for one token.
BERT_OPERATIONS = 2 * 12 * 12 * 768**2
NLPKIT = [sys.executable, "-m", "nlpkit"]
REPLAY = {"settings": {"replay": True}, "rehearsals": 2}
COMPILED = {"compile": True, "rehearsals": 2}


@dataclass
class Setting:
    arguments: Namespace
    inputs: Inputs
    is_brief: bool
    """Whether a work has only its main races."""
    halfway: float
    deadline: float

    @property
    def as_on_gpu(self):
        return self.arguments.as_on_gpu


@dataclass
class Work:
    case: dict
    contenders: dict
    """Name → the function that prepares it, and its changes to the case.

    The others' outputs are compared with those of the first.
    """
    operations: float = 0
    """In the linear layers, for one item."""


def own_rows(setting, function, **changes):
    """nlpkit on each backend and, on a GPU, with its recordings replayed."""
    changes = {"rehearsals": int(setting.as_on_gpu)} | changes
    rows = {"nlpkit": changes, "nlpkit on paddle": changes | {"backend": "paddle"}}
    if setting.as_on_gpu:
        rows |= {f"{name}, replay=true": own | REPLAY for name, own in rows.items()}
    return {name: (function, own) for name, own in rows.items()}


def embedding_case(setting, texts):
    folder = setting.inputs.model(BERT)
    lengths = [min(512, len(ids) + 2) for ids in ours.tokenizer(folder).encode(texts)]
    operations = 0 if setting.inputs.tiny else BERT_OPERATIONS * np.mean(lengths)
    return {"model": str(folder), "texts": texts}, operations


def whole_command(setting, texts, *words):
    """Timed from the process's start, and so against peers that are spared theirs."""
    path = Path(tempfile.mkdtemp(dir=setting.inputs.scratch)) / "texts.txt"
    path.write_text("".join(f"{text}\n" for text in texts), "utf-8")
    output = path.with_suffix(".npy" if words[0] == "embed" else ".jsonl")
    flags = "--input", path, "--output", output, "--device", setting.arguments.device
    return "ours.command", {"command": [*NLPKIT, *words, *flags]}


def questions(setting, count):
    return setting.inputs.texts("lcqmc/dev.txt", count, columns=(0, 1))


def embed(setting, precision="auto"):
    sets = {"10,000 questions": questions(setting, 10_000)}
    if not setting.is_brief:
        sets = {
            "1,000 questions": questions(setting, 1000),
            "40 abstracts": setting.inputs.texts("csl/titles_a.tsv", 40),
            "1 question at a time": questions(setting, 200),
        } | sets
    for title, texts in sets.items():
        case, operations = embedding_case(setting, texts)
        case["singly"], is_large = "at a time" in title, len(texts) > 1000
        contenders = {"nlpkit fp32": ("ours.embed", {"precision": "fp32", "texts": texts[:1000]})}
        contenders |= own_rows(setting, "ours.embed", precision=precision)
        if is_large and not setting.is_brief:
            words = "embed", case["model"], "--precision", precision
            contenders["nlpkit embed"] = whole_command(setting, texts, *words)
        if precision == "int8":
            contenders["CTranslate2 int8"] = "peers.ctranslate2_embed", {}
            yield f"Embed {title}, in int8", Work(case, contenders, operations)
            continue
        contenders["sentence-transformers"] = "peers.sentence_transformers_embed", {}
        if setting.as_on_gpu:
            contenders["transformers"] = "peers.transformers_embed", {"rehearsals": 1}
            contenders["transformers, compiled"] = "peers.transformers_embed", COMPILED
        else:
            contenders["OpenVINO"] = "peers.openvino_embed", {}
            # It has no bf16, and would take minutes. Nor can it be held to AVX2.
            if not is_large and not setting.arguments.avx2:
                contenders["ONNX Runtime"] = "peers.onnxruntime_embed", {}
        yield f"Embed {title}", Work(case, contenders, operations)


def embed_int8(setting):
    return () if setting.as_on_gpu else embed(setting, "int8")


def generate(setting, name, folder, texts, most_in, out):
    tokenizer, config = ours.tokenizer(folder), json.loads((folder / "config.json").read_text())
    sources = [[*ids[: most_in - 1], tokenizer.special["end"]] for ids in tokenizer.encode(texts)]
    width, layers = config["d_model"], config.get("num_layers") or config["encoder_layers"]
    out = setting.inputs.count(out)
    for beams, singly in ((1, False), (4, False), (1, True))[: 2 if setting.is_brief else None]:
        count = 8 if singly else len(texts)
        case = {"model": str(folder), "texts": texts[:count], "sources": sources[:count]}
        case |= {"most_in": most_in, "out": out, "beams": beams, "singly": singly}
        contenders = {"nlpkit fp32": ("ours.generate", {"precision": "fp32", "texts": texts[:8]})}
        contenders |= own_rows(setting, "ours.generate")
        contenders["transformers"] = "peers.transformers_generate", {}
        if setting.as_on_gpu:
            compiled = "peers.transformers_generate", COMPILED
            contenders["transformers, compiled, static cache"] = compiled
        else:
            contenders["nlpkit int8"] = "ours.generate", {"precision": "int8"}
            contenders["CTranslate2 int8"] = "peers.ctranslate2_generate", {}
        weights = 14 * layers * width**2
        operations = 2 * weights * np.mean(list(map(len, case["sources"])))
        operations += 2 * beams * out * (weights + width * config["vocab_size"])
        size = "1 text at a time" if singly else f"{count} texts"
        title = f"{name}, {size}, {out} tokens out, {beams} beam{'s' * (beams > 1)}"
        yield title, Work(case, contenders, 0 if setting.inputs.tiny else operations)


def t5(setting):
    texts = [f"summarize: {joined(t)}" for t in setting.inputs.texts("scitldr/dev.jsonl", 64)]
    return generate(setting, T5, setting.inputs.model(T5), texts, 256, 48)


def pegasus(setting):
    folder, texts = setting.inputs.model(RANDENG), setting.inputs.texts("lcsts/dev.json", 32)
    return generate(setting, "PEGASUS of Randeng's size", folder, texts, 128, 24)


def train_restorer(setting):
    """Random weights would never end a message, so they are first taught to copy one."""
    inputs, run = setting.inputs, setting.inputs.scratch / "restorer"
    rows = inputs.scratch / "messages.jsonl"
    lines = (json.dumps({"source": a, "target": b}) for a, b in inputs.rows("sms/train.csv"))
    rows.write_text("\n".join(lines))
    steps, rate = ("60", "2e-3") if inputs.tiny else ("400", "1e-4")
    command = [*NLPKIT, "run", "unilm-sms", "--train", rows, "--backbone", inputs.model(BERT)]
    command += ["--max-steps", steps, "--lr", rate, "--batch-size", "16", "--out", run]
    command += ["--set", f"eval_steps={steps}", "--device", setting.arguments.device]
    training = Process(command, inputs.scratch)
    try:
        if training.succeeds_by(setting.halfway):
            scores = re.search(r"bleu +(\S+) +(\S+)", training.log).groups()
            print("The model that restores has BLEU {}, and copying has {}.".format(*scores))
            return str(run)
        print("\nNo model could be trained to restore with:", training.log[-2000:], sep="\n")
        return None
    finally:
        training.stop()


def restore(setting):
    arguments, count = setting.arguments, setting.inputs.count
    if not arguments.sms_run and not setting.as_on_gpu:
        return print("\nRestoring on a CPU needs a trained model: --sms-run RUN")
    if not (run := arguments.sms_run or train_restorer(setting)):
        return None
    texts = [row[0] for row in setting.inputs.rows("sms/dev.csv")]
    texts = list(dict.fromkeys(texts))[-500:][: count(256)]
    case, greedy = {"model": run, "texts": texts}, {"settings": {"decoder": "greedy"}}
    contenders = {"nlpkit fp32": ("ours.predict", {"precision": "fp32", "texts": texts[:48]})}
    contenders |= own_rows(setting, "ours.predict") | {"nlpkit, greedy": ("ours.predict", greedy)}
    if arguments.baseline:
        earlier = {"environment": {"PYTHONPATH": str(Path(arguments.baseline).resolve())}}
        contenders["the baseline's greedy"] = "peers.earlier_nlpkit", earlier
    if not setting.is_brief:
        contenders["nlpkit predict"] = whole_command(setting, texts, "predict", run)
        # The recipe has no copy head to run these weights with, so it is fed our own outputs.
        model = nlpkit.load(run, keep_contacts=False)
        few = sorted(texts, key=len)[len(texts) // 8 :: max(1, len(texts) // 4)]
        pairs = zip(*map(model.task.tokenizer.encode, (few, model.predict(few))), strict=True)
        uncached = {"model": str(setting.inputs.model(BERT)), "texts": list(pairs)}
        contenders["the uncached recipe"] = "peers.uncached_unilm", uncached
    yield f"Restore {len(texts)} messages", Work(case, contenders)
    if not setting.is_brief:
        contenders = own_rows(setting, "ours.predict")
        contenders["our cached greedy"] = "ours.predict", greedy
        case = case | {"texts": texts[:48], "singly": True}
        yield "Restore 1 message at a time", Work(case, contenders)


def chat(setting):
    """It has no synthetic form, as a random model's answers would never differ or end."""
    folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    people = ("a baker", "an astronaut", "two sisters", "an old sailor", "a robot", "a young king")
    places = ("in Paris", "on an island", "in a forest", "on a train", "in winter", "at night")
    moods = ("long", "funny", "sad", "strange", "exciting", "gentle", "scary", "detailed")
    prompts = [
        "Write a {} story about {} {}.".format(*own) for own in product(moods, people, places)
    ]
    np.random.default_rng(0).shuffle(prompts)
    half = "auto" if setting.arguments.avx2 else "bf16"
    for clients, precision in product((1, 16), (half, "int8")):
        case = {"model": str(folder), "prompts": prompts, "precision": precision, "out": 128}
        case |= {"clients": clients, "requests": max(2, clients)}
        contenders = {
            "nlpkit": ("chatting.nlpkit_server", {}),
            "nlpkit on paddle": ("chatting.nlpkit_server", {"backend": "paddle"}),
        }
        for kind in ("Q8_0",) if precision == "int8" else ("BF16", "F16"):
            contenders[f"llama.cpp {kind}"] = "chatting.llama_server", {"type": kind}
        if clients == 1 and precision != "int8":
            contenders["transformers"] = "chatting.transformers_chat", {}
        title = f"SmolLM2-135M in {precision}, {clients} at a time, in tokens out"
        yield title, Work(case, contenders)


TRAINING = {
    "unilm-sms": ("sms/train.csv", BERT, 16, 6),
    "ernie-gen": ("announcements/train.json", BERT, 16, 2),
    "sentence-transformer": ("lcqmc/train.csv", BERT, 32, 6),
    "pegasus": ("scitldr/dev.jsonl", T5, 16, 4),
}


def training_case(setting, task, steps=None):
    """Batches as an epoch grouped by length would have them, spread evenly over the lengths."""
    name, backbone, size, usual_steps = TRAINING[task]
    steps = steps or setting.inputs.count(24 if setting.as_on_gpu else usual_steps)
    size, found = setting.inputs.count(size), setting.inputs.rows(name)
    found = [
        (*map(joined, texts), last if isinstance(last, str) else last[0]) for *texts, last in found
    ]
    found.sort(key=lambda row: sum(map(len, row)))
    starts = [min(int((n + 0.5) / steps * len(found)), len(found) - size) for n in range(steps)]
    case = {"task": task, "model": str(setting.inputs.model(backbone)), "batch": size}
    case |= {"rows": [found[n : n + size] for n in starts], "items": size * steps}
    case["batches"], operations = ours.padded_batches(case)
    return case, 0 if setting.inputs.tiny else operations


def train(setting):
    for task in list(TRAINING)[: 1 if setting.is_brief else None]:
        case, operations = training_case(setting, task)
        has_own_defaults = task in ("unilm-sms", "ernie-gen")
        contenders = own_rows(setting, "ours.train", defaults=has_own_defaults)
        if not setting.as_on_gpu:  # where Paddle has no bf16, and a race of its own
            del contenders["nlpkit on paddle"]
        if has_own_defaults:  # the copy head and the lossless tokenizer, which the peer lacks
            same = contenders["nlpkit"][1] | {"defaults": False}
            contenders["nlpkit, the same work"] = "ours.train", same
        peer = "sentence-transformers" if task == "sentence-transformer" else "transformers"
        contenders[peer] = "peers.torch_train", {"rehearsals": int(setting.as_on_gpu)}
        if setting.as_on_gpu:
            contenders[f"{peer}, compiled"] = "peers.torch_train", COMPILED
        title = f"Train {task} on {TRAINING[task][1]}, in examples"
        yield title, Work(case, contenders, operations)


def paddle(setting):
    cpu_type = os.environ.get("MKL_DEBUG_CPU_TYPE") or mkl_cpu_type(cpu_flags()) or ""
    tuned = {"environment": {"MKL_DEBUG_CPU_TYPE": cpu_type}}
    case, operations = training_case(setting, "unilm-sms", steps=1)
    contenders = {
        "nlpkit": ("ours.train", {"backend": "paddle", "defaults": True}),
        "nlpkit, the same work": ("ours.train", {"backend": "paddle"}),
        "PaddleNLP": ("peers.paddlenlp_train", {}),
        "nlpkit's MKL setting in PaddleNLP": ("peers.paddlenlp_train", tuned),
    }
    yield "Train unilm-sms on paddle, in examples", Work(case, contenders, operations)
    case, operations = embedding_case(setting, questions(setting, 256))
    tokenizer = ours.tokenizer(case["model"])
    case["sources"] = [
        [*tokenizer.opening, *ids, tokenizer.special["end"]]
        for ids in tokenizer.encode(case["texts"])
    ]
    contenders = {
        "nlpkit fp32": ("ours.embed", {"backend": "paddle", "precision": "fp32"}),
        "nlpkit": ("ours.embed", {"backend": "paddle"}),
        "PaddleNLP": ("peers.paddlenlp_embed", {}),
        "nlpkit's MKL setting in PaddleNLP": ("peers.paddlenlp_embed", tuned),
    }
    yield "Embed 256 questions on paddle", Work(case, contenders, operations)


def start(setting):
    folder = setting.inputs.model(BERT)
    theirs = (
        "import torch; from transformers import AutoModel, AutoTokenizer;"
        "torch.set_grad_enabled(False);"
        f"AutoModel.from_pretrained('{folder}')(**AutoTokenizer.from_pretrained('{folder}')"
        "('今天天气很好', return_tensors='pt'))"
    )
    words = ["今天天气很好"], "embed", BERT if setting.inputs.are_real else folder
    contenders = {
        "nlpkit": whole_command(setting, *words),
        "nlpkit on paddle": whole_command(setting, *words, "--backend", "paddle"),
        "nlpkit --help": ("ours.command", {"command": [*NLPKIT, "--help"]}),
        "transformers": ("ours.command", {"command": [sys.executable, "-c", theirs]}),
    }
    yield "From a process's start to its first vector", Work({"items": 1}, contenders)


WORKS = {
    work.__name__.replace("_", "-"): work
    for work in (train, embed, embed_int8, t5, pegasus, restore, chat, paddle, start)
}
MAIN_WORKS = ("train", "embed", "t5", "restore")
