"""Synthetic announcements, whose continuations must carry over names and amounts."""

import random

from nlpkit.core.task import Row

_NAME_CHARACTERS = "华瑞鼎盛恒泰宏远凯润嘉腾锦源博昌晨曦云岚星澜松岳清和景行安澄朗越青禾启川"
_TRADES = ("科技", "医药", "电气", "能源", "环保", "建设", "材料", "食品", "物流", "机械")
_CITIES = ("苏州", "成都", "武汉", "西安", "宁波", "厦门", "长沙", "合肥", "昆明", "大连")
_WORKS = ("污水处理", "轨道交通", "智慧园区", "光伏电站", "冷链仓储", "数据中心", "供热管网")

FORMS = (
    (
        "{company}于{date}收到通知，中标{project}，金额{amount}。",
        "{project}中标金额为{amount}，将对{company}本年度业绩产生积极影响。",
    ),
    (
        "{date}，{company}与{other}签订采购合同，总价{amount}。",
        "根据合同，{other}将分期向{company}支付货款{amount}。",
    ),
    (
        "{company}董事会决定，以不超过{amount}的自有资金回购股份。",
        "本次回购资金上限为{amount}，不会影响{company}的正常经营。",
    ),
    (
        "{company}预计全年净利润为{amount}，同比增长{share}。",
        "净利润增长{share}主要系订单增加所致，具体数据以{company}年报为准。",
    ),
    (
        "{company}拟出资{amount}，收购{other}{share}的股权。",
        "交易完成后，{company}将持有{other}{share}的股权，对价为{amount}。",
    ),
    (
        "{date}，{company}收到{city}市政府补助{amount}。",
        "上述{amount}补助已于{date}到账，将计入{company}当期损益。",
    ),
    (
        "{company}拟为子公司{other}提供{amount}的担保。",
        "{other}资信良好，本次{amount}担保尚需提交{company}股东大会审议。",
    ),
    (
        "股东{other}于{date}减持{company}{share}的股份。",
        "{other}本次减持比例为{share}，不会导致{company}控制权发生变更。",
    ),
    (
        "{company}计划投资{amount}，建设{project}。",
        "{project}总投资{amount}，建成后有助于提升{company}的竞争力。",
    ),
    (
        "因筹划重大事项，{company}股票自{date}起停牌。",
        "{company}将在{date}起五个交易日内披露进展，敬请投资者注意风险。",
    ),
)


def draw_values(rng: random.Random) -> dict[str, str]:
    def company() -> str:
        return "".join(rng.sample(_NAME_CHARACTERS, 2)) + rng.choice(_TRADES)

    city = rng.choice(_CITIES)
    return {
        "amount": rng.choice((f"{rng.randint(100, 9999)}万元", f"{rng.uniform(1, 30):.2f}亿元")),
        "company": company(),
        "other": company(),
        "city": city,
        "project": f"{city}{rng.choice(_WORKS)}项目",
        "date": f"{rng.randint(1, 12)}月{rng.randint(1, 28)}日",
        "share": f"{rng.uniform(1, 60):.1f}%",
    }


def rows(count: int = 2000) -> list[Row]:
    rng = random.Random(0)
    made: dict[str, str] = {}
    while len(made) < count:
        values = draw_values(rng)
        source, target = (part.format(**values) for part in rng.choice(FORMS))
        made[source] = target
    return list(made.items())
