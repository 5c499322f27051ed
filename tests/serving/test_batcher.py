"""How requests share the thread that computes. Each test counts steps, and times nothing."""

import signal
import threading
from collections import Counter
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("greenlet")

from nlpkit.core.decoder import shared_batches
from nlpkit.serving import batcher as batching
from nlpkit.serving.batcher import Batcher, QueueFullError, StoppedError

LARGE = [20_000]


@pytest.fixture(autouse=True, scope="module")
def _each_look_at_the_clock_takes_10_ms():
    ticks = count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batching, "time", SimpleNamespace(monotonic=lambda: next(ticks) / 100))
        yield


def drain(batcher):
    batcher.close()
    batcher.work()


def stepping(batcher, log, steps, at_step=lambda _: None):
    """A computation that pauses before each step, as a model does before each pass."""

    def compute(inputs):
        for step in range(steps):
            batcher.pause()
            log.append(inputs[0])
            at_step(step)
        return inputs

    return compute


def test_requests_share_a_batch_and_a_bad_one_fails_alone():
    batcher, calls = Batcher(most_waiting=5), []

    def compute(inputs):
        calls.append(inputs)
        return [1 / x for x in inputs]

    answers = [batcher.submit("a", compute, inputs) for inputs in ([1, 2], [0], [4])]
    other = batcher.submit("b", compute, [5])
    with pytest.raises(QueueFullError):
        batcher.submit("a", compute, [6])
    drain(batcher)
    assert [a.result(0) for a in (answers[0], answers[2], other)] == [[1, 0.5], [0.25], [0.2]]
    assert isinstance(answers[1].exception(0), ZeroDivisionError)
    assert calls[0] == [1, 2, 0, 4]


def test_small_requests_that_come_during_a_batch_make_the_next_one():
    batcher, calls = Batcher(most_waiting=100), []

    def compute(inputs):
        calls.append(inputs)
        if inputs == [0]:
            for n in range(1, 33):
                batcher.submit("a", compute, [n], [30])
                batcher.pause()
            batcher.close()
        return inputs

    batcher.submit("a", compute, [0], [30])
    batcher.work()
    assert calls == [[0], list(range(1, 33))]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.lists(st.integers(0, 20_000))), max_size=12))
def test_slices_keep_within_their_cost_and_every_answer_is_whole(requests):
    batcher, slices = Batcher(most_waiting=10_000, slice_cost=10_000), []

    def compute(inputs):
        slices.append([cost for _, cost in inputs])
        return stepping(batcher, [], 7)(inputs)

    inputs = [[(n, cost) for cost in costs] for n, (_, costs) in enumerate(requests)]
    answers = [
        batcher.submit(kind, compute, own, costs)
        for (kind, costs), own in zip(requests, inputs, strict=True)
    ]
    drain(batcher)
    assert [answer.result(0) for answer in answers] == inputs
    assert sum(map(len, slices)) == sum(map(len, inputs)) and batcher.unanswered == 0
    assert all(len(costs) == 1 or sum(costs) <= 10_000 for costs in slices)


def test_a_small_request_passes_many_long_ones_of_its_kind():
    batcher, log = Batcher(most_waiting=100), []
    for n in range(30):
        batcher.submit("a", stepping(batcher, log, 100), [n], LARGE)
    batcher.submit("a", stepping(batcher, log, 1), ["small"], [10])
    drain(batcher)
    assert log.index("small") < 30
    # A paused computation holds memory, so only four have begun before the first ends.
    assert set(log[:300]) == {0, 1, 2, 3, "small"}
    assert Counter(log) == dict.fromkeys(range(30), 100) | {"small": 1}


def test_long_requests_get_equal_time_however_long_their_steps_are():
    batcher, log = Batcher(most_waiting=2), []

    def take_ten_times_as_long(_):
        for _ in range(9):
            batching.time.monotonic()

    batcher.submit("a", stepping(batcher, log, 100, take_ten_times_as_long), ["slow"], LARGE)
    batcher.submit("b", stepping(batcher, log, 1000), ["quick"], LARGE)
    drain(batcher)
    steps = Counter(log[:500])
    assert 6 < steps["quick"] / steps["slow"] < 14


