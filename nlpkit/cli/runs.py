"""Commands that train and score."""

from pathlib import Path
from typing import Any

import click

import nlpkit
from nlpkit.cli import options
from nlpkit.cli.options import DataCommand, reading_from, settings_from
from nlpkit.cli.settings_help import TaskCommand
from nlpkit.cli.shared import print_json, reporting, require_stdout, terminal
from nlpkit.core.errors import NlpkitError

_WHAT_VARIES = "Only --backbone, --tokenizer, --decoder and --seed can be compared."


class _CompareCommand(TaskCommand):
    def why_once(self, option: click.Parameter) -> str:
        return super().why_once(option) or _WHAT_VARIES


@click.command(cls=TaskCommand)
@click.argument("task")
@click.option("--out", metavar="DIR", help="Default: runs/TASK-TIME.")
@click.option("--overwrite", is_flag=True, help="Replace the run that --out holds.")
@options.parts(several=False)
@options.training
@reporting
def run(task: str, as_json: bool, **flags: Any) -> None:
    """Train TASK, evaluate it, show samples and save it.

    With no --train, the task's demo runs. If it is stopped, the same command resumes it.
    `nlpkit run TASK --help` adds the task's settings.
    """
    with terminal.training_progress() as on_step:
        result = nlpkit.run(task, on_step=on_step, **settings_from(flags))
    if as_json:
        print_json({**result.summary(), "path": str(result.path)})
    else:
        terminal.show_run(task, result)


@click.command(cls=TaskCommand)
@click.argument("task")
@options.parts(several=False)
@options.training
@reporting
def check(task: str, as_json: bool, **flags: Any) -> None:
    """Show how TASK would read the data, and what looks wrong in it. No weights are loaded."""
    require_stdout()
    report = nlpkit.check(task, **settings_from(flags))
    if as_json:
        return print_json(report)
    for name in ("train", "dev", "test"):
        if name in report:
            terminal.show_facts(f"{name}: {flags[name] or ''}", report[name])
    terminal.out.print("\n".join(report["findings"] or ["Nothing looks wrong."]), soft_wrap=True)


@click.command(cls=_CompareCommand)
@click.argument("task")
@click.option("--out", metavar="DIR", help="Default: runs/compare-TASK-ID.")
@options.parts(several=True)
@options.training
@reporting
def compare(task: str, as_json: bool, **flags: Any) -> None:
    """Compare backbones, tokenizers, decoders or seeds on TASK.

    Each combination is trained and scored, and one table shows them all. The same command resumes a
    stopped comparison.
    """
    from nlpkit.engine.evaluation import report

    if len(settings_from({"pairs": flags["pairs"]})) < len(set(flags["pairs"])):
        raise NlpkitError(f"A key is given twice to --set. {_WHAT_VARIES}")
    with terminal.training_progress() as on_step:
        comparison = nlpkit.compare(task, on_step=on_step, **settings_from(flags))
    if as_json:
        return print_json({"path": str(comparison.path), "results": comparison.results})
    title = f"{comparison.results[0]['rows']} held-out rows, with 95% intervals"
    terminal.show_table(title, *report.comparison_table(comparison.results))
    terminal.out.print(f"Look it over:  {comparison.path / 'report.html'}", soft_wrap=True)


@click.command(cls=DataCommand)
@click.argument("model")
@click.option("--data", required=True, metavar="FILE", help="Inputs and references.")
@options.corpus
@options.task
@click.option("--output", metavar="FILE", help="Write every row with its prediction here.")
@options.metric
@options.decoder
@options.model
@reporting
def evaluate(model: str, data: str, output: str | None, as_json: bool, **flags: Any) -> None:
    """Score MODEL on a labelled file."""
    from nlpkit.engine.evaluation import results
    from nlpkit.engine.inference.destinations import refuse_overwriting

    require_stdout()
    searched = {key: flags.pop(key) for key in ("corpus", "corpus_column")}
    if output:
        results.check_output(output)
        refuse_overwriting(data, output)
        refuse_overwriting(searched["corpus"], output)
    reading = reading_from(flags)
    loaded = nlpkit.load(model, **settings_from(flags))
    evaluation = loaded.evaluate(data, **searched, **reading)
    if output:
        results.write_results(output, evaluation, data, type(loaded.task), **reading)
    if as_json:
        print_json(evaluation.summary())
    else:
        terminal.show_evaluation(Path(data).name, evaluation)


@click.command(cls=DataCommand)
@click.option("--metric", multiple=True, required=True, metavar="NAME", help="Repeat for several.")
@click.option("--predictions", required=True, metavar="FILE", help="Lines, or predict's output.")
@click.option("--references", required=True, metavar="FILE", help="Lines, or a table.")
@click.option("--columns", metavar="A,B", help="The predictions' column, then the references'.")
@click.option("--kind", metavar="KIND", help="Read both as this kind of column, such as labels.")
@options.reading
@options.pairs
@reporting
def score(predictions: str, references: str, as_json: bool, **flags: Any) -> None:
    """Score a file of predictions against a file of references."""
    from nlpkit.engine.evaluation import scored_files
    from nlpkit.engine.settings import make_metrics

    require_stdout()
    reading, settings = reading_from(flags), settings_from(flags)
    scores_text = any(metric.takes is str for metric in make_metrics(settings).values())
    predicted, wanted = scored_files.read_scored_files(
        predictions, references, scores_text, **reading
    )
    scores = nlpkit.score(predictions=predicted, references=wanted, **settings)
    if as_json:
        print_json({"metrics": scores, "rows": len(wanted)})
    else:
        terminal.show_scores(f"{len(wanted)} rows", {"score": scores})


COMMANDS = (run, check, compare, evaluate, score)
