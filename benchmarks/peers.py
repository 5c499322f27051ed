"""The peers, each tuned as its own docs advise, and given batches sorted by length.

This imports nothing of this nlpkit's. Those that take ids are spared the time of tokenizing.
"""

import json
import os
from pathlib import Path

import numpy as np

THREADS = int(os.environ.get("OMP_NUM_THREADS", 1))


def torch_setting(case, on_gpu="bf16"):
    """The device, and the fastest precision's name and type."""
    import torch

    is_held = os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"
    on_cpu = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") and not is_held else "fp32"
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


def padded(sequences, value=0, longest=None):
    longest = longest or max(map(len, sequences))
    ids = np.array([[*own, *[value] * (longest - len(own))] for own in sequences])
    return ids, (np.arange(longest) < np.array(list(map(len, sequences)))[:, None]).astype(np.int64)


def embedding_turn(case, states, pools=False):
    """`states` takes padded ids and their mask. If it `pools`, it returns their means."""
    if "sources" not in case:
        from tokenizers import Tokenizer  # transformers' would add torch to the peer's memory

        tokenizer = Tokenizer.from_file(f"{case['model']}/tokenizer.json")
        tokenizer.enable_truncation(512)

    def vectors(sequences):
        ids, mask = padded(sequences)
        if pools:
            return states(ids, mask)
        return (states(ids, mask) * mask[:, :, None].astype("f4")).sum(1) / mask.sum(
            1, keepdims=True
        )

    def turn(warming):
        texts = case["texts"][: 4 if warming else None]
        ids = (
            case["sources"][: len(texts)]
            if "sources" in case
            else [own.ids for own in tokenizer.encode_batch_fast(texts)]
        )
        return np.stack(by_length(ids, embedding_batch(case, ids), vectors))

    return turn


def embedding_batch(case, texts):
    is_short = max(map(len, texts)) < 128
    if case["device"] == "gpu":
        return 1 if case.get("singly") else 1024 if is_short else 128
    return 1 if case.get("singly") else 32 if is_short else 4


def compiled(module, graphs=True):
    """Once for all shapes. On a GPU, each shape is then recorded as a CUDA graph."""
    module.compile(dynamic=True, mode="reduce-overhead" if graphs else None)


def transformers_embed(case):
    import torch
    from transformers import AutoModel

    device, precision, dtype = torch_setting(case, on_gpu="fp16")
    model = AutoModel.from_pretrained(case["model"], dtype=dtype, add_pooling_layer=False)
    model.to(device)
    if case.get("compile"):
        compiled(model)

    @torch.no_grad()
    def vectors(*arrays):
        torch.compiler.cudagraph_mark_step_begin()
        ids, mask = (torch.from_numpy(array).to(device) for array in arrays)
        sums = (model(ids, mask)[0] * mask[:, :, None]).sum(1, dtype=torch.float32)
        return (sums / mask.sum(1, keepdim=True)).cpu().numpy()

    return embedding_turn(case, vectors, pools=True), precision


def sentence_transformers_embed(case):
    from sentence_transformers import SentenceTransformer

    device, precision, dtype = torch_setting(case, on_gpu="fp16")
    model = SentenceTransformer(case["model"], device=device, model_kwargs={"dtype": dtype})
    size = embedding_batch(case, case["texts"])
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
    """On a CPU, 64 rows a batch, counting beams. A static cache is compiled for whole batches."""
    size = 1 if case["singly"] else 64 if case["beams"] == 1 or case["device"] == "gpu" else 16
    few = size if case.get("compile") else 2
    return lambda warming: by_length(case["sources"][: few if warming else None], size, compute)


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
    options["num_beams"], longest = case["beams"], None
    if case.get("compile"):
        options["cache_implementation"], longest = "static", max(map(len, case["sources"]))
        # transformers compiles greedy steps itself, on a GPU. Beam search moves its cache at
        # every step, which a CUDA graph can't follow.
        if case["beams"] > 1 or device == "cpu":
            options["disable_compile"] = True
            compiled(model.get_decoder(), graphs=False)

    @torch.no_grad()
    def compute(sources):
        ids, mask = (torch.tensor(array, device=device) for array in padded(sources, 0, longest))
        return model.generate(ids, attention_mask=mask, **options)[:, 1:].tolist()

    return generating_turn(case, compute), precision


def earlier_nlpkit(case):
    """The one that PYTHONPATH leads to, with the batches that were its default."""
    import nlpkit

    if not Path(nlpkit.__file__).is_relative_to(os.environ["PYTHONPATH"]):
        raise ImportError(f"nlpkit came from {nlpkit.__file__}, and not from the baseline")
    model = nlpkit.load(
        case["model"], device=case["device"], decoder="greedy", predict_batch_size=64
    )
    return lambda warming: model.predict(case["texts"][: 4 if warming else None]), None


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
        body = model[0].auto_model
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
        body = model
        batches = [
            (*padded(own["sources"]), padded(own["labels"], -100)[0]) for own in case["batches"]
        ]
        batches = [[torch.tensor(array, device=device) for array in own] for own in batches]

        def loss(batch):
            return model(batch[0], batch[1], labels=batch[2], use_cache=False).loss

    else:
        model = transformers.BertForMaskedLM.from_pretrained(case["model"])
        body = model.bert
        batches = [
            {k: torch.tensor(v, device=device) for k, v in own.items()} for own in case["batches"]
        ]

        def loss(own):
            states = model.bert(own["ids"], own["mask"], own["segments"], own["positions"])[0]
            logits = model.cls(states.flatten(0, 1)[own["predicting"]])
            return torch.nn.functional.cross_entropy(logits, own["labels"])

    model.to(device).train()
    if case.get("compile"):
        compiled(body)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-7, fused=True)

    def step(batch):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device, dtype, enabled=precision != "fp32"):
            value = loss(batch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.detach().clone()  # Reading it would make the host wait.

    def turn(warming):
        first, *_ = map(step, batches[: 1 if warming else None])
        return first.item()

    return turn, precision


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
