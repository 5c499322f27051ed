"""Every task, on every family of backbone, on every backend, from the registry."""

from contextlib import suppress

import pytest
from support import demo_rows, invoke, make_backend, tiny_for

import nlpkit
from nlpkit.core.backbone import ABILITIES
from nlpkit.core.registry import registry
from nlpkit.testing import TINY_CONFIGS, check_task

TASKS = dict(registry().usable("task"))
# One model type for each class: the others differ only in their weights' names.
TYPES = {registry().load("backbone", name): name for name in reversed(TINY_CONFIGS)}
PAIRS = [("加微信领红包", "加微信"), ("你好", "你好学习"), ("公司中标", "中标金额"), ("天地", "人")]
DOCUMENTS = [
    ("公司收到通知。但是合同尚未签订，因此存在风险。ABC Ltd 是对方。请注意风险。",),
    ("今天天气很好。我们去公园，其中有人带了 iPhone。然后大家回家。明天再来。",),
]
ROWS = {
    "sentence-transformer": [
        ("怎么退货", "如何退货", "1"),
        ("天气好吗", "天气怎样", "1"),
        ("怎么退货", "天气怎样", "0"),
        ("天气好吗", "如何退货", "0"),
    ],
    "classify": [
        ("股价上涨", "财经"),
        ("球队夺冠", "体育"),
        ("银行降息", "财经"),
        ("比赛延期", "体育"),
    ],
    "tag": [("我在北京", "O O B-LOC I-LOC"), ("上海很大", "B-LOC I-LOC O O")],
}
MEMORISED = ("exact-match", "accuracy", "f1")


def cells(possible):
    return [
        (task, model_type)
        for task, kind in TASKS.items()
        for backbone, model_type in TYPES.items()
        if (kind.needs in ABILITIES[backbone.family]) == possible
    ]


@pytest.fixture
def backends(device):
    """All that have the device. `check_task` compares only those that it is given together."""
    found = []
    for name in ("torch", "paddle"):
        with suppress(pytest.skip.Exception):
            make_backend(name, device)
            found.append(name)
    return found or pytest.skip(f"No backend has a {device}")


@pytest.mark.parametrize(("task", "model_type"), cells(possible=True))
def test_it_memorises_and_loads_again_alike_on_each_backend(task, model_type, backends, device):
    pretrains, generates = not TASKS[task].metrics, TASKS[task].decoder_name
    rows = ROWS.get(task) or (
        PAIRS if generates else DOCUMENTS if pretrains else demo_rows(task, 8)
    )
    settings = {"metric": "exact-match", "max_length": 32} if generates else {}
    if task == "ernie-pretrain":
        settings = {"stages": "masking+capitalisation+token-document+reordering+distance+discourse"}
    where = {"model_types": [model_type], "backends": backends, "device": device}
    steps = 30 if pretrains else 100 if task == "chat" else 70  # Its template dilutes the rows.
    scores = check_task(task, rows, max_steps=steps, **where, **settings)
    assert list(scores) == [(model_type, name) for name in backends]
    for own in scores.values():
        assert pretrains or next(own[name] for name in MEMORISED if name in own) == 1


@pytest.mark.parametrize(("task", "model_type"), cells(possible=False))
def test_an_impossible_pairing_is_refused_before_weights_load(task, model_type, tmp_path):
    (tiny_for(tmp_path, model_type, DOCUMENTS) / "model.safetensors").unlink()
    done = invoke("run", task, "--backbone", tmp_path)
    assert done.exit_code == 2
    assert "It pairs with: ernie-gen, unilm-sms, pegasus" in done.stderr


@pytest.mark.parametrize("model_type", ["pegasus", "gpt2"])
@pytest.mark.parametrize("task", ["pegasus", "ernie-gen"])
def test_the_copy_mechanism_suits_every_family(task, model_type):
    settings = {"copy": True, "metric": "exact-match", "max_length": 32, "max_steps": 70}
    scores = check_task(task, PAIRS, model_types=[model_type], **settings)
    assert {own["exact-match"] for own in scores.values()} == {1}


def test_summaries_take_lists_of_sentences_and_of_references(tmp_path):
    rows = [
        {"source": [f"Item {n} is new.", "It is red."], "target": [f"item {n}", "a red item"]}
        for n in range(20)
    ]
    backbone = tiny_for(tmp_path / "t5", "t5", [])
    result = nlpkit.run("pegasus", rows, backbone=backbone, max_steps=2, out=tmp_path / "run")
    assert result.dev.samples[0]["reference"][1] == "a red item"
    task = nlpkit.load(result.path).task
    examples = task.encode([(("a.", "b."), ("c", "d e"))])
    assert [task.tokenizer.decode(example.data.target) for example in examples] == ["c", "d e"]
    assert task.tokenizer.decode(examples[0].data.source) == "a. b."
