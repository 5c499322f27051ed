from nlpkit.testing import check_task


def test_the_task_learns_on_every_family_and_backend():
    scores = check_task("answers", max_steps=80)
    assert min(own["exact-match"] for own in scores.values()) == 1
