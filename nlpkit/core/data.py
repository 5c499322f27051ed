"""A task's data: its columns, the kinds of value that they hold, and the hooks that read rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias, get_args

from nlpkit.core.errors import NlpkitError, unknown_name

Kind: TypeAlias = Literal["text", "label", "labels", "number", "spans", "texts", "messages"]
"""A task is given a text or a label as a str, a number as a float, and the others as tuples.

A span is a dict of start, end, label and text. A message is a dict with role and content.
"""
KINDS: tuple[Kind, ...] = get_args(Kind)

Row: TypeAlias = tuple[Any, ...]
"""One value per column that the data has: the inputs, then the reference."""


@dataclass(frozen=True)
class Column:
    name: str
    aliases: tuple[str, ...] = ()
    """Other headers that mean this column, in lower case."""
    optional: bool = False
    """At most one of a task's columns is optional."""
    takes: tuple[type, ...] = (str, int)
    """The JSON values that a text column accepts. Each becomes a str, and a list a tuple.

    With `list`, a label column also takes several labels. With `dict`, a column of texts also takes
    spans by their offsets.
    """
    kind: Kind | None = None
    """A column with no kind is read as text, which the task may parse itself."""
    is_reply: bool = False
    """Whether it answers a column of messages, so that the data may hold it as their last."""

    def __post_init__(self) -> None:
        if self.kind and self.kind not in KINDS:
            raise unknown_name("column kind", self.kind, KINDS)


class TaskData:
    """The part of a task that reading and checking data needs. It has no model."""

    columns: ClassVar[tuple[Column, ...]]
    """The inputs, then the reference."""
    most_dev_rows: ClassVar[int] = 1000
    """The limit on rows split off for dev."""
    self_supervised: ClassVar[bool] = False
    """Whether rows are raw documents, which stay on disk and have no reference to predict."""

    @classmethod
    def demo(cls) -> list[Row]:
        """Distinct synthetic rows, for a run with no data."""
        raise NlpkitError("This task has no demo. Give it your data with --train FILE.")

    @classmethod
    def parse(cls, lines: Iterable[str]) -> dict[int, Row] | None:
        """Rows by line number, if the file is in a format of the task's own."""
        return None

    @classmethod
    def parse_columns(cls, lines: Iterable[str], columns: Sequence[str]) -> dict[int, Row] | None:
        """As `parse`, with any `columns` that the user has chosen: names, or numbers from 1."""
        return cls.parse(lines)

    @classmethod
    def check(cls, row: Row) -> None:
        """Raise NlpkitError for a bad row. The reader adds the file and the line."""

    @classmethod
    def row_labels(cls, rows: Sequence[Row]) -> Iterable[str]:
        """Every label in the rows, to show their balance."""
        column = cls.columns[-1]
        values = (row[-1] for row in rows if not column.optional or len(row) == len(cls.columns))
        if column.kind == "labels":
            return (label for labels in values for label in labels)
        if column.kind == "spans":
            return (span["label"] for spans in values for span in spans)
        return values if column.kind == "label" else ()

    @classmethod
    def looks_swapped(cls, rows: Sequence[Row]) -> bool:
        """Whether the first column seems to hold what the last should."""
        return False

    @classmethod
    def expand(cls, rows: list[Row], settings: Any) -> list[Row]:
        """The rows to train or evaluate on, for a task that cuts documents up."""
        return rows

    @classmethod
    def augment(cls, rows: list[Row], settings: Any) -> list[Row]:
        """Further rows to train on, made from the training rows."""
        return []
