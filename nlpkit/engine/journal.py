"""Keep a bulk job's finished chunks beside its output, so that the same command resumes it."""

import glob
import hashlib
import logging
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock

from nlpkit.core.errors import NlpkitError
from nlpkit.engine.files import writing

logger = logging.getLogger(__name__)

_HEADER = struct.Struct("<QQI")


class Journal:
    """A digest of the job, then for each chunk: its rows, its size, its checksum, its bytes."""

    def __init__(self, path: Path, file: BinaryIO, job: str) -> None:
        self._path, self._file = path, file
        digest = hashlib.sha256(job.encode()).digest()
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
        """Read these to their end before adding any."""
        self._file.seek(self._start)
        return (data for _, data in self._chunks())

    def add(self, rows: int, data: bytes) -> None:
        with writing(self._path):
            self._file.write(_HEADER.pack(rows, len(data), zlib.crc32(data)) + data)
            self._file.flush()
        self.rows += rows


@contextmanager
def journal_for(output: Path, job: str) -> Iterator[Journal]:
    """It is deleted once the output is complete."""
    if output.is_dir():
        raise NlpkitError(f"{output} is a folder. Give --output a file's name.")
    path = output.with_name(f".{output.name}.resume")
    lock = filelock.FileLock(output.with_name(f".{output.name}.lock"))
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise NlpkitError(f"Another process is writing {output}. Wait for it.") from error
        for leftover in output.parent.glob(f".{glob.escape(output.name)}.*.partial"):
            leftover.unlink()
        file = path.open("a+b")
        journal = Journal(path, file, job)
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
            logger.warning("%d rows are done, and the same command resumes.", journal.rows)
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
