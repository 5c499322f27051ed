"""Synthetic news items, and their titles."""

import random

from nlpkit.core.task import Row

_CITIES = "北京 上海 广州 深圳 杭州 南京 成都 武汉 西安 重庆 天津 苏州 长沙 青岛 厦门 昆明".split()  # noqa: SIM905
_EVENTS = (
    ("新建", "所", ("小学", "幼儿园", "社区医院", "养老院"), "以满足周边居民的需要"),
    ("开通", "条", ("公交线路", "地铁线路", "货运航线", "骑行绿道"), "方便市民出行"),
    ("改造", "个", ("老旧小区", "农贸市场", "街心公园", "停车场"), "工程将分批进行"),
    ("举办", "场", ("招聘会", "音乐会", "读书活动", "体育比赛"), "市民可在网上报名"),
)
_OPENINGS = ("记者从发布会上获悉，", "据有关部门介绍，", "根据最新公布的计划，", "")
_TIMES = ("今年", "明年", "上半年", "下半年", "年底前")
_CLOSINGS = ("具体安排将另行公布。", "目前准备工作已经开始。", "不少市民对此表示期待。")


def rows() -> list[Row]:
    rng, found = random.Random(0), dict[str, str]()
    while len(found) < 2000:
        city, time, count = rng.choice(_CITIES), rng.choice(_TIMES), rng.randint(2, 99)
        verb, measure, things, aim = rng.choice(_EVENTS)
        deed = f"{verb}{count}{measure}{rng.choice(things)}"
        item = f"{rng.choice(_OPENINGS)}{city}市{time}计划{deed}，{aim}。{rng.choice(_CLOSINGS)}"
        found[item] = f"{city}{time}将{deed}"
    return list(found.items())
