"""Keep values in a temporary file, to go through them several times in little memory."""

import io
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Generic, TypeVar

from nlpkit.core.errors import NlpkitError

T = TypeVar("T")

_BLOCK_BYTES = 1 << 18


class Spool(Generic[T]):
    """The values are taken once and keep their types. Several iterators may be open at a time."""

    def __init__(self, values: Iterable[T]) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lives as long as this)
        weakref.finalize(self, self._file.close)
        self._sizes: list[int] = []
        self._count = 0
        block = bytearray()
        for value in values:
            block += pickle.dumps(value)
            self._count += 1
            if len(block) > _BLOCK_BYTES:
                self._write(block)
        self._write(block)

    def _write(self, block: bytearray) -> None:
        self._sizes.append(len(block))
        try:
            while block:
                del block[: self._file.write(block)]
        except OSError as error:
            raise NlpkitError(
                f"Can't keep rows in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for them."
            ) from error

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        for end, size in zip(accumulate(self._sizes), self._sizes, strict=True):
            self._file.seek(end - size)
            block = io.BytesIO(self._file.read(size))
            while block.tell() < size:
                yield pickle.load(block)
