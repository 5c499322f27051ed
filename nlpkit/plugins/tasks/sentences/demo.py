"""Synthetic question pairs, which are similar when they ask the same thing about the same thing."""

import random

from nlpkit.core.task import Row

_THINGS = (
    *("信用卡", "宽带", "会员", "护照", "驾照", "社保卡", "公交卡", "手机号"),
    *("医保", "保险", "图书证", "居住证", "健身卡", "停车证", "银行卡", "签证"),
)
_INTENTS = (
    ("怎么办理{}", "{}如何申请", "想办个{}要怎么做", "{}的申请流程是什么"),
    ("怎么注销{}", "{}如何取消", "不想用{}了怎么退", "{}能停掉吗"),
    ("{}多少钱", "{}怎么收费", "办{}贵不贵", "{}的费用是多少"),
    ("{}多久能办好", "办{}要等几天", "{}什么时候能下来", "{}需要多长时间"),
    ("{}过期了怎么办", "{}如何续期", "{}到期后怎么延长", "怎么给{}续费"),
)
_OPENINGS = ("", "", "请问", "你好，", "问一下，")


def rows(count: int = 2400) -> list[Row]:
    rng = random.Random(0)
    made: dict[Row, None] = {}
    while len(made) < count:
        things, intents = rng.sample(_THINGS, 2), rng.sample(_INTENTS, 2)
        other_thing, other_intent = rng.choice(((0, 0), (0, 0), (1, 0), (0, 1)))
        first = rng.choice(_OPENINGS) + rng.choice(intents[0]).format(things[0])
        second = rng.choice(intents[other_intent]).format(things[other_thing])
        made[first, second, "0" if other_thing or other_intent else "1"] = None
    return list(made)
