"""Training on a GPU never waits, and gives what a CPU gives.

Each test runs on a simulated GPU, and those that compare results on a real one too.
"""

import json
import os
import signal

import numpy as np
import pytest
from simulated import simulated_gpu, watching
from support import CHARACTERS, demo_rows, make_backend, make_task, tiny_for

import nlpkit
from nlpkit import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.core.tokens import Tokens
from nlpkit.engine.inference.model import Model
from nlpkit.engine.settings import TrainingSettings, choose
from nlpkit.engine.training.step import Trainer, named_parameters
from nlpkit.plugins.backends.gpu import replaying
from nlpkit.plugins.tasks.classify.task import Classify
from nlpkit.testing.expecting import expect_alike

TASKS = [
    *("unilm-sms", "ernie-gen", "pegasus", "classify", "tag", "sentence-transformer"),
    *("ernie-pretrain", "ernie-gen-pretrain", "pegasus-pretrain"),
]
PAIRS = [
    (CHARACTERS[n : n + a], CHARACTERS[-b:])
    for n, (a, b) in enumerate([(9, 3), (2, 5), (14, 1), (4, 4), (1, 2)])
]
# As long as PAIRS, with other tokens and other bounds between the sequences.
OTHER_PAIRS = [
    (CHARACTERS[-a:], CHARACTERS[n : n + b])
    for n, (a, b) in enumerate([(5, 4), (13, 2), (8, 4), (2, 1), (2, 4)])
]


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, backend_name):
    """Makes a backend on a GPU."""

    def make(precision="fp32", **settings):
        if request.param == "real":
            return make_backend(backend_name, "gpu", precision, **settings)
        if backend_name == "paddle" and precision != "fp32":
            pytest.skip("Paddle has no low-precision products on a CPU")
        return simulated_gpu(backend_name, precision, **settings)

    return make


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbones")
    kinds = ("bert", "t5", "gpt2", "bart")
    return {kind: tiny_for(folder / kind, kind, [(CHARACTERS,)]) for kind in kinds}


def demo_trainer(name, model_type, ops, folder, steps=3, **settings):
    kind, rows = registry().load("task", name), demo_rows(name, 12)
    backbone = tiny_for(folder, model_type, [(str(row),) for row in rows])
    rows = kind.expand(rows, choose(name, settings).task_settings)
    task = make_task(name, backbone, ops, rows=rows, **settings)
    return Trainer(
        task, task.encode(rows), TrainingSettings(max_steps=steps, batch_size=4, lr=1e-3)
    )


def loss_and_gradients(task, rows, seed=0):
    ops, parameters = task.backend, named_parameters(task)
    with ops.training(seed):
        ops.backward(loss := task.loss(task.encode(rows)))
    found = ops.mixed.gradients(list(parameters.values()))
    gradients = {list(parameters)[n]: ops.numpy(gradient) for n, gradient in found.items()}
    ops.mixed.clear(parameters.values())
    return ops.numpy(loss).item(), gradients


def joined(result):
    return result[0], {"all": np.concatenate([own.ravel() for own in result[1].values()])}


def assert_close(found, wanted, tolerance=2e-3):
    """A gradient's error is measured against its own size, or a small share of the largest."""
    assert found[0] == pytest.approx(wanted[0], rel=tolerance / 4)
    assert found[1].keys() == wanted[1].keys()
    least = max(map(np.linalg.norm, wanted[1].values())) / 100
    for name, gradient in wanted[1].items():
        error = np.linalg.norm(found[1][name] - gradient)
        assert error <= tolerance * max(least, np.linalg.norm(gradient)), name


@pytest.mark.parametrize(
    ("name", "model_type"),
    [*((name, "bert") for name in TASKS), ("pegasus", "t5"), ("pegasus", "bart")],
)
def test_a_step_reads_nothing_and_uploads_at_most_three_times(
    name, model_type, backend_name, tmp_path
):
    ops = simulated_gpu(backend_name, "bf16" if backend_name == "torch" else "fp32")
    trainer = demo_trainer(name, model_type, ops, tmp_path, steps=4)
    trainer.take_step(1)
    for step in (2, 3, 4):
        with watching(ops) as watch:
            trainer.start_step(step)
        assert (watch.reads, watch.late_reads) == (0, 0)
        assert 1 <= watch.uploads <= 3


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_nor_does_a_step_in_several_passes_read(precision, tmp_path):
    ops = simulated_gpu("torch", precision)
    trainer = demo_trainer("sentence-transformer", "bert", ops, tmp_path, max_length=8)
    trainer._passes = 2
    with watching(ops) as watch:
        trainer.start_step(1)
    assert watch.reads == 0 and watch.names.count("_fused_adamw_") == 2


