"""Bootstrap intervals for the scores of a set of rows."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nlpkit.core.metric import Metric
from nlpkit.engine.evaluation.scoring import apply_metrics

Examples = Sequence[Mapping[str, Any]]

_RESAMPLES_OF_A_MEAN, _RESAMPLES = 2000, 200


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the metrics, whose warnings would repeat for each row and each resample."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(earlier)


def _score(metrics: Mapping[str, Metric], examples: Examples) -> dict[str, float]:
    outputs = [example["output"] for example in examples]
    return apply_metrics(metrics, outputs, [example["reference"] for example in examples])[0]


@quiet()
def bootstrap(metrics: Mapping[str, Metric], examples: Examples) -> dict[str, tuple[float, float]]:
    """95% intervals over resampled rows. They leave out what another seed would change."""
    intervals: dict[str, tuple[float, float]] = {}
    count = len(examples)
    for name, metric in metrics.items():
        rng, only = np.random.default_rng(0), {name: metric}
        whole = _score(only, examples)
        rows = np.array([list(_score(only, [example]).values()) for example in examples])
        if np.allclose(rows.mean(axis=0), list(whole.values())):
            draws = (rng.integers(count, size=count) for _ in range(_RESAMPLES_OF_A_MEAN))
            samples = [rows[draw].mean(axis=0) for draw in draws]
        else:
            draws = (rng.integers(count, size=count) for _ in range(_RESAMPLES))
            sets = ([examples[n] for n in draw] for draw in draws)
            samples = [np.array(list(_score(only, own).values())) for own in sets]
        prefix = f"{name}/" if intervals.keys() & whole.keys() else ""
        ends = np.percentile(samples, [2.5, 97.5], axis=0).T.tolist()
        intervals |= {prefix + key: (a, b) for key, (a, b) in zip(whole, ends, strict=True)}
    return intervals
