"""Keep a message's numbers, links and Latin words whole and apart, whatever a model wrote.

A rewriting is given as `parts`: for each character of the source, the text that replaces it.
"""

import re
import unicodedata
from collections.abc import Iterator

from nlpkit.helpers.text import IDEOGRAPH

_FLAGS = re.IGNORECASE | re.VERBOSE | re.ASCII
_HOST = r"(?:[a-z0-9][a-z0-9-]{0,62}\.){1,8}"
_PATH = r"(?::[0-9]{2,5})?[/?][a-z0-9./?=&_%#~+-]*[a-z0-9/=]"
_COMMON_ENDINGS = "com|cn|net|org|gov|edu|info|cc|co|io|me|us|tv|vip|top|xyz|app"
_LINK = re.compile(
    rf"""(?<![a-z0-9])(?:
        https?://{_HOST}[a-z]{{2,24}}(?![a-z0-9])(?:{_PATH})?
      | (?:https?://)?{_HOST}(?:[a-z]{{1,24}}{_PATH}|(?:{_COMMON_ENDINGS})(?![a-z0-9]))
    )""",
    _FLAGS,
)
CONTACT = re.compile(
    rf"{_LINK.pattern} | (?<![0-9])(?:[0-9]{{3,4}}-[0-9]{{3,4}}-?[0-9]{{4}}(?![0-9])|[0-9]{{5,}})",
    _FLAGS,
)
# These endings are not words, so they make a link of whatever comes before them.
_DISGUISED_ENDING = re.compile(
    r"""(?<=[a-z0-9])[.。点點](?:c[o0]m?|cn|cc|net|[o0]rg|t0p|g0v|inf0|vip|xyz)(?![a-z0-9])
    | (?<=www)[。点點](?=[a-z0-9])""",
    _FLAGS,
)
_SPELLED_DOT = re.compile("(?<=[A-Za-z0-9 ])[点點](?= *[A-Za-z])")
_DOT_IN_A_LINK = re.compile(r"(?<=www)\.|\.(?:com|cn|net|org)(?![A-Za-z0-9])")
_JOINING_MARKS = re.compile(r"(?:[./?=&_%#~+@*-]|://)*")
# Letters and digits, with the marks that can join them into one link, address or number.
_TERM = re.compile(rf"[./-]?[A-Za-z0-9](?:{_JOINING_MARKS.pattern}[A-Za-z0-9])*/?")
# A mobile number in its usual groups, or a number with the same mark after every digit.
_SPREAD_NUMBER = re.compile(
    r"(?<!\d)(?:1\d\d[ *~_·]?\d{4}[ *~_·]?\d{4}|\d([ *~_·?丶|])(?:\d\1)+\d)(?!\d)"
)
# These are part of a number: an exponent, a sign, a currency, a percent sign, a point or a dash.
_SIGN = re.compile(
    r"""(?<=[A-Za-z0-9])[²³](?![A-Za-z0-9⁰¹²³⁴-⁹]) | (?<![A-Za-z0-9])[-$¥€£](?=\d)
    | (?<=\d)(?:%|[-.](?=\d))""",
    re.VERBOSE,
)
# These may stand for letters, as in fr33.
_DIGITS_IN_A_WORD = re.compile(r"(?<=[A-Za-z])\d\d?(?!\d)")
_LOOK_ALIKES = dict.fromkeys("oOοΟоОθｏＯ", "0") | dict.fromkeys("lI", "1")
_INVENTION = re.compile(rf"\d | {_LINK.pattern}", _FLAGS)
_OTHER_SCRIPT = re.compile(rf"(?!{IDEOGRAPH.pattern})[^\W\x00-\x7f]")
_LONG_NUMBER, _PHONE_NUMBER = 5, 11


def keep_contacts(source: str, parts: list[str]) -> list[str]:
    """`parts`, less each edit that changes, joins or invents a number, link or Latin word."""
    parts = list(parts)
    for number in re.finditer("[0-9]+", _folded(source)):
        own = slice(*number.span())
        # A model that rewrites some of a number's odd digits has often misread the others.
        if any(
            new.isdigit() and new != old for old, new in zip(source[own], parts[own], strict=True)
        ):
            parts[own] = map(_value, source[own])
    # Undoing one edit can leave another beside a letter or digit, so look again.
    while harmful := {n for n in _harmful(source, parts) if parts[n] != source[n]}:
        for n in harmful:
            parts[n] = source[n]
    return parts


def _harmful(source: str, parts: list[str]) -> list[int]:
    if changed := list(_changed_characters(source, parts)):
        return changed
    output = _Output(parts)
    return (
        list(_joins(source, output))
        or list(_grown_numbers(source, output))
        or list(_grown_links(source, output))
    )


