"""Decoding on a device: the CPU's tokens, from steps that need nothing of the host."""

import numpy as np
import pytest
from simulated import simulated_gpu, watching
from support import CHARACTERS, make_backend, make_task, save_tiny_bert, tiny_for

from nlpkit.core.decoder import SharedBatches, shared_batches
from nlpkit.plugins.tasks.generation.layouts import PrefixLayout

_RNG = np.random.default_rng(0)
TEXTS = ["".join(_RNG.choice(list(CHARACTERS[:12]), n)) for n in (1, 3, 34, 9, 17, 5, 2, 12, 7)]
ROWS = [(CHARACTERS, CHARACTERS), ("天" * 64, "地")]
RULES = {"no_repeat_ngram": 3, "repeat_source": True, "repetition_penalty": 1.2, "min_length": 4}
DECODERS = {
    "greedy": {"forced_first_id": 8, "forced_last_id": 9},
    "speculative": RULES,
    "beam": {"beams": 3, "n": 2} | RULES,
    "sampling": {"n": 3, "top_k": 8, "top_p": 0.9},
}
MODELS = {
    "bert": ("unilm-sms", True),
    "infilling bert": ("ernie-gen", True),
    "t5": ("pegasus", False),
    "gpt2": ("pegasus", False),
}
every_decoder = pytest.mark.parametrize("decoder", DECODERS)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folders = {name: tiny_for(tmp_path_factory.mktemp(name), name, ROWS) for name in ("t5", "gpt2")}
    lively = save_tiny_bert(tmp_path_factory.mktemp("bert"), scale=0.3)

    def build(model, decoder, backend, **settings):
        name, copies = MODELS[model]
        settings = {"copy": copies, "decoder": decoder} | DECODERS[decoder] | settings
        task = make_task(name, folders.get(model, lively), backend, rows=ROWS, **settings)
        task.spell = lambda _, ids: ids
        return task

    return build


def generate(task, texts=TEXTS, batch_size=4, more=9):
    sources = task.tokenizer.encode(texts)
    with task.backend.inference():
        return task.generate(sources, [len(ids) + more for ids in sources], batch_size)


def alone_on_the_cpu(build, model, decoder, texts=TEXTS, **options):
    return generate(build(model, decoder, make_backend("torch")), texts, 1, **options)


@every_decoder
@pytest.mark.parametrize("model", ["infilling bert", "t5"])
def test_sources_that_join_a_running_batch_get_their_own_tokens(
    model, decoder, build, backend_name
):
    expected = alone_on_the_cpu(build, model, decoder)
    for backend in (make_backend(backend_name), simulated_gpu(backend_name)):
        assert generate(build(model, decoder, backend)) == expected


@every_decoder
@pytest.mark.parametrize("model", ["bert", "t5"])
def test_a_step_reads_nothing_and_uploads_nothing(model, decoder, build, backend_name):
    backend, watches = simulated_gpu(backend_name), []
    task, repeat = build(model, decoder, backend), backend.arrays.repeat

    def watched(*arguments):
        with watching(backend) as watch:
            repeat(*arguments)
        watches.append((watch.reads, watch.uploads))

    backend.arrays.repeat = watched
    generate(task, TEXTS[:4], more=4)
    assert len(watches) > 1 and set(watches) == {(0, 0)}


def test_the_host_looks_once_in_eight_steps(build):
    backend = simulated_gpu("torch")
    task = build("t5", "beam", backend, min_length=99)
    counts = []
    for more in (8, 40):
        with watching(backend) as watch:
            generate(task, TEXTS[:1], more=more)
        counts.append(watch.reads)
    assert counts[1] - counts[0] == 2 * 32 // 8  # whether it has finished, and the cache's room


@every_decoder
@pytest.mark.parametrize("model", ["bert", "infilling bert", "t5", "gpt2"])
def test_one_batchs_recordings_give_another_batch_its_own_tokens(model, decoder, build):
    backend = simulated_gpu("torch", replay=True)
    task = build(model, decoder, backend)
    first, second = ["天地人", "你我他好学"], ["好学习公", "地天"]
    for _ in range(2):  # A shape is recorded when it comes again.
        generate(task, first, more=6)
    before = list(backend.replays)
    found = generate(task, second, more=6)
    assert found == alone_on_the_cpu(build, model, decoder, second, more=6)
    assert sum(backend.replays[: len(before)]) > sum(before) > 0


def test_batches_that_take_turns_share_the_recordings_memory(build):
    backend = simulated_gpu("torch", replay=True)
    task, texts = build("bert", "beam", backend, min_length=20), ["天地人", "好学习公"]
    with backend.inference():
        steps = [task.step([ids], [len(ids) + 22]) for ids in task.tokenizer.encode(texts)]
        searches = [task.decoder.search(step, task.decoder.settings, [0]) for step in steps]
        results = [search.look() for search in searches]
        while any(search.running for search in searches):
            for search, result in zip(searches, results, strict=True):
                if search.running:
                    search.run()
                    result |= search.look()
    expected = generate(build("bert", "beam", make_backend("torch"), min_length=20), texts, more=22)
    assert [result[0] for result in results] == expected and sum(backend.replays) > 8


