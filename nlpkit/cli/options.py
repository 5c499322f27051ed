"""The options that several commands take, and how their values reach the library."""

from collections.abc import Callable, Iterable
from typing import Any

import click

from nlpkit.core.errors import NlpkitError

Command = Callable[..., None]

# --set can't take these, as they are arguments of the functions that the commands call.
_NOT_SETTINGS = {
    *("task", "model", "models", "path", "on_step", "overwrite", "to"),
    *("predictions", "references", "host", "port", "api_key", "announce"),
}


class DataCommand(click.Command):
    """Refuses a file option that is given twice, as click would silently keep only the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if given.count(option) > 1 and not option.multiple and (why := self.why_once(option)):
                ctx.fail(f"{option.opts[0]} is given twice. {why}")
        return super().parse_args(ctx, args)

    def why_once(self, option: click.Parameter) -> str | None:
        if option.name in ("train", "dev", "test", "data", "input_file", "corpus"):
            return "To read several files, put them in a folder and give that."
        return "It takes one file." if (option.metavar or "").startswith("FILE") else None


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


pairs = click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Any setting.")
metric = click.option(
    "--metric", multiple=True, metavar="NAME", help="See `nlpkit list metrics`. Repeat for several."
)
task = click.option("--task", metavar="TASK", help="The task that the model must be for.")
decoder = click.option("--decoder", metavar="NAME", help="See `nlpkit list decoders`.")
devices = click.option("--devices", type=int, help="Processes to run, one for each GPU.")
columns = click.option(
    "--columns", metavar="A,B", help="Names, or numbers from 1, in the task's order."
)
output = click.option("--output", metavar="FILE", help=".jsonl, .json, .csv, .tsv, .xlsx or .txt.")
moved_model = click.option(
    "--model", metavar="MODEL", help="Where the index's model is, if it has moved."
)
corpus = _together(
    click.option("--corpus", metavar="FILE", help="Texts to search. Default: the data's own."),
    click.option("--corpus-column", metavar="NAME", help="The column that holds them."),
)
machine = _together(
    click.option("--backend", metavar="torch|paddle", help="Default: the one that is installed."),
    click.option("--device", metavar="auto|cpu|gpu", help="auto takes a GPU if there is one."),
    click.option(
        "--precision", metavar="auto|fp32|bf16|fp16|int8", help="auto is the fastest float."
    ),
    pairs,
)
reading = _together(
    click.option("--encoding", metavar="NAME", help="Default: UTF-8, GB18030 or UTF-16."),
    click.option("--header/--no-header", default=None, help="Whether the first row names columns."),
    click.option("--sheet", metavar="NAME", help="The sheet to read, of a workbook with several."),
)
model = _together(columns, reading, machine)
training = _together(
    click.option("--train", metavar="FILE", help="A file, a folder, or - for standard input."),
    click.option("--dev", metavar="FILE", help="Picks the best checkpoint. Default: split off."),
    click.option("--test", metavar="FILE", help="Scored once, by the best checkpoint."),
    click.option("--layers", type=int, help="Keep only the backbone's first layers."),
    metric,
    click.option("--epochs", type=int, help="Passes over the training data."),
    click.option("--max-steps", type=int, help="Train this many steps, whatever --epochs is."),
    click.option("--batch-size", type=int, help="Examples per optimizer step, over all devices."),
    click.option("--lr", type=float, help="The peak learning rate."),
    click.option("--config", metavar="FILE.toml", help="Settings. Flags win over it."),
    devices,
    model,
)


def input_file(required: bool) -> Callable[[Command], Command]:
    text = "A file, a folder, or - for standard input."
    return click.option("--input", "input_file", required=required, metavar="FILE", help=text)


def parts(several: bool) -> Callable[[Command], Command]:
    more = " Repeat for several." * several
    helps = {
        "--backbone": ("NAME|DIR", "A short name, a hub name, a folder, or BRIDGE:NAME."),
        "--tokenizer": ("NAME|DIR", "See `nlpkit list tokenizers`; or a model, to borrow its own."),
        "--decoder": ("NAME", "See `nlpkit list decoders`."),
        "--seed": ("N", "For the data's order, noise and dropout."),
    }
    return _together(
        *(
            click.option(flag, metavar=value, multiple=several, help=text + more)
            for flag, (value, text) in helps.items()
        )
    )


def reading_from(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the flags that say how a file is read."""
    taken = {key: flags.pop(key, None) for key in ("encoding", "header", "sheet")}
    given = {key: value for key, value in taken.items() if value is not None}
    return given | {"columns": flags.pop("columns")}


def conditions(pairs: Iterable[str]) -> dict[str, list[str]]:
    """Each column that --where names, with its values."""
    found: dict[str, list[str]] = {}
    for pair in pairs:
        column, equals, value = pair.partition("=")
        if not equals:
            raise NlpkitError(f"--where takes COLUMN=VALUE, not '{pair}'.")
        found.setdefault(column.strip(), []).append(value)
    return found


def settings_from(flags: dict[str, Any]) -> dict[str, Any]:
    """Merge --set with the other flags. Its values stay text, for each setting to convert."""
    settings: dict[str, Any] = {}
    for pair in flags.pop("pairs"):
        key, equals, value = pair.partition("=")
        if not equals:
            raise NlpkitError(f"--set takes KEY=VALUE, not '{pair}'.")
        key = key.strip().replace("-", "_")
        if key in _NOT_SETTINGS:
            raise NlpkitError(f"Unknown setting '{key}'.")
        settings[key] = value
    if flags.get("metric"):
        flags["metric"] = ",".join(flags["metric"])
    return settings | {key: value for key, value in flags.items() if value not in (None, ())}
