"""The CPU kernels, against NumPy in float64 and against the frameworks' own operations."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, in_new_process, log_softmax, make_backend, make_task, tiny_for

from nlpkit import NlpkitError
from nlpkit.core.backend import HeadNorms, Heads, Rotary
from nlpkit.core.tokens import Tokens
from nlpkit.plugins.backends.kernels.vectors import supports
from nlpkit.testing.backends import ACTIVATIONS

pytestmark = pytest.mark.skipif(not supports("fp32"), reason="the kernels need AVX2")

TOLERANCES = {"fp32": 2e-6, "bf16": 8e-3, "int8": 2e-2}
ROWS = [("加微信领红包" * 14, "加微信"), ("你好", "你好学习"), ("公司中标", "金额"), ("天地", "人")]
seeds = st.integers(0, 2**32)


@pytest.fixture(scope="module", params=TOLERANCES)
def ops(request, backend_name):
    if not supports(request.param):
        pytest.skip(f"this CPU has no {request.param}")
    return make_backend(backend_name, precision=request.param)


def normal(rng, *shapes):
    return [rng.normal(size=shape).astype("f4") for shape in shapes]


@given(
    seed=seeds, rows=st.sampled_from([1, 5, 6, 7, 385]), sizes=st.tuples(*[st.integers(1, 140)] * 2)
)
def test_linear_layers_of_any_shape(ops, seed, rows, sizes):
    rng, (outputs, inputs) = np.random.default_rng(seed), sizes
    x, weight, bias, residual = normal(rng, (rows, inputs), sizes, outputs, (rows, outputs))
    x *= rng.choice([0, 1e-3, 1, 1e3], (rows, 1))
    with ops.inference():
        found = ops.numpy(ops.add_linear(*map(ops.tensor, (residual, x, weight, bias)), 0.1))
    lengths = np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(weight, axis=1)
    error = abs(found - (x.astype("f8") @ weight.T + bias + residual))
    assert (error <= TOLERANCES[ops.precision] * lengths + 1e-6).all()


def test_the_largest_products_dont_overflow(ops):
    """Each weight is as large as its row allows, and meets inputs at the top of their range."""
    patterns = (np.arange(1, 2**16, 7)[:, None] >> np.arange(16) & 1).astype("f4")
    weight = np.pad(np.vstack([patterns, -patterns, 2 * patterns - 1]), ((0, 0), (16, 1)))
    x = np.pad(np.vstack([np.ones((1, 16), "f4"), patterns[-3000::500]]), ((0, 0), (16, 1)))
    with ops.inference():
        found = ops.numpy(ops.linear(ops.tensor(x), ops.tensor(weight)))
    np.testing.assert_allclose(found, x @ weight.T, rtol=0.04, atol=1e-5)


def test_a_row_has_the_same_bits_in_any_batch(ops):
    x, weight = normal(np.random.default_rng(0), (400, 70), (90, 70))
    with ops.inference():
        weight = ops.tensor(weight)
        together = ops.numpy(ops.linear(ops.tensor(x), weight, None, "gelu"))
        for rows in (1, 3, 6):
            few = ops.numpy(ops.linear(ops.tensor(x[-rows:]), weight, None, "gelu"))
            np.testing.assert_array_equal(together[-rows:], few)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_hold_from_zero_to_far_out(name, ops):
    """They come as the bias, which no precision rounds."""
    x = np.concatenate([np.linspace(-12, 12, 4801), [-1e9, -100, 100, 1e9]]).astype("f4")
    zero, weight = (ops.tensor(np.zeros((rows, 1), "f4")) for rows in (1, len(x)))
    with ops.inference():
        [found] = ops.numpy(ops.linear(zero, weight, ops.tensor(x), name))
    atol = 2.1e-4 if (name, ops.precision) == ("gelu", "int8") else 5e-7
    np.testing.assert_allclose(found, ACTIVATIONS[name](x.astype("f8")), rtol=5e-7, atol=atol)


@given(seed=seeds, width=st.integers(2, 200), centres=st.booleans())
def test_norms_of_any_width(backend_name, seed, width, centres):
    ops = make_backend(backend_name)
    x, weight, bias = normal(np.random.default_rng(seed), (3, width), width, width)
    x += 10
    y = x - x.mean(1, "f8", keepdims=True) * centres
    expected = y / np.sqrt((y * y).mean(1, keepdims=True) + 0.01) * weight + bias * centres
    with ops.inference():
        bias = ops.tensor(bias) if centres else None
        found = ops.numpy(ops.layer_norm(ops.tensor(x), ops.tensor(weight), bias, 0.01))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@given(
    seed=seeds,
    lengths=st.lists(st.sampled_from([1, 2, 7, 64, 65, 131]), min_size=1, max_size=3),
    width=st.sampled_from([1, 7, 32, 64, 81]),
    mask=st.sampled_from(["none", "causal", "any"]),
    window=st.sampled_from([None, 0, 3, 64]),
    pace=st.sampled_from([1, 1, 2]),
    biased=st.booleans(),
    key_heads=st.sampled_from([1, 2, 4]),
)
@settings(max_examples=120)
def test_attention_under_any_visibility(
    ops, seed, lengths, width, mask, window, pace, biased, key_heads
):
    rng, count = np.random.default_rng(seed), sum(lengths)
    tokens = Tokens.bidirectional([[0] * length for length in lengths])
    tokens = replace(
        tokens.causal() if mask == "causal" else tokens, positions=tokens.positions * pace
    )
    if mask == "any":
        tokens = replace(
            tokens, levels=rng.integers(4, size=count), reaches=rng.integers(4, size=count)
        )
    qkv, bias = normal(rng, (count, (4 + 2 * key_heads) * width), (5, 4))
    heads = Heads(4, width**-0.5, *((ops.tensor(bias), lambda offsets: offsets % 5) * biased))
    heads = replace(heads, key_count=key_heads, window=window)
    with ops.inference():
        found = ops.numpy(ops.attention(ops.tensor(qkv), ops.plan_attention(tokens, heads), 0))

    queries, both = np.split(qkv.astype("f8").reshape(count, -1, width).swapaxes(0, 1), [4])
    keys, values = np.split(both.repeat(4 // key_heads, axis=0), 2)
    scores = queries @ keys.transpose(0, 2, 1) * heads.scale
    scores += biased * bias.T[:, (tokens.positions - tokens.positions[:, None]) % 5]
    sees = (tokens.levels <= tokens.reaches[:, None]) | np.eye(count, dtype=bool)
    if window is not None:
        sees &= abs(tokens.positions - tokens.positions[:, None]) <= window
    scores[:, ~sees | (tokens.owners != tokens.owners[:, None])] = -np.inf
    expected = (np.exp(log_softmax(scores)) @ values).transpose(1, 0, 2).reshape(count, -1)
    np.testing.assert_allclose(found, expected, atol=10 * TOLERANCES[ops.precision])


@given(
    seed=seeds,
    half=st.sampled_from([1, 5, 32, 64, 70]),
    interleaved=st.booleans(),
    norms=st.booleans(),
)
def test_rotation_equals_a_complex_product(backend_name, seed, half, interleaved, norms):
    ops, rng = make_backend(backend_name), np.random.default_rng(seed)
    qkv, weights, frequencies = normal(rng, (3, 8, 2 * half), (2, 2 * half), half)
    rotary, positions = Rotary(frequencies, 1.5, interleaved), np.array([0, 7, 2])
    with ops.inference():
        own = HeadNorms(*map(ops.tensor, weights), 0.1) if norms else None
        plan, heads = ops.plan_rotation(positions, rotary), Heads(4, 1, key_count=2)
        found = ops.numpy(ops.rotate(ops.tensor(qkv.reshape(3, -1)), plan, heads, own))

    expected = qkv.astype("f8")
    x = expected[:, :6]
    if norms:
        x *= weights[[0, 0, 0, 0, 1, 1]] / np.sqrt((x * x).mean(2, keepdims=True) + 0.1)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, axis=2)
    turned = (a + 1j * b) * 1.5 * np.exp(1j * positions[:, None, None] * frequencies)
    a[:], b[:] = turned.real, turned.imag
    np.testing.assert_allclose(found, expected.reshape(3, -1), atol=5e-5)


@pytest.mark.parametrize("width", [1, 64, 77])
def test_gates_of_any_width(backend_name, width):
    ops, (a, b) = make_backend(backend_name), normal(np.random.default_rng(0), *[(3, width)] * 2)
    with ops.inference():
        gated = ops.numpy(ops.gated(ops.tensor(np.hstack([a, b])), "silu"))
        np.testing.assert_array_equal(ops.numpy(ops.multiply(ops.tensor(a), ops.tensor(b))), a * b)
    np.testing.assert_allclose(gated, ACTIVATIONS["silu"](a) * b, atol=1e-6)


@given(seed=seeds, width=st.integers(1, 300), k=st.integers(1, 70))
def test_scores_with_ties_and_banned_tokens(backend_name, seed, width, k):
    ops, rng, k = make_backend(backend_name), np.random.default_rng(seed), min(k, width)
    x = rng.choice([-np.inf, -200, *range(-30, 0)], (3, width)).astype("f4")
    x[:, rng.integers(width)] = -3
    with ops.inference():
        logs = ops.numpy(ops.log_softmax(ops.tensor(x)))
        values, columns = ops.top_k(ops.tensor(x), k)
    np.testing.assert_allclose(logs, log_softmax(x.astype("f8")), rtol=1e-6, atol=2e-6)
    np.testing.assert_array_equal(values, -np.sort(-x)[:, :k])
    np.testing.assert_array_equal(np.take_along_axis(x, columns, 1), values)
    assert all(len(set(row)) == k for row in columns)


@pytest.mark.parametrize("model_type", ["bert", "t5", "pegasus", "gpt2"])
@pytest.mark.parametrize("decoder", ["speculative", "beam"])
def test_generating_equals_the_frameworks_own_path(model_type, decoder, backend_name, tmp_path):
    """The outputs are long enough for the cache to grow, and end at different times."""
    folder, results = tiny_for(tmp_path, model_type, ROWS), []
    for kernels in (True, False):
        ops = make_backend(backend_name, kernels=kernels)
        task = make_task("ernie-gen", folder, ops, rows=ROWS, decoder=decoder, min_length=70)
        sources = task.tokenizer.encode([source for source, _ in ROWS])
        with ops.inference():
            results.append(task.generate(sources, [9, 70, 4, 12], 4))
    assert results[0] == results[1]
    assert all(text for [text] in results[0])


def test_the_kernels_follow_the_weights_as_they_change(ops):
    x, weight = ops.tensor(np.ones((1, 4), "f4")), ops.parameter(np.ones((1, 4), "f4"))
    for value in (2, -3):
        ops.assign(weight, np.full((1, 4), value, "f4"))
        with ops.inference():
            assert ops.numpy(ops.linear(x, weight)).item() == pytest.approx(4 * value, rel=1e-2)


def test_a_shape_that_doesnt_fit_is_refused(backend_name):
    ops = make_backend(backend_name)
    x, weight, scales = map(ops.tensor, normal(np.random.default_rng(0), (2, 3), (4, 5), 5))
    with ops.inference():
        with pytest.raises(ValueError, match="doesn't fit"):
            ops.linear(x, weight)
        with pytest.raises(ValueError, match="doesn't fit"):
            ops.layer_norm(x, scales, None, 0)
        for length, heads in ((3, 1), (2, 2)):
            plan = ops.plan_attention(Tokens.bidirectional([[0] * length]), Heads(heads, 1))
            with pytest.raises(ValueError, match="don't fit"):
                ops.attention(x, plan, 0)


def test_a_nan_shows_in_its_own_rows_and_no_others(ops):
    tokens = Tokens.bidirectional([[0] * length for length in (4, 3, 3, 3)])
    qkv = np.ones((13, 12), "f4")
    qkv[3, -1] = np.nan
    with ops.inference():
        x = ops.attention(ops.tensor(qkv), ops.plan_attention(tokens, Heads(1, 1)), 0)
        y = ops.numpy(ops.linear(x, ops.tensor(np.ones((1, 4), "f4"))))
    assert np.isnan(y[:, 0]).tolist() == [True] * 4 + [False] * 9


ONE_NORM = """
import logging, os, signal, sys, numpy as np
from nlpkit.core.registry import registry
logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message).9s")
ops = registry().load("backend", sys.argv[1])("cpu", "fp32")
def norm():
    with ops.inference():
        x, weight = ops.tensor(np.full((9, 1), -3, "f4")), ops.tensor(np.ones(1, "f4"))
        return ops.numpy(ops.layer_norm(x, weight, None, 0)).sum()
