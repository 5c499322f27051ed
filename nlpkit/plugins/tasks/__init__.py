"""Tasks."""

from nlpkit.core.hooks import Register, hookimpl


@hookimpl
def register_tasks(register: Register) -> None:
    register("ernie-gen", f"{__name__}.ernie_gen.task:ErnieGen", "Continue a text, by infilling")
    register("unilm-sms", f"{__name__}.sms.task:UnilmSms", "Restore disguised spam SMS")
    register("pegasus", f"{__name__}.pegasus.task:Pegasus", "Write summaries and titles")
    register("chat", f"{__name__}.chat.task:Chat", "Answer questions, and hold conversations")
    register("classify", f"{__name__}.classify.task:Classify", "Label a text, or a pair of texts")
    register("tag", f"{__name__}.tag.task:Tag", "Find labelled spans, such as names")
    for name, target, summary in (
        ("pegasus", "pegasus:PegasusPretrain", "Pretrain by writing the sentences taken out"),
        ("ernie", "ernie:ErniePretrain", "Pretrain by knowledge masking and six more objectives"),
        ("ernie-gen", "ernie_gen:ErnieGenPretrain", "Pretrain by infilling words and spans"),
    ):
        register(f"{name}-pretrain", f"{__name__}.pretraining.{target}", summary)
    register(
        "sentence-transformer",
        f"{__name__}.sentences.task:SentenceTransformer",
        "Match texts, and embed them for search",
    )
