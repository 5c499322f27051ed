"""Tokenizers. Each starts from the backbone's own vocabulary."""

from nlpkit.core.hooks import Register, hookimpl

_TOKENIZERS = (
    ("extended", "extended", "The backbone's own, with every character that it lacks or folds"),
    ("verbatim", "extended", "The same, and it keeps white space, for writing text"),
    ("lossless", "lossless", "Round-trips any string; by character for Chinese backbones"),
    ("pretrained", "pretrained", "The backbone's own"),
    ("reduced", "reduced", "The backbone's WordPiece, without the entries that it never produces"),
    ("characters", "lossless", "One token a character"),
    ("jieba", "lossless", "The training texts' frequent words"),
    ("randeng", "randeng", "jieba, then WordPiece, from a vocab.txt"),
)


@hookimpl
def register_tokenizers(register: Register) -> None:
    for name, module, summary in _TOKENIZERS:
        register(name, f"{__name__}.{module}:{name.title()}Tokenizer", summary)
