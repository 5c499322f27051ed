"""Save a random PaddleNLP ErnieForGeneration's weights and infilling logits.

PaddleNLP needs an environment of its own, so this runs there: python THIS CASE.json OUT.npz
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddlenlp.transformers import ErnieForGeneration

case = json.loads(Path(sys.argv[1]).read_text())
model = ErnieForGeneration(case["config"])
model.eval()
rng = np.random.default_rng(0)
for name, parameter in model.named_parameters():
    centre = "ln" in name and name.endswith("weight")
    parameter.set_value((rng.normal(0, 0.2, parameter.shape) + centre).astype("float32"))

source, target = case["source"], case["target"]
s, t = len(source), len(target)


def flow(ids, first_position, segment, mask, cache, encode_only):
    return model(
        paddle.to_tensor([ids]),
        sent_ids=paddle.full([1, len(ids)], segment, "int64"),
        pos_ids=paddle.arange(first_position, first_position + len(ids))[None],
        attn_bias=paddle.to_tensor(mask[None], "float32"),
        past_cache=cache,
        encode_only=encode_only,
    )


# Three passes, each reusing the keys and values of those before it.
segment, sees_source = case["config"]["type_vocab_size"] - 1, np.ones((t, s))
cache = flow(source, 0, 0, np.ones((s, s)), None, True)[2]["caches"]
mask = np.hstack([sees_source, np.tri(t)])
more = flow(target, s, segment, mask, cache, True)[2]["caches"]
cache = tuple(
    [paddle.concat(pair, 1) for pair in zip(old, new, strict=True)]
    for old, new in zip(cache, more, strict=True)
)
mask = np.hstack([sees_source, np.tri(t, k=-1), np.eye(t)])
logits = flow([case["query"]] * t, s, segment, mask, cache, False)[1]
weights = {name: value.numpy() for name, value in model.state_dict().items()}
np.savez(sys.argv[2], logits=logits.numpy()[0], **weights)
