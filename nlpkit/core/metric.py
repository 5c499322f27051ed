"""The Metric interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from nlpkit.core import settings


class Metric(ABC):
    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    higher_is_better: ClassVar[bool] = True
    reads: ClassVar[str] = "label"
    """The field that it is given of a prediction or reference that is a dict."""
    takes: ClassVar[type] = object
    several_references: ClassVar[bool] = False
    """Whether each reference comes as a list of texts. Otherwise it is given a row's first."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def compute(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        """Named scores from 0 to 1. Their mean is what picks a run's best checkpoint."""