def test_recordings_follow_the_weights(build):
    backends = [simulated_gpu("torch", "bf16", replay=replay) for replay in (True, False)]
    tasks = [build("bert", "beam", backend) for backend in backends]
    before = [generate(tasks[0], TEXTS[3:4]) for _ in range(2)][-1]
    for task in tasks:
        weight = task.backbone.parameters["1.expand.weight"]
        task.backend.assign(weight, np.random.default_rng(0).normal(size=weight.shape).astype("f4"))
    for _ in range(3):
        assert generate(tasks[0], TEXTS[3:4]) == generate(tasks[1], TEXTS[3:4]) != before


def test_a_plugins_layout_is_asked_at_every_step(build):
    class EveryOtherPosition(PrefixLayout):
        def target_flow(self, fed, first_positions):
            flow = super().target_flow(fed, first_positions)
            flow.positions[:] -= flow.positions % 2
            return flow

    task = build("bert", "greedy", simulated_gpu("torch", replay=True), forced_first_id=None)
    task.layout, source = EveryOtherPosition(1), task.tokenizer.encode(TEXTS[3:4])[0]
    with task.backend.inference():
        step, target = task.step([source], [9]), [8, 9, 10]
        scores = [step.start(), *(step.advance(np.array([[token]])) for token in target)]
        cached = -sum(s[0, token] for s, token in zip(scores, [*target, step.end_id], strict=True))
        assert cached.item() == pytest.approx(task.loss([task.example(source, target)]).item())
    assert generate(task, TEXTS[:3]) == generate(task, TEXTS[:3], batch_size=1)


def test_calls_that_share_batches_take_their_steps_together(build, backend_name):
    greenlet = pytest.importorskip("greenlet")
    task, rows = build("bert", "beam", make_backend(backend_name)), []
    extend, expected = task.backbone.extend, generate(task)
    task.backbone.extend = lambda tokens, *more: (
        rows.append(len(tokens.ids)) or extend(tokens, *more)
    )
    shared, found, calls = SharedBatches(greenlet.getcurrent().switch), {}, []

    def call(n):
        shared_batches.set(shared)
        [found[n]] = generate(task, TEXTS[n : n + 1], batch_size=64)

    with task.backend.inference():
        for turn in range(200):
            calls += [(greenlet.greenlet(call), turn)] * (turn < len(TEXTS))
            for step in {own.switch(n) for own, n in calls if not own.dead} - {None}:
                step()
    assert [found[n] for n in range(len(TEXTS))] == expected
    assert max(rows) >= 3 * 5


@pytest.mark.gpu
@every_decoder
@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_a_gpu_gives_the_cpus_tokens(model, replay, decoder, build, backend_name):
    task = build(model, decoder, make_backend(backend_name, "gpu", replay=replay))
    expected = generate(build(model, decoder, make_backend(backend_name, kernels=False)))
    assert [generate(task) for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize("name", ["pegasus", "ernie-gen"])
def test_a_long_prompt_is_read_in_chunks(name, backend_name, tmp_path, monkeypatch):
    """A mask over a whole prompt would grow with the square of its length."""
    folder = tiny_for(tmp_path, "qwen3", ROWS)
    for backend in (make_backend(backend_name), simulated_gpu(backend_name)):
        task, longest = make_task(name, folder, backend, rows=ROWS, decoder="beam"), []
        expected, forward = generate(task, TEXTS[:5], 8), task.backbone.forward

        def measured(tokens, *more, forward=forward, longest=longest):
            longest.append(tokens.lengths.max())
            return forward(tokens, *more)

        with monkeypatch.context() as patch:
            patch.setattr(task.backbone, "forward", measured)
            patch.setattr("nlpkit.plugins.tasks.generation.step._CHUNK", {backend.device: 8})
            assert generate(task, TEXTS[:5], 8) == expected
        assert max(longest) == 8 and len(longest) == 5


def test_a_batch_leaves_room_in_its_cache_for_the_longest_outputs(build, monkeypatch):
    task, sizes = build("gpt2", "greedy", make_backend("torch")), []
    step, expected = task.step, generate(task, TEXTS[5:], 64, 90)
    task.step = lambda sources, limits: sizes.append(len(sources)) or step(sources, limits)
    room = {"cpu": 250 * 2 * 2 * 32 * 4}  # tokens, layers, keys and values, width, bytes
    monkeypatch.setattr("nlpkit.plugins.tasks.generation.batching._MOST_CACHE_BYTES", room)
    assert generate(task, TEXTS[5:], 64, 90) == expected and max(sizes) == 2


def test_predicting_needs_no_inference_mode(build, backend_name):
    task = build("bert", "beam", make_backend(backend_name))
    sources = task.tokenizer.encode(TEXTS[:2])
    assert task.generate(sources, [10, 12], 2) == generate(task, TEXTS[:2])
