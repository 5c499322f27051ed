import subprocess
import sys
import weakref

import numpy as np
import pytest
from support import log_softmax, make_backend, make_task, tiny_for

from nlpkit import NlpkitError
from nlpkit.core.backend import Heads
from nlpkit.core.tokens import Tokens
from nlpkit.engine.settings import TrainingSettings
from nlpkit.engine.training.step import Trainer, batches, learning_rate
from nlpkit.plugins.backends.host import has_bf16, mkl_cpu_type
from nlpkit.testing.backends import ACTIVATIONS

ROWS = [
    ("加微信领红包", "加微信"),
    ("你好", "你好学习"),
    ("公司中标", "中标金额万元"),
    ("天地", "人"),
]


def losses(task, steps=4, **settings):
    recipe = TrainingSettings(
        tokenizer="lossless", max_steps=steps, batch_size=4, lr=3e-3, **settings
    )
    return [progress.loss for progress in Trainer(task, task.encode(ROWS), recipe)]


def test_adamw_with_clipping_and_accumulation_matches_the_formulas(backend):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2, 5)).astype("f4")
    parameters = [backend.parameter(value) for value in values]
    decays = np.array([[0.1], [0.0]])
    optimizer = backend.optimizer([([parameters[0]], 0.1), ([parameters[1]], 0.0)], clip=1.0)
    mean = square = np.zeros_like(values)
    for step, scale in enumerate([3.0, 0.01, 1.0], 1):
        gradient = (rng.normal(size=values.shape) * scale).astype("f4")
        with backend.training(0):
            for parameter, row in [*zip(parameters, gradient / 2, strict=True)] * 2:
                optimizer.backward(backend.sum(parameter * backend.tensor(row)))
        norm = np.linalg.norm(gradient)
        assert optimizer.step(0.05) == pytest.approx(norm, rel=1e-5)
        gradient *= min(1, 1 / norm)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        move = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        values = values * (1 - 0.05 * decays) - 0.05 * move
        np.testing.assert_allclose([backend.numpy(p) for p in parameters], values, atol=1e-5)


def test_non_finite_gradients_stop_training_before_they_spoil_weights(backend):
    parameter = backend.parameter(np.ones(2, "f4"))
    optimizer = backend.optimizer([([parameter], 0.0)], clip=1.0)
    with backend.training(0):
        optimizer.backward(backend.sum(parameter * float("inf")))
    with pytest.raises(NlpkitError, match="Lower --lr"):
        optimizer.step(0.1)
    assert backend.numpy(parameter).tolist() == [1, 1]


def test_fp16_skips_an_overflow_and_then_goes_on():
    backend = make_backend("torch", precision="fp16")
    parameter = backend.parameter(np.ones((1, 1), "f4"))
    optimizer = backend.optimizer([([parameter], 0.0)], clip=0)
    norms = []
    for _ in range(3):
        with backend.training(0):
            y = backend.linear(backend.tensor(np.full((1, 1), 10, "f4")), parameter)
            optimizer.backward(backend.float32(y))
        norms.append(optimizer.step(0.1))
    assert norms == [np.inf, np.inf, 10]
    assert backend.numpy(parameter).item() == pytest.approx(0.9)


def test_dropout_drops_its_share_in_training_only(backend):
    ones = backend.tensor(np.ones((400, 250), "f4"))
    with backend.training(1):
        first, second = (backend.numpy(backend.dropout(ones, 0.2)) for _ in range(2))
    with backend.training(1):
        np.testing.assert_array_equal(backend.numpy(backend.dropout(ones, 0.2)), first)
    assert np.unique(first).tolist() == [0, 1.25]
    assert (first == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.04, abs=0.005)
    assert backend.numpy(backend.dropout(ones, 0.2)).all()