print(norm(), "numba.np.arraymath" in sys.modules, flush=True)
"""


def printed(code, backend_name, **environment):
    command, two = [sys.executable, "-c", code, backend_name], {"OMP_NUM_THREADS": "2"}
    return subprocess.check_output(command, env=os.environ | two | environment, text=True)


def test_kernels_are_stored_load_alone_and_are_made_again_if_damaged(backend_name, tmp_path):
    """Loading without Numba's library uses a private method. This fails if that changes."""
    run = partial(printed, ONE_NORM, backend_name, NUMBA_CACHE_DIR=str(tmp_path))
    assert run() == "Compiling\n-9.0 True\n"
    [index] = tmp_path.rglob("*.nbi")
    index.write_bytes(index.read_bytes()[:40])
    assert run() == "Compiling\n-9.0 True\n"
    assert run() == "-9.0 False\n"


NUMBA_ON_DEMAND = """
import os, sys
from click.testing import CliRunner
from nlpkit.cli import main
from nlpkit.engine.settings import TrainingSettings
from nlpkit.engine.training.step import Trainer
from simulated import simulated_gpu
from support import make_backend, make_task

name, model, folder = sys.argv[1], os.environ["MODEL"], os.environ["FOLDER"]
def report(what):
    print(what, sorted({"numba", "llvmlite"} & sys.modules.keys()))
def command(*words):
    done = CliRunner().invoke(main, [*words, "--backend", name])
    assert done.exit_code == 0, done.output
    report(words[0])

command("check", "unilm-sms", "--train", f"{folder}/rows.tsv", "--backbone", model)
command("export", model, "--to", "sentence-transformers", "--out", f"{folder}/exported")
embed = "embed", model, "--input", f"{folder}/texts.txt", "--output", f"{folder}/texts.npy"
command(*embed, "--device", "cpu", "--set", "kernels=false")
precision = "bf16" if name == "torch" else "fp32"  # On AMD, torch trains fp32 with a kernel.
task = make_task("unilm-sms", model, make_backend(name, precision=precision))
recipe = TrainingSettings(max_steps=2, batch_size=1)
list(Trainer(task, task.encode([("你好", "你好学习")]), recipe))
report("train")
ops = simulated_gpu(name)
with ops.inference():
    ops.cache(1)
report("gpu")
command(*embed, "--device", "cpu")
"""


