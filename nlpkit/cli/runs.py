"""Commands that train and score."""

from pathlib import Path
from typing import Any

import click

from nlpkit.cli.shared import (
    decoder_option,
    metric_option,
    model_options,
    print_json,
    reporting,
    set_option,
    settings_from,
    task_option,
)


@click.command()
@click.argument("task")
@click.option("--train", metavar="FILE", help="Without it, the task's demo runs.")
@click.option("--dev", metavar="FILE", help="Picks the best checkpoint. Default: split off.")
@click.option("--test", metavar="FILE", help="Scored once, by the best checkpoint.")
@click.option("--out", metavar="DIR", help="Default: runs/TASK-TIME.")
@click.option("--backbone", metavar="NAME|DIR", help="A short name, a hub name or a folder.")
@click.option("--layers", type=int, help="Keep only the backbone's first layers.")
@click.option("--tokenizer", metavar="NAME", help="lossless, pretrained, reduced, or a plugin's.")
@metric_option
@click.option("--epochs", type=int)
@click.option("--max-steps", type=int, help="Train this many steps, whatever --epochs is.")
@click.option("--batch-size", type=int, help="Examples per optimizer step.")
@click.option("--lr", type=float, help="The peak learning rate.")
@click.option("--seed", type=int)
@click.option("--config", metavar="FILE.toml", help="Settings. Flags win over it.")
@decoder_option
@model_options
@reporting
def run(task: str, pairs: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Train TASK, evaluate it, show samples and save it."""
    from nlpkit.cli import terminal
    from nlpkit.engine import runs

    with terminal.training_progress() as on_step:
        result = runs.run(task, on_step=on_step, **settings_from(pairs, flags))
    if as_json:
        print_json({**result.summary(), "path": str(result.path)})
    else:
        terminal.show_run(task, result)


@click.command()
@click.argument("model")
@click.option("--data", required=True, metavar="FILE", help="Inputs and references.")
@task_option
@metric_option
@decoder_option
@model_options
@reporting
def evaluate(
    model: str, data: str, columns: str | None, pairs: tuple[str, ...], as_json: bool, **flags: Any
) -> None:
    """Score MODEL on a labelled file."""
    from nlpkit.cli import terminal
    from nlpkit.engine.loading import load

    evaluation = load(model, **settings_from(pairs, flags)).evaluate(data, columns)
    if as_json:
        print_json(evaluation.summary())
    else:
        terminal.show_evaluation(Path(data).name, evaluation)


@click.command()
@click.option("--metric", multiple=True, required=True, metavar="NAME", help="Repeat for several.")
@click.option("--predictions", required=True, metavar="FILE", help="Lines, or predict's output.")
@click.option("--references", required=True, metavar="FILE", help="Lines, or a table.")
@click.option("--columns", metavar="A,B", help="The predictions' column, then the references'.")
@set_option
@reporting
def score(
    predictions: str,
    references: str,
    columns: str | None,
    pairs: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Score a file of predictions against a file of references."""
    from nlpkit.cli import terminal
    from nlpkit.engine import scoring

    predicted, wanted = scoring.read_scored_files(predictions, references, columns)
    scores = scoring.score(predictions=predicted, references=wanted, **settings_from(pairs, flags))
    if as_json:
        print_json({"metrics": scores, "rows": len(wanted)})
    else:
        terminal.show_scores(f"{len(wanted)} rows", {"score": scores})
