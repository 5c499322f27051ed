"""Keep rows in a temporary file, for data that may be larger than memory."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, starmap
from typing import Any, TypeVar

from nlpkit.core.errors import NlpkitError

T = TypeVar("T")


class RowStore(Sequence[T]):
    """A read-only list that takes eight bytes of memory a row. The rows keep their types."""

    def __init__(self, rows: Iterable[T]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (the finalizer closes it)
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        for data in map(pickle.dumps, rows):
            self._attempt(self._file.write, data)
            self._offsets.append(self._offsets[-1] + len(data))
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
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        found = range(len(self))[index]
        if isinstance(found, range):
            return [self[n] for n in found]
        return self._read(self._offsets[found], self._offsets[found + 1])

    def __iter__(self) -> Iterator[T]:
        return starmap(self._read, pairwise(self._offsets))

    def _read(self, start: int, end: int) -> Any:
        self._file.seek(start)
        return pickle.loads(self._file.read(end - start))
