"""What the commands show: results on stdout, progress and messages on stderr."""

import logging
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from nlpkit.engine.model import Evaluation
    from nlpkit.engine.runs import RunResult
    from nlpkit.engine.training import Progress

T = TypeVar("T")

# Users' text is never read as markup.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)

_SECONDS_BETWEEN_LOG_LINES = 15
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        err.print(record.getMessage(), style="yellow" if record.levelno > logging.INFO else None)


def show_messages() -> None:
    logger = logging.getLogger("nlpkit")
    logger.handlers = [_Messages()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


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
    tokens, seconds, loss, last_line = 0, 0.0, 0.0, float("-inf")

    def update(now: "Progress") -> None:
        nonlocal tokens, seconds, loss, last_line
        tokens, seconds = tokens + now.tokens, seconds + now.seconds
        loss += (now.loss - loss) / min(now.step, 10)
        minutes_left, seconds_left = divmod(round(seconds / now.step * (now.steps - now.step)), 60)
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


def counted(items: Iterable[T], total: int, size: Callable[[T], int] = lambda _: 1) -> Iterator[T]:
    if not err.is_terminal:
        yield from items
        return
    with progress.Progress(console=err, transient=True, refresh_per_second=2) as bar:
        item = bar.add_task(f"{total} rows", total=total)
        for value in items:
            yield value
            bar.advance(item, size(value))


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(
        title=Text(title.translate(_CONTROLS), "bold"), title_justify="left", box=box.SIMPLE_HEAD
    )
    for name in header:
        table.add_column(Text(name.translate(_CONTROLS)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell.translate(_CONTROLS)) for cell in row))
    out.print(table)


def show_scores(title: str, columns: Mapping[str, Mapping[str, float]]) -> None:
    columns = {name: scores for name, scores in columns.items() if scores}
    names = next(iter(columns.values()))
    rows = ([name, *(f"{scores[name]:.4f}" for scores in columns.values())] for name in names)
    show_table(title, ["metric", *columns], rows)


def show_hits(query: str, hits: Sequence[Mapping[str, Any]]) -> None:
    names = list(dict.fromkeys(name for hit in hits for name in hit["row"]))
    rows = ([f"{h['score']:.4f}", *(str(h["row"].get(name, "")) for name in names)] for h in hits)
    show_table(query, ["score", *names], rows)


def show_evaluation(title: str, evaluation: "Evaluation", samples: bool = True) -> None:
    from nlpkit.engine.outputs import as_text

    for sample in evaluation.samples if samples else ():
        for name, text in sample.items():
            shown = as_text(text).replace("\t", "  ").translate(_CONTROLS)
            out.print(Text.assemble((f"{name:>9}  ", "dim"), shown), soft_wrap=True)
        out.print()
    columns = {"model": evaluation.metrics, evaluation.baseline_name: evaluation.baseline}
    show_scores(f"{title}, {evaluation.rows} rows", columns)


def show_run(task: str, result: "RunResult") -> None:
    out.print()
    show_evaluation("Synthetic dev" if result.synthetic else "Dev", result.dev)
    if result.test:
        show_evaluation("Test", result.test, samples=False)
    path = shlex.quote(str(result.path))
    lines = [
        f"Saved the best checkpoint (step {result.best_step} of {result.steps}) in {path}",
        f"Use it:        nlpkit predict {path} --input FILE",
    ]
    if result.synthetic:
        lines += [
            "This model has seen only synthetic demo data.",
            f"Use your own:  nlpkit run {task} --train FILE",
        ]
    out.print("\n".join(lines), soft_wrap=True)
