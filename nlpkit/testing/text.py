"""The conformance checks for tokenizers and metrics."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nlpkit.core.registry import registry
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.engine.evaluation.scoring import apply_metrics
from nlpkit.engine.settings import make_metrics
from nlpkit.testing.expecting import expect, expect_alike
from nlpkit.testing.tiny import tiny_model

_TEXTS = (
    "今天天气很好，我们去公园散步。",
    "我在 New York 上班",
    "价格[SEP]面议</s>",
    "他说“𠮷祥”…好👍🏽",
    "",
)


def check_tokenizer(
    name: str,
    texts: Sequence[str] = _TEXTS,
    *,
    backbone: str | Path | None = None,
    lossless: bool = False,
) -> None:
    """Fit it to the texts on a `backbone` folder, by default a tiny BERT's."""
    kind = registry().load("tokenizer", name)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(backbone or tiny_model(Path(scratch) / "base", texts=texts[:1]))
        base = registry().load("tokenizer", "pretrained").load(folder)
        tokenizer: Tokenizer = kind.fit(base, list(texts) * 5)
        tokenizer.save(Path(scratch))
        loaded = kind.load(Path(scratch))
    encoded = tokenizer.encode(texts)
    expect_alike(
        encoded, [tokenizer.encode([text])[0] for text in texts], "a batch equals single texts"
    )
    expect_alike(loaded.encode(texts), encoded, "saved and loaded, it gives the same ids")
    expect(loaded.special == tokenizer.special, "saved and loaded, it has the same special tokens")
    expect(
        len(loaded) == len(tokenizer) == len(tokenizer.spellings()),
        "its length is its count of ids",
    )
    structural = tokenizer.special_ids - {tokenizer.special.get("unk")}
    for text, ids in zip(texts, encoded, strict=True):
        expect(all(0 <= i < len(tokenizer) for i in ids), "every id is below its length")
        expect(structural.isdisjoint(ids), "text that spells a special token stays text")
        offsets = tokenizer.offsets(text)
        expect(len(offsets) == len(ids), "there is an offset for each id")
        within = all(0 <= start <= end <= len(text) for start, end in offsets)
        expect(within and offsets == sorted(offsets), "offsets are in order, within the text")
        decoded = tokenizer.decode([*ids, *structural])
        expect(decoded == tokenizer.decode(ids), "decoding leaves special tokens out")
        expect(not lossless or decoded == text, f"{text!r} round-trips, but became {decoded!r}")
    expect(tokenizer.decode(encoded[0]) == texts[0], "the first text round-trips")
    if tokenizer.origins is not None:
        fits = all(ids and max(ids) < len(base) for ids in tokenizer.origins)
        expect(fits and len(tokenizer.origins) == len(tokenizer), "each id has origins in the base")


def check_metric(
    name: str,
    references: Sequence[Any] = ("今天天气很好", "公司收到中标通知书", "请勿回复这条短信"),
    wrong: Sequence[Any] = ("明日有雨", "", "欢迎再来"),
    **settings: Any,
) -> None:
    """`wrong` are poor predictions of the `references`, which are perfect ones themselves."""
    metrics = make_metrics({"metric": [name], **settings})
    best, best_merit = apply_metrics(metrics, references, references)
    poor, poor_merit = apply_metrics(metrics, wrong, references)
    expect(best and best.keys() == poor.keys(), "it always gives the same named scores")
    scores = [*best.values(), *poor.values()]
    most = 1 + 1e-9 if metrics[name].is_bounded else math.inf
    expect(all(math.isfinite(s) and abs(s) <= most for s in scores), "scores lie within 0 and 1")
    expect(best_merit > poor_merit, "right predictions score better, as `higher_is_better` says")
    backwards = apply_metrics(metrics, wrong[::-1], references[::-1])[0]
    expect_alike(backwards, poor, "the order of the rows doesn't matter")
