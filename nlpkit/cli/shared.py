"""What every command shares: error handling, printing, and running on several devices."""

import json
import sys
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from nlpkit.cli.options import Command, devices
from nlpkit.core.errors import NlpkitError


class _Lazy:
    """Stands for a module that is imported on first use, so that --help starts at once."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._module), name)


if TYPE_CHECKING:
    from nlpkit.cli import terminal as terminal
    from nlpkit.engine import interruption, processes
else:
    terminal = _Lazy("nlpkit.cli.terminal")
    interruption, processes = _Lazy("nlpkit.engine.interruption"), _Lazy("nlpkit.engine.processes")


def reporting(command: Command) -> Command:
    """Add --json and --debug, and turn errors into messages."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
    @click.option("--debug", is_flag=True, help="Show tracebacks.")
    @wraps(command)
    def guarded(debug: bool, **arguments: Any) -> None:
        terminal.show_messages(quiet=processes.place().rank > 0)
        try:
            with interruption.Signals():
                command(**arguments)
        except KeyboardInterrupt as stopped:
            terminal.err.print(str(stopped) or "Stopped.", style="yellow")
            sys.exit(128 + getattr(stopped, "number", 2))
        except BrokenPipeError:
            raise
        except Exception as error:
            if debug or click.get_current_context().find_root().params["debug"]:
                raise
            # An OSError is the machine's doing, such as a full disk, and says what is wrong.
            expected = isinstance(error, NlpkitError | OSError)
            message = error if expected else f"{error!r}. Add --debug to see where."
            terminal.err.quiet = False
            terminal.err.print(f"Error: {message}", style="red")
            sys.exit(2 if expected else 1)

    return guarded


def on_devices(command: Command) -> Command:
    """With --devices, or under a launcher, every process runs the command and the first writes."""

    @devices
    @wraps(command)
    def shared(**arguments: Any) -> None:
        here, asked = processes.place(), arguments["devices"] or 1
        if here.world > 1:
            command(**arguments | {"devices": here.world})
        elif asked > 1:
            job = {"module": command.__module__, "name": command.__name__, "arguments": arguments}
            processes.launch(asked, _call, job, shares_stdin=arguments["input_file"] == "-")
        else:
            command(**arguments)

    return shared


def _call(module: str, name: str, arguments: dict[str, Any]) -> None:
    terminal.err.quiet = processes.place().rank > 0
    getattr(import_module(module), name).callback.__wrapped__(**arguments)


def print_json(value: dict[str, Any]) -> None:
    echo(json.dumps(value, ensure_ascii=False, default=str) + "\n")


def require_stdout() -> None:
    """Stop before any work if the results, which are only printed, would be lost."""
    if sys.__stdout__ is None:
        raise NlpkitError("Standard output is closed. To discard it, add >/dev/null.")


def echo(text: str) -> None:
    """Print to stdout. With several processes, only the first one prints."""
    if processes.place().rank:
        return
    require_stdout()
    try:
        click.echo(text, nl=False)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise NlpkitError(f"Can't write to standard output: {error.strerror}.") from error