def test_a_layer_casts_nothing_and_pads_nothing(backbones):
    def names(layers):
        ops = simulated_gpu("torch", "bf16")
        backbone = tiny_for(
            backbones["bert"].parent / str(layers), "bert", PAIRS, num_hidden_layers=layers
        )
        task = make_task("unilm-sms", backbone, ops, dropout=0.1)
        trainer = Trainer(task, task.encode(PAIRS), TrainingSettings(max_steps=2))
        trainer.take_step(1)
        with watching(ops) as watch:
            trainer.take_step(2)
        return watch.names

    one, two = names(1), names(2)
    assert len(two) - len(one) <= 33
    assert all(two.count(name) == one.count(name) for name in ("_to_copy", "index_select"))


@pytest.mark.parametrize("name", TASKS)
def test_every_task_trains_as_on_a_cpu(name, gpu, backend_name, tmp_path):
    on_gpu, on_cpu = (
        [progress.loss for progress in demo_trainer(name, "bert", ops, tmp_path / str(n))]
        for n, ops in enumerate([gpu(), make_backend(backend_name)])
    )
    assert on_gpu == pytest.approx(on_cpu, rel=2e-3)


LAYOUTS = [
    *(("unilm-sms", model_type) for model_type in ("bert", "t5", "gpt2", "bart")),
    *(("ernie-gen", model_type) for model_type in ("bert", "t5")),
    ("sentence-transformer", "bert"),
]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("name", "model_type"), LAYOUTS)
def test_a_recording_gives_another_batch_its_own_loss_and_gradients(
    name, model_type, precision, gpu, backend_name, backbones
):
    """The CPU plans its attention on the host, with other code."""
    eager, replayed, on_cpu = (
        make_task(name, backbones[model_type], ops, rows=PAIRS)
        for ops in (gpu(precision), gpu(precision, replay=True), make_backend(backend_name))
    )
    first = [loss_and_gradients(replayed, PAIRS) for _ in range(2)]
    [recording] = replayed.backbone._device_passes._replayer._recordings.values()
    assert recording.backward is not None
    found, wanted = (loss_and_gradients(task, OTHER_PAIRS) for task in (replayed, on_cpu))
    assert len(replayed.backbone._device_passes._replayer._recordings) == 1
    assert found[0] != pytest.approx(first[1][0], rel=1e-4)
    recording.is_warm = False  # So that the same pass now runs unrecorded.
    assert_close(
        found, loss_and_gradients(replayed, OTHER_PAIRS), 2e-3 if precision == "fp32" else 0.02
    )
    for own in (found, loss_and_gradients(eager, OTHER_PAIRS)):
        if precision == "fp32":
            assert_close(own, wanted)
        else:  # Rounding swamps a small gradient that is a sum of large terms.
            assert_close(joined(own), joined(wanted), 0.15)


@pytest.mark.parametrize(
    ("name", "model_type", "precision", "kernel"),
    [
        ("sentence-transformer", "bert", "bf16", "flash"),
        ("pegasus", "gpt2", "bf16", "flash"),
        ("pegasus", "bart", "fp16", "flash"),
        ("sentence-transformer", "bert", "fp32", "efficient"),
        ("pegasus", "bert", "bf16", "efficient"),
        ("pegasus", "t5", "bf16", "efficient"),
    ],
)
def test_attention_needs_no_mask_where_the_layout_allows(
    name, model_type, precision, kernel, backbones
):
    ops = simulated_gpu("torch", precision)
    task = make_task(name, backbones[model_type], ops, dropout=0.1, rows=PAIRS)
    with watching(ops) as watch:
        loss_and_gradients(task, PAIRS)
    kernels = [name for name in watch.names if "attention" in name]
    assert kernels and all(kernel in name for name in kernels)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_replay_draws_the_dropout_of_its_seed(precision, gpu, backbones):
    task = make_task("pegasus", backbones["bart"], gpu(precision, replay=True), dropout=0.3)
    unrecorded, other, replayed = (loss_and_gradients(task, PAIRS, seed) for seed in (1, 2, 1))
    assert_close(replayed, unrecorded, 2e-3 if precision == "fp32" else 0.05)
    assert other[0] != pytest.approx(unrecorded[0], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "accumulate", "recompute"),
    [
        ("sentence-transformer", {}, 3, False),
        ("sentence-transformer", {"max_length": 8}, 1, False),
        ("unilm-sms", {}, 3, False),
        ("unilm-sms", {}, 1, True),
    ],
    ids=["GradCache", "windows", "accumulation", "recompute"],
)
def test_replaying_suits_a_step_of_several_passes(
    name, settings, accumulate, recompute, gpu, backend_name, backbones
):
    def losses(ops):
        task = make_task(name, backbones["bert"], ops, rows=PAIRS, **settings)
        recipe = TrainingSettings(max_steps=4, lr=3e-3, accumulate=accumulate)
        return [progress.loss for progress in Trainer(task, task.encode(PAIRS), recipe)]

    ops = gpu(replay=True, recompute=recompute)
    assert losses(ops) == pytest.approx(losses(make_backend(backend_name)), rel=2e-3)
    assert recompute or max(getattr(ops, "replays", [4])) >= 3


