"""Scoring each row and each resample."""

import logging

import pytest

from nlpkit.engine.evaluation.intervals import bootstrap
from nlpkit.engine.evaluation.mistakes import find_mistakes
from nlpkit.plugins.metrics.edits import ExactMatch


class Warns(ExactMatch):
    def compute(self, predictions, references):
        logging.getLogger("plugin").warning("Some outputs are odd.")
        return super().compute(predictions, references)


@pytest.mark.parametrize("rescore", [bootstrap, find_mistakes])
def test_a_metrics_warning_is_not_repeated_for_each_row(rescore, caplog):
    metric = Warns(Warns.Settings())
    examples = [{"input": text, "output": text, "reference": "好"} for text in "好坏差"]
    assert rescore({"warns": metric}, examples)
    assert not caplog.records
    metric.compute(["好"], [["好"]])
    assert len(caplog.records) == 1
