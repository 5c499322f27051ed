from collections import Counter

import numpy as np
import pytest
import rouge
from hypothesis import given
from hypothesis import strategies as st
from support import demo_rows, invoke, make_backend, make_task, tiny_for

import nlpkit
from nlpkit.plugins.tasks.generation.task import Pair
from nlpkit.plugins.tasks.pretraining import gaps
from nlpkit.plugins.tasks.pretraining.ernie_gen import collocations, fragments, span_starts
from nlpkit.plugins.tasks.pretraining.masking import Masker
from nlpkit.plugins.tasks.pretraining.objectives import OBJECTIVES, ORDERS, Passage
from nlpkit.plugins.tasks.pretraining.passages import passages, sentences
from nlpkit.plugins.tasks.sms.disguises import synthetic_pairs

TEXT = "公司中标。金额万元。你好学习。天地人。加微信领红包。我在上班。"


@pytest.mark.parametrize(
    "parts",
    [
        ["他说：“涨了3.5%！”", "真的吗？！", "好"],
        ["Dr. Li paid $3.50, e.g. by card. ", 'She asked, "Why?" ', "No one knew."],
        ["第一句。", '"第二句。"', "他说好.", "我们走了"],
        ["it rained at 3.5 mm. ", "we stayed in."],
        ["见 t.cn/a?b=1 第一行\n", "（第二句。）", "第三句!", "第四句"],
    ],
)
def test_sentences_keep_closing_quotes_and_decimals(parts):
    assert sentences("".join(parts)) == parts


@given(st.text("好学习，。！” a.\n", max_size=200))
def test_passages_are_short_and_lose_no_more_than_scraps(text):
    found = list(passages(text, 16))
    assert "".join(sentences(text)) == text
    assert all(len(part) <= 48 and part in text for part in found)
    assert len("".join(text.split())) - len("".join("".join(found).split())) <= 3 * (
        len(text) // 8 + 1
    )


def package_score(selection, units, kind, count_repeats):
    sides = (
        [u for n, own in enumerate(units) if (n in selection) == side for u in own]
        for side in (1, 0)
    )
    scorer = rouge.Rouge([kind], exclusive=not count_repeats)
    return round(scorer.get_scores(*map(" ".join, sides))[0][kind]["f"], 6)


some_units = st.lists(
    st.lists(st.sampled_from("abcdefg"), min_size=1, max_size=7), min_size=3, max_size=6
)


@given(units=some_units, count_repeats=st.booleans())
def test_selections_equal_those_made_with_the_rouge_package(units, count_repeats):
    def score(selection):
        return package_score(selection, units, "rouge-1", count_repeats)

    everyone = range(len(units))
    best = sorted(everyone, key=lambda n: -score({n}))[:2]
    assert gaps.independent(units, 2, count_repeats) == sorted(best)
    second = max((n for n in everyone if n != best[0]), key=lambda n: score({best[0], n}))
    assert gaps.sequential(units, 2, count_repeats) == sorted([best[0], second])


@given(units=some_units)
def test_the_rouge_l_selection_equals_one_made_with_the_rouge_package(units):
    chosen, rest = [], list(range(len(units)))

    def size(part):
        return sum(len(units[n]) for n in part)

    while len(rest) > 1 and size(chosen) / size(rest) <= 0.25:
        chosen.append(max(rest, key=lambda n: package_score({*chosen, n}, units, "rouge-l", True)))
        rest.remove(chosen[-1])
    expected = rest if size(chosen) > size(rest) else sorted(chosen)
    assert gaps.by_rouge_l(units, list(map(len, units)), 0.25, True) == expected


def test_stop_words_are_whole_words():
    assert gaps.scoring_units("目的是 The 好的", {"的", "the"}) == list("目的是好")


@pytest.mark.parametrize("selection", ["lead", "random", "independent", "sequential", "rouge-l"])
def test_gaps_and_target_make_up_the_passage(selection, tiny_bert, backend_name):
    settings = {"selection": selection, "keep_share": 0, "rows": [(TEXT,)]}
    task = make_task("pegasus-pretrain", tiny_bert, make_backend(backend_name), **settings)
    source, target, *_ = task.vary(task.encode([(TEXT,)])[0], np.random.default_rng(0), 0).data
    taken, mask = sentences(task.tokenizer.decode(target)), task.tokenizer.special["mask"]
    assert len(taken) == source.count(mask) > 0
    assert (
        "".join(taken.pop(0) if i == mask else task.tokenizer.decode([i]) for i in source) == TEXT
    )


