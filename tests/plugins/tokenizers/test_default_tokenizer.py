"""Under the defaults, a model that nlpkit trains loses no character."""

import io
import unicodedata

import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from support import demo_rows, tiny_for

import nlpkit
from nlpkit.core.registry import registry
from nlpkit.engine.models.hub import find_model
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer

ALIKE = [
    "NBA",
    "CBA",
    "nba",
    "Nba",
    "ｎｂａ",
    "“”",
    "…",
    "...",
    "㐂",
    "㐃",
    "🀄",
    "é",
    "e",
    "\ue412",
]
TITLES = [
    ("苹果新品今天发布", "苹果：新品来了！"),
    ("价格会不会下降", "会降价吗？专家：不会，还要涨"),
    ("巴黎奥运会开幕", "Paris 2024 开幕 看点…"),
    ("手机发布", "iPhone 15（Pro）发布"),
]
texts = st.lists(st.text() | st.sampled_from([*ALIKE, " ", "[SEP]", "</s>", "<unk>", "##", "<|>"]))


def visible(text):
    kept = (c for c in text if unicodedata.category(c) not in ("Cc", "Cf"))
    return "".join("".join(kept).replace("▁", " ").split())


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """A lower-casing WordPiece, a SentencePiece that normalises to NFKC, and Randeng's."""
    folder, model = tmp_path_factory.mktemp("bases"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for row in TITLES for text in row),
        model_writer=model,
        **{
            "vocab_size": 80,
            "hard_vocab_limit": False,
            "character_coverage": 1.0,
            "minloglevel": 2,
        },
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    pieces = tiny_for(folder / "sentencepiece", "t5", [[chr(0x4E00 + n) for n in range(200)]])
    (pieces / "vocab.txt").unlink()
    (pieces / "spiece.model").write_bytes(model.getvalue())
    randeng = tiny_for(folder / "randeng", "pegasus", TITLES)
    tokens = (randeng / "vocab.txt").read_text("utf-8").split("\n")
    tokens[-5:] = ["[unused1]", "[unused2]", "[unused3]", "发布", ""]
    (randeng / "vocab.txt").write_text("\n".join(tokens), "utf-8")
    wordpiece = tiny_for(folder / "wordpiece", "bart", TITLES)
    return {"wordpiece": wordpiece, "sentencepiece": pieces, "randeng": randeng}


@pytest.fixture(scope="module", params=["wordpiece", "sentencepiece", "randeng"])
def fitted(request, bases, tmp_path_factory):
    """The backbone's tokenizer, and each default fitted to it, saved and loaded."""
    made = {"base": PretrainedTokenizer.load(bases[request.param])}
    for name in ("extended", "verbatim"):
        kind, folder = registry().load("tokenizer", name), tmp_path_factory.mktemp(name)
        kind.fit(made["base"], (text for row in TITLES for text in row)).save(folder)
        made[name] = kind.load(folder)
    return made


@pytest.mark.parametrize("task", ["classify", "tag", "sentence-transformer", "ernie-pretrain"])
def test_texts_that_differ_get_different_vectors(task, tmp_path):
    rows = demo_rows(task, 40)
    backbone = tiny_for(tmp_path / "backbone", "bert", rows)
    run = nlpkit.run(task, rows, backbone=backbone, max_steps=1, out=tmp_path / "run")
    vectors = nlpkit.load(run.path, precision="fp32").embed([f"今晚{text}直播" for text in ALIKE])
    assert len(np.unique(vectors.round(4), axis=0)) == len(ALIKE)


@given(parts=texts)
def test_the_extended_tokenizer_keeps_every_visible_character(parts, fitted):
    tokenizer, text = fitted["extended"], "".join(parts)
    [ids] = tokenizer.encode([text])
    assert tokenizer.special_ids.isdisjoint(ids)
    assert visible(tokenizer.decode(ids)) == visible(text)
    assert len(tokenizer.offsets(text)) == len(ids)


