from nlpkit.core.hooks import Register, hookimpl

NLPKIT_API = 1


@hookimpl
def register_backbones(register: Register) -> None:
    register("opt", "nlpkit_opt.backbone:Opt", "OPT, in every size but 350M")
