from nlpkit.core.hooks import Register, hookimpl

NLPKIT_API = 1


@hookimpl
def register_tasks(register: Register) -> None:
    register("answers", "nlpkit_answers.task:Answers", "Answer a question from its context")
