"""Conformance checks for plugins. Each takes a registered name, and raises AssertionError.

They run offline, on tiny random models, on every backend that is installed.
"""

from nlpkit.testing.backbones import check_backbone
from nlpkit.testing.backends import check_backend
from nlpkit.testing.decoders import check_decoder
from nlpkit.testing.tasks import check_task
from nlpkit.testing.text import check_metric, check_tokenizer
from nlpkit.testing.tiny import TINY_CONFIGS, tiny_model

__all__ = [
    "TINY_CONFIGS",
    "check_backbone",
    "check_backend",
    "check_decoder",
    "check_metric",
    "check_task",
    "check_tokenizer",
    "tiny_model",
]
