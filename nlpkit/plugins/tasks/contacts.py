"""Keep a message's phone numbers and links as they were, whatever a model made of them."""

import re
import unicodedata
from collections import Counter

from rapidfuzz.distance import Levenshtein

_HOST = r"(?:[a-z0-9][a-z0-9-]{0,62}\.){1,8}"
_PATH = r"(?::[0-9]{2,5})?[/?][a-z0-9./?=&_%#~+-]*[a-z0-9/=]"
_COMMON_ENDINGS = "com|cn|net|org|gov|edu|info|cc|co|io|me|us|tv|vip|top|xyz|app"
# A disguised link, such as example.c0m, doesn't match: restoring it is the model's job.
CONTACT = re.compile(
    rf"""(?<![a-z0-9.])(?:
        https?://{_HOST}[a-z]{{2,24}}(?![a-z0-9])(?:{_PATH})?
      | (?:https?://)?{_HOST}(?:[a-z]{{1,24}}{_PATH}|(?:{_COMMON_ENDINGS})(?![a-z0-9]))
    )
    | (?<![0-9])(?:[0-9]{{3,4}}-[0-9]{{3,4}}-?[0-9]{{4}}(?![0-9])|[0-9]{{5,}})""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
# A model may drop these numbers' spaces and narrow their digits, but not change them.
_LOOSE_NUMBER = re.compile("[0-9０-９](?: ?[0-9０-９]){6,}")


def keep_contacts(source: str, output: str) -> str:
    """`output`, less the edits to `source` that changed a number or a link."""
    # Where one of several copies is missing, it could be any of them.
    missing = Counter(CONTACT.findall(source)) - Counter(CONTACT.findall(output))
    locked: set[int] = set()
    link_edges: set[int] = set()
    for contact in CONTACT.finditer(source):
        if contact[0] in missing:
            locked.update(range(*contact.span()))
            link_edges.update(contact.span() if "." in contact[0] else ())
    before, after = _plain_digits(source), _plain_digits(output)
    for number in _LOOSE_NUMBER.finditer(source):
        digits = _plain_digits(number[0])
        if after.count(digits) < before.count(digits):
            locked.update(range(*number.span()))
    if not locked:
        return output

    inserted, kept = [""] * (len(source) + 1), [*source, ""]
    for edit in Levenshtein.editops(source, output):
        at, written = edit.src_pos, edit.dest_pos
        if edit.tag != "insert":
            if at not in locked:
                kept[at] = output[written] if edit.tag == "replace" else ""
            continue
        neighbours = [source[i] for i in (at - 1, at) if i in locked]
        new = output[written]
        lengthens = new.isdigit() or (new.isascii() and new.isalpha() and at in link_edges)
        if not neighbours or (len(neighbours) == 1 and not lengthens):
            inserted[at] += new
    return "".join(added + character for added, character in zip(inserted, kept, strict=True))


def _plain_digits(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace(" ", "")
