import pytest
from hypothesis import given
from hypothesis import strategies as st

from nlpkit.plugins.tasks.contacts import keep_contacts


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("電话10012345678快", "电话10012845678快", "电话10012345678快"),
        ("電话10012345678快", "电话100123456789快", "电话10012345678快"),
        ("電话010-1000-2000", "电话01010002000", "电话010-1000-2000"),
        ("點https://example.com/AbO领", "点https:example.comAb0领", "点https://example.com/AbO领"),
        ("點 t.cn/AbC9x 领", "点领", "点t.cn/AbC9x领"),
        ("點example.c0m领", "点example.com领", "点example.com领"),
        ("①0012345678", "10012345678", "10012345678"),
        ("戳t.cn/AbC9x领", "戳t.cn/AbC9xx领", "戳t.cn/AbC9x领"),
        ("上abc.com看", "上xabc.com看", "上abc.com看"),
        ("打100 0013 8000", "打100 0018 8000", "打100 0013 8000"),
        ("打100 0013 8000", "打10000138000", "打10000138000"),
        ("１００００１３８", "１００００１３９", "１００００１３８"),
        ("扣10012345", "QQ10012345", "QQ10012345"),
        ("加10012或加10012", "加10013或加10012", "加10012或加10012"),
        ("打100 0013或100 0013", "打100 0018或100 0013", "打100 0013或100 0013"),
        ("领18-188", "领18188", "领18188"),
    ],
)
def test_contacts_come_through(source, output, expected):
    assert keep_contacts(source, output) == expected


@given(st.text("加微信01x/.", max_size=30))
def test_whatever_the_model_writes(output):
    mended = keep_contacts("加10012345678或example.com/xO1领", output)
    assert "10012345678" in mended
    assert "example.com/xO1" in mended
