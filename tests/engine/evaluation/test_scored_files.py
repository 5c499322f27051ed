"""Whatever predict writes, score reads back as it was, or refuses."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import invoke

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.data.readers import input_dataset
from nlpkit.engine.inference.model import TEXT

RECORDS = ["o.jsonl", "o.json", "o.csv", "o.tsv", "o.xlsx"]
PIECES = ["天气", "好", "\n", "\r", "\\", "n", "\t", '"', ",", " ", "=", "'", "@", "-1", "["]
texts = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
spans = st.lists(
    st.builds(
        lambda text, start, label: {"text": text, "label": label, "start": start, "end": start + 2},
        st.sampled_from(["苏州", "[a]", "a\nb", "a\tb"]),
        st.integers(0, 2),
        st.sampled_from(["LOC", "ORG"]),
    ),
    max_size=2,
)
stars = st.sampled_from("1245")
ratings = st.builds(
    lambda label, own: {"label": label, "score": own, "probabilities": dict.fromkeys("1245", own)},
    stars,
    st.sampled_from([0.3, 0.5, 0.9]),
)
matches = st.sampled_from([0.1, 0.10001, 0.10002, 0.8]).map(
    lambda own: {"label": "similar" if own > 0.5 else "dissimilar", "score": own}
)
label_sets = st.lists(st.sampled_from(["体育", "a,b", "=财经"]), max_size=2, unique=True)
KINDS = {
    "texts": ("cer", "text", texts, texts.map("好".__add__)),
    "two texts": ("cer", "text", st.lists(texts, min_size=2, max_size=2), texts.map("好".__add__)),
    "spans": ("f1", "spans", spans, spans),
    "labels": ("accuracy", "label", ratings, stars),
    "stars": ("spearman", "label", ratings, stars),
    "cosines": ("spearman", "label", matches, stars),
    "label sets": ("f1", "labels", label_sets, label_sets),
}


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def scored(metric, predictions, references, *flags):
    """The scores, or the message that refuses them."""
    files = ["--predictions", predictions, "--references", references]
    done = invoke("score", "--metric", metric, *files, "--json", *flags)
    assert done.exit_code in (0, 2), done.stderr
    return done.stderr if done.exit_code else json.loads(done.stdout)["metrics"]


def predicted(run, folder, name, inputs, outputs, *flags, kind="text"):
    """The file that predict writes for a model that gives these outputs. None is stdout."""
    model = nlpkit.load(run, precision="fp32", **dict(flags))
    model.task.predict = lambda rows, batch_size: outputs
    model.task.output_kind = kind
    source = save(folder / "in.jsonl", ({"text": text} for text in inputs))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nlpkit.engine.inference.model.load", lambda *_, **__: model)
        target = ["--output", folder / name] if name else []
        done = invoke("predict", run, "--input", source, *target)
    assert done.exit_code in (0, 2), done.stderr
    if not name:
        (folder / "stdout.txt").write_bytes(done.stdout_bytes)
    return None if done.exit_code else folder / (name or "stdout.txt")


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(data=st.data())
def test_every_format_scores_the_same_or_is_refused(kind, copiers, tmp_path_factory, data):
    metric, shape, *sides = KINDS[kind]
    rows = data.draw(st.lists(st.tuples(texts.map("问".__add__), *sides), min_size=2, max_size=4))
    inputs, outputs, wanted = map(list, zip(*rows, strict=True))
    flags = [("decoder", "beam"), ("n", 2)] * (kind == "two texts")
    try:
        expected = nlpkit.score(metric, [own[0] for own in outputs] if flags else outputs, wanted)
    except NlpkitError:
        return
    folder = tmp_path_factory.mktemp("scored")
    references = save(folder / "references.jsonl", ({"target": own} for own in wanted))
    for name in [*RECORDS, "o.txt", None]:
        path = predicted(copiers["unilm-sms"], folder, name, inputs, outputs, *flags, kind=shape)
        found = scored(metric, path, references) if path else "refused"
        if name in RECORDS or not isinstance(found, str):
            assert found == pytest.approx(expected), name


@pytest.mark.parametrize("name", RECORDS)
@settings(max_examples=8)
@given(rows=st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_other_commands_read_records_back_as_they_were(name, copiers, tmp_path_factory, rows):
    inputs, outputs = map(list, zip(*rows, ("'@前台", "=1+1"), strict=True))
    path = predicted(copiers["unilm-sms"], tmp_path_factory.mktemp("read"), name, inputs, outputs)
    for column, written in (("text", inputs), ("output", outputs)):
        assert [text for (text,) in input_dataset(path, [TEXT], [], column).rows()] == written


def test_printed_labels_and_spans_are_scored(tmp_path):
    lines = tmp_path / "printed.txt"
    lines.write_text("晴\t0.9000\n雨\t0.6100\n", "utf-8")
    assert scored("accuracy", lines, save(tmp_path / "a.jsonl", "晴晴")) == {"accuracy": 0.5}
    lines.write_text("苏州 [LOC 0:2]\t太湖 [LOC 3:5]\n\n", "utf-8")
    wanted = [{"target": own} for own in ([{"label": "LOC", "start": 0, "end": 2}], [])]
    assert scored("f1", lines, save(tmp_path / "a.jsonl", wanted)) == {"f1": 2 / 3}


def test_a_line_that_may_hold_a_line_break_is_refused_with_the_flag(tmp_path):
    lines = tmp_path / "lines.txt"
    lines.write_text("C:\\new\n")
    references = save(tmp_path / "a.jsonl", [{"target": "C:\\new"}])
    assert "--columns 1," in scored("exact-match", lines, references)
    assert scored("exact-match", lines, references, "--columns", "1,") == {"exact-match": 1}
    assert scored("exact-match", lines, lines) == {"exact-match": 1}


@pytest.mark.parametrize(
    ("predictions", "references"),
    [
        ("B-ORG I-ORG O\nB-LOC\n", "B-ORG I-ORG B-LOC\nB-LOC\n"),
        ("B-ORG\nI-ORG\nO\n\nB-LOC\n", "B-ORG\nI-ORG\nB-LOC\n\nB-LOC\n"),
        ("银 B-ORG\n行 I-ORG\n京 O\n\n沪 B-LOC\n", "银 B-ORG\n行 I-ORG\n京 B-LOC\n\n沪 B-LOC\n"),
    ],
)
@pytest.mark.parametrize("suffix", ["txt", "conll"])
def test_files_of_tags_give_entity_f1(predictions, references, suffix, tmp_path):
    files = tmp_path / f"p.{suffix}", tmp_path / f"r.{suffix}"
    for path, content in zip(files, (predictions, references), strict=True):
        path.write_text(content, "utf-8")
    assert scored("f1,accuracy", *files) == {"f1": 0.8, "accuracy": 0.75}


def test_a_column_of_tags_gives_entity_f1(tmp_path):
    path = tmp_path / "both.tsv"
    path.write_text(
        "word\tprediction\ttarget\n苏\tB-LOC\tB-LOC\n州\tO\tI-LOC\n沪\tB-LOC\tB-LOC\n", "utf-8"
    )
    assert scored("f1", path, path) == {"f1": 0.5}


def test_a_whole_float_in_a_file_is_its_integer(tmp_path):
    (tmp_path / "p.csv").write_text("id,prediction\n1,2.0\n2,3.0\n3,4.0\n")
    (tmp_path / "r.txt").write_text("2\n3\n5\n")
    assert scored("accuracy", tmp_path / "p.csv", tmp_path / "r.txt") == {"accuracy": 2 / 3}


@pytest.mark.parametrize("gold", ["label", "input_score"])
def test_a_models_own_score_is_never_its_reference(gold, tmp_path):
    rows = ({gold: 3 - n, "output": "similar", "score": n / 10} for n in range(3))
    path = save(tmp_path / "o.jsonl", rows)
    assert scored("spearman", path, path) == pytest.approx({"spearman": -1})


def test_evaluate_refuses_labels_of_other_names_but_scores_a_model_that_is_wrong(
    tiny_bert, tmp_path
):
    run = nlpkit.run("classify", backbone=tiny_bert, max_steps=1, out=tmp_path)
    model = nlpkit.load(run.path)
    with pytest.raises(NlpkitError, match="no label in common"):
        model.evaluate([("天天", "sunny"), ("地地", "rainy")])
    odds = model.predict("天天")["probabilities"]
    assert model.evaluate([("天天", min(odds, key=odds.get))]).metrics["accuracy"] == 0


def test_a_run_says_once_that_no_label_is_in_common(tiny_bert, copy_rows, tmp_path, caplog):
    dev = [("天天", "sunny"), ("地地", "rainy")]
    recipe = {"backbone": tiny_bert, "max_steps": 3, "eval_steps": 1, "metric": "accuracy"}
    assert nlpkit.run("unilm-sms", copy_rows[:20], dev, out=tmp_path, **recipe).steps == 3
    assert len([text for text in caplog.messages if "The model is poor" in text]) == 1
