"""Options and error handling that the commands share."""

import json
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from nlpkit.core.errors import NlpkitError

Command = Callable[..., None]


def _options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


set_option = click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Any setting.")
metric_option = click.option("--metric", multiple=True, metavar="NAME", help="Repeat for several.")
task_option = click.option("--task", metavar="TASK", help="The task that the model must be for.")
decoder_option = click.option(
    "--decoder", metavar="NAME", help="greedy, beam, sampling, or a plugin's."
)
input_option = click.option("--input", "input_file", metavar="FILE", help="- is standard input.")
output_option = click.option("--output", metavar="FILE", help=".jsonl, .json, .csv, .tsv or .txt.")
model_options = _options(
    click.option("--columns", metavar="A,B", help="Names, or numbers from 1, in the task's order."),
    click.option("--backend", metavar="torch|paddle", help="Default: the one that is installed."),
    click.option("--device", metavar="auto|cpu|gpu"),
    click.option("--precision", metavar="auto|fp32|bf16|fp16"),
    set_option,
)


def reporting(command: Command) -> Command:
    """Add --json and --debug, and turn errors into messages."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
    @click.option("--debug", is_flag=True, help="Show tracebacks.")
    @wraps(command)
    def guarded(debug: bool, **arguments: Any) -> None:
        from nlpkit.cli import terminal

        terminal.show_messages()
        try:
            command(**arguments)
        except BrokenPipeError:
            raise
        except Exception as error:
            if debug or click.get_current_context().find_root().params["debug"]:
                raise
            expected = isinstance(error, NlpkitError)
            message = error if expected else f"{error!r}. Add --debug to see where."
            terminal.err.print(f"Error: {message}", style="red")
            sys.exit(2 if expected else 1)

    return guarded


def settings_from(pairs: tuple[str, ...], flags: dict[str, Any]) -> dict[str, Any]:
    """Values stay text: each setting's own type converts it."""
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise NlpkitError(f"--set takes KEY=VALUE, not '{pair}'.")
        key = key.strip().replace("-", "_")
        if key in ("task", "model", "path", "on_step", "predictions", "references"):
            raise NlpkitError(f"Unknown setting '{key}'.")
        settings[key] = value.strip()
    if flags.get("metric"):
        flags["metric"] = ",".join(flags["metric"])
    return settings | {key: value for key, value in flags.items() if value not in (None, ())}


def print_json(value: dict[str, Any]) -> None:
    click.echo(json.dumps(value, ensure_ascii=False))
