"""Keep a bulk job's finished chunks beside its output, so that the same command resumes it."""

import glob
import hashlib
import logging
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from nlpkit.engine.files import create_like, real_file, take_lock, writing

logger = logging.getLogger(__name__)

_HEADER = struct.Struct("<QQI")


class Journal:
    """A digest of the job, then for each chunk: its rows, its size, its checksum, its bytes."""

    def __init__(self, path: Path, file: BinaryIO, digest: bytes) -> None:
        self._path, self._file = path, file
        file.seek(0)
        self.rows, self._start, self._end = 0, len(digest), len(digest)
        if file.read(len(digest)) == digest:
            for rows, _ in self._chunks():
                self.rows, self._end = self.rows + rows, file.tell()
            file.truncate(self._end)
        else:
            file.truncate(0)
            file.write(digest)

    def _chunks(self) -> Iterator[tuple[int, bytes]]:
        while len(header := self._file.read(_HEADER.size)) == _HEADER.size:
            rows, size, checksum = _HEADER.unpack(header)
            data = self._file.read(min(size, self._path.stat().st_size))
            if zlib.crc32(data) != checksum or len(data) != size:
                return
            yield rows, data

    def earlier(self) -> Iterator[bytes]:
        """The chunks that an earlier attempt finished. Read them all before calling `add`."""
        self._file.seek(self._start)
        return (data for _, data in self._chunks())

    def add(self, rows: int, data: bytes) -> None:
        with writing(self._path):
            self._file.write(_HEADER.pack(rows, len(data), zlib.crc32(data)) + data)
            self._file.flush()
        self.rows += rows


@contextmanager
def journal_for(output: Path, job: str) -> Iterator[Journal]:
    """Open the journal beside `output`. It is deleted once the output is complete."""
    with writing(output):
        output = real_file(output)
        path = output.with_name(f".{output.name}.resume")
        busy = f"Another process is writing {output}. Wait for it."
        lock = take_lock(path.with_suffix(".lock"), busy)
        for leftover in output.parent.glob(f".{glob.escape(output.name)}.*.partial"):
            leftover.unlink()
        digest = hashlib.sha256(job.encode()).digest()
        _take_over(path, digest)
        create_like(path, output)
        file = path.open("a+b")
        journal = Journal(path, file, digest)
    if journal.rows:
        logger.info("Resuming after row %d.", journal.rows)
    is_complete = False
    try:
        yield journal
        is_complete = True
    finally:
        with writing(output):
            file.close()
        if is_complete or not journal.rows:
            path.unlink()
        else:
            logger.warning(
                "%d rows are done. The same command resumes, with this --output or another in the "
                "same folder.",
                journal.rows,
            )
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _take_over(path: Path, digest: bytes) -> None:
    """Use what the same job left under another output's name, unless it is still running."""
    for other in sorted(path.parent.glob(".*.resume"), key=lambda other: other != path):
        with suppress(OSError):  # another user's, or locked
            with other.open("rb") as file:
                if file.read(len(digest)) != digest:
                    continue
            if other != path:
                with filelock.FileLock(other.with_suffix(".lock"), timeout=0) as lock:
                    other.replace(path)
                    Path(lock.lock_file).unlink(missing_ok=True)
            return
