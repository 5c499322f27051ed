"""Facts about text that several kinds of plugin need."""

import re

IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af]")

TOKEN_SEPARATOR = "\x02"
"""Some published datasets put this character between a text's tokens."""

_TRUTHS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "similar", "是", "相似"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "dissimilar", "否", "不相似"), False),
}


def truth(label: object) -> bool | None:
    """What a yes-or-no label says, or None for any other label."""
    return _TRUTHS.get(str(label).strip().lower())


def lowered(text: str) -> str:
    """In lower case, with every character still in its place."""
    lower = text.lower()
    return lower if len(lower) == len(text) else "".join(c.lower()[0] for c in text)
