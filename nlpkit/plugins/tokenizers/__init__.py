"""Tokenizers. Each starts from the backbone's own vocabulary."""

from nlpkit.core.hooks import Register, hookimpl


@hookimpl
def register_tokenizers(register: Register) -> None:
    register(
        "extended",
        f"{__name__}.extended:ExtendedTokenizer",
        "The backbone's own, with every character that it lacks or folds",
    )
    register(
        "verbatim",
        f"{__name__}.extended:VerbatimTokenizer",
        "The same, and it keeps white space, for writing text",
    )
    register(
        "lossless",
        f"{__name__}.lossless:LosslessTokenizer",
        "Round-trips any string; by character for Chinese backbones",
    )
    register("pretrained", f"{__name__}.pretrained:PretrainedTokenizer", "The backbone's own")
    register(
        "reduced",
        f"{__name__}.reduced:ReducedTokenizer",
        "The backbone's WordPiece, without the entries that it never produces",
    )
    register("characters", f"{__name__}.lossless:CharacterTokenizer", "One token a character")
    register("jieba", f"{__name__}.lossless:JiebaTokenizer", "The training texts' frequent words")
    register(
        "randeng", f"{__name__}.randeng:RandengTokenizer", "jieba, then WordPiece, from a vocab.txt"
    )
