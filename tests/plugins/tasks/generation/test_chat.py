"""The chat task, and instructions for the other tasks, against transformers."""

import json

import numpy as np
import pytest
from chat_models import TEMPLATES, tiny_chat_model, turns
from support import invoke, make_backend, make_task, tiny_for

import nlpkit
from nlpkit import NlpkitError
from nlpkit.engine.data.readers import labelled_rows
from nlpkit.plugins.tasks.chat.task import Chat
from nlpkit.testing import check_task

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

EXACT = {"precision": "fp32", "device": "cpu"}
PAIRS = [("加微信领红包", "加微信"), ("你好", "天气很好"), ("公司中标", "中标"), ("请问", "退货")]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {form: tiny_chat_model(tmp_path_factory.mktemp(form), form) for form in TEMPLATES}


def peer(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def their_answers(folder, conversations, thinking=None, **options):
    (model, tokenizer), answers = peer(folder), []
    asked = {} if thinking is None else {"enable_thinking": thinking}
    for messages in conversations:
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", **asked
        )
        ids = model.generate(**prompt, do_sample=False, **options)[0, prompt.input_ids.shape[1] :]
        answers.append(tokenizer.decode(ids, skip_special_tokens=True))
    return answers


def chat_task(folder, *conversations, **settings):
    rows = labelled_rows(list(conversations), Chat)
    task = make_task("chat", folder, make_backend("torch"), "pretrained", rows=rows, **settings)
    return task, task.encode(rows)


@pytest.mark.parametrize(
    ("form", "sequences"), [("qwen2", 1), ("llama3", 1), ("llama2", 1), ("qwen3", 3)]
)
def test_the_loss_is_that_of_each_answer_after_its_own_prompt(form, sequences, folders):
    messages = turns("Hello", " Fine ", "你好", "<think>\nso\n</think>\n\n42", "a", "b", system="s")
    (task, examples), (model, tokenizer) = chat_task(folders[form], messages), peer(folders[form])
    expected, count = 0.0, 0
    for n in (2, 4, 6):
        start = len(
            tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True).input_ids
        )
        ids = tokenizer.apply_chat_template(messages[: n + 1]).input_ids
        ids = torch.tensor(ids[: ids.index(tokenizer.eos_token_id, start) + 1])
        logits = model(ids[None]).logits[0, start - 1 : -1]
        expected += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum").item()
        count += len(logits)
    assert (len(examples), sum(example.weight for example in examples)) == (sequences, count)
    assert task.backend.numpy(task.loss(examples)).item() == pytest.approx(expected, rel=1e-5)


def learned_text(task, example):
    ids = np.array([*example.data.target, task.end_id])[example.data.learned]
    return task.tokenizer.pipeline.decode(ids.tolist(), skip_special_tokens=False)


def test_a_greeting_and_an_answer_of_no_weight_are_only_context(folders):
    messages = [{"role": "assistant", "content": "Hello"}, *turns("a", "bad", "b", "good")]
    messages[2]["weight"] = 0
    task, [example] = chat_task(folders["qwen2"], messages)
    assert learned_text(task, example) == "good<|im_end|>"
    assert "bad" in task.tokenizer.decode(example.data.source)


def test_answers_that_do_not_think_are_learned_after_an_empty_block(folders):
    task, [example] = chat_task(folders["qwen3"], turns("a", "b"))
    assert learned_text(task, example) == "b<|im_end|>"
    assert task.tokenizer.decode(example.data.source).endswith("</think>\n\n")


@pytest.mark.parametrize("copies", [False, True])
def test_long_conversations_keep_their_answers(copies, folders):
    long = turns("x" * 30, "one", "y" * 30, "two", "A" + "z" * 500 + "Z", "three", system="rule")
    task, examples = chat_task(
        folders["qwen2"], long, turns("q", "w" * 500), max_length=64, copy=copies
    )
    *whole, cut = (learned_text(task, example) for example in examples)
    assert whole == [f"{answer}<|im_end|>" for answer in ("one", "two", "three")]
    assert set(cut) == {"w"}
    assert [example.cut for example in examples] == [False, True, True, True]
    assert max(example.tokens for example in examples) == 63
    second, third = (task.tokenizer.decode(example.data.source) for example in examples[1:3])
    assert second == f"system\nrule\nuser\n{'y' * 30}\nassistant\n"
    assert third.startswith("system\nrule\nuser\nAzz") and third.endswith("zzZ\nassistant\n")
    pair = examples[-1].data
    ended = type(examples[-1])(pair._replace(learned=None), 0)
    assert task.backend.numpy(task.loss([ended]) - task.loss(examples[-1:])) > 1


