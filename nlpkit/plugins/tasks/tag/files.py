"""Files with one token a line, as CoNLL's have, and files that mark entities in other ways."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice, pairwise

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import Row
from nlpkit.helpers.labels import TAG
from nlpkit.helpers.text import IDEOGRAPH, TOKEN_SEPARATOR

_SAMPLE_LINES = 500
_MOST = 0.6
_TOKEN_NAMES = {"token", "tokens", "word", "words", "char", "form", "text", "字", "词"}
_TAG_NAMES = {"tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "标签"}
_POSITIONED = re.compile(r"(.)\d\d?")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')
_HOW = "Convert it to a tag for each token, such as O or B-LOC, or to entities by offsets."
# A pattern that a format's lines match, and what the format is.
_OTHER_FORMATS = {
    r"(\S+/[A-Za-z]+(\][a-z]+)?\s+){3,}": "has word/tag pairs, as the People's Daily corpus does",
}


@dataclass(frozen=True)
class _Layout:
    width: int
    token: int
    tag: int
    has_header: bool
    sentence: list[int]
    """Columns that name a line's sentence, where no blank line ends one."""
    has_positions: bool
    """Whether each character is followed by its position in its word, as in Weibo NER's 北0 京1."""

    def read(self, line: str, fields: list[str]) -> tuple[str, str]:
        """A line's token and tag. A line that has no tag gives text that `check` will refuse."""
        extra = len(fields) - self.width
        if extra == -1 and (self.width == 2 or re.search(r"^\s|\s\s\S", line)):
            # A space as a token leaves no field.
            fields, extra = [*fields[: self.token], "", *fields[self.token :]], 0
        if extra < 0:
            return " ", "".join(f"[{field}]" for field in fields)
        # A token with spaces in it makes several.
        token = " ".join(fields[self.token : self.token + extra + 1]).strip()
        if self.has_positions and (match := _POSITIONED.fullmatch(token)):
            token = match[1]
        return token or " ", fields[self.tag + extra * (self.tag > self.token)] or "[]"


def token_a_line(lines: Iterable[str], columns: Sequence[str] = ()) -> dict[int, Row] | None:
    """Sentences by their first line's number, or None if the file is not of this kind."""
    lines = iter(lines)
    sample = list(islice(lines, _SAMPLE_LINES))
    if any(TOKEN_SEPARATOR in line for line in sample) or _JSON.match("".join(sample[:5])):
        return None
    if not (layout := _layout(list(map(_fields, sample)), columns)):
        _refuse_other_formats(sample)
        return _numbered(chain(sample, lines)) if _are_numbered(sample) else None
    sentences: dict[int, list[tuple[str, str]]] = {}
    first_line, name = None, list[str]()
    for n, line in enumerate(chain(sample, lines), 1):
        fields = _fields(line)
        if not fields or "-DOCSTART-" in fields:
            first_line = None
        elif not ((n == 1 and layout.has_header) or _is_comment(fields)):
            own = [field for i, field in enumerate(fields) if i in layout.sentence]
            if any(own) and own != name:
                first_line, name = None, own
            first_line = first_line or n
            sentences.setdefault(first_line, []).append(layout.read(line, fields))
    return {n: tuple(zip(*pairs, strict=True)) for n, pairs in sentences.items()}


def _layout(sample: list[list[str]], columns: Sequence[str]) -> _Layout | None:
    filled = [fields for fields in sample if fields and not _is_comment(fields)]
    tagged = [fields for fields in filled if _has_tag(fields[1:])]
    if not tagged:
        return None
    # Lines that hold whole sentences vary in their number of tags, and have no gaps between.
    [(width, count)] = Counter(map(len, tagged)).most_common(1)
    values = list(zip(*(fields for fields in tagged if len(fields) == width), strict=True))
    tags = [n for n in range(1, width) if _mostly(map(TAG.fullmatch, values[n]))]
    has_gaps = not all(sample[:-1])
    if count < _MOST * len(filled) or not tags:
        return None
    names = [] if _has_tag(sample[0]) else [field.lower() for field in sample[0]]
    others = [n for n in range(width) if n not in tags]
    words = [n for n in others if not all(value.isdigit() or not value for value in values[n])]
    token = (_named(others, names, _TOKEN_NAMES) or words or others[-1:])[0]

    def sentence_columns(token: int) -> list[int]:
        return [] if has_gaps else [n for n in range(token) if _runs_in_blocks(values[n])]

    if len(tags) > 1 and not (has_gaps or sentence_columns(token)):
        return None
    if columns:
        token, tag = _chosen(columns, names, tags, width)
    else:
        tag = _only_tags(_named(tags, names, _TAG_NAMES) or tags, values, token)
    # A first line such as "北 LOC" is a mistake to report, and no header.
    is_bad = not _named(range(width), names, _TOKEN_NAMES | _TAG_NAMES) and any(
        re.fullmatch("[0o]|[A-Z]+", field) for field in sample[0][tag : tag + 1]
    )
    is_chinese = bool(IDEOGRAPH.search("".join(values[token])))
    has_positions = is_chinese and _mostly(map(_POSITIONED.fullmatch, values[token]), 0.95)
    has_header = bool(names) and not is_bad
    return _Layout(width, token, tag, has_header, sentence_columns(token), has_positions)


