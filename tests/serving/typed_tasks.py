"""A plugin whose tasks declare kinds, and hold no code to read, write, score or show them.

They answer by fixed rules, so that a test knows every output.
"""

import numpy as np

from nlpkit.core.hooks import hookimpl
from nlpkit.core.metric import Metric
from nlpkit.core.task import Column, Example
from nlpkit.plugins.tasks.encoding import EncodingTask


@hookimpl
def register_tasks(register):
    for name in ("Themes", "Price", "Answer", "Sizes"):
        register(name.lower(), f"{__name__}:{name}", "For tests")


@hookimpl
def register_metrics(register):
    register("first", f"{__name__}:First", "For tests")


class First(Metric):
    takes = dict

    def compute(self, predictions, references):
        pairs = zip(predictions, references, strict=True)
        return {"first": np.mean([output["first"] == wanted for output, wanted in pairs])}


def themes_of(text):
    return [theme for mark, theme in (("天", "天气"), ("金", "财经")) if mark in text]


class Ruled(EncodingTask):
    def encode(self, rows):
        return [Example(self.frame(ids), 8) for ids in self.tokenizer.encode([r[0] for r in rows])]

    def loss(self, examples):
        states = self.summaries([example.data for example in examples])
        return self.backend.sum(states.reshape([-1]))

    def predict(self, inputs, batch_size):
        return [self.rule(*row) for row in inputs]


class Themes(Ruled):
    columns = (Column("text"), Column("themes", kind="labels"))
    metrics = ("f1", "accuracy")

    def rule(self, text):
        return {"themes": themes_of(text), "score": 0.75}


class Price(Ruled):
    columns = (Column("text"), Column("count", kind="number"), Column("price", kind="number"))
    metrics = ("spearman",)

    def rule(self, text, count):
        return np.float32(len(text) * count / 64)


class Answer(Ruled):
    columns = (Column("text"), Column("answer", kind="text"))
    metrics = ("exact-match",)

    def rule(self, text):
        return {"answer": text[1:3], "start": 1}


class Sizes(Answer):
    metrics = ("first",)

    def rule(self, text):
        return {"first": text[0], "length": len(text)}