class _Output:
    """The rewritten text, and the source's character that each of its own came from."""

    def __init__(self, parts: list[str]) -> None:
        self.parts, self.text = parts, "".join(parts)
        self.origins = [n for n, part in enumerate(parts) for _ in part]
        self.folded = _folded(self.text)

    def places(self, match: re.Match[str]) -> range:
        return range(self.origins[match.start()], self.origins[match.end() - 1] + 1)


def _folded(text: str) -> str:
    """The text with any script's digits as ASCII, and any alphabet's letters as "a"."""

    def fold(match: re.Match[str]) -> str:
        return "a" if match[0].isalpha() else _value(match[0])[:1] or match[0]

    return _OTHER_SCRIPT.sub(fold, text)


def _covered(pattern: re.Pattern[str], text: str) -> set[int]:
    return {n for match in pattern.finditer(text) for n in range(*match.span())}


def _value(character: str) -> str:
    """In ASCII digits, the whole number that a character such as ⑧ or 捌 means, if any."""
    value = unicodedata.numeric(character, -1)
    return str(int(value)) if 0 <= value < 100 and value % 1 == 0 else ""


def _with_plain_endings(text: str) -> str:
    """The text, of the same length, with example。c0m as example.com."""
    return _DISGUISED_ENDING.sub(lambda m: "." + m[0][1:].lower().replace("0", "o"), text)


def _changed_characters(source: str, parts: list[str]) -> Iterator[int]:
    plain = _with_plain_endings(source)
    fixed = _covered(_LINK, plain) | _covered(_SIGN, source)
    in_words, dots = _covered(_DIGITS_IN_A_WORD, source), _covered(_SPELLED_DOT, source)
    for n, (old, new) in enumerate(zip(source, parts, strict=True)):
        if new == old:
            continue
        if n in fixed:
            is_allowed = new == plain[n]
        elif unicodedata.category(old) in ("Nd", "No"):
            is_allowed = new == (_value(old) or old) or (n in in_words and new.islower())
        elif len(new) == 1 and old.isnumeric() and new.isnumeric() and not new.isdigit():
            is_allowed = unicodedata.numeric(old) == unicodedata.numeric(new)  # 壹 may become 一
        elif old.isalpha() and new and not new.isalnum():
            is_allowed = n in dots
        else:
            value = _LOOK_ALIKES.get(old) or _value(old)
            is_allowed = not _INVENTION.search(_folded(new)) or (new == value and len(new) == 1)
        if not is_allowed:
            yield n


def _joins(source: str, output: _Output) -> Iterator[int]:
    """Edits to what separates two words or numbers that would let them run together."""
    spread = _covered(_SPREAD_NUMBER, _folded(source))
    for gap in re.finditer(r"(?<=[A-Za-z0-9])[\W_]*(?=[A-Za-z0-9])", output.folded):
        places = range(output.origins[gap.start() - 1] + 1, output.origins[gap.end()])
        old = "".join(source[n] for n in places if unicodedata.category(source[n]) != "Cf")
        new = gap[0]
        if new in (old, unicodedata.normalize("NFKC", old)) or spread.issuperset(places):
            continue
        if new == "." and _DOT_IN_A_LINK.match(output.text, gap.start()):
            continue
        if _JOINING_MARKS.fullmatch(new) or (re.search(r"\s", old) and not re.search(r"\s", new)):
            dropped = [n for n in places if not output.parts[n]]
            spaces = [n for n in dropped if source[n].isspace()]
            # The least that keeps them apart, but a sign between two numbers may be arithmetic.
            in_sum = (output.folded[gap.start() - 1] + output.folded[gap.end()]).isdigit()
            yield from (dropped if in_sum else spaces or dropped) or places


def _grown_numbers(source: str, output: _Output) -> Iterator[int]:
    """Edits that add a digit to a whole phone number, or make a number of ordinary words."""
    for number in re.finditer("[0-9]+", output.text):
        places = output.places(number)
        old = source[places.start : places.stop]
        if re.search(f"[0-9]{{{_PHONE_NUMBER}}}", old) or (
            len(number[0]) < _LONG_NUMBER
            and (IDEOGRAPH.search(old) or not re.search(r"\d", _folded(old)))
        ):
            yield from places


def _grown_links(source: str, output: _Output) -> Iterator[int]:
    plain = _with_plain_endings(source)
    written = {output.places(m): m[0] for m in _TERM.finditer(_with_plain_endings(output.text))}
    for term in _TERM.finditer(plain):
        own = range(*term.span())
        if _LINK.search(term[0]) and written.get(own) != term[0]:
            yield from own
            for places in written:
                if places.start < own.stop and own.start < places.stop:
                    yield from places
