"""Read entities that are given by their offsets, as annotation tools and datasets spell them."""

from collections.abc import Iterator
from typing import Any

from nlpkit.core.errors import NlpkitError

_STARTS = ("start", "start_offset", "start_idx", "start_pos")
_ENDS = ("end", "end_offset", "end_idx", "end_pos")
_LABELS = ("label", "labels", "type", "entity_type", "label_type", "entity_group")
_MENTIONS = ("text", "entity", "mention")


def are_offsets(cell: Any) -> bool:
    items = cell if isinstance(cell, list | tuple) else ()
    return isinstance(cell, dict) or any(isinstance(x, list | tuple | dict) for x in items)


def entities(cell: Any, text: str | None, name: str) -> Iterator[tuple[int, int, Any]]:
    """Each entity's start, the offset past its end, and its label. `name` is the column's."""
    for item in _items(cell):
        match _fields(item):
            case [int(start), int(end), labels, mention] if labels not in (None, "", []):
                if isinstance(mention, str) and mention and text is not None:
                    start, end = _located(mention, text, start, end)
                if not 0 <= start < end <= (end if text is None else len(text)):
                    raise NlpkitError(f"the span {start}:{end} is empty, or lies outside the text")
                for label in labels if isinstance(labels, list) else [labels]:
                    yield start, end, label
            case _:
                raise NlpkitError(
                    f"the {name} column takes a JSON list of spans, each with a start, an end and "
                    f"a label, not {item!r:.60}"
                )


def _items(cell: Any) -> list[Any]:
    if isinstance(cell, dict) and isinstance(cell.get("entities"), list | tuple):  # spaCy
        return list(cell["entities"])
    if isinstance(cell, dict) and all(isinstance(own, dict | None) for own in cell.values()):
        # CLUENER: label → mention → places. Parquet gives every row the keys of all the others.
        return [
            {"start": place[0], "end": place[1], "label": label, "text": mention}
            if isinstance(place, list | tuple) and len(place) == 2
            else place
            for label, mentions in cell.items()
            for mention, places in (mentions or {}).items()
            for place in (places if isinstance(places, list | tuple) else [places] * bool(places))
        ]
    return list(cell) if isinstance(cell, list | tuple) else [cell] * (cell != "")


def _fields(item: Any) -> list[Any]:
    if isinstance(item, dict):
        return [
            next((item[key] for key in keys if item.get(key) is not None), None)
            for keys in (_STARTS, _ENDS, _LABELS, _MENTIONS)
        ]
    return [*item, None] if isinstance(item, list | tuple) else []


def _located(mention: str, text: str, start: int, end: int) -> tuple[int, int]:
    """The mention shows whether the end is inclusive, and whether an emoji counted as two."""
    # Label Studio writes a line break in a mention as a backslash and an n.
    spellings = {mention.strip(), mention.replace("\\n", "\n").strip()}
    for convert in (lambda n: n, lambda n: _from_utf16(text, n)):
        for past in (end, end + 1):
            first, last = convert(start), convert(past)
            if start >= 0 and last <= len(text) and text[first:last].strip() in spellings:
                return first, last
    raise NlpkitError(
        f"the entity {mention!r:.40} is said to be at {start}:{end}, where the text has "
        f"{text[start:end]!r:.40}"
    )


def _from_utf16(text: str, units: int) -> int:
    return len(text.encode("utf-16-le", "ignore")[: 2 * units].decode("utf-16-le", "ignore"))
