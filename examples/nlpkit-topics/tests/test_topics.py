from nlpkit.testing import TINY_CONFIGS, check_metric, check_task


def test_the_task_learns_on_every_backbone_and_backend():
    scores = check_task("topics", model_types=list(TINY_CONFIGS), max_steps=80)
    assert min(own["jaccard"] for own in scores.values()) == 1


def test_the_metric():
    check_metric("jaccard", references=["a b", "c"], wrong=["a", "b"])
