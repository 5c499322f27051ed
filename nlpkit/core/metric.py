"""The Metric interface."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from nlpkit.core import settings


class Metric(ABC):
    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    higher_is_better: ClassVar[bool] = True
    is_bounded: ClassVar[bool] = True
    """False for a score in the data's own units, such as an error, which may be above 1."""
    reads: ClassVar[str] = "label"
    """The field to score, where a prediction or a reference is a dict."""
    takes: ClassVar[type] = object
    """The type of the values that it scores. With `dict`, it is given a dict whole."""
    output_kind: str | None = None
    """Set by the engine, if it knows the values' kind. Labels then come as frozensets."""
    several_references: ClassVar[bool] = False
    """Whether each reference comes as a list of texts. Otherwise it is given a row's first."""
    most_characters: ClassVar[int | None] = None
    """The longest text that it scores. A longer one is refused before any is scored."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def compute(self, predictions: Sequence[Any], references: Sequence[Any]) -> dict[str, float]:
        """Named scores, from 0 to 1 if `is_bounded`. Their mean picks a run's best checkpoint."""

    def predicted_field(self, predictions: Sequence[Mapping[str, Any]]) -> str:
        """The field to score in these predictions, if that isn't always `reads`."""
        return self.reads

    def mismatch(
        self, predictions: Sequence[Any], references: Sequence[Any], known: Collection[str]
    ) -> str | None:
        """Why a score of these would mean nothing, or None. `known` are the model's labels."""
        return None
