"""How much of a source a generating task reads, and how it joins a source's parts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CHARACTERS

import nlpkit
from nlpkit.plugins.tasks.generation.task import joined
from nlpkit.testing import tiny_model

LONG = (CHARACTERS * 9)[:300]


@pytest.fixture(scope="module", params=["pegasus", "ernie-gen"])
def run(request, tiny_bert, tmp_path_factory):
    rows = [(CHARACTERS[n : n + 9], CHARACTERS[n : n + 4]) for n in range(12)]
    own = {"max_source_length": 150, "max_target_length": 8} if request.param == "ernie-gen" else {}
    out = tmp_path_factory.mktemp("run")
    return nlpkit.run(request.param, rows, backbone=tiny_bert, max_steps=1, out=out, **own).path


def text_read(model, text):
    """What the backbone is given."""
    seen, step = [], model.task.step
    model.task.step = lambda sources, limits: seen.extend(sources) or step(sources, limits)
    model.predict(text)
    del model.task.step
    return model.task.tokenizer.decode(seen[0])


@pytest.mark.parametrize("limit", [2, 1024])
def test_the_outputs_limit_does_not_change_how_much_of_the_source_is_read(run, limit):
    usual = nlpkit.load(run, decoder="greedy")
    expected = text_read(usual, LONG)
    assert 140 < len(expected) < 160
    assert text_read(usual.varied(max_target_length=limit), LONG) == expected
    assert text_read(nlpkit.load(run, decoder="greedy", max_target_length=limit), LONG) == expected


@pytest.mark.parametrize("text", [LONG, "𠀀" * 90, "天" + "𠀀" * 90, "𠀀" * 90 + "天"], ids=len)
def test_the_characters_read_are_those_that_the_backbone_is_given_whole(run, text):
    model = nlpkit.load(run, decoder="greedy", max_target_length=1)
    count = len(text_read(model, text))
    assert 0 < count < len(text)
    assert model.characters_read(["你好", text, ""]) == [None, count, None]


def test_a_prefix_is_not_counted_as_read(tmp_path):
    folder = tiny_model(tmp_path, "t5", [LONG], architectures=["T5ForConditionalGeneration"])
    model = nlpkit.load(folder, prefix="a b ", max_source_length=10)
    assert model.characters_read([LONG[:8], LONG[:9]]) == [None, 8]


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (
            "新款\x02Smart\x02Watch\x023\x02发布\x02，\x02售价\x029\x02.\x025",
            "新款Smart Watch 3发布，售价9.5",
        ),
        ("共\x021\x022\x020\x02台\x02C\x02T", "共120台CT"),
        ("the\x02café\x02opens", "the café opens"),
        (
            ("It opens.", "", "We call it 茶馆。", "欢迎。", "Come in."),
            "It opens. We call it 茶馆。欢迎。Come in.",
        ),
    ],
)
def test_joining_keeps_the_spaces_between_latin_words(cell, text):
    assert joined(cell) == text


@given(st.lists(st.text("ab1天，. ", max_size=4), max_size=6))
def test_joining_only_ever_adds_spaces(parts):
    for cell in (tuple(parts), "\x02".join(parts)):
        assert joined(cell).replace(" ", "") == "".join(parts).replace(" ", "")