def _chosen(columns: Sequence[str], names: list[str], tags: list[int], width: int) -> list[int]:
    places = {str(n + 1): n for n in range(width)} | {name: n for n, name in enumerate(names)}
    found = [places.get(column, -1) for column in columns]
    if len(found) != 2 or min(found) < 0 or found[1] not in tags or found[0] == found[1]:
        raise NlpkitError(
            f"The file has a token a line, in {width} columns, with tags in column "
            f"{' and '.join(str(n + 1) for n in tags)}. --columns takes the tokens' column, "
            f"then the tags', not {','.join(columns)}."
        )
    return found


def _only_tags(tags: list[int], values: list[tuple[str, ...]], token: int) -> int:
    # CoNLL-2003 has a column of phrases, such as B-NP, before its entities.
    tags = [n for n in tags if n == tags[-1] or "B-NP" not in values[n]]
    if len(tags) > 1:
        options = " or ".join(f"--columns {token + 1},{n + 1}" for n in tags)
        raise NlpkitError(f"The file has {len(tags)} columns of tags. Choose one: {options}.")
    return tags[0]


def _named(places: Iterable[int], names: list[str], wanted: set[str]) -> list[int]:
    return [n for n in places if wanted.intersection(names[n : n + 1])]


def _runs_in_blocks(values: Sequence[str]) -> bool:
    """A sentence's name is repeated on each of its lines, or left empty after the first."""
    return any(after in (before, "") for before, after in pairwise(values))


def _mostly(results: Iterable[object], share: float = _MOST) -> bool:
    truths = list(map(bool, results))
    return bool(truths) and sum(truths) >= share * len(truths)


def _has_tag(fields: Sequence[str]) -> bool:
    return any(map(TAG.fullmatch, fields))


def _is_comment(fields: list[str]) -> bool:
    """A # may also be a token. A comment's own words may look like tags, as I does."""
    return fields[0].startswith("#") and not any(
        TAG.fullmatch(field) and (field == fields[-1] or len(field) > 1) for field in fields[1:]
    )


def _fields(line: str) -> list[str]:
    """The line split at tabs, spaces or commas, whichever sets a tag apart."""
    line = line.rstrip("\r\n")
    if not line.strip().strip(","):
        return []
    by_tab, by_space = [field.strip() for field in line.rstrip().split("\t")], line.split()
    if len(by_tab) > 1 and _has_tag(by_tab):
        return by_tab
    if _has_tag(by_space[1:][-1:]) or "," not in line or len(line) > csv.field_size_limit():
        return by_space
    if line.startswith(",,") and TAG.fullmatch(line[2:]):  # a comma that isn't quoted
        return [",", line[2:]]
    by_comma = [field.strip() for field in next(csv.reader([line.replace("\r", " ").rstrip(",")]))]
    return by_space if _has_tag(by_space[1:]) and not _has_tag(by_comma) else by_comma


def _refuse_other_formats(sample: list[str]) -> None:
    lines = [line[:1000].strip() + " " for line in sample if line.strip()]
    for pattern, description in _OTHER_FORMATS.items():
        found = [re.fullmatch(pattern, line) for line in lines]
        if _mostly(found, 0.3) and not any(re.search(r'"O"|\sO\s', line) for line in lines):
            raise NlpkitError(f"The file {description}. {_HOW}")


def _are_numbered(sample: list[str]) -> bool:
    filled = [line for line in sample if line.strip()]
    has_gaps = not all(line.strip() for line in sample[:-1])
    return has_gaps and _mostly(re.fullmatch(r"\S+\s+\d+\s*", line) for line in filled)


def _numbered(lines: Iterable[str]) -> dict[int, Row]:
    """Sentences whose lines have a token and the number of its tag."""
    sentences: dict[int, Row] = {}
    for is_filled, own in groupby(enumerate(lines, 1), lambda pair: bool(pair[1].strip())):
        if is_filled:
            fields = {n: line.split() for n, line in own}
            pairs = ((" ".join(tokens) or " ", tag) for *tokens, tag in fields.values())
            sentences[min(fields)] = tuple(zip(*pairs, strict=True))
    return sentences