def test_numba_is_imported_only_to_run_a_kernel(backend_name, tiny_bert, tmp_path):
    (tmp_path / "texts.txt").write_text("你好\n", "utf-8")
    (tmp_path / "rows.tsv").write_text("source\ttarget\n你好\t你好学习\n天地\t人\n", "utf-8")
    path = os.pathsep.join([str(TESTS), *sys.path])
    places = {"MODEL": str(tiny_bert), "FOLDER": str(tmp_path), "PYTHONPATH": path}
    assert printed(NUMBA_ON_DEMAND, backend_name, **places).splitlines() == [
        *(f"{what} []" for what in ("check", "export", "embed", "train", "gpu")),
        "embed ['llvmlite', 'numba']",
    ]


def test_with_torch_a_forked_child_can_predict():
    make_backend("torch")
    forks = "os.wait() if os.fork() else (signal.alarm(60), print('child', norm()))"
    assert printed(ONE_NORM + forks, "torch").endswith("child -9.0\n")


def test_int8_needs_the_kernels(backend_name):
    with pytest.raises(NlpkitError, match="kernels=true"):
        make_backend(backend_name, precision="int8", kernels=False)


def as_older(cpu, features):
    from numba.core.codegen import get_host_cpu_features

    if not set(features.split(",")) <= set(get_host_cpu_features().split(",")):
        pytest.skip(f"this CPU can't stand in for {cpu}")
    older = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    return older | {"ATEN_CPU_CAPABILITY": "avx2", "MKL_DEBUG_CPU_TYPE": "5"}


