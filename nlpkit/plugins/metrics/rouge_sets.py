"""The `rouge` package's figures, which most published Chinese results use."""

from collections.abc import Sequence

import rouge

from nlpkit.core.errors import NlpkitError
from nlpkit.plugins.metrics.overlap import OverlapMetric

# The package recurses once per unit of both texts.
_MOST_UNITS = 800


class RougeSets(OverlapMetric):
    names = ("rouge-1", "rouge-2", "rouge-l")

    def pair(self, prediction: list[str], reference: list[str]) -> Sequence[float]:
        if len(prediction) + len(reference) > _MOST_UNITS:
            raise NlpkitError(
                f"rouge-sets can't score a pair of over {_MOST_UNITS} characters or words in all. "
                "Use --metric rouge, which takes far longer texts."
            )
        [scores] = rouge.Rouge().get_scores(" ".join(prediction), " ".join(reference))
        return [scores[name]["f"] for name in self.names]
