"""Text in pieces: they join to the whole output, and none is taken back."""

import os
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from simulated import simulated_gpu, watching
from support import invoke, make_backend, make_task, tiny_for

import nlpkit
from nlpkit.core.decoder import SamplingParams
from nlpkit.plugins.decoders.nucleus import Nucleus
from nlpkit.plugins.tasks.generation.streaming import Detokenizer, StopStrings, TextStream, follow
from nlpkit.plugins.tokenizers.lossless import LosslessTokenizer
from nlpkit.plugins.tokenizers.pipeline import PipelineTokenizer

TEXT = "Hi 👨‍👩‍👧 你好，世界！ It's 1,000 km\n\n 𠮷 a-b é"
ROWS = [("天地人你我他", "好学习"), ("天" * 64, "地")]


def pipeline(model, decoder, pre_tokenizer=None):
    made = tokenizers.Tokenizer(model)
    made.decoder, made.pre_tokenizer = decoder, pre_tokenizer
    made.add_special_tokens(["</s>"])
    return PipelineTokenizer(made)


def numbered(tokens):
    return {token: n for n, token in enumerate(tokens)}


def each_kind_of_tokenizer():
    models, decoders, splitters = tokenizers.models, tokenizers.decoders, tokenizers.pre_tokenizers
    byte_level = models.BPE(numbered(sorted(splitters.ByteLevel.alphabet())), [])
    pieces = numbered(["<unk>", "▁", "a", "▁b", "好", *(f"<0x{n:02X}>" for n in range(256))])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    words = ["[UNK]", *"-/'’,.:($%1好as", "##0", "##00", "##o", "re", "000", "12"]
    return {
        "byte-level": pipeline(byte_level, decoders.ByteLevel(), splitters.ByteLevel(False)),
        "byte fallback": pipeline(
            models.BPE(pieces, [], unk_token="<unk>", byte_fallback=True),
            decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]),
            splitters.Metaspace(),
        ),
        "wordpiece": pipeline(
            models.WordPiece(numbered(words)), decoders.WordPiece(), splitters.BertPreTokenizer()
        ),
        "lossless": LosslessTokenizer(["end"], ["a", " ", "好"]),
    }


TOKENIZERS = each_kind_of_tokenizer()


def pieces_of(ids, tokenizer, spell=None):
    return list(map(Detokenizer(spell or tokenizer.decode, tokenizer.is_settled).add, ids))


@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize("kind", TOKENIZERS)
def test_whatever_ids_follow_no_text_is_taken_back(kind, strips):
    tokenizer, rng = TOKENIZERS[kind], np.random.default_rng(0)
    real, spaces, last = tokenizer.encode([TEXT, "\n" * 20, " a" * 8])

    def spell(ids):
        return tokenizer.decode(ids).strip() if strips else tokenizer.decode(ids)

    for _ in range(60):
        runs = [real[start : start + 12] for start in rng.integers(len(real), size=3)]
        runs += [*rng.integers(len(tokenizer), size=(3, 12)).tolist(), spaces]
        ids = [token for n in rng.permutation(len(runs)) for token in runs[n]] + last
        given = ""
        for count, piece in enumerate(pieces_of(ids, tokenizer, spell), 1):
            given += piece
            assert spell(ids[:count]).startswith(given)
        assert given == spell(ids)


@pytest.mark.parametrize("kind", ["byte-level", "lossless"])
def test_a_character_comes_with_its_last_byte(kind):
    [ids] = TOKENIZERS[kind].encode([TEXT])
    assert list(filter(None, pieces_of(ids, TOKENIZERS[kind]))) == list(TEXT)


