"""Synthetic headlines, labelled by topic."""

import random

from nlpkit.core.task import Row

_TOPICS = {
    "体育": (
        ("主队", "女排", "青年队", "卫冕冠军", "游泳选手", "客队"),
        ("加时赛险胜", "晋级半决赛", "打破赛会纪录", "遭遇三连败", "公布参赛名单"),
    ),
    "财经": (
        ("银行股", "债券市场", "多家基金", "大宗商品", "保险板块", "沪深两市"),
        ("成交额放大", "收益率回落", "午后集体上涨", "估值处于低位", "获资金净流入"),
    ),
    "科技": (
        ("新款芯片", "操作系统", "折叠屏手机", "语音助手", "量子计算机", "开源框架"),
        ("性能提升三成", "开放测试", "修复安全漏洞", "功耗大幅降低", "发布新版本"),
    ),
    "健康": (
        ("流感疫苗", "社区医院", "睡眠门诊", "儿童体检", "慢病管理", "新型药物"),
        ("开始预约", "纳入医保", "惠及更多患者", "就诊人数增加", "完成临床试验"),
    ),
}
_OPENINGS = (
    "",
    "快讯：",
    "今日",
    "本周",
    "最新消息：",
    "据悉，",
    "昨晚",
    "早报：",
    "关注：",
    "年内",
)


def rows(count: int = 800) -> list[Row]:
    every: list[Row] = [
        (opening + subject + event, topic)
        for topic, (subjects, events) in _TOPICS.items()
        for opening in _OPENINGS
        for subject in subjects
        for event in events
    ]
    return random.Random(0).sample(every, count)
