"""Whatever the model writes, unilm-sms changes only disguises."""

import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nlpkit
from nlpkit.plugins.tasks.sms import demo
from nlpkit.plugins.tasks.sms.restoring import Restorer, learn_disguises

PAIRS = [
    *demo.rows(300),
    ("加VX詳聊", "加微信详聊"),
    ("首充享豪礼吖", "首充即享豪礼"),
    ("给个👍", "给个赞"),
    ("点👍有礼", "点赞有礼"),
    ("送💰啦", "送钱啦"),
    ("【商城】fr33 gift。", "商城free gift."),
]


@pytest.fixture(scope="module")
def restore(tiny_bert, tmp_path_factory):
    """What `predict` returns when the network writes `output` for `source`."""
    folder = tmp_path_factory.mktemp("sms")
    nlpkit.run("unilm-sms", PAIRS, PAIRS[:1], backbone=tiny_bert, out=folder, max_steps=1)
    model = nlpkit.load(folder)

    def restore(source, output):
        model.task.generate = lambda parts, *_: [[output]] + [[""]] * (len(parts) - 1)
        return model.predict(source)

    return restore


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("電话10012345678快", "电话10012845678快", "电话10012345678快"),
        ("電话10012345678快", "电话100123456789快", "电话10012345678快"),
        ("電话010-1000-2000", "电话01010002000", "电话010-1000-2000"),
        ("點https://example.com/AbO领", "点https:example.comAb0领", "点https://example.com/AbO领"),
        ("點 t.cn/AbC9x 领", "点领", "点t.cn/AbC9x领"),
        ("戳t.cn/AbC9x领", "戳t.cn/AbC9xx领", "戳t.cn/AbC9x领"),
        ("上abc.com看", "上xabc.com看", "上abc.com看"),
        ("打100 0013 8000", "打100 0018 8000", "打100 0013 8000"),
        ("１００００１３８", "１００００１３９", "10000138"),
        ("加10012或加10012", "加10013或加10012", "加10012或加10012"),
        ("打100 0013或100 0013", "打100 0018或100 0013", "打100 0013或100 0013"),
        ("領18-188", "领18188", "领18-188"),
        ("打开 example.org to pay", "打开example.orgtopay", "打开example.org to pay"),
        ("電10055501234 10055505678", "电1005550123410055505678", "电10055501234 10055505678"),
        ("example.cn/k7 ☎10055501234", "example.cn/k710055501234", "example.cn/k7 ☎10055501234"),
        ("點example.cn/k7。Thanks", "点example.cn/k7.Thanks", "点example.cn/k7。Thanks"),
        ("電10055501234一起来", "电100555012341起来", "电10055501234一起来"),
        ("①10055501234", "110055501234", "①10055501234"),
        ("電话¹⁰⁰⁵⁵⁵", "电话", "电话¹⁰⁰⁵⁵⁵"),
        ("電话①⓪⓪⑤⑤⑥", "电话1⓪⓪888", "电话100556"),
        ("領券", "领券10055501234 example.com", "领券"),
        ("紅包5。3号领", "红包5.3号领", "红包5。3号领"),
        ("加薇芯領紅苞七折", "加微信领红包一折", "加微信领红包七折"),
        ("領紅苞四元", "领红包十元", "领红包四元"),
        ("領取-5%和80m²", "领取5和80m2", "领取-5%和80m²"),
    ],
)
def test_links_and_numbers_are_the_sources(source, output, expected, restore):
    assert restore(source, output) == expected


