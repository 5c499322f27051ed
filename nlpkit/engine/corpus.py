"""Rows kept on disk, for data that may be larger than memory."""

import json
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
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
            try:
                size = self._file.write(
                    json.dumps(row, ensure_ascii=False).encode("utf-8", "surrogatepass")
                )
            except OSError as error:
                raise NlpkitError(
                    f"Can't copy the corpus to {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with room for it."
                ) from error
            self._ends.append(self._ends[-1] + size)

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
