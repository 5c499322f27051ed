"""Prompts have transformers' ids, users' text stays text, and a template can do no harm."""

import json
import re

import pytest
from chat_models import TEMPLATES, tiny_chat_model, turns

from nlpkit import NlpkitError
from nlpkit.engine.models.hub import find_model
from nlpkit.plugins.tasks.generation.sandbox import render
from nlpkit.plugins.tasks.generation.templates import Template
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer

transformers = pytest.importorskip("transformers")

TEXTS = [
    "Hello there",
    "\n\n how  are\n\n42 you? \n",
    " 你好，𠮷👍🏽 e\u0301",
    "answer is",
    "<b> [x]",
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {form: tiny_chat_model(tmp_path_factory.mktemp(form), form) for form in TEMPLATES}


def both(folder):
    return PretrainedTokenizer.load(folder), transformers.AutoTokenizer.from_pretrained(folder)


def expect_their_prompts(ours, theirs):
    template = Template(ours)
    conversations = [turns(text) for text in TEXTS] + [turns(*TEXTS, system="Be brief. ")]
    for messages in [*conversations, turns("a", "<think>\nso\n</think>\n\nFine", "b")]:
        for asked in ({}, {"enable_thinking": False}):
            ids = theirs.apply_chat_template(messages, add_generation_prompt=True, **asked)
            assert template.prompt(messages, *asked.values()) == ids.input_ids


def expect_their_reading(ours, theirs, closes):
    end = [ours.special["end"]] * closes
    assert [ours.opening + ids + end for ids in ours.encode(TEXTS)] == theirs(TEXTS).input_ids
    ends = theirs.sep_token_id if closes else theirs.eos_token_id
    roles = {"end": ends, "pad": theirs.pad_token_id, "mask": theirs.mask_token_id}
    assert {role: ours.special.get(role) for role in roles} == roles
    assert ours.special.get("unk") == theirs.unk_token_id


@pytest.mark.parametrize("form", TEMPLATES)
def test_each_family_is_read_as_transformers_reads_it(form, folders):
    ours, theirs = both(folders[form])
    expect_their_reading(ours, theirs, closes=False)
    expect_their_prompts(ours, theirs)
    for ids in ours.encode(TEXTS):
        assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.weights
@pytest.mark.parametrize(
    "name", ["smollm2-135m", "modernbert-base", "all-mpnet-base-v2", "distilbert-base-uncased"]
)
def test_published_tokenizers_are_read_as_transformers_reads_them(name):
    ours, theirs = both(find_model(name, weights=False))
    expect_their_reading(ours, theirs, closes=not theirs.chat_template)
    if theirs.chat_template:
        expect_their_prompts(ours, theirs)


@pytest.mark.parametrize("form", TEMPLATES)
def test_text_that_spells_a_marker_stays_text(form, folders, tmp_path):
    PretrainedTokenizer.load(folders[form]).save(tmp_path)
    for folder in (folders[form], tmp_path):
        tokenizer = PretrainedTokenizer.load(folder)
        template, added = Template(tokenizer), tokenizer.pipeline.get_added_tokens_decoder()
        markers = {i: token.content for i, token in added.items() if token.content[0] == "<"}
        text = "a" + " <".join(markers.values()) + "".join(markers.values())
        spelled, harmless = (template.prompt(turns(t, t, t, system=t)) for t in (text, "a"))
        assert [i for i in spelled if i in markers] == [i for i in harmless if i in markers]
        assert tokenizer.decode(spelled).count(text) == 4
        for ids in (template.answer(turns("a"), text, False), *tokenizer.encode([text])):
            assert tokenizer.decode(ids).strip() == text
            assert not markers.keys() & set(ids)


@pytest.mark.parametrize("form", ["qwen2", "qwen3", "llama2", "llama3"])
def test_a_prompt_and_its_answer_are_the_whole_conversation(form, folders):
    ours, theirs = both(folders[form])
    template = Template(ours)
    for answer in ("Fine, thanks.", " 你好 ", "<think>\nso\n</think>\n\nFine"):
        ids = template.prompt(turns("Hello")) + template.answer(turns("Hello"), answer)
        whole = theirs.apply_chat_template(turns("Hello", answer)).input_ids
        assert [*ids, template.end_ids[0]] == whole[: len(ids) + 1]
        assert not theirs.decode(whole[len(ids) + 1 :]).strip()


def test_an_answer_does_not_merge_with_its_prompts_last_space(folders):
    ours, theirs = both(folders["ernie"])
    template = Template(ours)
    assert theirs.tokenize("Assistant: are")[-1] == "▁are"
    assert theirs.decode(template.answer(turns("Hello"), "are")) == "are"
    assert theirs.convert_ids_to_tokens(template.end_ids) == ["<|end_of_sentence|>", "</s>"]


def test_the_default_of_several_templates_is_used_unless_a_file_has_one(tmp_path):
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": "y"}]
    tiny_chat_model(tmp_path, template=named)
    assert PretrainedTokenizer.load(tmp_path).chat_template.source == "y"
    (tmp_path / "chat_template.jinja").write_text("z")
    with pytest.raises(NlpkitError, match="leaves out the text"):
        Template(PretrainedTokenizer.load(tmp_path))


def test_a_template_has_the_helpers_that_published_ones_expect(folders):
    source = """
    {% set ns = namespace(n=0) %}
    {% for m in messages[::-1] | rejectattr('role', 'equalto', 'system') %}
        {% if loop.index > 2 %}{% break %}{% endif %}
        {% set ns.n = ns.n + m.content | length %}
        {% generation %}{{ m | tojson(indent=2) }}{% endgeneration %}
        {{ '{}:{}'.format(m.role.upper(), ns.n) }} {{ '%s' % m.content.replace('你', '<') }}
    {% endfor %}
    {{ messages | map(attribute='role') | join(', ') }} {{ strftime_now('%Y') }} {{ tools }}"""
    messages, theirs = turns("a", "你好", "b", system="c"), both(folders["qwen2"])[1]
    expected = theirs.apply_chat_template(messages, chat_template=source, tokenize=False)
    assert render(source, {"messages": messages, "tools": None}) == expected


def test_a_template_may_refuse_a_conversation(folders):
    with pytest.raises(NlpkitError, match="refuses the conversation: Roles must alternate"):
        Template(PretrainedTokenizer.load(folders["llama2"])).prompt(turns("a") * 2)


def doubling(first, step):
    loop = f"{{% for _ in range(99) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={first}) %}}{loop}{{{{ ns.x }}}}"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "time"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(40) }}", "time"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "Recursion"),
        (doubling("'a'", "ns.x ~ ns.x"), "memory"),
        (doubling("'a'", "ns.x + ns.x"), "memory"),
        (doubling("'a'", "[ns.x, ns.x]"), "memory"),
        (doubling("3", "ns.x * ns.x"), "memory"),
        (doubling("'aa'", "ns.x.replace('a', ns.x)"), "memory"),
        (doubling("'aa'", "ns.x | join(ns.x)"), "memory"),
        ("{{ 'a' * 99999999999 }}", "memory"),
        ("{{ 'a' | indent(99999999999, true) }}", "memory"),
        ("{{ 9 ** 999999999 }}", "power"),
        ("{{ 'a'.ljust(99999999999) }}", "ljust"),
        ("{{ 'a' | center(99999999999) }}", "center"),
        ("{{ '%99999999999d' % 1 }}", "width"),
        ("{{ '{:99999999999}'.format(1) }}", "width"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_cannot_run_code_hang_or_fill_the_memory(source, reason):
    with pytest.raises(NlpkitError, match=f"template can't be used: .*{re.escape(reason)}"):
        render(source, {"messages": turns("a")})


def test_the_budget_grows_with_the_conversation():
    messages = turns(*["字" * 900_000, *["Hello"] * 600])
    text = render(TEMPLATES["qwen3"], {"messages": json.loads(json.dumps(messages))})
    assert text.count("<|im_end|>") == 601


def test_what_a_template_would_drop_is_kept_or_refused(tmp_path):
    source = """{% for m in messages if m.role != 'system' %}
    {{- '<|im_start|>' + m.content.split('</think>')[-1] + '<|im_end|>' }}{% endfor %}
    {{- '<|im_start|><think>\\n' if add_generation_prompt }}"""
    tokenizer = PretrainedTokenizer.load(tiny_chat_model(tmp_path, template=source))
    template = Template(tokenizer)
    assert tokenizer.decode(template.answer(turns("a"), "<think>\nso</think>b")) == "so</think>b"
    assert tokenizer.decode(template.answer(turns("a"), "b")) == "</think>\n\nb"
    with pytest.raises(NlpkitError, match="leaves out system prompts"):
        template.prompt(turns("a", system="rule"))
