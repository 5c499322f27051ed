"""A generating task that declares only its columns and metrics, and has two inputs."""

from types import SimpleNamespace

import pytest
from support import CHARACTERS

import nlpkit
from nlpkit.core.registry import registry
from nlpkit.core.task import Column
from nlpkit.plugins.tasks.generation.task import GeneratingTask

ROWS = [
    (CHARACTERS[n : n + 3], CHARACTERS[n + 3 : n + 9], CHARACTERS[n + 3 : n + 9]) for n in range(24)
]
LONG = (CHARACTERS * 3)[:100]


class Plain(GeneratingTask):
    columns = (Column("question"), Column("context"), Column("answer"))
    metrics = ("rouge",)


@pytest.fixture(scope="module")
def run(tiny_bert, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry(), "_entries", list(registry()._entries))
        hook = nlpkit.hookimpl(lambda register: register("plain", f"{__name__}:Plain"))
        registry().add_plugin(SimpleNamespace(register_tasks=hook), "plain")
        settings = {"backbone": tiny_bert, "max_steps": 1, "max_length": 44}
        yield nlpkit.run("plain", ROWS, out=tmp_path_factory.mktemp("run"), **settings)


def source_read(model, row):
    """The texts that the backbone is given."""
    seen, step, task = [], model.task.step, model.task
    task.step = lambda sources, limits: seen.extend(sources) or step(sources, limits)
    model.predict([row])
    separator = seen[0].index(task.end_id)
    return task.tokenizer.decode(seen[0][:separator]), task.tokenizer.decode(seen[0][separator:])


def test_the_baseline_copies_the_longest_input(run):
    evaluation = nlpkit.load(run.path).evaluate(ROWS)
    assert set(evaluation.baseline.values()) == {1}


@pytest.mark.parametrize(
    ("lengths", "kept"),
    [((3, 6), (3, 6)), ((3, 100), (3, 17)), ((100, 3), (17, 3)), ((50, 100), (10, 10))],
)
def test_the_longest_input_is_cut_first(run, lengths, kept):
    model, row = nlpkit.load(run.path), tuple(LONG[:n] for n in lengths)
    assert source_read(model, row) == tuple(LONG[:n] for n in kept)
    assert model.characters_read([row]) == [None if kept == lengths else sum(kept)]


def test_training_cuts_the_inputs_in_the_same_way(run):
    task = nlpkit.load(run.path, max_source_length=9).task
    long, short = task.encode([("天地", LONG, "人"), ("天地", "你我", "人")])
    assert task.tokenizer.decode(long.data.source) == "天地" + LONG[:6]
    assert (long.cut, short.cut) == (True, False)


def test_the_data_is_checked(run, tiny_bert):
    report = nlpkit.check("plain", [*ROWS, ("天", LONG * 2, "地")], backbone=tiny_bert)
    assert (report["train"]["examples"], report["train"]["cut"]) == (25, 1)
