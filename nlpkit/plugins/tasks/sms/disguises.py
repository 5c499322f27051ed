"""Disguise clean text as spammers do, to make synthetic training pairs."""

import random
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache

from rapidfuzz.distance import Levenshtein

from nlpkit.core.task import Row
from nlpkit.helpers.text import IDEOGRAPH
from nlpkit.plugins.tasks.sms.contacts import CONTACT

_LOOK_ALIKES = (
    "己已巳 未末 人入 土士 日曰 天夭 千干 大太犬 王玉 贝见 免兔 侯候 微徽薇 信倍 折拆 "
    "优忧 码玛 钱浅 贷货 彩采 票栗 注住 册删 充允 值植 提堤 现观 红江 包句 领岭 官宫 "
    "网冈 址扯 加如 群裙 会荟 员圆 活恬 动劫 利莉 息熄 赢羸 博搏 金全 元无 百白 万方 "
    "手毛 电甩 请清 回四"
)
_ODD_DIGITS = (
    "０１２３４５６７８９",
    "⓪①②③④⑤⑥⑦⑧⑨",
    "O⑴⑵⑶⑷⑸⑹⑺⑻⑼",
    "o⒈⒉⒊⒋⒌⒍⒎⒏⒐",
    "零壹贰叁肆伍陆柒捌玖",
)
_SYMBOLS = " .·*_-~/|丶、"
_CHANGED_SHARES = (0.05, 0.3)


class Disguiser:
    def __init__(self, pairs: Sequence[Row]) -> None:
        from opencc import OpenCC  # these are slow to import, and only this needs them
        from pypinyin import lazy_pinyin

        self._traditional = OpenCC("s2t").convert
        self._sound: Callable[[str], str] = cache(lambda character: lazy_pinyin(character)[0])
        self._by_sound = defaultdict(list)
        for character in map(chr, range(0x4E00, 0x9FA6)):
            if character.encode("gb2312", "ignore"):
                self._by_sound[self._sound(character)].append(character)
        self._look_alikes = {
            c: group.replace(c, "") for group in _LOOK_ALIKES.split() for c in group
        }
        for radical in map(chr, range(0x2F00, 0x2FD6)):
            plain = unicodedata.normalize("NFKC", radical)
            self._look_alikes[plain] = self._look_alikes.get(plain, "") + radical
        self._counted: dict[str, Counter[str]] = defaultdict(Counter)
        for disguised, clean in pairs:
            for edit in Levenshtein.editops(clean, disguised):
                old, new = clean[edit.src_pos : edit.src_pos + 1], disguised[edit.dest_pos :][:1]
                if edit.tag == "replace" and _is_ideograph(old) == _is_ideograph(new):
                    self._counted[old][new] += 1

    def __call__(self, text: str, rng: random.Random) -> str:
        share, digits = rng.uniform(*_CHANGED_SHARES), rng.choice(_ODD_DIGITS)
        links = {n for m in CONTACT.finditer(text) if "." in m[0] for n in range(*m.span())}
        return "".join(
            self._changed(character, digits, rng)
            if n not in links and rng.random() < share
            else character
            for n, character in enumerate(text)
        )

    def _changed(self, character: str, digits: str, rng: random.Random) -> str:
        if (counted := self._counted.get(character)) and rng.random() < 0.5:
            return rng.choices(list(counted), list(counted.values()))[0]
        options = [character + rng.choice(_SYMBOLS)]
        if character in string.digits:
            options += [digits[int(character)]] * 3
        elif _is_ideograph(character):
            options += [rng.choice(self._by_sound.get(self._sound(character), [character]))] * 2
            options += [self._traditional(character)]
            options += [rng.choice(self._look_alikes.get(character, character))]
        return rng.choice([option for option in options if option != character])


def _is_ideograph(character: str) -> bool:
    return bool(IDEOGRAPH.match(character))


def synthetic_pairs(pairs: Sequence[Row], clean: Sequence[str], share: float) -> list[Row]:
    """A disguise of each clean text, and `share` as many as there are pairs of their targets."""
    rng, disguise = random.Random(0), Disguiser(pairs)
    targets = [target for _, target in pairs]
    rng.shuffle(targets)
    texts = [*clean, *(targets[n % len(targets)] for n in range(round(share * len(targets))))]
    return [(disguise(text, rng), text) for text in texts]
