"""The peers, each tuned as its own docs advise, and given batches sorted by length.

This imports nothing of nlpkit's. Those that take ids are spared the time of tokenizing.
"""

import json
import os
from pathlib import Path

import numpy as np

THREADS = int(os.environ.get("OMP_NUM_THREADS", 1))
_EMBEDDING_BATCH = 32


def torch_setting(case, on_gpu="bf16"):
    """The device, and the fastest precision's name and type."""
    import torch

    on_cpu = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    device, name = ("cuda", on_gpu) if case["device"] == "gpu" else ("cpu", on_cpu)
    return (
        device,
        name,
        {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[name],
    )


def by_length(items, size, compute):
    order = sorted(range(len(items)), key=lambda n: -len(items[n]))
    results = [None] * len(items)
    for start in range(0, len(order), size):
        numbers = order[start : start + size]
        for n, result in zip(numbers, compute([items[n] for n in numbers]), strict=True):
            results[n] = result
    return results


def padded(sequences, value=0):
    longest = max(map(len, sequences))
    ids = np.array([[*own, *[value] * (longest - len(own))] for own in sequences])
    return ids, (np.arange(longest) < np.array(list(map(len, sequences)))[:, None]).astype(np.int64)


def embedding_turn(case, states):
    """`states` takes padded ids and their mask."""
    if "sources" not in case:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(case["model"])

    def vectors(sequences):
        ids, mask = padded(sequences)
        return (states(ids, mask) * mask[:, :, None].astype("f4")).sum(1) / mask.sum(
            1, keepdims=True
        )

    def turn(warming):
        texts = case["texts"][: 4 if warming else None]
        ids = (
            case["sources"][: len(texts)]
            if "sources" in case
            else tokenizer(texts, truncation=True)["input_ids"]
        )
        size = 1 if case.get("singly") else _EMBEDDING_BATCH if max(map(len, ids)) < 128 else 4
        return np.stack(by_length(ids, size, vectors))

    return turn


def sentence_transformers_embed(case):
    from sentence_transformers import SentenceTransformer

    device, precision, dtype = torch_setting(case, on_gpu="fp16")
    model = SentenceTransformer(case["model"], device=device, model_kwargs={"dtype": dtype})
    is_short = max(map(len, case["texts"])) < 128
    size = 1 if case["singly"] else 256 if device == "cuda" else _EMBEDDING_BATCH if is_short else 4
    return lambda warming: model.encode(
        case["texts"][: 4 if warming else None], batch_size=size
    ), precision


def onnx_file(case):
    """Exported by another process, so that this one's memory is the runtime's alone."""
    import subprocess
    import sys

    path = case["scratch"] / "bert.onnx"
    code = f"""
import torch, transformers
class States(torch.nn.Module):
    def __init__(self):
        super().__init__()
        load = transformers.AutoModel.from_pretrained
        self.bert = load({case["model"]!r}, attn_implementation="eager")
    def forward(self, ids, mask):
        return self.bert(ids, (1.0 - mask[:, None, None, :].float()) * -1e4)[0]
axes = {{name: {{0: "rows", 1: "tokens"}} for name in ("ids", "mask", "states")}}
torch.onnx.export(States().eval(), (torch.ones(2, 8).long(),) * 2, {str(path)!r}, dynamo=False,
    input_names=["ids", "mask"], output_names=["states"], dynamic_axes=axes)
"""
    if not path.exists():
        subprocess.run([sys.executable, "-c", code], check=True)
    return str(path)


def openvino_embed(case):
    import openvino

    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
        "ENABLE_HYPER_THREADING": True,
    }
    model = openvino.Core().compile_model(onnx_file(case), "CPU", options)
    is_bf16 = "bf" in str(model.get_property("INFERENCE_PRECISION_HINT"))
    request = model.create_infer_request()
    turn = embedding_turn(case, lambda *inputs: request.infer(inputs, share_outputs=True)[0])
    return turn, "bf16" if is_bf16 else "fp32"


