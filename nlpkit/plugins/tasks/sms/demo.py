"""Synthetic spam messages, and disguised copies of them."""

import random
import string

from nlpkit.core.task import Row

_OPENINGS = ("您好,", "亲,", "恭喜您!", "【通知】", "好消息:", "老朋友,", "")
_OFFERS = (
    "注册就送{n}元红包",
    "新会员首存送{n}元彩金",
    "您有{n}元贷款额度未领取",
    "在家兼职每天赚{n}元",
    "充值{n}元返现金",
    "签到领{n}元优惠券",
    "平台活动最高奖{n}元",
    "代开发票,满{n}元包邮",
)
_CONTACTS = (
    "加微信{code}",
    "电话{phone}",
    "详情点击{link}",
    "请联系客服QQ{phone}",
    "登录{link}领取",
)
_CLOSINGS = ("", "!", ",名额有限", ",回T退订", ",今天截止")
_DISGUISES = {
    "注": "註柱",
    "册": "冊",
    "送": "餸宋",
    "红": "紅荭",
    "包": "苞笣",
    "金": "唫釒",
    "贷": "貸",
    "款": "歀",
    "领": "領玲",
    "赚": "賺",
    "充": "茺",
    "优": "優",
    "惠": "恵",
    "活": "萿",
    "动": "動",
    "奖": "獎",
    "票": "嘌",
    "加": "伽茄",
    "微": "薇嶶",
    "信": "芯",
    "电": "電",
    "点": "點掂",
    "元": "圆園",
    ",": "，",
    "!": "！",
}


def rows(count: int = 1600) -> list[Row]:
    rng = random.Random(0)

    def disguise(character: str) -> str:
        if character in _DISGUISES and rng.random() < 0.5:
            character = rng.choice(_DISGUISES[character])
        if not character.isascii() and rng.random() < 0.06:
            character += rng.choice(" *~丶")
        return character

    made: dict[str, str] = {}
    while len(made) < count:
        code = "".join(rng.choices(string.ascii_letters + string.digits, k=5))
        form = f"{rng.choice(_OPENINGS)}{rng.choice(_OFFERS)},{rng.choice(_CONTACTS)}"
        message = (form + rng.choice(_CLOSINGS)).format(
            n=rng.randint(8, 999),
            code=code,
            phone=f"100{rng.randrange(10**8):08}",
            link=f"example.com/{code}",
        )
        made["".join(map(disguise, message))] = message
    return list(made.items())