def test_put_and_log_softmax(backend):
    x = np.random.default_rng(0).normal(size=(3, 700)).astype("f4") * 30
    np.testing.assert_allclose(
        backend.numpy(backend.log_softmax(backend.tensor(x))), log_softmax(x), atol=1e-4
    )
    for add, rows, expected in [(True, [2, 0, 2], [7, 1, 13]), (False, [2, 1, 0], [7, 6, 5])]:
        table, values = np.ones((3, 1), "f4"), np.array([[5], [6], [7]], "f4")
        result = backend.put(backend.tensor(table), np.array(rows), backend.tensor(values), add)
        assert backend.numpy(result).ravel().tolist() == expected


@pytest.mark.parametrize("name", ["unilm-sms", "ernie-gen"])
def test_the_backends_train_alike(name, tiny_bert, device):
    # On a GPU each framework draws its own dropout.
    dropout = 0.1 if device == "cpu" else 0.0
    on_torch, on_paddle = (
        losses(make_task(name, tiny_bert, make_backend(backend, device), dropout=dropout))
        for backend in ("torch", "paddle")
    )
    assert on_torch == pytest.approx(on_paddle, rel=1e-4)
    assert on_torch[-1] < on_torch[0]


def test_accumulation_changes_nothing(backend, tiny_bert):
    whole, split = (
        losses(make_task("ernie-gen", tiny_bert, backend), accumulate=n) for n in (1, 3)
    )
    assert whole == pytest.approx(split, rel=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(backend_name, device, precision, tiny_bert):
    if (backend_name, device) == ("paddle", "cpu") and (precision == "fp16" or not has_bf16()):
        with pytest.raises(NlpkitError, match="--precision auto"):
            make_backend(backend_name, device, precision)
        return
    exact, mixed = (
        make_task(
            "unilm-sms", tiny_bert, make_backend(backend_name, device, p), keep_contacts=False
        )
        for p in ("fp32", precision)
    )
    inputs = [row[:1] for row in ROWS]
    with mixed.backend.inference():
        before = mixed.predict(inputs, 4)
    assert losses(mixed, 60)[:3] == pytest.approx(losses(exact, 60)[:3], rel=0.05)
    with mixed.backend.inference():
        assert before != mixed.predict(inputs, 4) == [target for _, target in ROWS]


def test_the_schedule_warms_up_and_decays():
    recipe = TrainingSettings(tokenizer="lossless", lr=1.0, warmup=0.2)
    rates = [learning_rate(step, 10, recipe) for step in range(1, 11)]
    assert rates == pytest.approx([1 / 3, 2 / 3, 1, *(n / 8 for n in range(7, 0, -1))])


def test_an_epoch_holds_every_example_once():
    sizes = np.random.default_rng(0).integers(1, 50, 100)
    first, second = (np.concatenate(batches(sizes, 7, 0, epoch)).tolist() for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(100))
    assert first != second


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("AuthenticAMD avx2 fma avx512f avx512dq avx512cd avx512bw avx512vl", "7"),
        ("AuthenticAMD avx2 fma", "5"),
        ("AuthenticAMD sse2", None),
        ("GenuineIntel avx2 fma", None),
    ],
)
def test_mkl_is_told_only_of_instructions_that_exist(description, expected):
    assert mkl_cpu_type(frozenset(description.split())) == expected


