"""Keep only those of a model's edits that can be the undoing of a disguise.

A message's words change only if some edit shows that the message is disguised. In any other
message, only its punctuation, its blanks and the form of its digits may change.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from nlpkit.core.task import Row
from nlpkit.helpers.text import IDEOGRAPH
from nlpkit.plugins.tasks.contacts import CONTACT, keep_contacts
from nlpkit.plugins.tasks.message_edits import is_blank, rewritten
from nlpkit.plugins.tokenizers.segmenter import cohesion

# A Latin word is edited as a whole, and any other character alone.
_UNIT = re.compile(r"[A-Za-z]+|.", re.DOTALL)
# Words form by chance across these marks, so dropping one is no evidence of a disguise.
_SENTENCE_MARKS = frozenset("，。！？：；、,!:;“”‘’（）()《》【】…—\n")
_CONTEXT = 4
# Changes in cohesion: above the first an edit forms a word, and below the second it breaks one.
_FORMS_A_WORD, _BREAKS_A_WORD = 4.0, -2.0


class _Edit(NamedTuple):
    unit: re.Match[str]
    new: str

    @property
    def old(self) -> str:
        return self.unit[0]

    @property
    def contexts(self) -> list[str]:
        """The unit with each of its neighbours, as 就<宋 and 宋>0. Every digit counts as 0."""
        text, (start, end) = self.unit.string, self.unit.span()
        sides = text[max(0, start - 1) : start], text[end : end + 1]
        before, after = ("0" if side.isdigit() else side.strip() for side in sides)
        return [f"{before}<{self.old}", f"{self.old}>{after}"]


def _edits(source: str, parts: list[str]) -> list[_Edit]:
    return [_Edit(u, "".join(parts[u.start() : u.end()])) for u in _UNIT.finditer(source)]


def learn_disguises(pairs: Sequence[Row]) -> dict[str, str]:
    """Facts for a `Restorer`, each a list with spaces between its items.

    `replacements` are written 宋=送, `contexts` are those in which the pairs mostly replace a unit,
    and `noise` is the characters that they often drop.
    """
    replacements = set()
    seen, dropped, replaced = Counter[str](), Counter[str](), Counter[str]()
    for source, target in pairs:
        for edit in _edits(source, rewritten(source, target, {})):
            old, new = edit.old, "".join(edit.new.split())
            if is_blank(old[0]):
                continue
            seen[old] += 1
            dropped[old] += not new
            if new not in (old, ""):
                replacements.add(f"{old}={new}")
            for context in edit.contexts:
                replaced[context] += 1 if new != old and new.isalnum() else -1
    noise = [old for old in seen if _is_noise(old, dropped[old], seen[old])]
    found = {"replacements": replacements, "contexts": +replaced, "noise": noise}
    return {key: " ".join(sorted(items)) for key, items in found.items()}


def _is_noise(unit: str, dropped: int, seen: int) -> bool:
    """A letter needs more evidence than a mark, as the pairs drop some by mistake."""
    if unit.isalnum():
        return not unit.isascii() and dropped > max(1, seen / 2)
    return dropped > seen / 4


class Restorer:
    def __init__(self, facts: dict[str, str] | None) -> None:
        """Without `facts` from `learn_disguises`, any Chinese character may stand for any other."""
        self._has_facts = facts is not None
        facts = facts or learn_disguises([])
        self._contexts, self._noise = set(facts["contexts"].split()), set(facts["noise"].split())
        self._plain: dict[str, set[str]] = {}
        for replacement in facts["replacements"].split():
            equals = replacement.index("=", 1)
            self._plain.setdefault(replacement[:equals], set()).add(replacement[equals + 1 :])

    def __call__(self, source: str, output: str) -> str:
        parts = rewritten(source, output, self._plain)
        for edit in _edits(source, parts):
            if not (edit.new == edit.old or self._is_possible(edit.old, edit.new)):
                parts[slice(*edit.unit.span())] = edit.old
        parts = keep_contacts(source, parts)
        is_disguised = not {*CONTACT.findall("".join(parts))} <= {*CONTACT.findall(source)}
        for is_changed, group in groupby(_edits(source, parts), lambda e: e.new != e.old):
            if is_changed:
                is_evidence, doubtful = self._judge(list(group))
                is_disguised |= is_evidence
                for edit in doubtful:
                    parts[slice(*edit.unit.span())] = edit.old
        if not is_disguised:
            parts = [p if self._tidies(c, p) else c for c, p in zip(source, parts, strict=True)]
        return "".join(keep_contacts(source, parts))

    def _judge(self, run: list[_Edit]) -> tuple[bool, list[_Edit]]:
        """Whether these adjacent edits show a disguise, and those of them to undo in any case.

        They show one by forming a word from characters that resemble its own, or by being familiar.
        """
        if all(edit.old in _SENTENCE_MARKS and not edit.new.isalnum() for edit in run):
            return False, []
        source, start, end = run[0].unit.string, run[0].unit.start(), run[-1].unit.end()
        before, after = source[max(0, start - _CONTEXT) : start], source[end : end + _CONTEXT]
        old, new = source[start:end], "".join(edit.new for edit in run)
        if new.isdigit() and len(new) > 2:
            return True, []
        gain = cohesion(f"{before}{new}{after} ") - cohesion(f"{before}{old}{after} ")
        written = [edit for edit in run if edit.new.isalnum()]
        unlike = [edit for edit in written if not self._resembles(edit.old, edit.new)]
        if gain > _FORMS_A_WORD and not unlike and any(map(_can_show_disguise, run)):
            return True, []
        is_familiar, breaks_word = any(map(self._is_familiar, written)), gain < _BREAKS_A_WORD
        if breaks_word and not is_familiar:
            return False, written
        return is_familiar and not breaks_word, [] if gain > _FORMS_A_WORD else unlike

    def _is_possible(self, old: str, new: str) -> bool:
        if not new:
            return not old.isalnum() or old in self._noise
        return _are_ideographs(old, new) or self._resembles(old, new)

    def _resembles(self, old: str, new: str) -> bool:
        if new in self._plain.get(old, ()) or new == unicodedata.normalize("NFKC", old):
            return True
        if new.isdigit() or old + new in ("0o", "。.", "点.", "點."):
            return True  # keep_contacts knows where these are parts of a number or a link
        if not self._has_facts:
            return _are_ideographs(old, new) or _is_mark(old + new)
        return _are_ideographs(old, new) and bool(_sounds(old) & _sounds(new))

    def _is_familiar(self, edit: _Edit) -> bool:
        """Whether the pairs made this edit in the same context, or anywhere to a rare character."""
        if not self._has_facts:
            return _are_ideographs(edit.old, edit.new)
        if not (_can_show_disguise(edit) and edit.new in self._plain.get(edit.old, ())):
            return False
        is_rare = not edit.old.encode("gb2312", "ignore")
        return is_rare or not self._contexts.isdisjoint(edit.contexts)

    def _tidies(self, old: str, new: str) -> bool:
        if not new:
            return is_blank(old) or (_is_mark(old) and (old in self._noise or not self._has_facts))
        return new.isdigit() if old.isdigit() else _is_mark(old) and _is_mark(new)


def _are_ideographs(old: str, new: str) -> bool:
    """Those beyond U+FFFF are left out: they are in names, and no model knows them well."""
    return all(IDEOGRAPH.fullmatch(text) and text <= "\uffff" for text in (old, new))


def _is_mark(text: str) -> bool:
    """Punctuation or a sign, but no emoji or other picture."""
    kinds = map(unicodedata.category, text)
    return all(kind[0] == "P" or kind in ("Sm", "Sc") for kind in kinds) or text in "^`"


def _can_show_disguise(edit: _Edit) -> bool:
    """An emoji may spell a word by chance, as in 七点👌, which reads 七点赞."""
    is_emoji = unicodedata.category(edit.old[0]) == "So" and not unicodedata.decomposition(edit.old)
    return not is_emoji and edit.old not in _SENTENCE_MARKS


@cache
def _sounds(character: str) -> frozenset[str]:
    from pypinyin import Style, pinyin  # slow to import

    return frozenset(pinyin(character, Style.NORMAL, heteronym=True)[0])
