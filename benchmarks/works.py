"""The pieces of work, and who runs each."""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import ours

import nlpkit
from nlpkit.core.registry import registry
from nlpkit.engine.data.readers import labelled_rows
from nlpkit.engine.models.hub import find_model
from nlpkit.plugins.backends.host import cpu_flags, mkl_cpu_type
from nlpkit.plugins.tasks.generation.task import joined

BERT = "bert-base-chinese"
# Multiplications and additions in the linear layers, for one token.
BERT_OPERATIONS = 2 * 12 * 12 * 768**2
RANDENG = {
    "model_type": "pegasus",
    "vocab_size": 50000,
    "d_model": 768,
    "activation_function": "relu",
    "scale_embedding": True,
    # CTranslate2 looks for these two, which published configs have.
    "normalize_before": True,
    "normalize_embedding": False,
    "forced_eos_token_id": None,
    **{
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 12), ("attention_heads", 12), ("ffn_dim", 3072))
    },
}


@dataclass
class Work:
    case: dict
    contenders: dict
    """Name → the function that prepares it, and its changes to the case."""
    operations: float = 0
    """In the linear layers, for one item."""


def rows(name, task):
    return labelled_rows(Path(os.environ["NLPKIT_DATA"]) / name, registry().load("task", task))


def distinct(name, task, count):
    return list(dict.fromkeys(row[0] for row in rows(name, task)))[:count]


def embedding_case(texts):
    folder = find_model(BERT)
    lengths = [min(512, len(ids) + 2) for ids in ours.tokenizer(folder).encode(texts)]
    return {"model": str(folder), "texts": texts}, BERT_OPERATIONS * np.mean(lengths)


def whole_command(scratch, texts, *words):
    """Timed from the process's start, and so against peers that are spared theirs."""
    path = Path(tempfile.mkdtemp(dir=scratch)) / "texts.txt"
    path.write_text("".join(f"{text}\n" for text in texts), "utf-8")
    output = path.with_suffix(".npy" if words[0] == "embed" else ".jsonl")
    command = [sys.executable, "-m", "nlpkit", *words, "--input", path, "--output", output]
    return "ours.command", {"command": command}


def questions(count):
    pairs = rows("lcqmc/dev.txt", "sentence-transformer")
    return list(dict.fromkeys(row[column] for column in (0, 1) for row in pairs))[:count]


def embed(arguments, scratch, int8=False):
    sets = {
        "1,000 questions": questions(1000),
        "40 abstracts": distinct("csl/titles_a.tsv", "pegasus", 40),
        "1 question at a time": questions(200),
        "10,000 questions": questions(10_000),
    }
    on_cpu, precision = arguments.device == "cpu", "int8" if int8 else "auto"
    for title, texts in sets.items():
        case, operations = embedding_case(texts)
        case["singly"], is_large = "at a time" in title, len(texts) > 1000
        contenders = {
            "nlpkit fp32": ("ours.embed", {"precision": "fp32", "texts": texts[:1000]}),
            "nlpkit": ("ours.embed", {"precision": precision}),
            "nlpkit on paddle": ("ours.embed", {"precision": precision, "backend": "paddle"}),
        }
        if is_large:
            flags = "--precision", precision, "--device", arguments.device
            contenders["nlpkit embed"] = whole_command(scratch, texts, "embed", BERT, *flags)
        if int8:
            contenders["CTranslate2 int8"] = "peers.ctranslate2_embed", {}
        else:
            contenders["sentence-transformers"] = "peers.sentence_transformers_embed", {}
            if not on_cpu:
                flex = {"settings": {"flex_attention": True}}
                contenders["nlpkit, flex attention"] = "ours.embed", flex
            else:
                contenders["OpenVINO"] = "peers.openvino_embed", {}
            if on_cpu and not is_large:  # it has no bf16, and would take minutes
                contenders["ONNX Runtime"] = "peers.onnxruntime_embed", {}
        yield f"Embed {title}" + ", in int8" * int8, Work(case, contenders, operations)


def avx2(arguments, scratch):
    """With bf16 and AVX-512 switched off, our kernels against torch's own."""
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    older |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    contenders = {
        "nlpkit": ("ours.embed", {}),
        "kernels=false": ("ours.embed", {"settings": {"kernels": False}}),
    }
    for title, texts in (
        ("300 questions", questions(300)),
        ("10 abstracts", distinct("csl/titles_a.tsv", "pegasus", 10)),
        ("1 question at a time", questions(60)),
    ):
        case = embedding_case(texts)[0] | {"environment": older, "singly": "at a time" in title}
        if arguments.device == "cpu":
            yield f"Embed {title}, with AVX2 alone", Work(case, contenders)