def test_two_passes_may_await_one_backward_pass(gpu, backend_name, backbones):
    def found(ops):
        task = make_task("pegasus", backbones["bert"], ops)
        loss = task.loss
        task.loss = lambda examples: loss(examples[:5]) + loss(examples[5:])
        return [loss_and_gradients(task, PAIRS + OTHER_PAIRS) for _ in range(3)][-1]

    assert_close(found(gpu(replay=True)), found(make_backend(backend_name)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_predictions_are_replayed_with_the_newest_weights(precision, gpu, backend_name, backbones):
    ops, texts = gpu(precision, replay=True), [source[::-1] for source, _ in PAIRS]
    task, on_cpu = (
        make_task("sentence-transformer", backbones["bert"], own, rows=PAIRS)
        for own in (ops, make_backend(backend_name))
    )
    with ops.inference():
        task.embed([source for source, _ in PAIRS], 64)
        before = task.embed(texts, 64)
    list(Trainer(task, task.encode(PAIRS), TrainingSettings(max_steps=2, lr=0.03)))
    for name, value in task.backbone.parameters.items():
        on_cpu.backend.assign(on_cpu.backbone.parameters[name], ops.numpy(value))
    with ops.inference():
        after, wanted = task.embed(texts, 64), on_cpu.embed(texts, 64)
    np.testing.assert_allclose(after, wanted, atol=1e-3 if precision == "fp32" else 0.06)
    assert abs(after - before).max() > 0.3 and getattr(ops, "replays", [2])[0] == 2


def test_recordings_are_bounded(backbones, monkeypatch):
    monkeypatch.setattr(replaying, "_MOST_RECORDINGS", 2)
    ops = simulated_gpu("torch", replay=True)
    backbone = make_task("pegasus", backbones["bert"], ops).backbone
    with ops.inference():
        for length in (10, 30, 60, 100) * 2:
            assert backbone.forward(Tokens.bidirectional([[7] * length])).shape[0] == length
    assert ops.replays == [1, 1]


def test_a_skipped_step_changes_nothing(gpu):
    """An overflow in fp16 is skipped, and halves the scale."""

    def trained(factors):
        ops = gpu()
        ops.precision = "fp16"  # for the optimizer alone
        weight = ops.parameter(np.ones(3, "f4"))
        optimizer, norms = ops.optimizer([([weight], 0.1)], clip=1.0), []
        for factor in factors:
            with ops.training(0):
                optimizer.backward(ops.sum(weight * factor))
            norms.append(optimizer.step(0.1))
        return ops.numpy(weight), optimizer.state(), norms

    weight, state, norms = trained([np.inf, 0.1, np.nan, -3.0])
    wanted, unskipped, _ = trained([0.1, -3.0])
    np.testing.assert_allclose(norms, np.array([np.inf, 0.1, np.nan, 3]) * 3**0.5, rtol=1e-5)
    np.testing.assert_allclose(weight, wanted, rtol=1e-5)
    for key in ("moment0", "moment1", "counts"):
        np.testing.assert_allclose(state[key], unskipped[key], rtol=1e-5)
    assert (state["scaling"].tolist(), unskipped["scaling"].tolist()) == ([2**12, 1], [2**14, 2])


@pytest.fixture
def run(backend_name, tiny_bert, tmp_path, monkeypatch):
    """Runs on a simulated GPU, with recordings."""
    kind = type(simulated_gpu(backend_name))
    monkeypatch.setattr("nlpkit.engine.models.loading.choose_backend", lambda *_: kind)
    rows = [(CHARACTERS[n % 20 :][: 2 + n % 7] + str(n), "ab"[n % 2]) for n in range(48)]
    settings = {
        "backbone": tiny_bert,
        "precision": "fp32",
        "batch_size": 8,
        "epochs": 2,
        "replay": True,
    }

    def start(out="run", **changes):
        return nlpkit.run(
            "classify", rows[:40], rows[40:], out=tmp_path / out, **settings | changes
        )

    return start


def test_a_loss_is_read_a_step_late_and_the_run_resumes_exactly(run, monkeypatch):
    events, start_step = [], Trainer.start_step
    monkeypatch.setattr(Trainer, "start_step", lambda *a: events.append(-a[1]) or start_step(*a))
    whole = run("whole", on_step=lambda progress: events.append(progress.step))
    # The last step before an evaluation is read at once.
    assert events[:12] == [-1, -2, 1, -3, 2, -4, 3, -5, 4, 5, -6, -7]
    log = [json.loads(line) for line in (whole.path / "log.jsonl").read_text().splitlines()]
    assert [own["step"] for own in log] == [1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 10, 10]
    assert whole.loss == log[-2]["loss"]

    with pytest.raises(KeyboardInterrupt, match="Step 8 is saved"):
        run(on_step=lambda progress: progress.step == 7 and os.kill(os.getpid(), signal.SIGINT))
    resumed = run(save_steps=3)
    assert resumed.resumed_from == 8
    for name in ("model.safetensors", "log.jsonl"):
        assert (resumed.path / name).read_bytes() == (whole.path / name).read_bytes()


@pytest.mark.parametrize(("spoiled", "interrupts"), [(7, False), (8, False), (7, True)])
def test_a_step_that_diverged_is_never_saved(spoiled, interrupts, run, monkeypatch):
    loss, steps = Classify.loss, iter(range(1, 11))

    def on_step(progress):
        if interrupts and progress.step == spoiled - 1:
            raise KeyboardInterrupt

    whole = run("whole")
    with (
        monkeypatch.context() as patch,
        pytest.raises(NlpkitError, match=r"Lower --lr.*\n.*Step 5"),
    ):
        patch.setattr(
            Classify, "loss", lambda *a: loss(*a) * (np.nan if next(steps) == spoiled else 1)
        )
        run(save_steps=4, on_step=on_step)
    assert run().loss == whole.loss


@pytest.mark.parametrize("name", ["classify", "tag", "sentence-transformer"])
def test_prediction_tokenizes_while_the_device_works(name, backend_name, tmp_path, monkeypatch):
    monkeypatch.setattr("nlpkit.plugins.tasks.encoding._OVERLAPPED_INPUTS", 100)
    ops = simulated_gpu(backend_name)
    task, on_cpu = (
        demo_trainer(name, "bert", own, tmp_path / str(n)).task
        for n, own in enumerate([ops, make_backend(backend_name)])
    )
    task.facts["threshold"] = on_cpu.facts["threshold"] = 0.5
    texts = [CHARACTERS[n % 9 :][:4] + str(n) for n in range(250)]
    inputs = [(text, text[::-1])[: len(task.input_columns)] for text in texts]
    forward, collected = task.backbone.forward, []
    monkeypatch.setattr(
        task.backbone,
        "forward",
        lambda *a, **k: collected.append(watch.late_reads) or forward(*a, **k),
    )
    with watching(ops) as watch:
        found = Model(task, choose(name, {}), "", tmp_path).predict(inputs)
    assert (collected, watch.reads) == ([0, 0, 1], 0)
    wanted = Model(on_cpu, choose(name, {}), "", tmp_path).predict(inputs)
    expect_alike(found, wanted, "the outputs are the CPU's")


@pytest.mark.parametrize(
    ("cap", "fitting", "sizes"), [(30, 99, [30, 30, 30, 10]), (None, 40, [100, 50, *[25] * 4])]
)
def test_batches_shrink_to_a_cap_or_to_the_memory(cap, fitting, sizes, backbones, monkeypatch):
    task = make_task("sentence-transformer", backbones["bert"], simulated_gpu("torch"), rows=PAIRS)
    forward, seen = task.backbone.forward, []

    def limited(tokens):
        seen.append(len(tokens.lengths))
        if seen[-1] > fitting:
            raise MemoryError
        return forward(tokens)

    monkeypatch.setattr(task.backbone, "forward", limited)
    choices = choose("sentence-transformer", {"predict_batch_size": cap})
    assert len(Model(task, choices, "", None).embed(map(str, range(100)))) == 100
    assert seen == sizes
