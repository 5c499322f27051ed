"""Layouts, the cache, the pointer and truncation, on untrained models."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein
from support import log_softmax, make_backend, make_task, save_tiny_bert

from nlpkit.core.arrays import Arrays
from nlpkit.plugins.tasks.generation.alignment import Alignment, run_lengths
from nlpkit.plugins.tasks.generation.layouts import InfillingLayout, PrefixLayout

TASKS = ["unilm-sms", "ernie-gen"]


@pytest.fixture(scope="module")
def lively_bert(tmp_path_factory):
    """Weights large enough for every token in sight to change the output."""
    return save_tiny_bert(tmp_path_factory.mktemp("lively"), scale=0.3)


@pytest.fixture(params=[(t, copy) for t in TASKS for copy in (True, False)], ids=str)
def task(request, lively_bert, backend):
    return make_task(request.param[0], lively_bert, backend, copy=request.param[1])


def picture(tokens):
    return ["".join(".x"[int(sees)] for sees in row) for row in tokens.visibility()[0]]


def test_the_prefix_mask():
    tokens, predicting = PrefixLayout(1).whole([[1, 5, 2]], [[6, 7]])
    assert picture(tokens) == ["xxx..", "xxx..", "xxx..", "xxxx.", "xxxxx"]
    assert tokens.segments.tolist() == [0, 0, 0, 1, 1]
    assert predicting.tolist() == [2, 3, 4]


def test_the_infilling_flows():
    tokens, predicting = InfillingLayout(3, start_id=1, query_id=9).whole([[1, 2]], [[6]])
    assert tokens.ids.tolist() == [1, 2, 1, 6, 9, 9]
    assert tokens.positions.tolist() == [0, 1, 2, 3, 3, 4]
    assert tokens.segments.tolist() == [0, 0, 3, 3, 3, 3]
    assert picture(tokens) == ["xx....", "xx....", "xxx...", "xxxx..", "xxx.x.", "xxxx.x"]
    assert predicting.tolist() == [4, 5]


def test_cached_batched_steps_give_each_uncached_single_loss(task):
    ops, rng = task.backend, np.random.default_rng(0)
    sources = [rng.integers(8, 20, n).tolist() for n in (3, 21, 9)]
    targets = rng.integers(8, 20, (3, 20))
    with ops.inference():
        step = task.step(sources, [99] * 3)
        scores = [step.start(), *(step.advance(column[:, None]) for column in targets.T)]
        logs = log_softmax(np.stack([ops.numpy(score) for score in scores], axis=1))
        examples = list(map(task.example, sources, targets.tolist()))
        alone = [ops.numpy(task.loss([example])).item() for example in examples]
        together = ops.numpy(task.loss(examples)).item()
    labels = np.column_stack([targets, [step.end_id] * 3])
    cached = -np.take_along_axis(logs, labels[:, :, None], axis=2).sum(axis=(1, 2))
    assert cached == pytest.approx(alone, rel=1e-5)
    assert together == pytest.approx(sum(alone), rel=1e-5)


def test_several_tokens_at_once_then_rewind_and_select(task):
    ops = task.backend
    sources, draft = [[8, 9, 10, 11], [12, 13]], np.array([[8, 9, 30], [12, 31, 32]])

    def one_at_a_time(source, tokens):
        step = task.step([source], [99])
        step.start()
        return np.vstack([ops.numpy(step.advance(np.array([[token]]))) for token in tokens])

    with ops.inference():
        step = task.step(sources, [99, 99])
        step.start()
        at_once = ops.numpy(step.advance(draft))
        expected = np.vstack(list(map(one_at_a_time, sources, draft)))
        np.testing.assert_allclose(at_once, expected, atol=1e-4)
        step.rewind(np.array([1, 3]))
        step.select(np.array([1, 0, 0]))
        after = ops.numpy(step.advance(np.array([[12], [10], [11]])))
        histories = [(sources[1], [12]), (sources[0], [8, 9, 10]), (sources[0], [8, 9, 11])]
        expected = [one_at_a_time(*history)[-1] for history in histories]
        np.testing.assert_allclose(after, expected, atol=1e-4)


@pytest.mark.parametrize("decoder", ["greedy", "speculative", "beam", "sampling"])
@pytest.mark.parametrize("name", TASKS)
def test_output_does_not_depend_on_the_batch(name, decoder, lively_bert, backend):
    task = make_task(
        name, lively_bert, backend, decoder=decoder, max_target_length=20, max_length=64
    )
    inputs = [("你好",), ("公司合同中标金额万元加微信电话点击领红包",), ("",), ("a1天",), ("你好",)]
    with backend.inference():
        together = task.predict(inputs, 64)
        assert together == [task.predict([row], 64)[0] for row in inputs]
    assert together[2] == ""
    assert any(together)


def test_gradients_reach_every_parameter(task):
    with task.backend.training(0):
        task.loss(task.encode([("加微信", "加微好")])).backward()
    for name, parameter in (task.backbone.parameters | task.parameters).items():
        assert np.abs(task.backend.numpy(parameter.grad)).max() > 0, name


def test_copy_is_off_for_a_backbone_trained_to_generate(tiny_bert, backend, monkeypatch):
    assert make_task("unilm-sms", tiny_bert, backend).parameters
    monkeypatch.setattr("nlpkit.plugins.backbones.architectures.encoder.Encoder.family", "decoder")
    assert not make_task("unilm-sms", tiny_bert, backend).parameters
    assert make_task("unilm-sms", tiny_bert, backend, copy=True).parameters


small_ids = st.lists(st.integers(5, 8), max_size=8)


@given(source=small_ids, output=small_ids)
def test_alignment_matches_a_naive_one(source, output):
    xp = Arrays(None)
    alignment = Alignment.begin(xp, [[1, *source, 2]]).after(np.array([output], dtype=int))
    cursors, recent = alignment.places()
    runs = run_lengths(xp, alignment.sources, recent[-1:])
    distances = []
    for j in range(len(source) + 1):
        read = source[:j]
        distances.append(Levenshtein.distance(read, output, weights=(3, 1, 2)))
        assert alignment.costs[0, -1, j + 1] + (j + 1) + 3 * len(output) == distances[-1]
        a, b = [1, *read], [1, *output]
        run = max(n for n in range(min(len(a), len(b)) + 1) if a[len(a) - n :] == b[len(b) - n :])
        assert runs[0, j + 1] == min(run, 7)
    assert cursors[-1] == 1 + np.argmin(distances)


@pytest.mark.parametrize("name", TASKS)
def test_truncation_keeps_a_short_target(name, tiny_bert, backend_name):
    task = make_task(name, tiny_bert, make_backend(backend_name), max_length=128)
    long, short = task.encode([("天" * 300 + "地" * 300, "人" * 10), ("天", "人")])
    source, target = map(task.tokenizer.decode, long.data[:2])
    assert target == "人" * 10
    assert long.weight == 11
    assert set(source) == {"地" if name == "ernie-gen" else "天"}
    tokens, _ = task.layout.whole([[0, *long.data[0], 0]], [long.data[1]])
    assert 126 <= tokens.positions.max() < 128
    assert (long.cut, short.cut) == (True, False)


def test_noise_replaces_an_exact_share_of_the_target(tiny_bert, backend):
    task = make_task("ernie-gen", tiny_bert, backend, noise=0.35, noise_with="token")
    target = list(range(10, 30))
    fed = task.vary(task.example([9], target), np.random.default_rng(0), 0).data.fed
    changed = [new for new, old in zip(fed, target, strict=True) if new != old]
    assert changed == [task.tokenizer.special["mask"]] * 7
    assert target == list(range(10, 30))


def test_documents_are_cut_into_consecutive_pairs(tiny_bert, backend):
    task = make_task("ernie-gen", tiny_bert, backend, pair_length=20)
    document = "".join(chr(0x4E00 + n) for n in range(205))
    rows = task.expand([(document,)], task.settings)
    assert rows[0][0] + "".join(target for _, target in rows) == document
    assert all(source and source + target in document for source, target in rows)
    assert len({len(source) for source, _ in rows}) > 3


def sms_parts(pair, backbone, backend_name):
    task = make_task("unilm-sms", backbone, make_backend(backend_name), max_length=64)
    examples = task.encode([pair])
    parts = [tuple(map(task.tokenizer.decode, example.data[:2])) for example in examples]
    return parts, [example.cut for example in examples]


@pytest.mark.parametrize(
    "clause", ["公*司*中*标*金*额,", "加*微*信13800138000领*红*包", "你*𠮷*好"]
)
def test_a_long_sms_pair_is_split_where_it_aligns(clause, tiny_bert, backend_name):
    source = "".join(clause + letter for letter in "abcdefghijkl")
    parts, cut = sms_parts((source, source.replace("*", "")), tiny_bert, backend_name)
    assert "".join(part for part, _ in parts) == source
    assert [target for _, target in parts] == [part.replace("*", "") for part, _ in parts]
    assert not any(cut)
    if clause.endswith(","):
        assert all(part.endswith(",") for part, _ in parts[:-1])
    if "138" in clause:
        assert sum(target.count("13800138000") for _, target in parts) == 12


def test_a_target_is_never_paired_with_a_stretch_that_it_is_not_from(tiny_bert, backend_name):
    parts, cut = sms_parts(("*" * 200 + "加微信", "加微信"), tiny_bert, backend_name)
    assert parts == [("*" * 61, ""), ("加微信", "加微信")]
    assert cut == [True, False]


def test_paddlenlps_separators_are_no_part_of_a_text_to_continue(lively_bert, backend):
    task = make_task("ernie-gen", lively_bert, backend, max_target_length=8)
    rows = [("天\x02地\x02，", "你\x02好"), ("new\x02york", "a\x02b")]
    assert task.expand(rows, task.settings) == [("天地，", "你好"), ("new york", "a b")]
    with backend.inference():
        separated, plain = task.predict([("天\x02地\x02，",), ("天地，",)], 2)
    assert separated == plain != ""


def test_a_title_of_separated_tokens_is_one_reference(tiny_bert, backend_name):
    task = make_task("pegasus", tiny_bert, make_backend(backend_name))
    rows = [("天", "\x02".join(["2020", *"中标 a"])), ("天", "公司\x02中标"), ("天", ("中", "标"))]
    assert task.questions(rows)[1] == ["2020中标 a", "公司中标", ["中", "标"]]