@pytest.mark.parametrize("model_type", ["bert", "pegasus", "t5", "gpt2"])
def test_the_decoder_never_sees_its_labels(model_type, backend, tmp_path):
    backbone = tiny_for(tmp_path, model_type, [(TEXT,)])
    task = make_task("pegasus-pretrain", backbone, backend, "pretrained", rows=[(TEXT,)])
    source, target, *_ = task.vary(task.encode([(TEXT,)])[0], np.random.default_rng(0), 0).data

    def states(fed):
        tokens, predicting = task.layout.whole(task.enclosed([source, source * 2]), [fed, fed[:1]])
        with backend.inference():
            return backend.numpy(task.backbone.forward(tokens, wanted=predicting))[: len(fed) + 1]

    for place in range(len(target)):
        changed = [*target[:place], 7, *target[place + 1 :]]
        same = np.isclose(states(changed), states(target), atol=1e-6).all(axis=1)
        assert same.tolist() == [n <= place for n in range(len(target) + 1)]


def test_a_span_query_sees_nothing_of_its_span(tiny_bert, backend_name):
    task = make_task("ernie-gen-pretrain", tiny_bert, make_backend(backend_name), rows=[(TEXT,)])
    task._spans = set(collocations([[20, 21, 22, n, 99 + n] for n in range(30, 70)]))
    assert span_starts([9, 20, 21, 22, 20, 21], task._spans) == [0, 1, 1, 1, 4, 4]
    tokens, queries = task.flows([Pair([8], [9, 20, 21, 22])])
    seen = tokens.visibility()[0][queries][:, 3:8].sum(axis=1) - 1
    assert seen.tolist() == [0, 1, 2, 3, 4, 0, 1, 1, 1, 4]
    assert tokens.positions[queries].tolist() == [4, 5, 6, 7, 8] * 2


def test_fragments_are_a_quarter_of_the_text_and_of_mixed_lengths():
    rng, sizes = np.random.default_rng(0), Counter()
    for _ in range(100):
        spans = fragments(400, 0.25, rng)
        edges = np.ravel(spans)
        assert (np.diff(edges) > 0).all() and edges[0] >= 0 and edges[-1] <= 400
        assert sum(b - a for a, b in spans) == 100
        sizes.update(b - a for a, b in spans)
    assert sorted(sizes) == list(range(1, 33))


def test_words_and_terms_are_masked_whole(tiny_bert, backend_name):
    tokenizer = make_task("unilm-sms", tiny_bert, make_backend(backend_name)).tokenizer
    text, rng = "公司合同中标金额万元", np.random.default_rng(0)
    masker = Masker(tokenizer, ["中标金额"], 0.15)
    units = masker.units(text, tokenizer.offsets(text))
    assert units.tolist() == [0, 0, 1, 1, 2, 2, 2, 2, 3, 3]
    ids = np.tile(tokenizer.encode([text])[0], 2000)
    units = np.tile(units, 2000) + np.arange(2000).repeat(10) * 4
    fed, places = masker.mask(ids, units, rng)
    assert np.array_equal(places, np.flatnonzero(np.isin(units, units[places])))
    assert len(places) / len(ids) == pytest.approx(0.15, abs=0.015)
    assert (fed[places] == tokenizer.special["mask"]).mean() == pytest.approx(0.8, abs=0.03)
    assert (fed[places] == ids[places]).mean() == pytest.approx(0.1, abs=0.02)
    assert np.array_equal(np.delete(fed, places), np.delete(ids, places))


@pytest.mark.parametrize("seed", range(20))
def test_sentence_objectives_have_the_right_labels(seed):
    passage, rng = Passage("", TEXT, "", "别处的话。"), np.random.default_rng(seed)
    asked = OBJECTIVES["reordering"].ask(passage, rng)
    assert (
        "".join(text for _, text in sorted(zip(ORDERS[asked.label], asked.segments, strict=True)))
        == TEXT
    )
    asked = OBJECTIVES["distance"].ask(passage, rng)
    first, second = asked.segments
    assert asked.label == (0 if first + second in TEXT else 1 if second in TEXT else 2)
    asked = OBJECTIVES["discourse"].ask(
        Passage("", "先说。下雨了，但是，比赛照常。完。", "", ""), rng
    )
    assert (asked.segments, asked.label) == (("下雨了，", "比赛照常。"), 0)


