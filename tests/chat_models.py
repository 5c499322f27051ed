"""Tiny instruction models, with tokenizers and templates in the forms that families publish."""

import json
from pathlib import Path

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from nlpkit.testing import tiny_model

TEXTS = [
    "User: Hello there, how are you?\n\nAssistant: Fine, thanks.  The answer is 42.\n",
    "system user assistant [INST] Summarize this text. [/INST] <s <|im think>",
    "你好，请问怎么退货？\n\n加微信领红包。今天天气很好，公司中标。",
] * 4
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATES = {
    "qwen2": r"""
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nHello<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
    # Only the last turn keeps its thinking, and it always has a block for it.
    "qwen3": r"""
{%- for m in messages %}
  {%- set thought, mark, said = m.content.rpartition('</think>') %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role != 'assistant' %}{{ m.content }}
  {%- elif loop.last %}
    {{- '<think>\n' + thought.split('<think>')[-1].strip('\n') + '\n</think>\n\n' }}
    {{- said.lstrip('\n') }}
  {%- else %}{{ said.lstrip('\n') }}{% endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}""",
    "llama2": r"""
{%- for m in messages if m.role != 'system' %}
  {%- if (m.role == 'user') != (loop.index0 % 2 == 0) %}
    {{- raise_exception('Roles must alternate') }}
  {%- elif m.role == 'user' %}
    {%- set rules = messages[0].content ~ '\n\n' if loop.first and messages[0] != m else '' %}
    {{- bos_token + '[INST] ' + (rules + m.content).strip() + ' [/INST]' }}
  {%- else %}{{ ' ' + m.content.strip() + ' ' + eos_token }}{% endif %}
{%- endfor %}""",
    "llama3": r"""
{{- bos_token }}
{%- for m in messages %}
  {{- '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}""",
    "ernie": r"""
{{- cls_token }}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}{{ 'Assistant: ' + m.content + sep_token }}
  {%- else %}{{ 'User: ' * (m.role == 'user') + m.content + '\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant: ' }}{% endif %}""",
}
MODEL_TYPES = {"llama2": "llama", "llama3": "llama", "ernie": "ernie4_5"}


def _trained(pre_tokenizer, alphabet):
    pipeline = Tokenizer(models.BPE())
    pipeline.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=460, initial_alphabet=alphabet, show_progress=False)
    pipeline.train_from_iterator(TEXTS, trainer)
    model = json.loads(pipeline.to_str())["model"]
    return list(model["vocab"]), list(map(tuple, model["merges"]))


def _numbered(tokens):
    return {token: n for n, token in enumerate(dict.fromkeys(tokens))}


def _byte_level(special):
    steps = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    pieces, merges = _trained(steps, pre_tokenizers.ByteLevel.alphabet())
    # Qwen's vocabulary has these as ordinary pieces.
    pipeline = Tokenizer(models.BPE(_numbered([*pieces, "<unk>", "<s>", "</s>"]), merges))
    pipeline.pre_tokenizer, pipeline.decoder = steps, decoders.ByteLevel()
    pipeline.add_special_tokens(special)
    return pipeline


def _sentencepiece(special, prefix):
    pieces, merges = _trained(pre_tokenizers.Metaspace(), [])
    single_bytes = [f"<0x{value:02X}>" for value in range(256)]
    vocabulary = _numbered(["<unk>", "<s>", "</s>", *single_bytes, *pieces, "<s"])
    model = models.BPE(vocabulary, [("<", "s"), ("<s", ">"), *merges], byte_fallback=True)
    pipeline = Tokenizer(model)
    spaces = [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    pipeline.normalizer = normalizers.Sequence(spaces)
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    pipeline.decoder = decoders.Sequence([*joining, decoders.Strip(" ", int(prefix))])
    pipeline.add_special_tokens(["<unk>", "<s>", "</s>", *special])
    return pipeline


def _opening_with(pipeline, token):
    pipeline.post_processor = processors.TemplateProcessing(
        f"{token} $A", f"{token} $A {token}:1 $B:1", [(token, pipeline.token_to_id(token))]
    )


def _tokenizer(form):
    """The pipeline, its tokenizer_config.json, and its end tokens."""
    if form.startswith("qwen"):
        pipeline = _byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
        pipeline.normalizer = normalizers.NFC()
        names = ("<tool_call>", "<think>", "</think>")
        pipeline.add_tokens([AddedToken(name, normalized=False) for name in names])
        options = {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None, "unk_token": None}
        options |= {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "add_bos_token": False}
        return pipeline, options, ["<|im_end|>", "<|endoftext|>"]
    if form == "llama3":
        names = ("begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id")
        pipeline = _byte_level([f"<|{name}|>" for name in names])
        _opening_with(pipeline, "<|begin_of_text|>")
        options = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
        options["tokenizer_class"] = "PreTrainedTokenizerFast"
        return pipeline, options, ["<|end_of_text|>", "<|eot_id|>"]
    options = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    options |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": form == "llama2"}
    if form == "llama2":
        _opening_with(pipeline := _sentencepiece([], prefix=True), "<s>")
        return pipeline, options | {"legacy": False}, ["</s>"]
    named = {"cls_token": "<|begin_of_sentence|>", "sep_token": "<|end_of_sentence|>"}
    named["mask_token"] = "<mask:1>"
    pipeline = _sentencepiece(list(named.values()), prefix=False)
    pipeline.add_tokens([AddedToken(digit, normalized=False) for digit in "0123456789"])
    return pipeline, options | named | {"pad_token": "<unk>", "add_prefix_space": False}, ["</s>"]


def tiny_chat_model(folder, form="qwen2", template=None, **generation):
    """`form` is a key of TEMPLATES. An empty `template` makes a base model."""
    folder, model_type = Path(folder), MODEL_TYPES.get(form, form)
    pipeline, options, ends = _tokenizer(form)
    ends = list(map(pipeline.token_to_id, ends))
    # As in Qwen, the model has some more rows than the tokenizer has tokens.
    filler = "".join(map(chr, range(0x4E00, 0x4E00 + pipeline.get_vocab_size() - 100)))
    config = {"architectures": [f"{model_type.title()}ForCausalLM"], "eos_token_id": ends[0]}
    tiny_model(folder, model_type, [filler], max_position_embeddings=512, **config)
    (folder / "vocab.txt").unlink()
    pipeline.save(str(folder / "tokenizer.json"))
    template = TEMPLATES[form] if template is None else template
    if template and form == "ernie":
        (folder / "chat_template.jinja").write_text(template)
    elif template:
        options["chat_template"] = template
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends, **generation}))
    return folder


def turns(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}] * bool(system) + messages
