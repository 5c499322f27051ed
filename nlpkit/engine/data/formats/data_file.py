"""A user's file or standard input, which can be read any number of times."""

import atexit
import codecs
import gzip
import io
import logging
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
from nlpkit.engine.data.formats import limits
from nlpkit.engine.files import user_path

logger = logging.getLogger(__name__)

# Text that is valid UTF-8 is all but certain to be UTF-8.
_ENCODINGS = ["utf_8", "gb18030", "utf_16"]
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf_8",
    codecs.BOM_UTF32_LE: "utf_32",
    codecs.BOM_UTF16_LE: "utf_16",
    codecs.BOM_UTF16_BE: "utf_16",
}
_SAMPLE_BYTES, _MOST_ASCII_CHUNKS = 1 << 20, 64
_SET_ENCODING = "Save it as UTF-8, or name its encoding, such as --encoding big5."
_BINARY_FORMATS = {b"PK\x03\x04": "xlsx", b"PAR1": "parquet", b"\xd0\xcf\x11\xe0": "xls"}


class DataFile:
    def __init__(
        self,
        path: str | Path,
        encoding: str | None = None,
        header: bool | None = None,
        sheet: str | None = None,
    ) -> None:
        """`header` says whether the table has one. An option that is None is detected."""
        if header not in (None, True, False):
            raise NlpkitError(f"header is True or False, not {header!r}.")
        self.name, self.header, self.sheet = str(path), header, sheet
        self._given_encoding = encoding and _codec(encoding)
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
            self.opening = file.read(4)
        self.binary_format = _BINARY_FORMATS.get(self.opening)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise NlpkitError(f"Can't read {self.name}: {reason}.") from error
        except UnicodeError as error:
            raise self._undecodable() from error

    @contextmanager
    def bytes(self) -> Iterator[BinaryIO]:
        with self._reading(), (gzip.open if self._gzipped else open)(self._path, "rb") as file:
            yield cast(BinaryIO, file)

    @cached_property
    def encoding(self) -> str:
        # A byte-order mark wins, so that --encoding can't garble a file that declares its own.
        marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if self.opening.startswith(mark))
        if known := next(marked, self._given_encoding):
            return known
        with self.bytes() as file:
            chunks = islice(iter(lambda: file.read(_SAMPLE_BYTES), b""), _MOST_ASCII_CHUNKS)
            sample = next((chunk for chunk in chunks if not chunk.isascii()), b"")
            # Finish the last line, so that no character is cut. In UTF-16, LF has a second byte.
            sample += file.readline(4 * limits.LINE_CHARACTERS) if sample else b""
        sample += b"\0" * (len(sample) % 2)
        matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=1e9)
        encoding = min((m.encoding for m in matches), key=_ENCODINGS.index, default="utf_8")
        if encoding == "gb18030":
            if _is_garbled(sample.decode(encoding)):
                raise self._wrong_encoding()
            logger.warning(
                "%s is read as GB18030. If it is not Chinese, pass --encoding.", self.name
            )
        return encoding

    def _wrong_encoding(self) -> NlpkitError:
        return NlpkitError(f"{self.name} is not in UTF-8, GB18030 or UTF-16. {_SET_ENCODING}")

    def _undecodable(self) -> NlpkitError:
        """A decoder's error has no line number, so the file is read again to find it."""
        with self.bytes() as raw, io.TextIOWrapper(raw, self.encoding, "replace") as file:
            try:
                lines = enumerate(iter(lambda: file.readline(limits.LINE_CHARACTERS), ""), 1)
                line = next((n for n, text in lines if "\ufffd" in text), 1)
            except UnicodeError:  # UTF-16 with no byte-order mark
                line = 1
        return NlpkitError(
            f"{self.name}, line {line} has bytes that aren't {self.encoding_name}, or half of a "
            f"character. Fix the line if the rest is {self.encoding_name}. {_SET_ENCODING}"
        )

    @property
    def encoding_name(self) -> str:
        return self.encoding.replace("_", "-")

    @cached_property
    def _line_end(self) -> str:
        """CR ends lines only in a file that has no LF, quoted cells aside."""
        with self.bytes() as raw, io.TextIOWrapper(raw, self.encoding, newline="") as file:
            opening = file.read(_SAMPLE_BYTES)
        if "\r" not in opening:
            return "\n"
        if self.suffix in (".csv", ".tsv"):
            opening = re.sub(r'(?<![^,;\t\r])"[^"]*(""[^"]*)*"', "", opening)
        return "\n" if "\n" in opening else "\r"

    def lines(self, clip: int | None = None, exact: bool = False) -> Iterator[str]:
        """Yield the lines, each ending in LF unless `exact`. A lone CR or U+2028 ends no line.

        With `clip`, the first line longer than that is cut there, and is the last.
        """
        limit, end = clip or limits.LINE_CHARACTERS, self._line_end
        with self.bytes() as raw, io.TextIOWrapper(raw, self.encoding, newline=end) as file:
            for n, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line) > limit and not clip:
                    raise NlpkitError(
                        f"{self.name}, line {n} has over {limit:,} characters. Split it."
                    )
                if n == 1 and line.count("\0") > len(line) // 4:  # UTF-16 with no byte-order mark
                    raise self._wrong_encoding()
                text = line
                if n == 1 or not exact:  # Joined files have several byte-order marks.
                    text = text.removeprefix("\ufeff")
                if not exact and text.endswith(("\r\n", "\r")):
                    text = text.rstrip("\r\n") + "\n"
                if text:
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


def _codec(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, TypeError, ValueError) as error:
        raise NlpkitError(
            f"--encoding {name} is unknown. Give one such as gbk, big5, shift_jis or euc-kr."
        ) from error
    return codecs.lookup(name).name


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
