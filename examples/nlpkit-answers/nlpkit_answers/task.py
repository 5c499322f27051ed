from dataclasses import replace
from itertools import product

import numpy as np

from nlpkit.core.task import Column, Row
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.tasks.generation.layouts import Ids, Layout, PrefixLayout
from nlpkit.plugins.tasks.generation.task import GeneratingTask


class AnswerLayout(PrefixLayout):
    """The context is in the second segment with the answer, as in BERT's question answering."""

    def __init__(self, segment: int, decoder_start: int | None, separator: int) -> None:
        super().__init__(segment, decoder_start)
        self.separator = separator

    def source_flow(self, sources: Ids) -> Tokens:
        tokens = super().source_flow(sources)
        # Some tokenizers also open a text with the separator, so the search starts at 1.
        ends = np.repeat([source.index(self.separator, 1) for source in sources], tokens.lengths)
        return replace(tokens, segments=(tokens.positions > ends) * self.segment)


class Answers(GeneratingTask):
    columns = (
        Column("question", ("query", "问题")),
        Column("context", ("passage", "材料")),
        Column("answer", ("答案",)),
    )
    metrics = ("exact-match", "rouge")

    @classmethod
    def demo(cls) -> list[Row]:
        """Two questions about each synthetic notice, so that an answer needs both inputs."""
        rows = []
        days = [f"{month}月{day}日" for month in (3, 6, 9) for day in (2, 15, 28)]
        for event, day, city in product(("书展", "车展", "比赛"), days, ("北京", "成都", "杭州")):
            notice = f"{event}将于{day}在{city}举行。"
            rows += [(f"{event}在哪里？", notice, city), (f"{event}是哪天？", notice, day)]
        return rows

    def make_layout(self) -> Layout:
        segment = min(1, self.backbone.segment_count - 1)
        return AnswerLayout(segment, self.backbone.decoder_start, self.tokenizer.special_id("end"))