def test_importing_paddle_leaves_the_users_settings_alone(monkeypatch):
    make_backend("paddle")
    monkeypatch.setenv("MKL_DEBUG_CPU_TYPE", "0")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    code = (
        "import logging, os, nlpkit.plugins.backends.paddle.backend;"
        "print(os.environ['MKL_DEBUG_CPU_TYPE'], os.environ['OMP_NUM_THREADS'],"
        "logging.getLogger().handlers)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("0 2 []\n", "")


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_frameworks_own_linear_layer_follows_the_formulas(activation, backend_name):
    backend, rng = make_backend(backend_name, kernels=False), np.random.default_rng(0)
    x, weight, bias = (rng.normal(size=shape).astype("f4") for shape in ((5, 9), (7, 9), 7))
    with backend.inference():
        found = backend.numpy(backend.linear(*map(backend.tensor, (x, weight, bias)), activation))
    np.testing.assert_allclose(found, ACTIVATIONS[activation](x @ weight.T + bias), atol=1e-5)


def test_padding_in_groups_changes_nothing(backend_name, device, tiny_bert):
    backend = make_backend(backend_name, device, kernels=False)
    backbone = make_task("unilm-sms", tiny_bert, backend).backbone
    # A GPU pads far more before it starts another group.
    sequences = [[7] * 3, [8] * 4] * 30 + [[9, 10] * 70, [11] * 2]
    plan = backend.plan_attention(Tokens.bidirectional(sequences), Heads(4, 1.0))
    assert plan.layout[0].padding.shape == (60, 4, 4)
    with backend.inference():
        together = backend.numpy(backbone.forward(Tokens.bidirectional(sequences)))
        alone = [backend.numpy(backbone.forward(Tokens.bidirectional([s]))) for s in sequences]
    np.testing.assert_allclose(together, np.vstack(alone), atol=1e-5)


def test_the_fused_losses_have_the_gradients_of_their_formulas(backend):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(4, 9)).astype("f4") * 40, np.array([0, 8, 3, 3])
    logits = backend.parameter(x)
    with backend.training(0):
        label, uniform = backend.label_and_uniform_losses(logits, labels)
        backend.sum(label * 0.7 + uniform * 0.2).backward()
    np.testing.assert_allclose(backend.numpy(uniform), -log_softmax(x).mean(1), rtol=1e-5)
    expected = 0.9 * np.exp(log_softmax(x)) - 0.7 * np.eye(9)[labels] - 0.2 / 9
    np.testing.assert_allclose(backend.numpy(logits.grad), expected, atol=1e-5)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(131, 1100, 130), (700, 129, 523)])
def test_training_on_amd_takes_the_kernels_product(rows, inputs, outputs, monkeypatch):
    ops, rng = make_backend("torch"), np.random.default_rng(0)
    if not ops._kernels:
        pytest.skip("this CPU doesn't run the kernels")
    monkeypatch.setattr("nlpkit.plugins.backends.torch.backend.cpu_flags", lambda: {"AuthenticAMD"})
    shapes = (rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)
    x, weight, bias, upstream = (rng.normal(size=shape).astype("f4") for shape in shapes)
    tensors = list(map(ops.parameter, (x, weight, bias)))
    with ops.training(0):
        (y := ops.linear(*tensors)).backward(ops.tensor(upstream))
    assert "Float32Linear" in y.grad_fn.name()
    wanted = x @ weight.T + bias, upstream @ weight, upstream.T @ x, upstream.sum(0)
    for found, own in zip([y, *(tensor.grad for tensor in tensors)], wanted, strict=True):
        np.testing.assert_allclose(ops.numpy(found), own, atol=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "ernie4_5"])
