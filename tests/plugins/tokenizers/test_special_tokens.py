"""A published model's special tokens and options are those of its files, as in transformers."""

import io
import json

import pytest
import sentencepiece
import tokenizers

from nlpkit import NlpkitError
from nlpkit.plugins.tokenizers.pretrained import PretrainedTokenizer

transformers = pytest.importorskip("transformers")

TEXTS = ["the river is wide", "rain is due", "wide roads"]


def save(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def framed(folder):
    tokenizer = PretrainedTokenizer.load(folder)
    return [[*tokenizer.opening, *ids, tokenizer.special["end"]] for ids in tokenizer.encode(TEXTS)]


def theirs(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids


@pytest.fixture
def bpe(tmp_path):
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<s>", "</s>", "<stop>"]
    trained.train_from_iterator(TEXTS * 3, 300, special_tokens=special, show_progress=False)
    trained.save_model(str(tmp_path))
    save(tmp_path, config={"model_type": "gpt2", "eos_token_id": 3})
    return tmp_path


def test_the_end_token_is_the_configs_however_it_is_spelled(bpe):
    tokenizer = PretrainedTokenizer.load(bpe)
    assert (tokenizer.opening, tokenizer.special["end"]) == ([], 3)
    assert tokenizer.decode([3]) == ""


@pytest.mark.parametrize("spaced", [False, True])
def test_a_space_is_put_before_a_text_where_the_files_say_so(spaced, bpe):
    save(bpe, tokenizer_config={"add_prefix_space": spaced})
    assert PretrainedTokenizer.load(bpe).encode(TEXTS) == theirs(bpe)


@pytest.mark.parametrize("converted", [False, True])
def test_t5_has_no_start_token_even_if_its_vocabulary_has_one(converted, tmp_path):
    model, ids = io.BytesIO(), {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": 3}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, vocab_size=20, minloglevel=2, **ids
    )
    (tmp_path / "spiece.model").write_bytes(model.getvalue())
    save(tmp_path, config={"model_type": "t5"})
    if converted:
        transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert framed(tmp_path) == theirs(tmp_path)


def test_wordpiece_with_special_tokens_of_its_own(tmp_path):
    names = {f"{role}_token": f"<{role}>" for role in ("pad", "unk", "cls", "sep", "mask")}
    words = [*names.values(), "[CLS]", "[SEP]", "the", "is", "wide"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    save(tmp_path, config={"model_type": "bert", "eos_token_id": 2}, special_tokens_map=names)
    assert framed(tmp_path) == theirs(tmp_path)
    (saved := tmp_path / "saved").mkdir()
    PretrainedTokenizer.load(tmp_path).save(saved)
    assert framed(saved) == framed(tmp_path)


def test_wordpiece_with_no_unknown_token_is_refused(tmp_path):
    (tmp_path / "vocab.txt").write_text("[SEP]\nthe\n")
    with pytest.raises(NlpkitError, match="unk_token"):
        PretrainedTokenizer.load(tmp_path)


def test_randengs_vocabulary_as_fengshen_saves_it(tmp_path):
    words = ["<pad>", "</s>", "<mask_1>", "<mask_2>", "<unk>", "[CLS]", "[SEP]", *"天气", "天气"]
    (tmp_path / "vocab.txt").write_text("\n".join(words), "utf-8")
    save(tmp_path, config={"model_type": "pegasus"})
    tokenizer = PretrainedTokenizer.load(tmp_path)
    assert tokenizer.encode(["天气好"]) == [[9, 4]]
    assert (tokenizer.opening, tokenizer.special["end"]) == ([], 1)
