"""Greedy decoding."""

import numpy as np

from nlpkit.core.decoder import Decoder, Step
from nlpkit.plugins.decoders.rules import RuleSettings, apply_rules, without_end

# Dropping rows copies the cache, so finished rows ride along until there are enough of them.
_SHARE_FINISHED_BEFORE_DROP = 0.2


class Greedy(Decoder):
    Settings = RuleSettings

    def decode(self, step: Step) -> list[list[list[int]]]:
        results: list[list[list[int]]] = [[] for _ in step.sources]
        owners = np.arange(len(results))
        outputs = np.zeros((len(owners), 0), dtype=np.int64)
        running = np.ones(len(owners), dtype=bool)
        scores = step.start()
        while True:
            limits = step.limits[owners]
            scores = apply_rules(scores, outputs, owners, step, self.settings)
            outputs = np.hstack([outputs, step.backend.top_k(scores, 1)[1]])
            ended = running & ((outputs[:, -1] == step.end_id) | (outputs.shape[1] >= limits))
            for row in np.flatnonzero(ended):
                results[owners[row]].append(without_end(outputs[row], step))
            running &= ~ended
            if not running.any():
                return results
            if 1 - running.mean() >= _SHARE_FINISHED_BEFORE_DROP:
                step.select(np.flatnonzero(running))
                owners, outputs, running = owners[running], outputs[running], running[running]
            scores = step.advance(outputs[:, -1:])
