from nlpkit.core.hooks import Register, hookimpl

NLPKIT_API = 1


@hookimpl
def register_tasks(register: Register) -> None:
    register("topics", "nlpkit_topics.task:Topics", "Give a text every topic that fits")


@hookimpl
def register_metrics(register: Register) -> None:
    register("jaccard", "nlpkit_topics.metric:Jaccard", "Overlap of two sets of topics")