@pytest.mark.parametrize(
    ("cpu", "features"), [("haswell", "+avx2,+fma"), ("skylake-avx512", "+avx2,+fma,+avx512bw")]
)
def test_int8_passes_the_tests_above_without_vnni(cpu, features):
    make_backend("torch")
    chosen = "int8 and torch and not older and not vnni"
    command = [sys.executable, "-m", "pytest", __file__, "-qx", "-p", "no:cacheprovider", "-k"]
    environment = os.environ | as_older(cpu, features)
    done = subprocess.run([*command, chosen], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


@pytest.mark.parametrize(
    ("cpu", "features", "precision", "outcome"),
    [
        ("x86-64", "+sse2", "auto", "fp32 False"),
        ("haswell", "+avx2,+fma", "auto", "fp32 True"),
        ("x86-64", "+sse2", "int8", None),
        ("haswell", "+avx2,+fma", "int8", "int8 True"),
        ("alderlake", "+avx2,+fma,+avxvnni", "int8", "int8 True"),
        ("cascadelake", "+avx2,+fma,+avx512bw,+avx512vnni", "int8", "int8 True"),
    ],
)
def test_older_cpus_give_the_same_outputs(cpu, features, precision, outcome, backend_name, copiers):
    older = as_older(cpu, features)
    shown = (
        "from nlpkit.core.registry import registry; "
        f"ops = registry().load('backend', {backend_name!r})('cpu', {precision!r}); "
        "print(ops.precision, 'compiled kernels, to predict' in ops.describe()['fast_paths'])"
    )
    flags = ["--backend", backend_name, "--precision", precision, "--device", "cpu"]
    after = f"exec({shown!r})" if outcome else ""
    done = in_new_process(
        "predict", copiers["unilm-sms"], "公司中标金额", *flags, after=after, **older
    )
    if outcome:
        assert done.stdout == f"公司中标金额\n{outcome}\n"
    else:
        assert (done.returncode, "int8 is for predicting" in done.stderr) == (2, True)


def test_a_folder_named_coverage_does_no_harm(tmp_path):
    (tmp_path / "coverage").mkdir()
    command = [sys.executable, "-c", "import nlpkit.plugins.backends.kernels.operations"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
