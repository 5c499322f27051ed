"""What the commands show: results on stdout, progress and messages on stderr."""

import logging
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any, TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from nlpkit.engine.evaluation.classes import Breakdown
    from nlpkit.engine.evaluation.results import Evaluation
    from nlpkit.engine.training.runs import RunResult
    from nlpkit.engine.training.step import Progress

T = TypeVar("T")

# Users' text is never read as markup. In a pipe or a log, a table's row stays on one line.
_WIDTH = None if sys.stdout and sys.stdout.isatty() else 240
out = Console(markup=False, highlight=False, emoji=False, width=_WIDTH)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

_SECONDS_BETWEEN_LOG_LINES, _CUT_SHOWN = 15, 10
_CLASSES_SHOWN, _CONFUSED_SHOWN, _MISTAKES_SHOWN = 30, 15, 3
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(record.getMessage(), style="yellow" if record.levelno > logging.INFO else None)


def show_messages(quiet: bool = False) -> None:
    out.quiet = err.quiet = quiet
    logger = logging.getLogger("nlpkit")
    logger.handlers = [_Messages()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def show_text(pieces: Iterable[str], write: Callable[[str], None]) -> None:
    """Print a text as it comes. Messages wait until its line has ended."""
    logger, held = logging.getLogger("nlpkit"), BufferingHandler(sys.maxsize)
    handlers, logger.handlers = logger.handlers, [held]
    try:
        for piece in pieces:
            write(piece.translate(_CONTROLS | {9: "\t", 10: "\n"}))
    finally:
        logger.handlers = handlers
        write("\n")
        for record in held.buffer:
            logger.handle(record)


@contextmanager
def training_progress() -> Iterator[Callable[["Progress"], None]]:
    """A bar on a terminal; elsewhere, a line now and then."""
    bar = progress.Progress(
        progress.BarColumn(20),
        progress.TextColumn("{task.description}"),
        console=err,
        disable=not err.is_terminal,
        refresh_per_second=2,
    )
    item = bar.add_task("")
    steps, tokens, seconds, loss, last_line = 0, 0, 0.0, 0.0, float("-inf")

    def update(now: "Progress") -> None:
        nonlocal steps, tokens, seconds, loss, last_line
        if now.step == 1:
            steps, tokens, seconds = 0, 0, 0.0
        steps, tokens, seconds = steps + 1, tokens + now.tokens, seconds + now.seconds
        loss += (now.loss - loss) / min(steps, 10)
        minutes_left, seconds_left = divmod(round(seconds / steps * (now.steps - now.step)), 60)
        text = (
            f"step {now.step}/{now.steps}  loss {loss:.3f}  {tokens / seconds:,.0f} tokens/s  "
            f"{minutes_left}:{seconds_left:02} left"
        )
        bar.update(item, completed=now.step, total=now.steps, description=text)
        if err.is_terminal:
            bar.start()
        elif now.step == now.steps or time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            err.print(text)

    try:
        yield update
    finally:
        if err.is_terminal:
            bar.stop()


def counted(items: Iterable[T], total: int, size: Callable[[Any], int] = len) -> Iterator[T]:
    if not err.is_terminal:
        yield from items
        return
    with progress.Progress(console=err, transient=True, refresh_per_second=2) as bar:
        item = bar.add_task(f"{total} rows", total=total)
        for value in items:
            yield value
            bar.advance(item, size(value))


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    # A table's own title would be folded to the table's width.
    out.print(Text(title.translate(_CONTROLS), "bold"), soft_wrap=True)
    table = Table(box=box.SIMPLE_HEAD, show_header=any(header))
    for name in header:
        table.add_column(Text(name.translate(_CONTROLS)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell.translate(_CONTROLS)) for cell in row))
    out.print(table)


def show_scores(title: str, columns: Mapping[str, Mapping[str, float]]) -> None:
    columns = {name: scores for name, scores in columns.items() if scores}
    names = next(iter(columns.values()))
    rows = (
        [name, *(f"{scores[name]:.4f}" if name in scores else "" for scores in columns.values())]
        for name in names
    )
    show_table(title, ["metric", *columns], rows)


def show_hits(query: str, hits: Sequence[Mapping[str, Any]]) -> None:
    names = list(dict.fromkeys(name for hit in hits for name in hit["row"]))
    rows = [[f"{h['score']:.4f}", *(str(h["row"].get(name, "")) for name in names)] for h in hits]
    if any(counts := [str(hit.get("characters_read", "")) for hit in hits]):
        names.append("characters_read")
        rows = [[*row, count] for row, count in zip(rows, counts, strict=True)]
    show_table(query, ["score", *names], rows)


