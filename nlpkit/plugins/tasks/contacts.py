"""Keep a message's phone numbers and links as they were, whatever a model made of them."""

import re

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


def keep_contacts(source: str, output: str) -> str:
    """`output`, less the edits to `source` that changed a number or a link."""
    intact = CONTACT.findall(output)
    locked: set[int] = set()
    for contact in CONTACT.finditer(source):
        if contact[0] in intact:
            intact.remove(contact[0])
        else:
            locked.update(range(*contact.span()))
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
        lengthens_number = output[written].isdigit() and any(map(str.isdigit, neighbours))
        if len(neighbours) < 2 and not lengthens_number:
            inserted[at] += output[written]
    return "".join(before + character for before, character in zip(inserted, kept, strict=True))