def embed_int8(arguments, scratch):
    return embed(arguments, scratch, int8=True) if arguments.device == "cpu" else ()


def random_randeng(folder):
    import transformers

    config = transformers.AutoConfig.for_model(**RANDENG)
    transformers.set_seed(0)
    transformers.PegasusForConditionalGeneration(config).save_pretrained(folder)
    tokens = (find_model(BERT) / "vocab.txt").read_text("utf-8").split("\n")[:-1]
    tokens += [f"[spare{n}]" for n in range(RANDENG["vocab_size"] - len(tokens))]
    (folder / "vocab.txt").write_text("\n".join(tokens), "utf-8")
    return folder


def generate(arguments, scratch, name, folder, texts, most_in, out):
    tokenizer, config = ours.tokenizer(folder), json.loads((folder / "config.json").read_text())
    sources = [[*ids[: most_in - 1], tokenizer.special["end"]] for ids in tokenizer.encode(texts)]
    width, layers = config["d_model"], config.get("num_layers") or config["encoder_layers"]
    for beams, count in ((1, len(texts)), (4, len(texts)), (1, 8)):
        case = {"model": str(folder), "texts": texts[:count], "sources": sources[:count]}
        case |= {"most_in": most_in, "out": out, "beams": beams, "singly": count < len(texts)}
        contenders = {
            "nlpkit fp32": ("ours.generate", {"precision": "fp32", "texts": texts[:8]}),
            "nlpkit": ("ours.generate", {}),
            "nlpkit on paddle": ("ours.generate", {"backend": "paddle"}),
            "transformers": ("peers.transformers_generate", {}),
        }
        if arguments.device == "cpu":
            contenders["nlpkit int8"] = "ours.generate", {"precision": "int8"}
            contenders["CTranslate2 int8"] = "peers.ctranslate2_generate", {}
        else:
            graphs = {"settings": {"cuda_graphs": True}}
            contenders["nlpkit, CUDA graphs"] = "ours.generate", graphs
            if beams == 1:
                contenders["nlpkit, graphs and lookahead"] = (
                    "ours.generate",
                    graphs | {"ahead": True},
                )
        weights = 14 * layers * width**2
        operations = 2 * weights * np.mean(list(map(len, case["sources"])))
        operations += 2 * beams * out * (weights + width * config["vocab_size"])
        size = "1 text at a time" if case["singly"] else f"{count} texts"
        title = f"{name}, {size}, {out} tokens out, {beams} beam{'s' * (beams > 1)}"
        yield title, Work(case, contenders, operations)


def t5(arguments, scratch):
    texts = [f"summarize: {joined(t)}" for t in distinct("scitldr/dev.jsonl", "pegasus", 64)]
    return generate(arguments, scratch, "t5-small", find_model("t5-small"), texts, 256, 48)


def pegasus(arguments, scratch):
    folder, texts = random_randeng(scratch / "randeng"), distinct("lcsts/dev.json", "pegasus", 32)
    return generate(arguments, scratch, "PEGASUS of Randeng's size", folder, texts, 128, 24)


def restore(arguments, scratch):
    if not arguments.sms_run:
        return print("\nRestoring needs a trained model: --sms-run RUN")
    texts = distinct("sms/dev.csv", "unilm-sms", 1000)[500:756]
    model = nlpkit.load(arguments.sms_run, keep_contacts=False)
    # The recipe has no copy head to run these weights with, so it is fed our unfiltered outputs.
    few = sorted(texts, key=len)[32::64]
    pairs = list(zip(*map(model.task.tokenizer.encode, (few, model.predict(few))), strict=True))
    case = {"model": arguments.sms_run, "texts": texts}
    contenders = {
        "nlpkit fp32": ("ours.predict", {"precision": "fp32", "texts": texts[:48]}),
        "nlpkit": ("ours.predict", {}),
        "nlpkit, greedy": ("ours.predict", {"settings": {"decoder": "greedy"}}),
        "nlpkit on paddle": ("ours.predict", {"backend": "paddle"}),
        "nlpkit predict": whole_command(
            scratch, texts, "predict", arguments.sms_run, "--device", arguments.device
        ),
        "the uncached recipe": (
            "peers.uncached_unilm",
            {"model": str(find_model(BERT)), "texts": pairs},
        ),
    }
    yield "Restore 256 messages", Work(case, contenders)
    contenders = {
        "nlpkit": ("ours.predict", {}),
        "nlpkit on paddle": ("ours.predict", {"backend": "paddle"}),
        "our cached greedy": ("ours.predict", {"settings": {"decoder": "greedy"}}),
    }
    yield (
        "Restore 1 message at a time",
        Work(case | {"texts": texts[:48], "singly": True}, contenders),
    )


