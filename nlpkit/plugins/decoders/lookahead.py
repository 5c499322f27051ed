"""Greedy's output, with the host waiting for the device once in several tokens.

The device drafts by feeding the model its own best tokens. The pass that checks the draft applies
the rules that read the output, and gives one token more, so no pass is spent on checking alone.
"""

import numpy as np
from pydantic import Field, PositiveInt

from nlpkit.core.decoder import Step
from nlpkit.core.tokens import Array
from nlpkit.plugins.decoders.greedy import Drafter, Greedy
from nlpkit.plugins.decoders.rules import RuleSettings, apply_rules


class LookaheadSettings(RuleSettings):
    lookahead: PositiveInt = Field(7, description="Tokens that a GPU chooses before the host waits")


class DeviceDrafter(Drafter):
    def __init__(self, step: Step, settings: LookaheadSettings) -> None:
        self._step, self._most = step, settings.lookahead
        self._rules = settings.model_copy(update={"no_repeat_ngram": 0, "repetition_penalty": 1})

    def draft(self, outputs: list[Array], owners: Array) -> Array:
        step, ops = self._step, self._step.backend
        lengths = np.array([len(output) for output in outputs])
        count = min(self._most, (step.limits[owners] - lengths).max() - 1)
        tokens = [ops.tensor(np.array([output[-1:] for output in outputs]))]
        for n in range(count):
            # These rules read only how long each output is.
            blanks = np.where(np.arange(lengths.max() + n) < lengths[:, None] + n, 0, -1)
            scores = apply_rules(step.advance(tokens[-1]), blanks, owners, step, self._rules)
            tokens.append(ops.argmax(scores).reshape([-1, 1]))
        step.rewind(np.full(len(owners), count))
        return ops.numpy(ops.concat(tokens, axis=1))[:, 1:]


class Lookahead(Greedy):
    Settings = LookaheadSettings

    def drafter(self, step: Step) -> Drafter:
        return DeviceDrafter(step, self.settings) if step.takes_tensors else Drafter()
