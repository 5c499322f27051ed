"""bert4keras's simplified vocabulary: 21,128 entries become 13,584 for bert-base-chinese."""

from collections.abc import Iterable

from nlpkit.core.errors import NlpkitError
from nlpkit.core.tokenizer import Tokenizer
from nlpkit.plugins.tokenizers.files import wordpiece
from nlpkit.plugins.tokenizers.pipeline import PipelineTokenizer, stands_alone

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]


class ReducedTokenizer(PipelineTokenizer):
    @classmethod
    def fit(cls, base: Tokenizer, texts: Iterable[str]) -> Tokenizer:
        old_ids = base.vocabulary if isinstance(base, PipelineTokenizer) else {}
        if not isinstance(base, PipelineTokenizer) or not old_ids.keys() >= set(_SPECIAL):
            raise NlpkitError(
                "The reduced tokenizer needs a WordPiece vocabulary, as BERT and ERNIE have. "
                "Use --tokenizer lossless or pretrained."
            )
        kept = _SPECIAL + [
            token
            for token in old_ids
            if len(token) == 1 or not any(map(stands_alone, token.removeprefix("##")))
        ]
        pipeline = wordpiece({token: n for n, token in enumerate(kept)})
        if not base.is_extended:
            pipeline.normalizer = base.pipeline.normalizer
        reduced = cls(pipeline)
        reduced.origins = [[old_ids[token]] for token in kept]
        return reduced
