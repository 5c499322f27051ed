"""Rows kept on disk, for data that may be larger than memory."""

import json
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Row


class Corpus(Sequence[Any]):
    """Memory holds eight bytes a row."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this does)
        weakref.finalize(self, self._file.close)
        self._ends = array("q", [0])
        for row in rows:
            data = json.dumps(row, ensure_ascii=False).encode("utf-8", "surrogatepass")
            self._attempt(self._file.write, data)
            self._ends.append(self._ends[-1] + len(data))
        self._attempt(self._file.flush)

    def _attempt(self, write: Callable[..., object], *data: bytes) -> None:
        try:
            write(*data)
        except OSError as error:
            with suppress(OSError):
                self._file.close()  # Closing tries to write the buffered bytes again.
            raise NlpkitError(
                f"Can't copy the rows to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for them."
            ) from error

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, n: Any) -> Any:
        if isinstance(n, slice):
            return [self[i] for i in range(len(self))[n]]
        n = range(len(self))[n]
        self._file.seek(self._ends[n])
        cells = json.loads(self._file.read(self._ends[n + 1] - self._ends[n]))
        return tuple(tuple(cell) if isinstance(cell, list) else cell for cell in cells)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))
