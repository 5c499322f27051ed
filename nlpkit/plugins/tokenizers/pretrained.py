"""A folder's own tokenizer, whichever kind its files show it to be."""

from pathlib import Path
from typing import Any

from nlpkit.helpers.model_files import optional_json
from nlpkit.helpers.text import IDEOGRAPH
from nlpkit.plugins.tokenizers import lossless, randeng
from nlpkit.plugins.tokenizers.ernie_tiny import ErnieTinyTokenizer
from nlpkit.plugins.tokenizers.files import ERNIE_TINY_PIECES, read_vocabulary
from nlpkit.plugins.tokenizers.pipeline import PipelineTokenizer


class PretrainedTokenizer(PipelineTokenizer):
    @classmethod
    def load(cls, folder: Path) -> Any:
        if (folder / lossless.FILE).exists():
            return lossless.LosslessTokenizer.load(folder)
        if (folder / ERNIE_TINY_PIECES).exists():
            return ErnieTinyTokenizer.load(folder)
        if (folder / randeng.MARKER).exists():
            return randeng.RandengTokenizer.load(folder)
        if (folder / "vocab.txt").exists() and not (folder / "tokenizer.json").exists():
            config = optional_json(folder / "config.json")
            named = str(optional_json(folder / "tokenizer_config.json").get("tokenizer_class", ""))
            is_pegasus = "pegasus" in f"{config.get('model_type')} {named.lower()}"
            if is_pegasus or not (config or named):
                vocabulary = read_vocabulary(folder / "vocab.txt")
                if randeng.suits(vocabulary) and (is_pegasus or _has_chinese_words(vocabulary)):
                    return randeng.RandengTokenizer.renaming(vocabulary)
        return super().load(folder)


def _has_chinese_words(vocabulary: dict[str, int]) -> bool:
    """BERT's tokenizer splits Chinese into characters, so such a vocabulary is not BERT's."""
    return any(len(token) > 1 and all(map(IDEOGRAPH.match, token)) for token in vocabulary)
