from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np
from pydantic import Field

from nlpkit.core.backend import Tensor
from nlpkit.core.task import Column, Example, Row
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.plugins.tasks.encoding import EncodingSettings, EncodingTask, Framed


class TopicSettings(EncodingSettings):
    threshold: float = Field(0.5, gt=0, lt=1, description="The least probability that counts")


class Topics(EncodingTask):
    Settings = TopicSettings
    columns = (Column("text"), Column("topics", ("labels", "tags")))
    metrics = ("jaccard",)

    @classmethod
    def demo(cls) -> list[Row]:
        """Synthetic headlines about two things each."""
        events = {"股价上涨": "财经", "银行降息": "财经", "球队夺冠": "体育", "比赛延期": "体育"}
        events |= {"新片上映": "娱乐", "歌手巡演": "娱乐", "芯片量产": "科技", "火箭升空": "科技"}
        pairs = permutations(events, 2)
        return [(f"{a}，{b}", " ".join(sorted({events[a], events[b]}))) for a, b in pairs]

    @classmethod
    def study(cls, rows: Sequence[Row], tokenizer: Tokenizer, settings: Any) -> dict[str, Any]:
        return {"labels": sorted({topic for _, topics in rows for topic in topics.split()})}

    def build(self) -> None:
        # A no and a yes for each topic.
        self.add_linear("classifier", 2 * len(self.facts["labels"]), self.backbone.width)

    def encode(self, rows: Sequence[Row]) -> list[Example]:
        examples = []
        for text, (_, topics) in zip(self._frame(rows), rows, strict=True):
            answers = [int(label in topics.split()) for label in self.facts["labels"]]
            examples.append(Example((text, answers), len(text.ids), cut=text.cut))
        return examples

    def loss(self, examples: Sequence[Example]) -> Tensor:
        texts, answers = zip(*(example.data for example in examples), strict=True)
        return self.backend.sum(self.backend.cross_entropy(self._logits(texts), np.ravel(answers)))

    def predict(self, inputs: Sequence[Row], batch_size: int) -> list[Any]:
        def chances(texts: list[Framed]) -> Any:
            both = self.backend.numpy(self.backend.softmax(self._logits(texts)))
            return both[:, 1].reshape(len(texts), -1)

        labels, rows = np.array(self.facts["labels"]), self._frame(inputs)
        found = self.compute(rows, batch_size, chances)
        return [" ".join(labels[own >= self.settings.threshold]) for own in found]

    def _frame(self, rows: Sequence[Row]) -> list[Framed]:
        return [self.frame(ids) for ids in self.tokenizer.encode([row[0] for row in rows])]

    def _logits(self, texts: Sequence[Framed]) -> Tensor:
        return self.linear("classifier", self.summaries(texts)).reshape([-1, 2])