def show_cut(cut: Mapping[int, int], rows: int) -> None:
    """`cut` has the characters that were read of each row that wasn't read whole."""
    if cut:
        first = [f"row {n} ({count:,} characters)" for n, count in islice(cut.items(), _CUT_SHOWN)]
        rest = ", and others, which --json lists" * (len(cut) > len(first))
        told = f"{len(cut)} of {rows} inputs were read only in part: {', '.join(first)}{rest}."
        err.print(told, style="yellow")


def show_evaluation(title: str, evaluation: "Evaluation", samples: bool = True) -> None:
    for sample in evaluation.samples if samples else ():
        _show_example(sample, evaluation.kind)
    columns = {"model": evaluation.metrics, evaluation.baseline_name: evaluation.baseline}
    cut = f", {evaluation.rows_cut} of them read only in part" * bool(evaluation.rows_cut)
    show_scores(f"{title}, {evaluation.rows} rows{cut}", columns)
    if found := evaluation.breakdown:
        _show_classes(found)
        if surest := found.surest_mistakes()[:_MISTAKES_SHOWN]:
            out.print(Text("The surest mistakes. Check whether the reference is wrong", "bold"))
        for n in surest:
            _show_example(evaluation.examples[n], evaluation.kind)


def _show_example(example: Mapping[str, Any], kind: str) -> None:
    from nlpkit.engine.data.outputs import scored_text

    for name, text in example.items():
        line = scored_text(text, "text" if name == "input" else kind)
        shown = line.replace("\t", "  ").translate(_CONTROLS)
        out.print(Text.assemble((f"{name:>9}  ", "dim"), shown), soft_wrap=True)
    out.print()


def _show_classes(found: "Breakdown") -> None:
    keys, count = ("precision", "recall", "f1"), len(found.classes)
    rows = (
        [name, *(f"{own[key]:.4f}" for key in keys), str(own["support"])]
        for name, own in islice(found.classes.items(), _CLASSES_SHOWN)
    )
    some = f": the commonest {_CLASSES_SHOWN} of {count}" * (count > _CLASSES_SHOWN)
    show_table(f"Classes{some}", ["class", *keys, "support"], rows)
    if all(found.correct):
        return
    # Columns go by number, as names would be too wide for a terminal.
    most = max(2, (out.width - 30) // 7)
    names, counts = found.matrix(min(most, _CONFUSED_SHOWN))
    numbers = [str(n + 1) for n in range(len(names))]
    rows = (
        [f"{number} {name}", *(str(own or "·") for own in row)]
        for number, name, row in zip(numbers, names, counts, strict=True)
    )
    some = ", for the classes with the most mistakes" * (count > min(most, _CONFUSED_SHOWN))
    show_table(f"Confusion of references (rows) and predictions{some}", ["", *numbers], rows)


def show_run(task: str, result: "RunResult") -> None:
    out.print()
    show_evaluation("Synthetic dev" if result.synthetic else "Dev", result.dev)
    if result.test:
        show_evaluation("Test", result.test, samples=False)
    path = shlex.quote(str(result.path))
    lines = [
        f"Saved the best checkpoint (step {result.best_step} of {result.steps}) in {path}",
        f"Use it:        nlpkit predict {path} --input FILE"
        if result.predicts
        else f"Use it:        nlpkit run TASK --backbone {path} --train FILE",
        f"Look it over:  {result.path / 'report.html'}",
    ]
    if result.synthetic:
        lines += [
            "This model has seen only synthetic demo data.",
            f"Use your own:  nlpkit run {task} --train FILE",
        ]
    out.print("\n".join(lines), soft_wrap=True)


def show_facts(title: str, facts: Mapping[str, Any]) -> None:
    def shown(value: Any) -> str:
        if isinstance(value, dict):
            parts = [
                f"{key} ({shown(inner)})" if isinstance(inner, dict) else f"{key}: {shown(inner)}"
                for key, inner in value.items()
                if inner != {}
            ]
            return ", ".join(parts[:20]) + ", …" * (len(parts) > 20)
        if isinstance(value, list):
            return ", ".join(map(shown, value))
        return f"{value:.2%}" if isinstance(value, float) else str(value)

    rows = [(k.replace("_", " "), shown(v)) for k, v in facts.items() if v not in (None, {}, [])]
    show_table(title, ["", ""], rows)