@pytest.mark.parametrize(("kind", "text"), [("byte-level", TEXT), ("byte fallback", "😀" * 20)])
def test_spelling_takes_linear_time(kind, text, monkeypatch):
    tokenizer, counts = TOKENIZERS[kind], []
    is_settled = tokenizer.is_settled
    monkeypatch.setattr(tokenizer, "is_settled", lambda x: counts.append(len(x)) or is_settled(x))
    [ids] = tokenizer.encode([text * 50])
    pieces_of(ids, tokenizer)
    assert len(ids) > 3000 and sum(counts) < 40 * len(ids)


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", max_size=4), max_size=3))
def test_stop_strings_are_found_across_pieces(pieces, strings):
    whole, stop, given = "".join(pieces), StopStrings(strings), ""
    ends = (
        whole[: end - len(own)]
        for end in range(len(whole) + 1)
        for own in sorted(filter(None, strings), key=len, reverse=True)
        if whole[:end].endswith(own)
    )
    for n, piece in enumerate(pieces, 1):
        given += stop.add(piece, is_last=n == len(pieces))
        if stop.is_met:
            break
        assert len("".join(pieces[:n])) - len(given) < max([1, *map(len, strings)])
    assert given == next(ends, whole)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, copiers):
    made = dict(copiers)
    for name in ("t5", "gpt2"):
        base = tiny_for(tmp_path_factory.mktemp(name), name, ROWS)
        settings = {"backbone": base, "max_steps": 1, "max_target_length": 24}
        made[name] = nlpkit.run("pegasus", ROWS * 4, out=base / "run", **settings).path
    return made


def counting_steps(task):
    steps, extend = [], task.backbone.extend
    task.backbone.extend = lambda tokens, *more: steps.append(tokens) or extend(tokens, *more)
    return steps


@pytest.mark.parametrize("decoder", ["greedy", "speculative", "sampling"])
@pytest.mark.parametrize("run", ["ernie-gen", "t5", "gpt2"])
def test_the_pieces_join_to_predicts_output(run, decoder, runs, backend_name):
    settings = {"decoder": decoder, "min_length": 12, "max_target_length": 20}
    model = nlpkit.load(runs[run], backend=backend_name, precision="fp32", **settings)
    pieces = list(model.stream_text("天地人你我他"))
    assert len(pieces) > 1 and "".join(pieces) == model.predict("天地人你我他")
    assert list(model.stream_text("")) == []


@pytest.mark.parametrize(
    ("run", "settings"),
    [("unilm-sms", {}), ("t5", {"decoder": "beam"}), ("t5", {"decoder": "sampling", "n": 2})],
)
def test_an_output_that_can_change_comes_whole(run, settings, runs):
    model = nlpkit.load(runs[run], precision="fp32", min_length=6, **settings)
    assert list(model.stream_text("天地人你我他")) == [model.predict("天地人你我他")]


def test_a_plugin_that_edits_its_outputs_gives_them_whole(runs):
    model = nlpkit.load(runs["t5"], decoder="greedy", min_length=6)
    forwards = model.predict("天地人")

    class Backwards(type(model.task)):
        def spell(self, source, output):
            return super().spell(source, output)[::-1]

    model.task.__class__ = Backwards
    assert list(model.stream_text("天地人")) == [forwards[::-1]]


def test_a_model_that_doesnt_generate_says_so(tiny_bert):
    with pytest.raises(nlpkit.NlpkitError, match="doesn't generate text"):
        nlpkit.load(tiny_bert).stream_text("天")


def test_leaving_the_loop_stops_the_work_and_gradients_stay_on(runs):
    torch = pytest.importorskip("torch")
    model = nlpkit.load(runs["ernie-gen"], backend="torch", decoder="greedy", min_length=50)
    steps = counting_steps(model.task)
    for _ in model.stream_text("天地人"):
        assert torch.is_grad_enabled()
        break
    assert len(steps) == 1


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="there are no pseudo-terminals")
def test_a_terminal_gets_the_text_and_then_the_messages(runs):
    settings = ["--decoder", "greedy", "--set", "min_length=9", "--set", "max_target_length=9"]
    arguments = ["predict", str(runs["t5"]), "天地人", "--precision", "fp32", *settings]
    code = "import click; from nlpkit.cli import main; echo = click.echo\n"
    code += "click.echo = lambda text, **more: echo('|' + text, **more); main()"
    (screen, terminal), shown = os.openpty(), b""
    subprocess.run([sys.executable, "-c", code, *arguments], stdout=terminal, stderr=terminal)
    os.close(terminal)
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as reader:
        while more := reader.read(4096):
            shown += more
    line, message = shown.decode().splitlines()
    assert line.replace("|", "") == invoke(*arguments).stdout.strip()
    assert line.count("|") > 5 and "cut off" in message


