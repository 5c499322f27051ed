"""Bridges to the architectures of transformers and PaddleNLP, as `--backbone BRIDGE:NAME`."""

from nlpkit.core.hooks import Register, hookimpl

_ABOUT = {
    "transformers": "transformers:NAME, on torch: its encoders, decoders and encoder-decoders",
    "paddlenlp": "paddlenlp:NAME, on paddle: its encoders and decoders, to embed, classify and tag",
}


@hookimpl
def register_backbones(register: Register) -> None:
    for name, about in _ABOUT.items():
        register(name, f"{__name__}.{name}_bridge:{name.title()}Bridge", about, requires=name)


@hookimpl
def register_tokenizers(register: Register) -> None:
    for name in _ABOUT:
        target = f"{__name__}.{name}_bridge:{name.title()}Tokenizer"
        register(name, target, f"The tokenizer of a {name}: backbone", requires=name)
