"""What a released version saved still opens, and gives the results that it gave then.

stored/0.1.0 was written by that version, from synthetic rows. Never write it again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import TESTS

import nlpkit
from nlpkit.testing.expecting import expect_alike

STORED = TESTS / "stored" / "0.1.0"
EXPECTED = json.loads((STORED / "expected.json").read_bytes())


def predictions(model, inputs):
    """Less `characters_read`, which that version didn't report."""
    return [
        {k: v for k, v in own.items() if k != "characters_read"} if isinstance(own, dict) else own
        for own in model.predict(inputs)
    ]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


@pytest.mark.parametrize("task", EXPECTED["runs"])
def test_a_run_gives_its_results(task, backend_name):
    model = nlpkit.load(STORED / task, backend=backend_name, precision="fp32")
    expected = EXPECTED["runs"][task]
    if "vectors" in expected:
        np.testing.assert_allclose(model.embed(expected["texts"]), expected["vectors"], atol=1e-4)
    else:
        expect_alike(
            predictions(model, expected["inputs"]), expected["outputs"], "outputs are the same"
        )


@pytest.mark.parametrize("name", EXPECTED["unfinished"])
def test_an_unfinished_run_ends_as_it_would_have(name, stored, backend_name):
    expected, identity = EXPECTED["unfinished"][name], Path(name, "unfinished.json")
    # A run names its backbone by its absolute path, which a fixture can't hold.
    backbone = {"backbone": str(Path("backbone").resolve())}
    identity.write_text(json.dumps(json.loads(identity.read_bytes()) | backbone))
    machine = {"backend": backend_name, "precision": "fp32"}
    settings = expected["settings"] | backbone | machine
    assert nlpkit.run(expected["task"], expected["rows"], out=name, **settings).resumed_from == 6
    outputs = predictions(nlpkit.load(name, **machine), expected["inputs"])
    expect_alike(outputs, expected["outputs"], "outputs are the same", tolerance=2e-3)


def test_a_run_with_the_lookahead_decoder_opens_with_greedy(stored):
    path, expected = Path("unilm-sms/run.json"), EXPECTED["runs"]["unilm-sms"]
    described = json.loads(path.read_bytes())
    described["settings"] |= {"decoder": "lookahead", "lookahead": 7}
    path.write_text(json.dumps(described))
    model = nlpkit.load("unilm-sms", precision="fp32")
    assert (model.choices.model.decoder, model.choices.model.predict_batch_size) == ("greedy", None)
    expect_alike(
        predictions(model, expected["inputs"]), expected["outputs"], "outputs are the same"
    )


def test_an_index_gives_its_hits_and_takes_more_rows(stored, backend_name):
    index, expected = (
        nlpkit.Index("index", backend=backend_name, precision="fp32"),
        EXPECTED["index"],
    )
    expect_alike(index.search(expected["queries"], 3), expected["hits"], "hits are the same")
    index.add(["公司收到通知"])
    assert index.search("公司收到通知", 1)[0]["text"] == "公司收到通知"
