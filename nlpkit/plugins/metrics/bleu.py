"""Mean sentence BLEU."""

from collections.abc import Sequence

from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

from nlpkit.plugins.metrics.overlap import OverlapMetric


class Bleu(OverlapMetric):
    names = ("bleu",)

    def pair(self, prediction: list[str], reference: list[str]) -> Sequence[float]:
        smoothing = SmoothingFunction().method1
        return [sentence_bleu([reference], prediction, smoothing_function=smoothing)]
