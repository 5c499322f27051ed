"""A user's text file or standard input, which can be read line by line any number of times."""

import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from nlpkit.core.errors import NlpkitError

# Text that is valid UTF-8 is all but certain to be UTF-8.
_ENCODINGS = ["utf_8", "gb18030", "utf_16"]
_SAMPLE_BYTES = 1 << 20
_OTHER_FORMATS = (b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")


class TextFile:
    def __init__(self, path: str | Path) -> None:
        self.name = str(path)
        self._path = Path(path).expanduser()
        self.suffix = self._path.suffix.lower() or ".txt"
        try:
            if self.name == "-" or self._path.is_fifo():
                self._spool()
            with self._path.open("rb") as file:
                sample = file.read(_SAMPLE_BYTES)
                # Whole lines; a UTF-16 line break has a second byte.
                sample += file.readline()
                sample += b"\0" * (len(sample) % 2)
        except OSError as error:
            raise NlpkitError(f"Can't read {self.name}: {error.strerror}.") from error
        if sample.startswith(_OTHER_FORMATS):
            raise NlpkitError(
                f"{self.name} is a workbook, Parquet or an archive. Save it as CSV or JSON."
            )
        matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1e9)
        self._encoding = min((m.encoding for m in matches), key=_ENCODINGS.index, default="utf_8")

    def lines(self) -> Iterator[str]:
        """Each with its line break. Characters such as U+2028 don't end a line."""
        try:
            with self._path.open(encoding=self._encoding) as file:
                if first := file.readline().removeprefix("\ufeff"):
                    yield first
                yield from file
        except UnicodeError as error:
            raise NlpkitError(
                f"{self.name} is not all in one of UTF-8, GB18030 and UTF-16. Save it as UTF-8."
            ) from error

    def _spool(self) -> None:
        with tempfile.NamedTemporaryFile(delete=False) as copy:
            weakref.finalize(self, Path(copy.name).unlink)
            with sys.stdin.buffer if self.name == "-" else self._path.open("rb") as stream:
                shutil.copyfileobj(stream, copy)
        self._path = Path(copy.name)