def onnxruntime_embed(case):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(onnx_file(case), options)
    return embedding_turn(
        case, lambda ids, mask: session.run(None, {"ids": ids, "mask": mask})[0]
    ), "fp32"


def converted(case):
    """CTranslate2's own folder, with each token named by its id."""
    import subprocess
    import sys

    path = case["scratch"] / f"ct2-{Path(case['model']).name}"
    code = f"""
import types, ctranslate2.converters as converters
from ctranslate2.converters import transformers as loaders
converter = converters.TransformersConverter({case["model"]!r})
ids = dict(bos="0", pad="0", eos="1", unk="2", cls="0", sep="1")
names = dict(((role + "_token", i) for role, i in ids.items()), convert_ids_to_tokens=str)
converter.load_tokenizer = lambda *_, **__: types.SimpleNamespace(**names)
for loader in loaders._MODEL_LOADERS.values():
    loader.get_vocabulary = lambda model, _: [str(n) for n in range(model.config.vocab_size)]
converter.convert({str(path)!r}, quantization="int8")
"""
    if not path.exists():
        subprocess.run([sys.executable, "-c", code], check=True)
    return str(path)


def ctranslate2_embed(case):
    import ctranslate2

    encoder = ctranslate2.Encoder(converted(case), compute_type="int8", intra_threads=THREADS)

    def states(ids, mask):
        rows = [own[:length].tolist() for own, length in zip(ids, mask.sum(1), strict=True)]
        return np.array(encoder.forward_batch(rows).last_hidden_state)

    return embedding_turn(case, states), "int8"


def generating_turn(case, compute):
    """64 rows a batch, counting beams."""
    size = 1 if case["singly"] else 64 if case["beams"] == 1 or case["device"] == "gpu" else 16
    return lambda warming: by_length(case["sources"][: 2 if warming else None], size, compute)


def ctranslate2_generate(case):
    import ctranslate2

    translator = ctranslate2.Translator(converted(case), compute_type="int8", intra_threads=THREADS)
    options = dict.fromkeys(("min_decoding_length", "max_decoding_length"), case["out"])

    def compute(sources):
        tokens = [list(map(str, ids)) for ids in sources]
        results = translator.translate_batch(tokens, beam_size=case["beams"], **options)
        return [list(map(int, result.hypotheses[0])) for result in results]

    return generating_turn(case, compute), "int8"


def transformers_generate(case):
    import torch
    from transformers import AutoModelForSeq2SeqLM

    device, precision, dtype = torch_setting(case)
    model = AutoModelForSeq2SeqLM.from_pretrained(case["model"], dtype=dtype).to(device)
    options = dict.fromkeys(("min_new_tokens", "max_new_tokens"), case["out"])

    def compute(sources):
        ids, mask = (torch.tensor(array, device=device) for array in padded(sources))
        with torch.inference_mode():
            return model.generate(ids, attention_mask=mask, num_beams=case["beams"], **options)[
                :, 1:
            ].tolist()

    return generating_turn(case, compute), precision


def uncached_unilm(case):
    """bert4keras's loop: the whole sequence again for each token."""
    import torch
    from transformers import BertForMaskedLM

    device, precision, dtype = torch_setting(case)
    model = BertForMaskedLM.from_pretrained(case["model"], dtype=dtype).to(device)

    @torch.inference_mode()
    def turn(warming):
        for source, target in case["texts"][: 1 if warming else None]:
            for length in range(len(target) + 1):
                ids = torch.tensor([[101, *source, 102, *target[:length]]], device=device)
                segments = (torch.arange(ids.shape[1], device=device) > len(source) + 1).long()
                order = segments.cumsum(0)
                mask = torch.where(order[None] <= order[:, None], 0.0, -1e4).to(dtype)[None, None]
                int(model.cls(model.bert(ids, mask, segments[None])[0][:, -1]).argmax())

    return turn, precision


