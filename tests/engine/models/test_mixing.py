"""Any tokenizer with any backbone."""

import shutil

import numpy as np
import pytest
from support import VOCABULARY, demo_rows, make_backend, make_task, real_data, tiny_for

import nlpkit
from nlpkit.engine.models.hub import find_model
from nlpkit.engine.models.loading import prepare_task
from nlpkit.engine.models.terms import frequent_terms
from nlpkit.engine.settings import TrainingSettings, choose, pick
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer

ROWS = [("你好公司 new york", "好"), ("公司中标", "人")] * 5


@pytest.fixture
def prepare(backend_name, tiny_bert):
    def made(task="classify", **settings):
        recipe = pick(TrainingSettings, {"backbone": tiny_bert} | settings)
        task, vocabulary = prepare_task(choose(task, {}), recipe, make_backend(backend_name), ROWS)
        return (
            task,
            task.backend.numpy(task.backbone.parameters["words.weight"]),
            vocabulary.carried,
        )

    return made


def test_embeddings_follow_the_text_and_never_the_id(prepare, tmp_path):
    borrowed = ["[UNK]", "york", "[SEP]", "好", "yorks", "[CLS]", "鑫", "[PAD]"]
    (tmp_path / "vocab.txt").write_text("\n".join(borrowed), "utf-8")
    old = dict(zip(VOCABULARY, prepare(tokenizer="pretrained")[1], strict=True))
    task, table, carried = prepare(tokenizer=tmp_path)
    new = dict(zip([*borrowed, "[MASK]"], table, strict=True))
    for token in ("[UNK]", "york", "[SEP]", "好", "[CLS]", "[PAD]", "[MASK]"):
        np.testing.assert_array_equal(new[token], old[token])
    np.testing.assert_allclose(new["yorks"], (old["york"] + old["##s"]) / 2)
    assert not np.array_equal(new["鑫"], old["[UNK]"])
    assert carried == {"kept": 7, "from_pieces": 1, "unknown": 1}
    assert task.tokenizer.encode(["好 York"]) == [[3, 1]]


@pytest.mark.parametrize("tokenizer", ["pretrained", "lossless", "jieba", "reduced"])
def test_a_users_own_tokens(tokenizer, prepare, tmp_path):
    old = dict(zip(VOCABULARY, prepare(tokenizer="pretrained")[1], strict=True))
    (tmp_path / "own.txt").write_text("标金\n\n好\n", "gb18030")
    for tokens in ("标金, 好", str(tmp_path / "own.txt")):
        task, table, _ = prepare(tokenizer=tokenizer, tokens=tokens)
        [[_, token, _]] = task.tokenizer.encode(["天标金额"])
        np.testing.assert_allclose(table[token], (old["标"] + old["金"]) / 2, atol=1e-7)
    task.tokenizer.save(tmp_path)
    assert PretrainedTokenizer.load(tmp_path).encode(["天标金额"])[0][1] == token


def test_jieba_keeps_frequent_words_whole_but_never_across_a_boundary(prepare):
    tokenizer = prepare(tokenizer="jieba")[0].tokenizer
    assert list(map(len, tokenizer.encode(["公司中标", "老公司机"]))) == [2, 4 + 2 * 2]
    assert len(prepare(tokenizer="characters")[0].tokenizer.encode(["new york"])[0]) == 8


def test_a_special_token_that_a_task_needs_is_added(tiny_bert, backend_name):
    task = make_task("ernie-gen", tiny_bert, make_backend(backend_name), tokenizer="reduced")
    assert task.tokenizer.origins[task.tokenizer.special["mask"]] == [VOCABULARY.index("[MASK]")]


def test_the_default_tokenizer_reads_a_language_that_the_backbone_lacks(tmp_path):
    rows, backbone = demo_rows("classify", 60), tiny_for(tmp_path / "english", "t5", [])
    result = nlpkit.run(
        "classify", rows[1:], rows[:1], backbone=backbone, max_steps=1, out=tmp_path / "run"
    )
    tokenizer, text = nlpkit.load(result.path).task.tokenizer, rows[1][0]
    assert [tokenizer.decode([i]) for i in tokenizer.encode([text])[0]] == list(text)


def test_new_characters_and_terms_come_from_the_corpus(tiny_bert, tmp_path):
    rng, letters = np.random.default_rng(0), [chr(0x5000 + n) for n in range(300)]
    texts = ["".join(rng.choice(letters, 60)) + "鑫中标" + rng.choice(letters) for _ in range(40)]
    assert frequent_terms(texts) == ["鑫中标"]
    settings = {"tokenizer": "pretrained", "new_tokens": 1, "new_terms": 5, "max_steps": 1}
    result = nlpkit.run("ernie-pretrain", texts, backbone=tiny_bert, out=tmp_path, **settings)
    ids = nlpkit.load(result.path).task.tokenizer.encode(["鑫", "鑫中标"])
    assert ids == [[len(VOCABULARY)], [len(VOCABULARY) + 1]]


