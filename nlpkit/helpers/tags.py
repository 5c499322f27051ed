"""Tags such as B-PER, and the spans that a sequence of them marks."""

import re
from collections.abc import Sequence

TAG = re.compile(r"O|(?P<part>[BIMESLU])(?:[-_](?P<label>\S+))?|(?P<kind>\w+)-(?P<end>[BIMES])")
"""The part of a span comes before its label, as in B-LOC, or after it, as in LAC's LOC-B."""


def groups(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """(first, past the last, label) for each span, in BIO, BMES, BIOES or BILOU.

    A tag that continues nothing begins a span.
    """
    found: list[tuple[int, int, str]] = []
    open_label = None
    for n, tag in enumerate(tags):
        part, label = "I", tag
        if match := TAG.fullmatch(tag):
            part = match["part"] or match["end"] or "O"
            label = match["label"] or match["kind"] or "span"
        if part in "IMEL" and label == open_label:
            found[-1] = (found[-1][0], n + 1, label)
        elif part != "O":
            found.append((n, n + 1, label))
        open_label = label if part in "BIM" else None
    return found
