"""The races' models and texts: published ones, or else random weights and synthetic texts."""

import os
import string
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import BertWordPieceTokenizer

from nlpkit import NlpkitError
from nlpkit.core.backbone import Changes, Checkpoint
from nlpkit.core.registry import registry
from nlpkit.engine.data.readers import labelled_rows
from nlpkit.engine.files import write_json
from nlpkit.engine.models.checkpoints import write_checkpoint
from nlpkit.engine.models.hub import find_model
from nlpkit.testing.expecting import backend_names, exact_backend
from nlpkit.testing.tiny import TINY_CONFIGS

BERT, T5, RANDENG = "bert-base-chinese", "t5-small", "Randeng-Pegasus"
CONFIGS = {
    BERT: {
        "model_type": "bert",
        "vocab_size": 21128,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
    },
    T5: {
        "model_type": "t5",
        "vocab_size": 32128,
        "d_model": 512,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
    },
    RANDENG: {
        "model_type": "pegasus",
        "vocab_size": 50000,
        "d_model": 768,
        "activation_function": "relu",
        "scale_embedding": True,
        # CTranslate2 looks for these two, which published configs have.
        "normalize_before": True,
        "normalize_embedding": False,
        **{
            f"{side}_{key}": size
            for side in ("encoder", "decoder")
            for key, size in (("layers", 12), ("attention_heads", 12), ("ffn_dim", 3072))
        },
    },
}
# Each data set's task and rows, and the mean and deviation of its two texts' lengths in tokens.
DATA = {
    "lcqmc/dev.txt": ("sentence-transformer", 8802, (12, 3), (12, 3)),
    "lcqmc/train.csv": ("sentence-transformer", 20000, (10, 4), (11, 4)),
    "csl/titles_a.tsv": ("pegasus", 1000, (200, 100), (19, 6)),
    "scitldr/dev.jsonl": ("pegasus", 619, (230, 70), (16, 5)),
    "lcsts/dev.json": ("pegasus", 951, (100, 10), (18, 4)),
    "sms/train.csv": ("unilm-sms", 4000, (48, 22), None),
    "sms/dev.csv": ("unilm-sms", 1000, (48, 22), None),
    "announcements/train.json": ("ernie-gen", 5630, (62, 0), (62, 0)),
}
_IDEOGRAPHS = [chr(0x4E00 + n) for n in range(20902)]
_COMMON = 2000  # the characters of synthetic texts
_TINY_VOCABULARY, _TINY_LENGTH = 2 * _COMMON + 200, 12


class Inputs:
    """Without NLPKIT_DATA nothing is downloaded. `tiny` makes everything small, to rehearse."""

    def __init__(self, scratch, tiny):
        self.scratch, self.tiny = scratch, tiny
        self._data = None if tiny else os.environ.get("NLPKIT_DATA")
        self.are_real = bool(self._data)
        self.rows, self.model = cache(self._rows), cache(self._model)

    def count(self, usual):
        return min(usual, 6) if self.tiny else usual

    def _rows(self, name):
        task, count, source, target = DATA[name]
        if self._data:
            return labelled_rows(Path(self._data) / name, registry().load("task", task))
        rng, letters = np.random.default_rng(list(name.encode())), np.array(_IDEOGRAPHS)

        def drawn(mean, deviation):
            length = max(3, int(rng.normal(mean, deviation)))
            return rng.integers(_COMMON, size=3 + length % _TINY_LENGTH if self.tiny else length)

        def row():
            first = second = drawn(*source)
            if target:
                second = drawn(*target)
            else:  # a tenth of the characters are disguised
                first = first + _COMMON * (rng.random(len(first)) < 0.1)
            label = [str(rng.integers(2))] * (task == "sentence-transformer")
            return "".join(letters[first]), "".join(letters[second]), *label

        return [row() for _ in range(100 if self.tiny else count)]

    def texts(self, name, count, columns=(0,)):
        distinct = dict.fromkeys(row[column] for column in columns for row in self.rows(name))
        return list(distinct)[: self.count(count)]

    def _model(self, name):
        if self._data and name != RANDENG:
            try:
                return find_model(name)
            except NlpkitError as error:
                print(f"{error}\nSo {name} has random weights.")
        config = CONFIGS[name] | {"pad_token_id": 0, "eos_token_id": 3}
        if self.tiny:
            config |= TINY_CONFIGS[config["model_type"]] | {"vocab_size": _TINY_VOCABULARY}
        return random_model(self.scratch / name, config)


def random_model(folder, config):
    """A folder that nlpkit and transformers both load, with a vocabulary like BERT's."""
    kind, backend = registry().load("backbone", config["model_type"]), backend_names()[0]
    backbone = kind(Checkpoint(config, {}), exact_backend(backend), Changes(random_seed=0))
    write_checkpoint(backbone.export("lm", "transformers"), folder)
    letters = string.ascii_letters + string.digits
    tokens = [
        *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
        *(*letters, *string.punctuation, *(f"##{letter}" for letter in letters), *_IDEOGRAPHS),
        *(f"[spare{n}]" for n in range(config["vocab_size"])),
    ][: config["vocab_size"]]
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in tokens), "utf-8")
    tokenizer = BertWordPieceTokenizer(str(folder / "vocab.txt"), lowercase=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"tokenizer_class": "BertTokenizer", "do_lower_case": False, "model_max_length": 512}
    write_json(folder / "tokenizer_config.json", options)
    return folder
