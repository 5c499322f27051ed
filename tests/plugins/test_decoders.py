"""Decoders against transformers' `generate`, and against exact probabilities."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulated import simulated_gpu
from support import log_softmax, make_backend

from nlpkit.core.decoder import SamplingParams
from nlpkit.core.registry import registry
from nlpkit.plugins.decoders.nucleus import Nucleus
from nlpkit.testing.decoders import FunctionStep

END = 2


def decode(name, step, **settings):
    kind = registry().load("decoder", name)
    return kind(kind.Settings(**settings)).decode(step)


def table_scores(source, output):
    return np.random.default_rng([len(output), *source, *output]).normal(size=4) * 1.5


def all_outputs(source, limit):
    """Every possible output's log-probability."""
    found = {}
    for length in range(limit + 1):
        for output in product([0, 1, 3], repeat=length):
            tokens = [*output, END][:limit]
            logs = (log_softmax(table_scores(source, tokens[:n]))[t] for n, t in enumerate(tokens))
            found[output] = sum(logs)
    return found


@pytest.fixture(scope="module")
def bart():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{key}": n for key, n in sizes.items() for side in ("encoder", "decoder")}
    config = transformers.BartConfig(
        vocab_size=14, d_model=16, init_std=0.4, forced_eos_token_id=None, **sizes
    )
    torch.manual_seed(0)
    model = transformers.BartForConditionalGeneration(config).eval().requires_grad_(False)
    model.final_logits_bias[0, END] += 1.0
    return model


THEIR_NAMES = {
    "beams": "num_beams",
    "n": "num_return_sequences",
    "min_length": "min_new_tokens",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "forced_first_id": "forced_bos_token_id",
    "forced_last_id": "forced_eos_token_id",
}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"min_length": 5, "repetition_penalty": 1.6},
        {"no_repeat_ngram": 2, "forced_first_id": 5, "forced_last_id": END},
        {"no_repeat_ngram": 1},
        {"beams": 3, "n": 3},
        {"beams": 4, "length_penalty": 2.0, "early_stopping": True, "n": 2},
        {"beams": 2, "length_penalty": 1.5, "early_stopping": "never"},
        {"beams": 3, "length_penalty": -0.5, "min_length": 3},
        {"beams": 3, "repetition_penalty": 1.4, "no_repeat_ngram": 3},
        {"beams": 4, "forced_first_id": 0, "forced_last_id": END, "n": 2},
    ],
    ids=str,
)
def test_output_equals_transformers(settings, bart, backend):
    import torch

    def scores(source, output):
        decoded = torch.tensor([[END, *output]])
        return bart(torch.tensor([source]), decoder_input_ids=decoded).logits[0, -1].numpy()

    sources = np.random.default_rng(0).integers(3, 14, (5, 4)).tolist()
    theirs = {THEIR_NAMES.get(key, key): value for key, value in settings.items()}
    expected = [
        [
            [*row, END][: [*row, END].index(END)]
            for row in bart.generate(torch.tensor([s]), max_new_tokens=9, **theirs)[:, 1:].tolist()
        ]
        for s in sources
    ]
    step = FunctionStep(backend, scores, sources, 9)
    step.prompts = [[END]] * len(sources)
    assert decode("beam" if "beams" in settings else "greedy", step, **settings) == expected


@given(seed=st.integers(0, 10**6), alpha=st.sampled_from([0.0, 1.0, 3.0]))
def test_a_beam_wide_enough_finds_the_best_under_ernie_gens_penalty(seed, alpha, backend_name):
    step = FunctionStep(make_backend(backend_name), table_scores, [[seed]], 3)
    [[found]] = decode(
        "beam", step, beams=40, length_penalty=alpha, length_penalty_style="ernie-gen"
    )
    outputs = all_outputs([seed], 3)
    assert tuple(found) == max(outputs, key=lambda o: outputs[o] / ((5 + len(o)) / 6) ** alpha)


def test_samples_follow_the_model_and_are_drawn_without_replacement(backend):
    count = 4000
    sources = [[n] for n in range(count)]
    step = FunctionStep(backend, lambda _, output: table_scores([7], output), sources, 2)
    samples = [list(map(tuple, results)) for results in decode("sampling", step, n=2, top_k=0)]
    assert all(first != second for first, second in samples)
    chances = {output: np.exp(log) for output, log in all_outputs([7], 2).items()}
    firsts, seconds = (Counter(column) for column in zip(*samples, strict=True))
    for output, p in chances.items():
        assert firsts[output] / count == pytest.approx(p, abs=0.025)
        as_second = sum(q * p / (1 - q) for other, q in chances.items() if other != output)
        assert seconds[output] / count == pytest.approx(as_second, abs=0.025)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_p": 0.45}, [1, 0, 0]),
        ({"top_p": 0.7}, [0.625, 0.375, 0]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
    ],
)
def test_temperature_top_k_and_top_p(settings, expected, backend):
    logs = [np.log(0.5), np.log(0.3), -np.inf, np.log(0.2)]
    step = FunctionStep(backend, lambda *_: logs, [[n] for n in range(3000)], 1)
    counts = Counter(output[0] for [output] in decode("sampling", step, **settings))
    assert [counts[token] / 3000 for token in (0, 1, 3)] == pytest.approx(expected, abs=0.03)


