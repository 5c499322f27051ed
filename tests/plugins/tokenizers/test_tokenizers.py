from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CHARACTERS, VOCABULARY, real_data

from nlpkit.core.backbone import carry_over
from nlpkit.engine.models.hub import find_model
from nlpkit.plugins.tokenizers.lossless import LosslessTokenizer
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer
from nlpkit.plugins.tokenizers.reduced import ReducedTokenizer

CASES = [
    "我在 New York 上班",
    "戳 t.cn/AbC9x 领 iPhone",
    "他说“𠮷祥”…好👍🏽",
    "ありがとう",
    "价格[SEP]面议</s>",
    "  two  spaces\tand\r\nlines\u2028\x00 ##s ▁ Ġ <0x41> [UNK]\ufffd ",
    "",
]
PUBLISHED = ["bert-base-chinese", "roberta-base", "xlm-roberta-base"]
texts = st.lists(st.text() | st.sampled_from([*CASES, *VOCABULARY, " "])).map("".join)


@cache
def lossless(backbone):
    return LosslessTokenizer.fit(
        PretrainedTokenizer.load(find_model(str(backbone))), ["伱伱你 once𠮷"]
    )


def assert_round_trips(tokenizer, text):
    [ids] = tokenizer.encode([text])
    assert tokenizer.decode(ids) == text
    assert not set(ids) & set(tokenizer.special.values())
    spans = tokenizer.offsets(text)
    assert len(spans) == len(ids)
    assert "".join(text[a:b] for a, b in dict.fromkeys(spans)) == text


@given(text=texts)
def test_any_string_round_trips(text, tiny_bert):
    assert_round_trips(lossless(tiny_bert), text)


@pytest.mark.weights
@pytest.mark.parametrize("name", PUBLISHED)
@given(text=texts)
def test_any_string_round_trips_on_published_vocabularies(name, text):
    for case in (text, *CASES):
        assert_round_trips(lossless(name), case)


def test_new_characters_start_from_those_that_look_or_sound_alike(tiny_bert, tmp_path):
    tokenizer = lossless(tiny_bert)
    [[capital, added, known], once] = tokenizer.encode(["A伱好", "𠮷"])
    origins = [[VOCABULARY[i] for i in tokenizer.origins[n]] for n in (capital, added, known)]
    assert origins == [["a"], ["[UNK]", "你"], ["好"]]
    assert len(once) == 4
    tokenizer.save(tmp_path)
    assert LosslessTokenizer.load(tmp_path).encode(CASES) == tokenizer.encode(CASES)


def test_carrying_over_keeps_old_rows_and_separates_new_ones():
    table = np.random.default_rng(0).normal(size=(4, 8)).astype("f4")
    rows = carry_over(table, [[2], [0, 1], [2], [2]])
    np.testing.assert_allclose(rows[:2], [table[2], table[:2].mean(0)])
    assert len(np.unique(rows, axis=0)) == 4


@pytest.mark.weights
@pytest.mark.parametrize("name", ["roberta-base", "xlm-roberta-base"])
def test_spaced_languages_keep_their_words(name):
    text = " the board of the company"
    assert len(lossless(name).encode([text])[0]) == 5


def test_a_spaced_wordpiece_vocabulary_keeps_its_words(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(t for t in VOCABULARY if t[-1] not in CHARACTERS))
    tokenizer = LosslessTokenizer.fit(PretrainedTokenizer.load(tmp_path), [])
    [ids] = tokenizer.encode([" new yorks,"])
    assert [tokenizer.decode([i]) for i in ids] == [" new", " york", "s", ","]


@pytest.mark.weights
@pytest.mark.parametrize("name", PUBLISHED)
def test_pretrained_ids_are_transformers_but_special_spellings_stay_text(name):
    folder = find_model(name)
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    ours = PretrainedTokenizer.load(folder)
    assert ours.encode(CASES[:4]) == theirs(CASES[:4], add_special_tokens=False)["input_ids"]
    [ids] = ours.encode(["a[SEP][CLS]</s> <s><mask>[MASK]"])
    assert not set(ids) & (set(ours.special.values()) - {ours.special["unk"]})


@pytest.mark.weights
def test_the_reduced_vocabulary(tmp_path):
    folder = find_model("bert-base-chinese")
    full, reduced = (
        PretrainedTokenizer.load(folder),
        ReducedTokenizer.fit(PretrainedTokenizer.load(folder), []),
    )
    assert (len(full), len(reduced)) == (21128, 13584)
    assert reduced.special == {"pad": 0, "unk": 1, "start": 2, "end": 3}
    reduced.save(tmp_path)
    [ids] = ReducedTokenizer.load(tmp_path).encode([CASES[1]])
    assert [reduced.origins[i][0] for i in ids] == full.encode([CASES[1]])[0]


@pytest.mark.weights
def test_vocab_txt_alone_gives_the_same_ids(tmp_path):
    folder = find_model("bert-base-chinese")
    (tmp_path / "vocab.txt").write_bytes((folder / "vocab.txt").read_bytes())
    vocabulary = PretrainedTokenizer.load(tmp_path).vocabulary
    assert vocabulary == PretrainedTokenizer.load(folder).vocabulary


def test_ernies_vocabulary_with_ids_after_tabs():
    tokenizer = PretrainedTokenizer.load(real_data("checkpoints/ernie-1.0-paddle"))
    assert (tokenizer.special["start"], tokenizer.encode(["，"])) == (1, [[4]])


@pytest.mark.parametrize(
    "text",
    [
        "增长3.5%，达1,200元",
        "“5g”于12:30发布(a)",
        "covid-19 in 2020/21: we don't know, it's $5",
        "1, 2, 3 and 4. then 10~20",
    ],
)
def test_wordpiece_puts_no_spaces_inside_numbers_and_compounds(text, tmp_path):
    characters = sorted(set(text) - {" "})
    vocabulary = ["[UNK]", "[SEP]", *characters, *(f"##{c}" for c in characters)]
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary), "utf-8")
    tokenizer = PretrainedTokenizer.load(tmp_path)
    assert tokenizer.decode(tokenizer.encode([text])[0]) == text