def torch_train(case):
    """Mixed precision, fused AdamW, and BERT's logits only where a token is predicted."""
    import torch
    import transformers

    device, precision, dtype = torch_setting(case)
    if case["task"] == "sentence-transformer":
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.losses import CoSENTLoss

        model = SentenceTransformer(case["model"], device=device)
        criterion, batches = CoSENTLoss(model, scale=10), []
        for rows in case["rows"]:
            *columns, labels = zip(*rows, strict=True)
            features = [model.preprocess(list(texts)) for texts in columns]
            features = [
                {k: v.to(device) for k, v in own.items() if hasattr(v, "to")} for own in features
            ]
            batches.append((features, torch.tensor(list(map(float, labels)), device=device)))

        def loss(batch):
            return criterion([dict(own) for own in batch[0]], batch[1])

    elif case["task"] == "pegasus":
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(case["model"])
        batches = [
            (*padded(own["sources"]), padded(own["labels"], -100)[0]) for own in case["batches"]
        ]
        batches = [[torch.tensor(array, device=device) for array in own] for own in batches]

        def loss(batch):
            return model(batch[0], batch[1], labels=batch[2], use_cache=False).loss

    else:
        model = transformers.BertForMaskedLM.from_pretrained(case["model"])
        batches = [
            {k: torch.tensor(v, device=device) for k, v in own.items()} for own in case["batches"]
        ]

        def loss(own):
            states = model.bert(own["ids"], own["mask"], own["segments"], own["positions"])[0]
            logits = model.cls(states.flatten(0, 1)[own["predicting"]])
            return torch.nn.functional.cross_entropy(logits, own["labels"])

    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-7, fused=True)

    def step(batch):
        with torch.autocast(device, dtype, enabled=precision != "fp32"):
            value = loss(batch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return lambda warming: list(map(step, batches[: 1 if warming else None]))[0], precision  # noqa: RUF015


def paddlenlp_bert(case):
    """With the same weights, under PaddleNLP's names."""
    import paddle
    from paddlenlp.transformers import BertConfig, BertForPretraining
    from safetensors.numpy import load_file

    paddle.set_device(case["device"])
    config = BertConfig(**json.loads((Path(case["model"]) / "config.json").read_text()))
    model, stored = BertForPretraining(config), load_file(Path(case["model"]) / "model.safetensors")
    stored = {k.replace("gamma", "weight").replace("beta", "bias"): v for k, v in stored.items()}
    config.architectures = ["BertForMaskedLM"]
    weights = {
        own.target_name: stored[own.source_name].T if own.action else stored[own.source_name]
        for own in BertForPretraining._get_name_mappings(config)
        if own.source_name in stored
    }
    head = "cls.predictions."
    weights |= {
        f"{head}transform.weight": stored[f"{head}transform.dense.weight"].T,
        f"{head}transform.bias": stored[f"{head}transform.dense.bias"],
        f"{head}layer_norm.weight": stored[f"{head}transform.LayerNorm.weight"],
        f"{head}layer_norm.bias": stored[f"{head}transform.LayerNorm.bias"],
        f"{head}decoder_bias": stored[f"{head}bias"],
    }
    model.set_state_dict(weights)
    return paddle, model


def paddlenlp_train(case):
    paddle, model = paddlenlp_bert(case)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(2e-7, parameters=model.parameters(), grad_clip=clip)
    batches = [{k: paddle.to_tensor(v) for k, v in own.items()} for own in case["batches"]]

    def step(own):
        inputs = own["ids"], own["segments"], own["positions"], own["mask"]
        logits = model(*inputs, masked_positions=own["predicting"])[0]
        loss = paddle.nn.functional.cross_entropy(logits, own["labels"])
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    return lambda warming: list(map(step, batches[: 1 if warming else None]))[0], "fp32"  # noqa: RUF015


def paddlenlp_embed(case):
    paddle, model = paddlenlp_bert(case)
    model.eval()
    paddle.set_grad_enabled(False)
    return embedding_turn(case, lambda ids, _: model.bert(paddle.to_tensor(ids))[0].numpy()), "fp32"
