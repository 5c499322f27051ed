"""Synthetic conversations with a shop's assistant. Some have a second question."""

import random

from nlpkit.core.task import Row

_GOODS = "耳机 雨伞 书包 台灯 水杯 键盘 手表 外套 风扇 枕头 鼠标 围巾".split()  # noqa: SIM905
_GREETINGS = ("", "你好，", "请问，", "麻烦问一下，")
_TOPICS = (
    (("{}什么时候发货？", "{}怎么还没寄出？"), "{}会在两天内发货。"),
    (("{}可以退吗？", "{}不想要了，怎么办？"), "{}在七天内可以退货。"),
    (("{}坏了怎么办？", "{}保修多久？"), "{}保修一年，请寄回维修。"),
    (("{}能开发票吗？", "{}的发票在哪里？"), "{}的发票在订单页下载。"),
)


def rows() -> list[Row]:
    rng, found = random.Random(0), dict[tuple[str, ...], str]()
    while len(found) < 800:
        goods, turns = rng.choice(_GOODS), list[str]()
        for questions, answer in rng.sample(_TOPICS, rng.choice((1, 2))):
            # A second question says only "it", so its answer needs the first.
            asked = "它" if turns else f"{rng.choice(_GREETINGS)}我买的{goods}"
            turns += [rng.choice(questions).format(asked), answer.format(goods)]
        found[tuple(turns[:-1])] = turns[-1]
    roles = ("user", "assistant", "user")
    return [
        ([{"role": a, "content": b} for a, b in zip(roles, turns, strict=False)], answer)
        for turns, answer in found.items()
    ]