def test_characters_read_counts_what_the_prompt_holds(folders):
    model = nlpkit.load(folders["qwen2"], max_length=128, system="rule")
    inputs = [turns("x" * 9), turns("x" * 90, "y", "xxx"), turns("x" * 5000)]
    prompts = (model.task.prompt((messages,))[1] for messages in inputs)
    held = [model.task.tokenizer.decode(ids).count("x") for ids in prompts]
    assert model.characters_read(inputs) == [None, *held[1:]]
    assert held[1] == 3 < held[2] < 64


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_published_model_answers_as_in_transformers(form, tmp_path):
    folder = tiny_chat_model(tmp_path, form, max_new_tokens=12, repetition_penalty=1.3)
    conversations = [turns("Hello"), turns("你好", "Fine", "how are you?", system="Be brief")]
    model = nlpkit.load(folder, **EXACT)
    assert model.choices.task_name == "chat"
    assert model.predict(["Hello", conversations[1], ""]) == [
        *their_answers(folder, conversations),
        "",
    ]


def test_any_of_several_end_tokens_ends_an_answer(tmp_path):
    model, tokenizer = peer(folder := tiny_chat_model(tmp_path))
    prompt = tokenizer.apply_chat_template(
        turns("a"), add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=30)[0, prompt.input_ids.shape[1] :].tolist()
    end = next(token for token in ids if token != ids[0])
    ends = {"eos_token_id": [tokenizer.eos_token_id, end]}
    (folder / "generation_config.json").write_text(json.dumps(ends))
    assert nlpkit.load(folder, **EXACT).predict("a") == tokenizer.decode(ids[: ids.index(end)])


@pytest.mark.parametrize("form", ["qwen2", "llama2"])
def test_with_no_template_a_text_is_continued(form, folders, tmp_path):
    model, tokenizer = peer(folders[form])
    ids = model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=8)[0]
    expected = tokenizer.decode(ids, skip_special_tokens=True).removeprefix("Hello")
    base = nlpkit.load(tiny_chat_model(tmp_path, form, ""), max_target_length=8, **EXACT)
    chat = nlpkit.load(folders[form], max_target_length=8, **EXACT)
    assert base.choices.task_name == "ernie-gen"
    assert base.predict("Hello") == chat.varied(template=False).predict("Hello") == expected


@pytest.mark.weights
def test_smollm2_answers_as_in_transformers():
    conversations = [
        turns("What is the capital of France?"),
        turns("Name three colours.", "1. Red\n\n2. Blue", "And a third?", system="Be brief."),
    ]
    expected = their_answers(
        "HuggingFaceTB/SmolLM2-135M-Instruct", conversations, max_new_tokens=24
    )
    for backend in ("torch", "paddle"):
        make_backend(backend)
        model = nlpkit.load("smollm2-135m", backend=backend, max_target_length=24, **EXACT)
        assert model.predict(conversations) == expected
    assert "Paris" in expected[0]


def trained(task, rows, backbone, out, **settings):
    recipe = {"max_steps": 70, "eval_steps": 70, "lr": 5e-3, "dropout": 0, **settings}
    other = [("Hello", "Fine")]
    return nlpkit.run(task, rows, other, backbone=backbone, out=out, **recipe, **EXACT).path


@pytest.mark.parametrize("form", ["qwen3", "ernie", "plain"])
def test_a_run_keeps_its_template_and_exports_it(form, folders, tmp_path):
    rows = [turns(a, b, "and?", b[::-1]) for a, b in PAIRS[:2]]
    backbone = folders.get(form) or tiny_chat_model(tmp_path / "base", "qwen2", "")
    run = trained("chat", rows, backbone, tmp_path / "run")
    asked, answers = (
        [row[:n] for row in rows for n in (1, 3)],
        [t["content"] for row in rows for t in row[1::2]],
    )
    assert nlpkit.load(run, **EXACT).predict(asked) == answers
    exported = nlpkit.export(run, "transformers")
    assert their_answers(exported, asked, False) == answers
    assert nlpkit.load(exported, thinking=False, **EXACT).predict(asked) == answers


