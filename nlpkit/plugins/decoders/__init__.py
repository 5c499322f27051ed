"""Decoders."""

from nlpkit.core.hooks import Register, hookimpl


@hookimpl
def register_decoders(register: Register) -> None:
    register("greedy", f"{__name__}.greedy:Greedy", "The likeliest token at each step")
    register(
        "speculative",
        f"{__name__}.speculative:Speculative",
        "Greedy's output, drafted from the source",
    )
    register("beam", f"{__name__}.beam:Beam", "Beam search")
    register("sampling", f"{__name__}.sampling:Sampling", "n different random outputs, seeded")
