"""A batch that is encoded in parts has the loss and the gradients of the whole batch."""

import numpy as np
import pytest
from support import CHARACTERS, make_task, save_tiny_bert

from nlpkit.engine.settings import TrainingSettings
from nlpkit.engine.training.step import Trainer, named_parameters

POSITIVE = [(CHARACTERS[n : 2 * n + 2], CHARACTERS[20 - n : 24]) for n in range(6)]
LABELLED = [(*pair, str(n % 2)) for n, pair in enumerate(POSITIVE)]


@pytest.fixture(scope="module")
def lively_bert(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("lively"), scale=0.2)


def first_step(task, rows, accumulate=1):
    """The loss, and the gradients that the optimizer is about to apply."""
    recipe = TrainingSettings(batch_size=len(rows), accumulate=accumulate)
    trainer, gradients = Trainer(task, task.encode(rows), recipe), {}
    ops, parameters, start_step = task.backend, named_parameters(task), trainer.optimizer.start_step

    def noting(*arguments):
        found = ops.mixed.gradients(list(parameters.values())).values()
        gradients.update(zip(parameters, map(ops.numpy, found), strict=True))
        return start_step(*arguments)

    trainer.optimizer.start_step = noting
    return trainer.take_step(1).loss, gradients


def assert_same(found, wanted):
    assert found[0] == pytest.approx(wanted[0], rel=1e-4) and wanted[0] > 0.1
    for name, gradient in wanted[1].items():
        np.testing.assert_allclose(found[1][name], gradient, rtol=1e-3, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("rows", [POSITIVE, LABELLED], ids=["in-batch", "cosent"])
def test_accumulating_changes_nothing(rows, lively_bert, backend):
    def step(accumulate):
        task = make_task("sentence-transformer", lively_bert, backend, rows=rows)
        return first_step(task, rows, accumulate)

    whole = step(1)
    assert_same(step(6), whole)
    assert_same(step(5), whole)


def test_running_out_of_memory_changes_nothing(lively_bert, backend, monkeypatch):
    whole, split = (
        make_task("sentence-transformer", lively_bert, backend, rows=POSITIVE) for _ in range(2)
    )
    forward = split.backbone.forward

    def within_a_limit(tokens, **options):
        if len(tokens.ids) > 25:
            raise MemoryError
        return forward(tokens, **options)

    monkeypatch.setattr(split.backbone, "forward", within_a_limit)
    assert_same(first_step(split, POSITIVE), first_step(whole, POSITIVE))


@pytest.mark.parametrize("name", ["classify", "sentence-transformer"])
def test_a_long_texts_windows_get_their_gradients(name, lively_bert, backend, monkeypatch):
    def step():
        return first_step(make_task(name, lively_bert, backend, rows=rows, max_length=10), rows)

    rows = [(CHARACTERS * 2, *LABELLED[0][1:]), *LABELLED[1:]]
    cached = step()
    monkeypatch.setattr(backend, "cache_gradient", lambda encode, batch: encode(batch))
    assert_same(cached, step())


@pytest.mark.parametrize("recompute", [False, True])
def test_both_passes_drop_the_same_units(recompute, lively_bert, backend):
    """Only then is the gradient the slope of the loss."""
    backend.settings.recompute = recompute

    def step(nudge):
        task = make_task("sentence-transformer", lively_bert, backend, dropout=0.3, rows=POSITIVE)
        name = next(name for name in task.backbone.parameters if name.endswith("0.contract.weight"))
        weight = backend.numpy(task.backbone.parameters[name])
        backend.assign(task.backbone.parameters[name], weight * (1 + nudge))
        loss, gradients = first_step(task, POSITIVE, accumulate=6)
        return loss, (gradients[name] * weight).sum()

    slope = (step(0.01)[0] - step(-0.01)[0]) / 0.02
    assert abs(slope) > 0.05
    assert step(0)[1] == pytest.approx(slope, rel=0.02)
