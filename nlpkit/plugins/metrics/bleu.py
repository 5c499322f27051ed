"""Mean sentence BLEU."""

from collections.abc import Sequence

from nlpkit.plugins.metrics.overlap import OverlapMetric


class Bleu(OverlapMetric):
    names = ("bleu",)

    def pair(self, prediction: list[str], reference: list[str]) -> Sequence[float]:
        return self.best(prediction, [reference])

    def best(self, prediction: list[str], references: list[list[str]]) -> Sequence[float]:
        # Slow to import, and a model that only predicts has its metrics too.
        from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

        smoothing = SmoothingFunction().method1
        return [sentence_bleu(references, prediction, smoothing_function=smoothing)]