@pytest.mark.parametrize("task", ["pegasus", "unilm-sms", "ernie-gen"])
def test_an_untrained_model_follows_an_instruction(task, folders):
    settings = {"keep_contacts": False} if task == "unilm-sms" else {"max_target_length": 20}
    model = nlpkit.load(
        folders["qwen3"], task=task, instruction="Say {text} again", **settings, **EXACT
    )
    most = 2 * len(model.task.tokenizer.encode(["Hello there"])[0]) + 16
    most = settings.get("max_target_length", most)
    [expected] = their_answers(
        folders["qwen3"], [turns("Say Hello there again")], False, max_new_tokens=most
    )
    assert model.predict("Hello there") == expected


def prompts(task, *texts):
    return [task.tokenizer.decode(ids) for ids in task.enclosed(task.tokenizer.encode(texts))]


def test_the_default_instruction_is_in_the_texts_language(folders):
    chinese, english = prompts(nlpkit.load(folders["llama3"], task="pegasus").task, "你好", "Hi")
    assert "概括" in chinese and "Summarize" in english
    assert prompts(nlpkit.load(folders["llama3"], task="pegasus", instruction="").task, "Hi") == [
        "Hi"
    ]


@pytest.mark.parametrize("task", ["pegasus", "unilm-sms", "ernie-gen"])
def test_a_task_trains_on_its_instruction(task, folders):
    settings = {"backbone": folders["qwen3"], "metric": "exact-match", "backends": ["torch"]}
    scores = check_task(task, PAIRS, model_types=["qwen3"], max_steps=70, **settings)
    assert scores["qwen3", "torch"]["exact-match"] == 1


def test_a_run_keeps_its_instruction_and_the_models_vocabulary(folders, tmp_path):
    first = trained(
        "ernie-gen", PAIRS, folders["qwen2"], tmp_path / "a", instruction="请", max_steps=1
    )
    task = nlpkit.load(trained("ernie-gen", PAIRS, first, tmp_path / "b", max_steps=1)).task
    assert "user\n请\n\n你好\n" in prompts(task, "你好")[0]
    assert task.backbone.vocabulary_size == peer(folders["qwen2"])[0].config.vocab_size


def test_an_instructed_run_is_exported_with_its_template(folders, tmp_path, caplog):
    run = trained("pegasus", PAIRS, folders["qwen3"], tmp_path / "run", instruction="请")
    with pytest.raises(NlpkitError, match="no_repeat_ngram=0"):
        nlpkit.export(run, "transformers")
    exported = nlpkit.export(run, "transformers", no_repeat_ngram=0)
    assert repr("请\n\n{text}") in caplog.text
    asked = [turns(f"请\n\n{source}") for source, _ in PAIRS]
    assert their_answers(exported, asked, False) == [target for _, target in PAIRS]


def test_restoration_drafts_from_the_message_and_guards_its_contacts(folders):
    model, text = nlpkit.load(folders["qwen2"], task="unilm-sms"), "加薇信13800138000"
    [source] = model.task.tokenizer.encode([text])
    assert model.task.step([source], [9]).sources == [source]
    assert model.choices.model.decoder == "speculative"
    assert model.predict(text) == text
    assert "13800138000" not in model.varied(keep_contacts=False).predict(text)


@pytest.mark.parametrize("task", ["pegasus", "ernie-gen"])
def test_a_long_text_is_cut_and_its_instruction_is_not(task, folders):
    model = nlpkit.load(folders["qwen2"], task=task, max_length=256, instruction="A {text} Z")
    _, source, _ = model.task.prompt(("𠮷" * 999,))
    [ids] = model.task.enclosed([source])
    text = model.task.tokenizer.decode(ids)
    assert f"user\nA {'𠮷' * model.characters_read(['𠮷' * 999])[0]} Z\nassistant" in text
    assert 240 < len(ids) + model.task.target_room(len(source)) < 256


def test_an_instruction_needs_a_template_and_room(folders, tmp_path):
    backbone = tiny_for(tmp_path / "bert", "bert", PAIRS)
    done = invoke(
        "run", "pegasus", "--backbone", backbone, "--set", "instruction=a", "--out", tmp_path / "r"
    )
    assert (done.exit_code, "needs a backbone with a chat template" in done.stderr) == (2, True)
    with pytest.raises(NlpkitError, match="Raise max_length"):
        nlpkit.load(folders["qwen2"], task="pegasus", instruction="x" * 600)


def test_noise_is_random_on_a_model_that_has_no_mask(folders, tmp_path):
    with pytest.raises(NlpkitError, match="noise_with=random"):
        trained("ernie-gen", PAIRS, folders["qwen2"], tmp_path / "r", noise=0.2, noise_with="token")
