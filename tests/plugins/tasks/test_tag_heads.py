"""The span head, and well-formed sequences of tags."""

import random
import re
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated import simulated_gpu, watching
from support import CHARACTERS, make_backend, make_task

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.data.readers import labelled_rows
from nlpkit.engine.settings import TrainingSettings
from nlpkit.engine.training.step import Trainer
from nlpkit.helpers.labels import groups
from nlpkit.plugins.tasks.tag.sequences import best_path
from nlpkit.plugins.tasks.tag.task import Tag

QUICK = {"max_steps": 150, "eval_steps": 150, "lr": 3e-3, "dropout": 0, "precision": "fp32"}
NAMES = {"天地公司": "ORG", "天地": "Place name"}
ROWS = [("在天地公司", [(1, 5, "ORG"), (1, 3, "LOC")]), ("你", [(0, 1, "LOC")]), ("学习好", [])]


def marked(text):
    found = ((m, label) for name, label in NAMES.items() for m in re.finditer(name, text))
    return sorted((*m.span(), label) for m, label in found)


def sentences(count):
    rng = random.Random(0)
    texts = (
        "".join(rng.sample([*rng.choices(CHARACTERS[12:], k=9), *NAMES], 8)) for _ in range(count)
    )
    return [(text, marked(text)) for text in texts]


def places(spans):
    return sorted((own["start"], own["end"], own["label"]) for own in spans)


def test_nested_entities_are_found_in_a_long_text(tiny_bert, tmp_path):
    nlpkit.run("tag", sentences(400), backbone=tiny_bert, out=tmp_path, max_length=14, **QUICK)
    text = "红包天地公司上班点击天地电话送" * 20
    long, empty = nlpkit.load(tmp_path).predict([text, ""])
    assert (places(long), empty) == (marked(text), [])
    with pytest.raises(NlpkitError, match="head=tags"):
        nlpkit.export(tmp_path, to="transformers", out=tmp_path / "exported")


def test_tags_keep_the_longer_of_two_entities(tiny_bert, backend_name):
    rows = labelled_rows(ROWS, Tag)
    task = make_task("tag", tiny_bert, make_backend(backend_name), rows=rows, head="tags")
    tags = [task.labels[n] for n in task.encode(rows)[0].data[1]]
    assert tags == ["O", "B-ORG", "I-ORG", "I-ORG", "I-ORG"]


def test_one_overlap_among_many_rows_is_taken_for_a_slip(tiny_bert):
    rows = labelled_rows([ROWS[0], *[ROWS[1]] * 200], Tag)
    tokenizer = nlpkit.load(tiny_bert, task="sentence-transformer").task.tokenizer
    heads = [Tag.study(own, tokenizer, Tag.Settings())["head"] for own in (rows, rows[:50])]
    assert heads == ["tags", "spans"]


def test_a_label_may_have_spaces():
    assert groups(["B-Place name", "I-Place name", "O"]) == [(0, 2, "Place name")]


def test_the_span_heads_window_doesnt_grow_with_the_text(tiny_bert, backend_name):
    rows = labelled_rows([("天地" * 2000, [(0, 2, "LOC")])], Tag)
    task = make_task("tag", tiny_bert, make_backend(backend_name), rows=rows, head="spans")
    assert task.facts["max_length"] == 256


def test_the_span_loss_is_the_papers(tiny_bert, backend_name):
    ops = make_backend(backend_name)
    task = make_task("tag", tiny_bert, ops, rows=(rows := labelled_rows(ROWS, Tag)))
    weight, bias = (task.state().weights[f"classifier.{name}"] for name in ("weight", "bias"))
    expected = 0
    with ops.inference():
        examples = task.encode(rows)
        for example, (text, wanted) in zip(examples, ROWS, strict=True):
            x = ops.numpy(task._states([example.data[0]])[0]) @ weight.T + bias
            x = x.reshape(len(text), 2, 2, 2, 32)  # labels, query or key, real or imaginary
            angles = np.arange(len(text))[:, None] / 10000 ** (np.arange(32) / 32)
            x = (x[..., 0, :] + 1j * x[..., 1, :]) * np.exp(1j * angles)[:, None, None]
            for n, label in enumerate(task.labels):
                scores = (x[:, n, 0] @ x[:, n, 1].conj().T).real / 8
                sums = [1, 1]
                for i, j in zip(*np.triu_indices(len(text)), strict=True):
                    is_wanted = (i, j + 1, label) in wanted
                    sums[is_wanted] += np.exp(-scores[i, j] if is_wanted else scores[i, j])
                expected += np.log(sums).sum() / 2
        assert ops.numpy(task.loss(examples)).item() == pytest.approx(expected, rel=1e-4)


def test_a_step_of_the_span_head_on_a_device_reads_nothing(tiny_bert, backend_name):
    ops = simulated_gpu(backend_name, "bf16" if backend_name == "torch" else "fp32")
    task = make_task("tag", tiny_bert, ops, rows=(rows := labelled_rows(ROWS, Tag)))
    trainer = Trainer(task, task.encode(rows), TrainingSettings(max_steps=2))
    trainer.take_step(1)
    with watching(ops) as watch:
        trainer.start_step(2)
    assert (watch.reads, watch.late_reads) == (0, 0) and watch.uploads <= 3
    with ops.inference():
        assert all(own["end"] <= 2 for own in task.predict([("天地",), ("人我你",)], 2)[0])


@pytest.mark.parametrize(
    ("tags", "grammar"),
    [
        (("O", "B-x", "I-x", "B-y", "I-y"), "(O|B-x(I-x)*|B-y(I-y)*)*"),
        (("O", "x-B", "x-M", "x-E", "x-S"), "(O|x-S|x-B(x-M)*x-E)*"),
    ],
)
@settings(max_examples=40, deadline=None)
@given(st.integers(1, 4), st.integers(0, 10**6))
def test_the_path_is_the_likeliest_well_formed_one(tags, grammar, length, seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(len(tags)), length)
    paths = product(range(len(tags)), repeat=length)
    valid = [path for path in paths if re.fullmatch(grammar, "".join(tags[n] for n in path))]
    best = max(valid, key=lambda path: probabilities[range(length), path].prod())
    assert tuple(best_path(probabilities, tags)) == best