@pytest.mark.weights
@pytest.mark.parametrize("tokenizer", ["t5-small", "distilgpt2", "bert-base-chinese"])
@pytest.mark.parametrize("model_type", ["roberta", "bart", "gpt2"])
def test_published_tokenizers_on_other_families(tokenizer, model_type, tmp_path):
    rows = [("a cat sat", "the cat"), ("dogs bark", "a dog"), ("other", "row")]
    settings = {"tokenizer": tokenizer, "max_steps": 50, "lr": 2e-2, "eval_steps": 50, "dropout": 0}
    backbone = tiny_for(tmp_path / "backbone", model_type, rows)
    result = nlpkit.run(
        "pegasus", rows[:2], rows[2:], backbone=backbone, out=tmp_path / "run", **settings
    )
    assert nlpkit.load(result.path).predict(["a cat sat", "dogs bark"]) == ["the cat", "a dog"]


@pytest.mark.weights
@pytest.mark.parametrize("name", ["t5-small", "xlm-roberta-base", "bart-large-cnn"])
def test_a_folder_with_no_tokenizer_json(name, tmp_path):
    source = find_model(name, weights=False)
    for path in source.iterdir():
        if path.name != "tokenizer.json" and path.suffix != ".safetensors":
            shutil.copy(path, tmp_path)
    texts = ["Ｆull-width  text, naïve ﬁsh.", "今天 3.5% up", "a </s> b"]
    ours, whole = PretrainedTokenizer.load(tmp_path), PretrainedTokenizer.load(source)
    assert ours.special == whole.special
    assert ours.encode(texts) == whole.encode(texts)


@pytest.mark.parametrize(
    ("name", "model_type", "segments", "positions"),
    [
        ("ernie-1.0-paddle", "ernie", 2, 513),
        ("ernie-3.0-base-paddle", "ernie", 4, 2048),
        ("uie-base-hf", "ernie", 4, 2048),
        ("bert-qa-paddlenlp", "bert", 2, 512),
    ],
)
def test_real_configs_and_vocabularies(name, model_type, segments, positions, backend_name):
    from nlpkit.core.backbone import Changes, Checkpoint
    from nlpkit.engine.models.stored_model import StoredModel

    source = StoredModel(real_data(f"checkpoints/{name}"))
    changes = Changes(layers=1, random_seed=0)
    backbone = source.backbone_class(
        Checkpoint(source.config, {}), make_backend(backend_name), changes
    )
    found = source.config["model_type"], backbone.segment_count, backbone.max_positions
    assert found == (model_type, segments, positions)
    if (source.folder / "vocab.txt").exists():
        lines = (source.folder / "vocab.txt").read_text("utf-8").split("\n")
        ids = {t: int(i or n) for n, (t, _, i) in enumerate(s.partition("\t") for s in lines) if t}
        assert source.tokenizer().encode(["中国，好"]) == [[ids[c] for c in "中国，好"]]
        assert source.tokenizer().special["unk"] == ids["[UNK]"]


def test_an_added_latin_word_does_not_match_inside_another(prepare):
    tokenizer = prepare(tokenizer="pretrained", tokens="ork")[0].tokenizer
    assert list(map(len, tokenizer.encode(["york", "好ork好"]))) == [1, 3]


@pytest.mark.weights
def test_tokens_added_to_sentencepiece_keep_their_spaces():
    tokenizer = PretrainedTokenizer.load(find_model("t5-small"))
    size, text = len(tokenizer), "Give imatinib {now} to 碳中和 them."
    tokenizer.add(["imatinib", "a phrase", "{", "}", "碳中和"], [])
    [ids] = tokenizer.encode([text])
    assert tokenizer.decode(ids) == text
    assert [i for i in ids if i >= size] == list(range(size, size + 4))
    assert tokenizer.encode(["a phrase"]) == [[size + 4]]


def test_a_later_run_keeps_added_terms_and_gains_new_characters(tiny_bert, tmp_path):
    def tokens(name, backbone, task, rows, **settings):
        run = nlpkit.run(
            task, rows, backbone=backbone, max_steps=1, out=tmp_path / name, **settings
        )
        return list(map(len, nlpkit.load(run.path).task.tokenizer.encode(["中标", "熊猫"])))

    assert tokens("a", tiny_bert, "classify", [*ROWS, ("天", "人")], tokens="中标")[0] == 1
    assert tokens("b", tmp_path / "a", "pegasus", ROWS, prefix="好") == [1, 6]
    assert tokens("c", tmp_path / "b", "pegasus", [("熊猫", "熊猫"), ("熊猫好", "熊猫")]) == [1, 2]
    assert nlpkit.load(tmp_path / "c").task.prefix == "好"
