"""The commands: parse, call the library, print. Imports wait, so that --help starts at once."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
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


_set = click.option("--set", "pairs", multiple=True, metavar="KEY=VALUE", help="Any setting.")
_metric = click.option("--metric", multiple=True, metavar="NAME", help="Repeat for several.")
_task = click.option("--task", metavar="TASK", help="The task that the model must be for.")
_model_options = _options(
    click.option("--columns", metavar="A,B", help="Names, or numbers from 1, in the task's order."),
    click.option("--backend", metavar="torch|paddle", help="Default: the one that is installed."),
    click.option("--device", metavar="auto|cpu|gpu"),
    click.option("--precision", metavar="auto|fp32|bf16|fp16"),
    click.option("--decoder", metavar="NAME", help="greedy, beam, sampling, or a plugin's."),
    _set,
)


def _reporting(command: Command) -> Command:
    """Add --json and --debug, and turn errors into messages."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
    @click.option("--debug", is_flag=True, help="Show tracebacks.")
    @wraps(command)
    def guarded(debug: bool, **arguments: Any) -> None:
        from nlpkit import terminal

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


def _settings(pairs: tuple[str, ...], flags: dict[str, Any]) -> dict[str, Any]:
    """Values stay text: each setting's own type converts it."""
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise NlpkitError(f"--set takes KEY=VALUE, not '{pair}'.")
        key = key.strip().replace("-", "_")
        if key in ("task", "path", "on_step", "predictions", "references"):
            raise NlpkitError(f"Unknown setting '{key}'.")
        settings[key] = value.strip()
    if flags.get("metric"):
        flags["metric"] = ",".join(flags["metric"])
    return settings | {key: value for key, value in flags.items() if value not in (None, ())}


def _print_json(value: dict[str, Any]) -> None:
    click.echo(json.dumps(value, ensure_ascii=False))


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="nlpkit")
@click.option("--debug", is_flag=True, help="Show tracebacks.")
def main(debug: bool) -> None:
    """Fine-tune and run NLP models on your own data. Start with: nlpkit run ernie-gen"""


@main.command()
@click.argument("task")
@click.option("--train", metavar="FILE", help="Without it, the task's demo runs.")
@click.option("--dev", metavar="FILE", help="Picks the best checkpoint. Default: split off.")
@click.option("--test", metavar="FILE", help="Scored once, by the best checkpoint.")
@click.option("--out", metavar="DIR", help="Default: runs/TASK-TIME.")
@click.option("--backbone", metavar="NAME|DIR", help="A short name, a hub name or a folder.")
@click.option("--layers", type=int, help="Keep only the backbone's first layers.")
@click.option("--tokenizer", metavar="NAME", help="lossless, pretrained, reduced, or a plugin's.")
@_metric
@click.option("--epochs", type=int)
@click.option("--max-steps", type=int, help="Train this many steps, whatever --epochs is.")
@click.option("--batch-size", type=int, help="Examples per optimizer step.")
@click.option("--lr", type=float, help="The peak learning rate.")
@click.option("--seed", type=int)
@click.option("--config", metavar="FILE.toml", help="Settings. Flags win over it.")
@_model_options
@_reporting
def run(task: str, pairs: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Train TASK, evaluate it, show samples and save it."""
    from nlpkit import terminal
    from nlpkit.engine import runs

    with terminal.training_progress() as on_step:
        result = runs.run(task, on_step=on_step, **_settings(pairs, flags))
    if as_json:
        _print_json({**result.summary(), "path": str(result.path)})
    else:
        terminal.show_run(task, result)


@main.command()
@click.argument("model")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@click.option("--input", "input_file", metavar="FILE", help="- reads lines from standard input.")
@click.option("--output", metavar="FILE", help=".jsonl, .json, .csv, .tsv or .txt.")
@_task
@_model_options
@_reporting
def predict(
    model: str,
    texts: tuple[str, ...],
    input_file: str | None,
    output: str | None,
    columns: str | None,
    pairs: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Give MODEL's output for each TEXT, or for each row of a file."""
    from nlpkit import terminal
    from nlpkit.engine import data, outputs
    from nlpkit.engine.model import load

    if bool(texts) == bool(input_file):
        raise NlpkitError("Give either texts or --input FILE.")
    with suppress(OSError):
        if input_file and output and Path(input_file).samefile(output):
            raise NlpkitError("--output would overwrite --input. Choose another name.")
    loaded = load(model, **_settings(pairs, flags))
    if input_file:
        *wanted, reference = loaded.task.columns
        inputs = data.input_rows(input_file, wanted, [reference], columns)
    else:
        inputs = data.Inputs([(text,) for text in texts], [{"input": text} for text in texts])
    results = loaded.stream(inputs.rows)
    records = map(outputs.with_output, inputs.records, results)
    if output:
        outputs.write_records(output, terminal.counted(records, len(inputs.rows)))
        terminal.err.print(f"Wrote {len(inputs.rows)} records to {output}")
    if as_json:
        _print_json({"path": output} if output else {"predictions": list(records)})
    elif not output:
        for result in results:
            click.echo(outputs.as_lines(result), nl=False)


@main.command()
@click.argument("model")
@click.option("--data", required=True, metavar="FILE", help="Inputs and references.")
@_task
@_metric
@_model_options
@_reporting
def evaluate(
    model: str, data: str, columns: str | None, pairs: tuple[str, ...], as_json: bool, **flags: Any
) -> None:
    """Score MODEL on a labelled file."""
    from nlpkit import terminal
    from nlpkit.engine.model import load

    evaluation = load(model, **_settings(pairs, flags)).evaluate(data, columns)
    if as_json:
        _print_json(evaluation.summary())
    else:
        terminal.show_evaluation(Path(data).name, evaluation)


@main.command()
@click.option("--metric", multiple=True, required=True, metavar="NAME", help="Repeat for several.")
@click.option("--predictions", required=True, metavar="FILE", help="Lines, or predict's output.")
@click.option("--references", required=True, metavar="FILE", help="Lines, or a table.")
@click.option("--columns", metavar="A,B", help="The predictions' column, then the references'.")
@_set
@_reporting
def score(
    predictions: str,
    references: str,
    columns: str | None,
    pairs: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Score a file of predictions against a file of references."""
    from nlpkit import terminal
    from nlpkit.engine import scoring

    predicted, wanted = scoring.read_scored_files(predictions, references, columns)
    scores = scoring.score(predictions=predicted, references=wanted, **_settings(pairs, flags))
    if as_json:
        _print_json({"metrics": scores, "rows": len(wanted)})
    else:
        terminal.show_scores(f"{len(wanted)} rows", {"score": scores})


@main.command(name="list")
@click.argument("kind", required=False)
@_reporting
def list_(kind: str | None, as_json: bool) -> None:
    """List tasks, backbones, tokenizers, decoders, metrics and backends, or one KIND."""
    from nlpkit import terminal
    from nlpkit.core.registry import registry

    listing = registry().listing(kind)
    if as_json:
        _print_json(listing)
    else:
        for title, entries in listing.items():
            terminal.show_table(title.capitalize(), ["name", "about"], entries.items())
