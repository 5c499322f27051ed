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
from nlpkit.plugins.tasks.sms.contacts import CONTACT, keep_contacts
from nlpkit.plugins.tasks.sms.edits import is_blank, rewritten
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
    def changes_words(self) -> bool:
        return self.new != self.old and any(map(str.isalnum, self.new or self.old))

    @property
    def neighbours(self) -> list[str]:
        """Any digit counts as 0, and a blank as nothing."""
        text, (start, end) = self.unit.string, self.unit.span()
        sides = text[max(0, start - 1) : start], text[end : end + 1]
        return ["0" if side.isdigit() else side.strip() for side in sides]

    @property
    def contexts(self) -> list[str]:
        """The unit with each of its neighbours, as 就<宋 and 宋>0."""
        before, after = self.neighbours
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
            if new != old and (new or IDEOGRAPH.match(old)):
                replacements.add(f"{old}={new}")
            for context in edit.contexts:
                replaced[context] += 1 if edit.changes_words else -1
    noise = [old for old in seen if _is_noise(old, dropped[old], seen[old])]
    found = {"replacements": replacements, "contexts": +replaced, "noise": noise}
    return {key: " ".join(sorted(items)) for key, items in found.items()}


def _is_noise(unit: str, dropped: int, seen: int) -> bool:
    """A letter needs more evidence than a mark, as the pairs drop some by mistake."""
    if unit.isalnum():
        return not unit.isascii() and dropped > max(1, seen / 2)
    return dropped > seen / 4


class Restorer:
    def __init__(self, facts: dict[str, str]) -> None:
        """`facts` come from `learn_disguises`."""
        self._contexts, self._noise = set(facts["contexts"].split()), set(facts["noise"].split())
        self._plain: dict[str, set[str]] = {}
        for replacement in facts["replacements"].split():
            equals = replacement.index("=", 1)
            self._plain.setdefault(replacement[:equals], set()).add(replacement[equals + 1 :])

    def __call__(self, source: str, output: str) -> str:
        parts = rewritten(source, output, self._plain)
        for edit in _edits(source, parts):
            if edit.new != edit.old and not self._is_possible(edit):
                # The model may have written the right character with others beside it.
                written = edit.new if len(edit.old) == 1 and edit.old not in edit.new else ""
                alike = (new for new in written if self._resembles(_Edit(edit.unit, new)))
                parts[slice(*edit.unit.span())] = next(alike, edit.old)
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
        written = [edit for edit in run if edit.changes_words]
        if not written and _SENTENCE_MARKS.issuperset(edit.old for edit in run):
            return False, []
        source, start, end = run[0].unit.string, run[0].unit.start(), run[-1].unit.end()
        before, after = source[max(0, start - _CONTEXT) : start], source[end : end + _CONTEXT]
        old, new = source[start:end], "".join(edit.new for edit in run)
        if new.isdigit() and len(new) > 2:
            return True, []
        gain = cohesion(f"{before}{new}{after} ") - cohesion(f"{before}{old}{after} ")
        unlike = [edit for edit in written if not self._resembles(edit)]
        if gain > _FORMS_A_WORD:
            is_repair = not unlike and any(map(_can_show_disguise, run))
            return is_repair or any(map(self._is_familiar, written)), []
        # An edit that breaks a word needs more evidence.
        is_sure = self._is_taught if gain < _BREAKS_A_WORD else self._is_familiar
        if any(map(is_sure, written)):
            return True, unlike
        is_harmful = gain < _BREAKS_A_WORD and not any(map(self._is_familiar, written))
        return False, written if is_harmful else unlike

    def _is_possible(self, edit: _Edit) -> bool:
        is_dropped_symbol = not edit.new and not edit.old.isalnum()
        return is_dropped_symbol or _are_ideographs(edit) or self._resembles(edit)

    def _resembles(self, edit: _Edit) -> bool:
        old, new = edit.old, edit.new
        if not new or old in new:  # dropping or adding a letter
            return self._is_taught(edit) or (not new and old in self._noise)
        if new in self._plain.get(old, ()) or new == unicodedata.normalize("NFKC", old):
            return True
        if new.isdigit() or old + new in ("0o", "。.", "点.", "點."):
            return True  # keep_contacts knows where these are parts of a number or a link
        return _are_ideographs(edit) and bool(_sounds(old) & _sounds(new))

    def _is_known(self, edit: _Edit) -> bool:
        return _can_show_disguise(edit) and edit.new in self._plain.get(edit.old, ())

    def _is_taught(self, edit: _Edit) -> bool:
        """Whether the pairs made this edit, and mostly change the unit between these neighbours."""
        # An emoji counts too, if it stands inside a phrase and not at its end.
        is_inside = _is_emoji(edit.old[0]) and all(map(str.isalnum, edit.neighbours))
        is_known = self._is_known(edit) or (is_inside and edit.new in self._plain.get(edit.old, ()))
        return is_known and self._contexts.issuperset(edit.contexts)

    def _is_familiar(self, edit: _Edit) -> bool:
        """As `_is_taught`, but one letter or digit beside it will do, or its being rare."""
        is_rare = not edit.old.encode("gb2312", "ignore")
        sides = zip(edit.neighbours, edit.contexts, strict=True)
        is_usual = any(side.isalnum() and context in self._contexts for side, context in sides)
        return self._is_taught(edit) or (self._is_known(edit) and (is_rare or is_usual))

    def _tidies(self, old: str, new: str) -> bool:
        if not new:
            return is_blank(old) or (_is_mark(old) and old in self._noise)
        return new.isdigit() if old.isdigit() else _is_mark(old + new)


def _are_ideographs(edit: _Edit) -> bool:
    """Those beyond U+FFFF are left out: they are in names, and no model knows them well."""
    return all(IDEOGRAPH.fullmatch(text) and text <= "\uffff" for text in (edit.old, edit.new))


def _is_mark(text: str) -> bool:
    """Punctuation or a sign, but no emoji or other picture."""
    kinds = map(unicodedata.category, text)
    return all(kind[0] == "P" or kind in ("Sm", "Sc") for kind in kinds)


def _can_show_disguise(edit: _Edit) -> bool:
    """An emoji may spell a word by chance, as in 七点👌, which reads 七点赞."""
    return not _is_emoji(edit.old[0]) and edit.old not in _SENTENCE_MARKS


def _is_emoji(character: str) -> bool:
    return unicodedata.category(character) == "So" and not unicodedata.decomposition(character)


@cache
def _sounds(character: str) -> frozenset[str]:
    from pypinyin import Style, pinyin  # slow to import

    return frozenset(pinyin(character, Style.NORMAL, heteronym=True)[0])