def test_token_objectives_have_the_right_labels(tiny_bert, backend_name):
    def labels(objective, *row):
        backend = make_backend(backend_name)
        task = make_task("ernie-pretrain", tiny_bert, backend, "pretrained", stages=objective)
        asked = task.vary(task.encode([row])[0], np.random.default_rng(0), 0).data
        return asked.labels[objective][1].tolist()

    assert labels("capitalisation", "", "在 New york 上班", "", "") == [0, 1, 0, 0, 0]
    assert labels("token-document", "学习好", "你好公司", "公", "") == [0, 1, 1, 0]


def test_each_stage_keeps_the_earlier_objectives_and_all_are_reported(tiny_bert, tmp_path):
    relevance = tmp_path / "relevance.tsv"
    relevance.write_text("".join(f"公司{n}\t中标\t{n % 3}\n" for n in range(30)), "utf-8")
    documents = [f"{TEXT}New {n}。{'但是，' * (n % 4 == 0)}好。" for n in range(900)]
    settings = {
        "relevance": relevance,
        "max_steps": 4,
        "out": tmp_path / "run",
        "passage_length": 64,
    }
    result = nlpkit.run("ernie-pretrain", documents, backbone=tiny_bert, **settings)
    for name in OBJECTIVES:
        assert {
            f"{name}-loss",
            f"{name}-accuracy",
        } <= result.metrics.keys() & result.dev.baseline.keys()
    task = nlpkit.load(result.path).task
    assert [len(task.shares(progress)) for progress in (0, 0.3, 0.6, 0.9)] == [1, 3, 5, 7]
    assert task.backbone.parameters["tasks.weight"].shape[0] == 7
    assert "中标" not in (result.path / "run.json").read_text("utf-8")


@pytest.mark.parametrize("task", ["pegasus-pretrain", "ernie-pretrain", "ernie-gen-pretrain"])
def test_a_folder_of_documents_becomes_a_backbone(task, tmp_path):
    rows = demo_rows(task, 40)
    (tmp_path / "corpus" / "more").mkdir(parents=True)
    (tmp_path / "corpus" / "a.txt").write_text("\n\n".join(t for (t,) in rows[:20]), "gb18030")
    (tmp_path / "corpus" / "more" / "b.jsonl").write_text(
        "".join(f'{{"title": "x", "content": "{text}"}}\n' for (text,) in rows[20:]), "utf-8"
    )
    settings = {"backbone": tiny_for(tmp_path / "base", "bert", rows), "max_steps": 12, "lr": 5e-3}
    result = nlpkit.run(task, tmp_path / "corpus", out=tmp_path / "run", **settings)
    assert result.metrics["loss"] < result.dev.baseline["loss"]
    assert "nlpkit run TASK --backbone" in invoke("predict", result.path, "你好").stderr
    for later in ("ernie-gen", "classify"):
        settings = {
            "backbone": result.path,
            "max_steps": 1,
            "max_length": 32,
            "out": tmp_path / later,
        }
        assert nlpkit.run(later, demo_rows(later, 30), **settings).steps == 1


def test_disguises_use_every_device_and_spare_links():
    clean = "加微信领红包，电话13800138000，网址 t.cn/AbC9"
    pairs = synthetic_pairs([("伽好", "加好")], [clean] * 300, 1.0)
    assert pairs == synthetic_pairs([("伽好", "加好")], [clean] * 300, 1.0)
    assert [target for _, target in pairs] == [clean] * 300 + ["加好"]
    assert all("t.cn/AbC9" in source for source, _ in pairs[:300])
    written = set("".join(source for source, _ in pairs))
    # Counted, traditional, look-alike, an odd digit, a symbol; and homophones of 红.
    assert set("伽紅江①*") <= written and set("洪宏虹鸿弘") & written


def test_a_backbone_pretrained_with_a_copy_head_is_not_exported(tiny_bert, backend_name):
    backend = make_backend(backend_name)
    with pytest.raises(nlpkit.NlpkitError, match="--set copy=false"):
        make_task("pegasus-pretrain", tiny_bert, backend).export("transformers")
    exported = make_task("pegasus-pretrain", tiny_bert, backend, copy=False).export("transformers")
    assert exported.checkpoint.config["architectures"] == ["BertForMaskedLM"]
