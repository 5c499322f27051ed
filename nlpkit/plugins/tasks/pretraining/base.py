"""What the pretraining tasks share."""

from typing import Any, ClassVar

from nlpkit.core.task import Export, PretrainingTask, Row
from nlpkit.plugins.tasks.ernie_gen import demo
from nlpkit.plugins.tasks.pretraining.passages import passages


class PassageTask(PretrainingTask):
    decoder_name: ClassVar[str | None] = None

    @classmethod
    def demo(cls) -> list[Row]:
        texts = ["".join(row) for row in demo.rows()]
        return [("".join(texts[n : n + 4]),) for n in range(0, len(texts), 4)]

    @classmethod
    def expand(cls, rows: list[Row], settings: Any) -> list[Row]:
        return [(part,) for (text,) in rows for part in passages(text, settings.passage_length)]

    def export(self, peer: str) -> Export:
        head = "" if peer == "sentence-transformers" else "lm"
        return Export(self.backbone.export(head, peer))
