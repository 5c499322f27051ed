"""Tasks."""

from nlpkit.core.hooks import Register, hookimpl


@hookimpl
def register_tasks(register: Register) -> None:
    register("ernie-gen", f"{__name__}.ernie_gen:ErnieGen", "Continue a text, by infilling")
    register("unilm-sms", f"{__name__}.unilm_sms:UnilmSms", "Restore disguised spam SMS")
    register("classify", f"{__name__}.classify:Classify", "Label a text, or a pair of texts")
    register("tag", f"{__name__}.tag:Tag", "Find labelled spans, such as names")
    # Last, as it takes any published encoder that the others have no use for.
    register(
        "sentence-transformer",
        f"{__name__}.sentences.task:SentenceTransformer",
        "Match texts, and embed them for search",
    )