MIXED = [
    SamplingParams(0.0),
    SamplingParams(1.0, 1.0, (1,)),
    SamplingParams(0.7, 0.5, (2,)),
    SamplingParams(2.0, 0.9, (3,)),
    SamplingParams(1.0, 1.0, (4,)),
]


def sampling_task(tmp_path, backend, bridge=""):
    settings = {"decoder": "greedy", "min_length": 30, "max_target_length": 30}
    base = tiny_for(tmp_path, "gpt2", ROWS)
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    task = make_task("pegasus", f"{bridge}{base}", backend, rows=ROWS, **settings)
    task.decoder = Nucleus(task.decoder.settings)
    return task


def sampled(task, most_sources, stop=()):
    streams = [TextStream(task, ("天地人"[: 1 + n % 3],), own, stop) for n, own in enumerate(MIXED)]
    texts = [""] * len(streams)
    with task.backend.inference():
        for pieces in follow(streams, most_sources):
            texts = [text + pieces.get(n, "") for n, text in enumerate(texts)]
    return texts, streams


def test_samples_depend_on_neither_the_batch_nor_the_device(tmp_path, backend_name):
    task = sampling_task(tmp_path, make_backend(backend_name))
    alone, steps = sampled(task, 1)[0], counting_steps(task)
    assert sampled(task, 8)[0] == alone and len(steps) == 29 and len(set(alone)) == len(MIXED)

    backend, watches = simulated_gpu(backend_name), set()
    task, repeat = sampling_task(tmp_path, backend), backend.arrays.repeat

    def watched(*arguments):
        with watching(backend) as watch:
            repeat(*arguments)
        watches.add((watch.reads, watch.uploads))

    backend.arrays.repeat = watched
    assert sampled(task, 3)[0] == alone and watches == {(0, 0)}


def test_recordings_serve_greedy_and_sampled_sources_alike(tmp_path):
    expected = sampled(sampling_task(tmp_path, make_backend("torch")), 1)[0]
    backend = simulated_gpu("torch", replay=True)
    assert sampled(sampling_task(tmp_path, backend), 1)[0] == expected and sum(backend.replays)


def test_a_stop_string_ends_its_own_sources_decoding(tmp_path):
    task = sampling_task(tmp_path, make_backend("torch"))
    whole, steps = sampled(task, 8)[0], counting_steps(task)
    stop = whole[1][4:7]
    texts, streams = sampled(task, 8, [stop])
    assert texts == [text.partition(stop)[0] for text in whole]
    assert [own.finish_reason for own in streams[1:3]] == ["stop", "length"]
    assert len(steps[0].lengths) == len(MIXED) > len(steps[-1].lengths)


def test_a_bridges_sources_wait_for_its_batch_to_end(tmp_path):
    pytest.importorskip("transformers")
    native = sampling_task(tmp_path, make_backend("torch"))
    bridged = sampling_task(tmp_path, make_backend("torch"), "transformers:")
    assert not bridged.joins_batches
    stop = [sampled(native, 1)[0][1][4:7]]
    assert sampled(bridged, 2, stop)[0] == sampled(native, 2, stop)[0]


def test_a_completion_leaves_out_a_character_that_its_limit_cuts(tmp_path):
    task = sampling_task(tmp_path, make_backend("torch"))
    task.tokenizer = TOKENIZERS["byte-level"]
    stream = TextStream(task, ("a",), SamplingParams())
    stream.ticket.outputs = [task.tokenizer.encode(["😀" * 8])[0][:30]]
    stream.ticket.finished.append(stream.ticket)
    assert (stream.read(), stream.finish_reason) == ("😀" * 7, "length")
