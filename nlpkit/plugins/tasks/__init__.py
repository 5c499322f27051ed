"""Tasks."""

from nlpkit.core.hooks import Register, hookimpl


@hookimpl
def register_tasks(register: Register) -> None:
    register("ernie-gen", f"{__name__}.ernie_gen:ErnieGen", "Continue a text, by infilling")
    register("unilm-sms", f"{__name__}.unilm_sms:UnilmSms", "Restore disguised spam SMS")