def test_a_cancelled_request_is_dropped_in_the_middle_of_an_input():
    batcher, log = Batcher(most_waiting=4), []
    compute = stepping(batcher, log, 1000, lambda step: step == 20 and dropped.cancel())
    dropped = batcher.submit("a", compute, ["first", "second"], LARGE * 2)
    batcher.submit("b", compute, ["never begun"]).cancel()
    kept = batcher.submit("a", stepping(batcher, [], 100), ["kept"], LARGE)
    drain(batcher)
    assert set(log) == {"first"} and len(log) < 30
    assert kept.result(0) == ["kept"] and batcher.unanswered == 0


def test_a_batch_goes_on_for_those_who_still_want_it():
    batcher = Batcher(most_waiting=2)
    compute = stepping(batcher, [], 50, lambda _: dropped.cancel())
    dropped, kept = (batcher.submit("a", compute, [name]) for name in ("dropped", "kept"))
    drain(batcher)
    assert kept.result(0) == ["kept"]


def test_giving_up_fails_every_request_and_ends_the_work():
    batcher, log = Batcher(most_waiting=9), []
    compute = stepping(batcher, log, 1000, lambda step: step == 20 and batcher.give_up())
    answers = [batcher.submit("a", compute, [n], LARGE) for n in range(6)]
    batcher.work()
    assert all(isinstance(answer.exception(0), StoppedError) for answer in answers)
    assert len(log) < 120
    with pytest.raises(StoppedError):
        batcher.submit("a", compute, [7])


def test_an_idle_batcher_hears_a_signal_that_another_thread_was_given():
    batcher, closed_by = Batcher(most_waiting=1), []

    def close(name):
        closed_by.append(name)
        batcher.close()

    earlier = signal.signal(signal.SIGTERM, lambda *_: close("signal"))
    rescue = threading.Timer(30, close, ["rescue"])
    try:
        rescue.start()
        threading.Timer(0.1, signal.raise_signal, [signal.SIGTERM]).start()
        batcher.work()
    finally:
        rescue.cancel()
        signal.signal(signal.SIGTERM, earlier)
    assert closed_by == ["signal"]


class Counting:
    """A shared batch, in which each input counts down to 0."""

    def __init__(self, after_step=lambda _: None):
        self.left, self.steps, self.after_step = {}, [], after_step

    def step(self):
        self.steps.append(sorted(self.left))
        self.left = {name: n - 1 / (name != "bad") for name, n in self.left.items()}
        self.after_step(len(self.steps))

    def compute(self, inputs):
        if not (shared := shared_batches.get()):
            return [1 / (name != "bad") and "plain" for name, _ in inputs]
        [(name, count)] = inputs
        self.left[name] = count
        try:
            while self.left[name]:
                shared.wait(self.step)
        finally:
            del self.left[name]
        return [f"after {len(self.steps)}"]


def test_a_request_joins_a_running_batch_and_leaves_it_when_it_is_done():
    batcher, answers = Batcher(most_waiting=9), {}

    def ask(name, count):
        answers[name] = batcher.submit("a", batch.compute, [(name, count)], joins=True)

    events = {2: lambda: ask("late", 3), 7: lambda: answers["dropped"].cancel(), 9: batcher.close}
    batch = Counting(lambda step: events.get(step, int)())
    ask("long", 10), ask("dropped", 50)
    batcher.work()
    assert [answers[name].result(0) for name in ("late", "long")] == [["after 5"], ["after 10"]]
    assert list(map(len, batch.steps)) == [2, 2, 3, 3, 3, 2, 2, 1, 1, 1]
    assert batcher.unanswered == 0


def test_if_a_shared_step_fails_only_the_request_at_fault_does():
    batcher, batch = Batcher(most_waiting=9), Counting()
    good, bad = (batcher.submit("a", batch.compute, [(n, 5)], joins=True) for n in ("good", "bad"))
    drain(batcher)
    assert good.result(0) == ["plain"] and isinstance(bad.exception(0), ZeroDivisionError)


def test_batches_that_never_run_dry_let_another_kind_begin():
    batcher, names = Batcher(most_waiting=99), count()

    def refill(kind, step):
        if not last.done() and step < 200:
            batcher.submit(kind, batches[kind].compute, [(str(next(names)), 2)], joins=True)

    batches = [Counting(partial(refill, kind)) for kind in range(4)]
    for kind, batch in enumerate(batches):
        batcher.submit(kind, batch.compute, [("first", 2)], joins=True)
    last = batcher.submit("another", lambda inputs: batcher.close() or inputs, [1])
    batcher.work()
    assert last.result(0) == [1] and max(len(batch.steps) for batch in batches) < 20
