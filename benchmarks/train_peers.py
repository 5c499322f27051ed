"""Time a peer's training on the padded batches that train.py wrote: PEER BACKBONE BATCHES.npz

Each peer gets batches grouped by length, and projects to the vocabulary only where a token is
predicted. This imports nothing of nlpkit's, as PaddleNLP runs in an environment of its own.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

FIELDS = ("ids", "positions", "segments", "mask", "predicting", "labels")


def transformers_step(folder):
    import torch
    from transformers import BertForMaskedLM

    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else "cpu"
    model = BertForMaskedLM.from_pretrained(folder).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    bf16 = gpu or bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def step(*arrays):
        ids, positions, segments, mask, predicting, labels = (
            torch.from_numpy(array).to(device) for array in arrays
        )
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            states = model.bert(ids, mask, segments, positions).last_hidden_state
            logits = model.cls(states.flatten(0, 1)[predicting])
            loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def paddlenlp_step(folder):
    """The weights are random, which doesn't change the time."""
    import paddle
    from paddlenlp.transformers import BertConfig, BertForPretraining

    config = BertConfig(**json.loads((Path(folder) / "config.json").read_text()))
    model = BertForPretraining(config)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters(), grad_clip=clip)

    def step(*arrays):
        ids, positions, segments, mask, predicting, labels = map(paddle.to_tensor, arrays)
        logits = model(ids, segments, positions, mask, masked_positions=predicting)[0]
        loss = paddle.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    return step


if __name__ == "__main__":
    peer, folder, path = sys.argv[1:]
    step = {"transformers": transformers_step, "paddlenlp": paddlenlp_step}[peer](folder)
    stored = np.load(path)
    count = len(stored) // len(FIELDS)
    batches = [[stored[f"{field}{n}"] for field in FIELDS] for n in range(count)]
    step(*batches[-1])
    started = time.perf_counter()
    for batch in batches:
        step(*batch)
    print(time.perf_counter() - started)