def test_the_seed_decides_the_samples(backend):
    def sample(seed):
        step = FunctionStep(backend, table_scores, [[1], [2]], 8)
        return decode("sampling", step, n=4, seed=seed)

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize("name", ["greedy", "beam", "sampling"])
def test_banned_tokens_never_appear(name, backend):
    step = FunctionStep(backend, lambda *_: [-1.0, -9.0, -30.0, -2.0], [[1]], 5)
    step.banned_ids = [0, 3]
    assert decode(name, step) == [[[1] * 5]]


def test_ngrams_of_the_source_may_repeat(backend):
    step = FunctionStep(backend, lambda *_: [0.0, -1.0, -9.0, -2.0], [[0, 0], [3]], 4)
    outputs = decode("greedy", step, no_repeat_ngram=2, repeat_source=True)
    assert outputs == [[[0, 0, 0, 0]], [[0, 0, 1, 0]]]


def copying_scores(source, output):
    """Mostly the source's next token, as in restoration, but not always."""
    scores = np.random.default_rng([len(output), *source, *output]).normal(size=8)
    scores[[*source, END][min(len(output), len(source))]] += 2.5
    return scores


@given(
    sources=st.lists(st.lists(st.integers(3, 7), min_size=1, max_size=14), min_size=1, max_size=5),
    limit=st.integers(1, 20),
    ngram=st.integers(0, 3),
    least=st.integers(0, 6),
    penalty=st.sampled_from([1.0, 1.4]),
)
def test_greedy_and_speculative_equal_a_naive_loop(
    backend_name, sources, limit, ngram, least, penalty
):
    def naive(source):
        output = []
        while len(output) < limit:
            scores = copying_scores(source, output).astype("f4")
            for token in set(output):
                scores[token] *= penalty if scores[token] < 0 else 1 / penalty
            if len(output) < least:
                scores[END] = -np.inf
            for start in range(len(output) - ngram + 1) if ngram else ():
                if output[start : start + ngram - 1] == output[len(output) - ngram + 1 :]:
                    scores[output[start + ngram - 1]] = -np.inf
            if scores.argmax() == END:
                break
            output.append(int(scores.argmax()))
        return [output]

    rules = {"no_repeat_ngram": ngram, "min_length": least, "repetition_penalty": penalty}
    for name in ("greedy", "speculative"):
        step = FunctionStep(make_backend(backend_name), copying_scores, sources, limit)
        assert decode(name, step, **rules) == list(map(naive, sources))


def test_speculative_copies_in_few_passes(backend):
    source, passes = list(np.random.default_rng(0).integers(3, 90, 120)), []
    wanted = [*source[:40], 95, *source[42:], END]
    step = FunctionStep(
        backend, lambda _, o: np.arange(99) == [*wanted, *[END] * 40][len(o)], [source], 200
    )
    advance = step.advance
    step.advance = lambda tokens: passes.append(tokens) or advance(tokens)
    assert decode("speculative", step) == [[wanted[:-1]]]
    assert len(passes) < 12


@pytest.mark.parametrize(
    ("name", "settings", "released"),
    [
        (
            "sampling",
            {"n": 3, "seed": 5, "top_k": 6, "top_p": 0.95},
            ["34537 30417 306665", "711 75 5"],
        ),
        (
            "sampling",
            {"temperature": 3.0, "top_k": 0, "min_length": 70},
            ["703773313143461574171315107460566315404514016153516160360150360640703315", "406430"],
        ),
        (
            "beam",
            {"beams": 3, "n": 3, "length_penalty_style": "ernie-gen"},
            ["34767 34366 34367573", "75 73 760"],
        ),
    ],
)
def test_outputs_are_those_of_version_0_1_0(name, settings, released, backend_name):
    for backend in (make_backend(backend_name), simulated_gpu(backend_name)):
        step = FunctionStep(backend, copying_scores, [[3, 4, 5, 6, 7], [7, 5]], [72, 6])
        outputs = decode(name, step, **settings)
        assert [" ".join("".join(map(str, ids)) for ids in own) for own in outputs] == released


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (1.5, 0.8), (1, 0), (0, 1)])
def test_nucleus_samples_follow_transformers_distribution(temperature, top_p):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    scores, count = np.random.default_rng(0).normal(size=300).astype("f4") * 2.5, 4000
    scores[[0, END, 299]] = -np.inf
    logits = torch.tensor(scores)[None] / (temperature or 1e-4)
    expected = transformers.TopPLogitsWarper(top_p)(None, logits).softmax(1)[0].numpy()
    step = FunctionStep(make_backend("torch"), lambda *_: scores, [[0]] * count, 1)
    step.sampling = [SamplingParams(temperature, top_p, (n,)) for n in range(count)]
    drawn = np.bincount(np.ravel(Nucleus(Nucleus.Settings()).decode(step)), minlength=300)
    assert not drawn[expected == 0].any() and drawn[expected > 0.003].all()
    # After Anscombe's transform, each count has a deviation of 1.
    assert abs(2 * np.sqrt(drawn + 3 / 8) - 2 * np.sqrt(count * expected + 3 / 8)).max() < 4