TRAINING = {
    "unilm-sms": ("sms/train.csv", BERT, 16, 6),
    "ernie-gen": ("announcements/train.json", BERT, 16, 2),
    "sentence-transformer": ("lcqmc/train.csv", BERT, 32, 6),
    "pegasus": ("scitldr/dev.jsonl", "t5-small", 16, 4),
}


def training_case(task, steps=None):
    """Batches as an epoch grouped by length would have them, spread evenly over the lengths."""
    name, backbone, size, usual_steps = TRAINING[task]
    found = [
        (*map(joined, texts), last if isinstance(last, str) else last[0])
        for *texts, last in rows(name, task)
    ]
    found.sort(key=lambda row: sum(map(len, row)))
    starts = [
        int((n + 0.5) / (steps or usual_steps) * len(found)) for n in range(steps or usual_steps)
    ]
    case = {"task": task, "model": str(find_model(backbone)), "batch": size}
    case |= {"rows": [found[n : n + size] for n in starts], "items": size * len(starts)}
    case["batches"], operations = ours.padded_batches(case)
    return case, operations


def train(arguments, scratch):
    for task in TRAINING:
        case, operations = training_case(task)
        peer = "sentence-transformers" if task == "sentence-transformer" else "transformers"
        contenders = {"nlpkit": ("ours.train", {}), peer: ("peers.torch_train", {})}
        if task in ("unilm-sms", "ernie-gen"):
            contenders["nlpkit, with its defaults"] = "ours.train", {"defaults": True}
        yield (
            f"Train {task} on {TRAINING[task][1]}, in examples",
            Work(case, contenders, operations),
        )


def paddle(arguments, scratch):
    tuned = {"environment": {"MKL_DEBUG_CPU_TYPE": mkl_cpu_type(cpu_flags()) or ""}}
    case, operations = training_case("unilm-sms", steps=1)
    contenders = {
        "nlpkit": ("ours.train", {"backend": "paddle"}),
        "PaddleNLP": ("peers.paddlenlp_train", {}),
        "nlpkit's MKL setting in PaddleNLP": ("peers.paddlenlp_train", tuned),
    }
    yield "Train unilm-sms on paddle, in examples", Work(case, contenders, operations)
    case, operations = embedding_case(questions(256))
    case["sources"] = [
        [101, *ids, 102] for ids in ours.tokenizer(case["model"]).encode(case["texts"])
    ]
    contenders = {
        "nlpkit fp32": ("ours.embed", {"backend": "paddle", "precision": "fp32"}),
        "nlpkit": ("ours.embed", {"backend": "paddle"}),
        "PaddleNLP": ("peers.paddlenlp_embed", {}),
        "nlpkit's MKL setting in PaddleNLP": ("peers.paddlenlp_embed", tuned),
    }
    yield "Embed 256 questions on paddle", Work(case, contenders, operations)


def start(arguments, scratch):
    folder, ours = find_model(BERT), [sys.executable, "-m", "nlpkit"]
    (scratch / "one.txt").write_text("今天天气很好\n", "utf-8")
    theirs = (
        "import torch; from transformers import AutoModel, AutoTokenizer;"
        "torch.set_grad_enabled(False);"
        f"AutoModel.from_pretrained('{folder}')(**AutoTokenizer.from_pretrained('{folder}')"
        "('今天天气很好', return_tensors='pt'))"
    )
    embedding = [
        *ours,
        "embed",
        BERT,
        "--input",
        scratch / "one.txt",
        "--output",
        scratch / "one.npy",
    ]
    commands = {
        "nlpkit": embedding,
        "nlpkit on paddle": [*embedding, "--backend", "paddle"],
        "nlpkit --help": [*ours, "--help"],
        "transformers": [sys.executable, "-c", theirs],
    }
    contenders = {name: ("ours.command", {"command": own}) for name, own in commands.items()}
    yield "From a process's start to its first vector", Work({"items": 1}, contenders)


WORKS = {
    work.__name__.replace("_", "-"): work
    for work in (train, embed, embed_int8, avx2, t5, pegasus, restore, paddle, start)
}