@pytest.mark.parametrize(
    ("source", "restored"),
    [
        ("點example.c0m领", "点example.com领"),
        ("上www。example。com/a0看", "上www.example.com/a0看"),
        ("上example点cn看", "上example.cn看"),
        ("上example . com看", "上example.com看"),
        ("①0012345678", "10012345678"),
        ("打1OO5550l234", "打10055501234"),
        ("打壹零零伍伍伍", "打100555"),
        ("打100 0013 8000", "打10000138000"),
        ("送8*8*8元", "送888元"),
        ("註 冊就宋66圆", "注册就送66元"),
        ("注册就宋66元", "注册就送66元"),
        ("快来下*载", "快来下载"),
        ("请输入密玛", "请输入密码"),
        ("加VX10055501234", "加微信10055501234"),
        ("今天首充享豪礼吖", "今天首充即享豪礼"),
        ("今天送💰啦", "今天送钱啦"),
        ("a fr33 ticket", "a free ticket"),
    ],
)
def test_disguises_are_restored(source, restored, restore):
    assert restore(source, restored) == restored


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("会议改在三点👍", "会议改在三点赞"),
        ("𠮷野家明早开门", "野家明早开门"),
        ("𠮷利的日子", "吉利的日子"),
        ("Meet me at gate B, please", "MeetmeatgateB,please"),
        ("café au lait 两杯", "caféaulait 两杯"),
        ("话费已经到账", "话费充充充充到账"),
        ("芯片和圆桌已发货", "信片和元桌已发货"),
        ("明天请带雨伞", "明添清代语散"),
    ],
)
def test_a_plain_message_is_kept(source, output, restore):
    assert restore(source, output) == source


def test_a_run_of_one_character_is_kept_out_of_a_disguised_message(restore):
    assert restore("茺值就送大礼，明天截止", "充值就送充充充充,明天截止") == "充值就送大礼,明天截止"


def test_a_mark_beside_a_disguise_does_not_double_its_character():
    restorer = Restorer(learn_disguises(demo.rows(1440)))
    assert restorer("签到玲513元丶優惠券", "签到领513元优惠券") == "签到领513元优惠券"


def rewritings(source):
    """Mostly near the source, as a model's are: each character is kept, dropped or replaced."""
    other = st.text("01oOl.,/ acm点一充赞微信①²", max_size=2)
    near = st.tuples(*(st.one_of(st.just(c), st.just(c), st.just(""), other) for c in source))
    return st.tuples(st.just(source), near.map("".join) | st.text(max_size=30))


def numbers(text):
    """A second reading of the rule: each run of digits, in any script."""
    return re.findall("[0-9]+", unicodedata.normalize("NFKC", text))


def links(text):
    return re.findall(r"[\w:/.-]+\.[a-z]{2,}(?:[\w/?=.-]*\w)?", text, re.ASCII)


CONTACTS = st.sampled_from(
    ["10055501234", "95500", "3.5", "¹⁰⁰⁵⁵", "①⓪⑤", "４００８", "example.com", "t.cn/A0l1", "pay"]
)
GAPS = st.sampled_from(
    [" ", "，", "。", " ☎", "或", "電話", "\n", "、", " - ", "👍", "。 ", "註冊"]
)
MESSAGES = st.lists(st.tuples(CONTACTS, GAPS).map("".join), min_size=1, max_size=4).map("".join)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(MESSAGES.flatmap(rewritings))
def test_any_output_has_exactly_the_sources_links_and_numbers(restore, pair):
    restored = restore(*pair)
    assert (numbers(restored), links(restored)) == (numbers(pair[0]), links(pair[0]))


PLAIN = [
    "会议改在三点👍",
    "𠮷野家明早开门，欢迎光临",
    "See you in Cape Town",
    "您的包裹已到 East Gate 驿站",
]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(PLAIN).flatmap(rewritings))
def test_any_output_has_a_plain_messages_words(restore, pair):
    words = re.compile(r"[A-Za-z]+(?: [A-Za-z]+)*|[\w👍]").findall
    assert words(restore(*pair)) == words(pair[0])


def test_further_training_keeps_the_earlier_disguises(tiny_bert, tmp_path):
    first, second = [("加VX聊", "加微信聊"), ("好", "好")], [("領券", "领券"), ("在", "在")]
    nlpkit.run("unilm-sms", first, first[1:], backbone=tiny_bert, out=tmp_path / "a", max_steps=1)
    nlpkit.run(
        "unilm-sms", second, second[1:], backbone=tmp_path / "a", out=tmp_path / "b", max_steps=1
    )
    model = nlpkit.load(tmp_path / "b")
    model.task.generate = lambda *_: [["加微信领券"]]
    assert model.predict("加VX領券") == "加微信领券"