@given(parts=texts)
def test_the_verbatim_tokenizer_round_trips(parts, fitted):
    # SentencePiece writes a space as ▁, and can't tell whether a text began with one.
    tokenizer, text = fitted["verbatim"], "".join(parts).replace("▁", "").lstrip(" ")
    assert tokenizer.decode(tokenizer.encode([text])[0]) == text


def test_text_that_the_backbone_could_read_keeps_its_ids(fitted):
    plain = ["苹果新品今天发布", "手机发布"]
    assert fitted["extended"].encode(plain) == fitted["base"].encode(plain)
    assert fitted["verbatim"].encode(plain) == fitted["base"].encode(plain)


@pytest.mark.parametrize("base", ["wordpiece", "sentencepiece", "randeng"])
def test_a_generator_learns_its_targets_as_they_are_written(base, bases, tmp_path):
    settings = {"max_steps": 80, "eval_steps": 80, "lr": 2e-2, "dropout": 0, "precision": "fp32"}
    dev = [("其他", "标题")]
    run = nlpkit.run("pegasus", TITLES, dev, backbone=bases[base], out=tmp_path, **settings)
    assert nlpkit.load(run.path).predict([s for s, _ in TITLES]) == [title for _, title in TITLES]


@pytest.mark.parametrize("base", ["wordpiece", "sentencepiece"])
def test_transformers_reads_the_exported_tokenizer_alike(base, bases, tmp_path):
    run = nlpkit.run("pegasus", TITLES, backbone=bases[base], max_steps=1, out=tmp_path / "run")
    folder = nlpkit.export(run.path, "transformers")
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    task, text = nlpkit.load(run.path).task, "新品 " + " ".join(ALIKE) + "，[SEP]</s>"
    assert [theirs(text).input_ids] == task.enclosed(task.tokenizer.encode([text]))
    assert theirs.decode(theirs(text).input_ids, skip_special_tokens=True) == text
    assert nlpkit.load(folder).task.tokenizer.encode([text]) == task.tokenizer.encode([text])


def test_a_later_run_extends_an_earlier_runs_tokenizer(bases, tmp_path):
    settings = {"backbone": bases["wordpiece"], "max_steps": 1}
    first = nlpkit.run("classify", demo_rows("classify", 40), out=tmp_path / "a", **settings)
    rows = [(f"{text}龘", label) for text, label in demo_rows("classify", 40)]
    second = nlpkit.run("classify", rows, backbone=first.path, max_steps=1, out=tmp_path / "b")
    earlier, later = (nlpkit.load(run.path).task.tokenizer for run in (first, second))
    assert earlier.encode(ALIKE) == later.encode(ALIKE)
    assert [len(own.encode(["龘"])[0]) for own in (earlier, later)] == [3, 1]


@pytest.mark.weights
@pytest.mark.parametrize(
    ("name", "text", "as_the_backbone_knows_it"),
    [
        ("bert-base-chinese", "用Android看NBA", "用android看nba"),
        ("all-MiniLM-L6-v2", "Unhelpfully, Lisbon and the EU said no.", None),
        ("multilingual-MiniLM", "好吗？不好！", None),
    ],
)
def test_spellings_never_seen_in_training_start_from_the_backbones_pieces(
    name, text, as_the_backbone_knows_it
):
    base = PretrainedTokenizer.load(find_model(name, weights=False))
    tokenizer = registry().load("tokenizer", "extended").fit(base, [])
    origins = [old for i in tokenizer.encode([text])[0] for old in tokenizer.origins[i]]
    assert [origins] == base.encode([as_the_backbone_knows_it or text])


def test_a_users_own_tokens_are_written_as_they_are(bases):
    base = PretrainedTokenizer.load(bases["wordpiece"])
    tokenizer, text = registry().load("tokenizer", "verbatim").fit(base, []), "喝 café 看碳中和"
    size = len(tokenizer)
    tokenizer.add(["café", "碳中和"], [])
    [ids] = tokenizer.encode([text])
    assert tokenizer.decode(ids) == text
    assert [i for i in ids if i >= size] == [size, size + 1]
