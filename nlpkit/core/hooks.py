"""The hooks that a module in the `nlpkit` entry-point group may implement."""

from typing import Protocol

import pluggy

hookspec = pluggy.HookspecMarker("nlpkit")
hookimpl = pluggy.HookimplMarker("nlpkit")


class Register(Protocol):
    def __call__(self, name: str, target: str, summary: str = "", requires: str = "") -> None:
        """Offer `target`, a "module:Class" string that is imported on first use, as `name`.

        `requires` is a module that must be installed, and the extra that installs it.
        """


@hookspec
def register_tasks(register: Register) -> None:
    """Register `Task` classes."""


@hookspec
def register_backbones(register: Register) -> None:
    """Register `Backbone` classes, each under the `model_type` of the configs that it reads."""


@hookspec
def register_tokenizers(register: Register) -> None:
    """Register `Tokenizer` classes."""


@hookspec
def register_decoders(register: Register) -> None:
    """Register `Decoder` classes."""


@hookspec
def register_metrics(register: Register) -> None:
    """Register `Metric` classes."""


@hookspec
def register_backends(register: Register) -> None:
    """Register `Backend` classes."""
