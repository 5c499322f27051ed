"""A user's file or standard input, which can be read any number of times."""

import atexit
import gzip
import io
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

import charset_normalizer

from nlpkit.core.errors import NlpkitError
from nlpkit.engine import limits
from nlpkit.engine.files import user_path

# Text that is valid UTF-8 is all but certain to be UTF-8.
_ENCODINGS = ["utf_8", "gb18030", "utf_16"]
_SAMPLE_BYTES, _MOST_ASCII_CHUNKS = 1 << 20, 64
_BINARY_FORMATS = {b"PK\x03\x04": "xlsx", b"PAR1": "parquet", b"\xd0\xcf\x11\xe0": "xls"}


class DataFile:
    def __init__(self, path: str | Path) -> None:
        self.name = str(path)
        self._path = user_path(path)
        self.suffix = Path(self._path.name.lower().removesuffix(".gz")).suffix
        self._gzipped = False
        with self._reading():
            if self.name == "-":
                self._path = _spooled(sys.stdin.buffer)
            elif self._path.is_fifo():
                self._path = _spooled(self._path)
        with self.bytes() as file:
            self._gzipped = file.read(2) == b"\x1f\x8b"
        with self.bytes() as file:
            self.binary_format = _BINARY_FORMATS.get(file.read(4))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise NlpkitError(f"Can't read {self.name}: {reason}.") from error
        except UnicodeError as error:
            raise self._wrong_encoding() from error

    @contextmanager
    def bytes(self) -> Iterator[BinaryIO]:
        with self._reading(), (gzip.open if self._gzipped else open)(self._path, "rb") as file:
            yield cast(BinaryIO, file)

    @cached_property
    def encoding(self) -> str:
        with self.bytes() as file:
            chunks = islice(iter(lambda: file.read(_SAMPLE_BYTES), b""), _MOST_ASCII_CHUNKS)
            sample = next((chunk for chunk in chunks if not chunk.isascii()), b"")
            # Whole lines; a UTF-16 line break has a second byte.
            sample += file.readline(4 * limits.LINE_CHARACTERS) if sample else b""
        sample += b"\0" * (len(sample) % 2)
        matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1e9)
        encoding = min((m.encoding for m in matches), key=_ENCODINGS.index, default="utf_8")
        if encoding == "gb18030" and _is_garbled(sample.decode(encoding)):
            raise self._wrong_encoding()
        return encoding

    def _wrong_encoding(self) -> NlpkitError:
        return NlpkitError(
            f"{self.name} is not all in one of UTF-8, GB18030 and UTF-16. Save it as UTF-8."
        )

    def lines(self, clip: int | None = None) -> Iterator[str]:
        """Each with its line break. Characters such as U+2028 don't end a line.

        With `clip`, the first line longer than that is cut there, and is the last.
        """
        limit = clip or limits.LINE_CHARACTERS
        with self.bytes() as raw, io.TextIOWrapper(raw, self.encoding) as file:
            for n, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line) > limit and not clip:
                    raise NlpkitError(
                        f"{self.name}, line {n} has over {limit:,} characters. Split it."
                    )
                if n == 1 and line.count("\0") > len(line) // 4:  # UTF-16 with no byte-order mark
                    raise self._wrong_encoding()
                if text := line.removeprefix("\ufeff"):  # files that were joined have several
                    yield text
                if len(line) > limit:
                    return

    def whole_json(self) -> str:
        with self.bytes() as file:
            file.seek(limits.WHOLE_JSON_BYTES)
            if file.read(1):
                raise NlpkitError(
                    f"{self.name} is one JSON value of over {limits.WHOLE_JSON_BYTES:,} bytes. "
                    "Save it as JSON Lines, which has no such limit."
                )
            file.seek(0)
            return file.read().decode(self.encoding).removeprefix("\ufeff")


def _is_garbled(text: str) -> bool:
    """GB18030 decodes almost anything: Big5 into private characters, and Windows-1252 into rare
    ones that stand alone within Latin words."""
    wide = re.findall(r"[^\0-\x7f]", text)
    within_words = re.findall(r"(?<=[A-Za-z])[^\0-\x7f](?![^\0-\x7f])", text)
    rare = sum(not character.encode("gb2312", "ignore") for character in within_words)
    return 2 * rare > len(wide) or 20 * len(re.findall("[\ue000-\uf8ff]", text)) > len(wide)


@cache
def _spooled(stream: IO[Any] | Path) -> Path:
    with tempfile.NamedTemporaryFile(delete=False) as copy:
        atexit.register(Path(copy.name).unlink, missing_ok=True)
        with stream.open("rb") if isinstance(stream, Path) else stream as source:
            shutil.copyfileobj(source, copy)
    return Path(copy.name)
