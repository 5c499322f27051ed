"""Choose the data files within a folder, and match files of sources with files of targets."""

import re
from collections.abc import Sequence
from pathlib import Path

_DATA_FILE = re.compile(
    r"\.(txt|md|csv|tsv|jsonl?|ndjson|xlsx|parquet|bio|bmes|conll)(\.gz)?$", re.IGNORECASE
)
_LINES_FILE = re.compile(r"(^|/)[^./]+$|\.(txt|src|source|tgt|trg|target)(\.gz)?$", re.IGNORECASE)
# Hidden files, and the locks that Excel leaves beside an open workbook.
_HIDDEN = re.compile(r"(^|/)(\.|~\$)")
_ABOUT_THE_DATA = re.compile(
    r"((?i:readme|licen[cs]e)|(?i:readme)[._-][\w-]+|LICEN[CS]E[._-].+|COPYING|NOTICE|CHANGELOG)"
    r"\.(?i:txt|md)"
)
# The last such word in a path says which side a file holds.
_SOURCE = re.compile(r"^(.*)(?<![a-z])(?:src|source|input)s?(?![a-z])", re.IGNORECASE)
_TARGET = re.compile(r"^(.*)(?<![a-z])(?:tgt|trg|target|output)s?(?![a-z])", re.IGNORECASE)


def folder_parts(folder: Path, pairs: bool) -> tuple[list[tuple[str, ...]], list[str]]:
    """The files to read and those left out, by their paths within the folder.

    Each part is one file or, with `pairs`, a file of sources and its file of targets.
    """
    names = [
        file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if file.is_file()
    ]
    names = [name for name in names if not _HIDDEN.search(name)]
    targets = _parallel(names) if pairs else {}
    taken = set(targets.values())
    parts: list[tuple[str, ...]] = [
        (name, targets[name]) if name in targets else (name,)
        for name in names
        if name in targets or (name not in taken and _is_data(name))
    ]
    read = {name for part in parts for name in part}
    return parts, [name for name in names if name not in read]


def _is_data(name: str) -> bool:
    return bool(_DATA_FILE.search(name)) and not _ABOUT_THE_DATA.fullmatch(Path(name).name)


def _parallel(names: Sequence[str]) -> dict[str, str]:
    """The target file of each source file, such as train.tgt for train.src."""
    lines = [name for name in names if _LINES_FILE.search(name)]
    targets = {_TARGET.sub(r"\1*", name): name for name in lines if _TARGET.search(name)}
    sources = {name: _SOURCE.sub(r"\1*", name) for name in lines if _SOURCE.search(name)}
    return {name: targets[shape] for name, shape in sources.items() if shape in targets}