def test_todays_decoders_have_the_gradients_of_transformers(model_type, backend, tmp_path):
    """Their norms, rotations and grouped heads have gradients that are written by hand."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    folder = tiny_for(tmp_path, model_type, ROWS, tie_word_embeddings=True)
    ids = [[5, 9, 7, 30, 11], [8, 20, 6], [*range(5, 70)] * 2, [*range(6, 70)] * 2]
    backbone = make_task("pegasus", folder, backend, tokenizer="pretrained").backbone
    theirs = transformers.AutoModel.from_pretrained(folder)
    direction = np.random.default_rng(0).normal(size=(266, 32)).astype("f4")
    states = torch.cat([theirs(torch.tensor([own]))[0][0] for own in ids])
    (states * torch.tensor(direction)).sum().backward()
    with backend.training(0):
        states = backbone.forward(Tokens.bidirectional(ids))
        backend.backward((states * backend.tensor(direction)).sum())
    found = {name: backend.numpy(value.grad) for name, value in backbone.parameters.items()}
    found = backbone.table.write(found, transposed=False)
    for name, value in theirs.named_parameters():
        np.testing.assert_allclose(found[name], value.grad, atol=1e-3, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("first_weight", [0.0, 2.0])
def test_rms_norm_has_the_gradients_of_its_formula(first_weight, backend):
    x, upstream = np.random.default_rng(0).normal(size=(2, 3, 8)).astype("f4")
    scales = np.array([first_weight, *range(1, 8)], "f4")
    states, weight = backend.parameter(x), backend.parameter(scales)
    with backend.training(0):
        y = backend.layer_norm(states, weight, None, 0.0)
        backend.backward((y * backend.tensor(upstream)).sum())
    root = np.sqrt((x**2).mean(1, keepdims=True))
    inner, normal = upstream * scales, x / root
    of_x = (inner - normal * (inner * normal).mean(1, keepdims=True)) / root
    np.testing.assert_allclose(backend.numpy(states.grad), of_x, atol=1e-4)
    np.testing.assert_allclose(backend.numpy(weight.grad), (upstream * normal).sum(0), atol=1e-4)


def test_making_tensors_leaks_nothing(backend_name):
    backend, ids = make_backend(backend_name), np.arange(3)
    before = sys.getallocatedblocks()
    assert all(backend.numpy(backend.tensor(ids))[2] == 2 for _ in range(5000))
    assert sys.getallocatedblocks() - before < 1000


@pytest.mark.parametrize("kernels", [True, False])
def test_a_computed_weight_is_not_kept(kernels, backend_name):
    backend, rng = make_backend(backend_name, kernels=kernels), np.random.default_rng(0)
    x, weight = (rng.normal(size=(4, 8)).astype("f4") for _ in range(2))
    stored, bias, computed = backend.parameter(weight), backend.parameter(np.ones(4, "f4")), []
    with backend.inference():
        for scale in range(20):
            adapted = stored * scale
            computed.append(weakref.ref(adapted))
            found = backend.numpy(backend.linear(backend.tensor(x), adapted, bias))
            np.testing.assert_allclose(found, x @ weight.T * scale + 1, atol=1e-4)
    del adapted
    assert all(reference() is None for reference in computed) and not backend._prepared


def test_emulated_bf16_is_said_to_be_slow(monkeypatch, caplog):
    make_backend("torch")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert make_backend("torch", precision="auto").precision == "fp32" and not caplog.text
    make_backend("torch", precision="bf16")
    assert "slower than fp32" in caplog.text


def test_with_amx_torch_keeps_its_own_bf16_products(monkeypatch):
    make_backend("torch")
    flags = frozenset({"avx2", "avx512_bf16", "amx_bf16"})
    for module in ("base", "torch.backend"):
        monkeypatch.setattr(f"nlpkit.plugins.backends.{module}.cpu_flags", lambda: flags)
    backend = make_backend("torch", precision="bf16")
    assert make_backend("torch")._wants_kernels and not backend._wants_kernels
    with backend.inference():
        ones = backend.tensor(np.ones((2, 8), "f4"))
        y = backend.linear(ones, ones)
    assert (str(y.dtype), y.tolist()) == ("torch.bfloat16", [[8, 8], [8, 8]])


@pytest.mark.skipif(not has_bf16(), reason="this CPU has no bf16")
def test_a_run_shows_the_precision_that_it_trains_in(backend_name):
    backend = make_backend(backend_name, precision="auto")
    trains_in = {"torch": "bf16", "paddle": "fp32"}[backend_name]
    assert (backend.precision, backend.training_precision) == ("bf16", trains_in)
    assert str(backend) == f"{backend_name}, on the cpu, in {trains_in}"


def test_a_transposed_array_trains_like_any_other(backend_name):
    """A head that is read from Paddle's files is such a view."""
    rng, moved = np.random.default_rng(0), []
    weight, x, y = (rng.normal(size=(6, 6)).astype("f4") for _ in range(3))
    for array in (weight, np.asfortranarray(weight)):
        ops = make_backend(backend_name, precision="bf16" if backend_name == "torch" else "fp32")
        optimizer = ops.optimizer([([parameter := ops.parameter(array)], 0.0)], clip=0)
        with ops.training(0):
            outputs = ops.float32(ops.linear(ops.tensor(x), parameter))
            optimizer.backward(ops.sum(ops.sum(outputs * ops.tensor(y))))
        optimizer.step(0.1)
        moved.append(ops.numpy(parameter))
    np.testing.assert_allclose(*moved, atol=1e-6)
