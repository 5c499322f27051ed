"""Commands that put a model to use."""

import os
import sys
from collections.abc import Callable, Iterable
from functools import wraps
from itertools import chain
from typing import TYPE_CHECKING, Any

import click

import nlpkit
from nlpkit.cli import options
from nlpkit.cli.options import Command, DataCommand, reading_from, settings_from
from nlpkit.cli.shared import echo, on_devices, print_json, reporting, require_stdout, terminal
from nlpkit.core.errors import NlpkitError

if TYPE_CHECKING:
    from nlpkit.engine.inference.bulk import Inputs


def _checking_output(*suffixes: str) -> Callable[[Command], Command]:
    """Refuse an --output that can't be written, or that would destroy something, before any work.

    This comes before `on_devices`, whose processes get only a copy of standard input.
    """

    def apply(command: Command) -> Command:
        @wraps(command)
        def checked(**arguments: Any) -> None:
            from nlpkit.engine.data import outputs
            from nlpkit.engine.inference import destinations

            if output := arguments["output"]:
                destinations.refuse_overwriting(arguments["input_file"], output)
                outputs.checked_suffix(output, suffixes or outputs.RECORD_SUFFIXES)
            command(**arguments)

        return checked

    return apply


@click.command(cls=DataCommand)
@click.argument("model")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@options.input_file(required=False)
@options.output
@options.task
@options.decoder
@options.model
@reporting
@_checking_output()
@on_devices
def predict(
    model: str,
    texts: tuple[str, ...],
    input_file: str | None,
    output: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Give MODEL's output for each TEXT, or each row of a file.

    A model that reads pairs takes its TEXTs two by two. On a terminal, one TEXT's output appears
    as it is generated.
    """
    from nlpkit.engine.data import outputs
    from nlpkit.engine.inference import bulk

    _check_sources(texts, input_file)
    reading = reading_from(flags)
    loaded = nlpkit.load(model, **settings_from(flags))
    loaded.task.require_predictions()
    width = len(loaded.task.input_columns)
    if len(texts) % width:
        raise NlpkitError(f"This model reads {width} texts at a time, and was given {len(texts)}.")
    typed = [texts[n : n + width] for n in range(0, len(texts), width)]
    if texts:
        reading["columns"] = range(1, width + 1)
    inputs = bulk.Inputs(loaded.read_inputs(input_file or typed, **reading))
    if output:
        bulk.predict_to_file(loaded, inputs, output, terminal.counted)
        return _report_written(inputs, output, as_json)
    if len(typed) == 1 and not as_json and sys.stdout and sys.stdout.isatty():
        [row] = inputs.rows()
        if (pieces := loaded.text_pieces(row)) is not None:
            terminal.show_text(pieces, echo)
            inputs.note(1, *loaded.characters_read([row]))
            return terminal.show_cut(inputs.cut, 1)
    results = chain.from_iterable(loaded.result_chunks(inputs.rows()))
    if as_json:
        return _print_records("predictions", inputs.with_results(results))
    for n, own in enumerate(results, 1):
        echo(outputs.as_lines(own, loaded.output_kind))
        inputs.note(n, own.get(outputs.READ))
    terminal.show_cut(inputs.cut, len(inputs))


@click.command(cls=DataCommand)
@click.argument("model")
@options.input_file(required=True)
@click.option("--output", required=True, metavar="FILE.npy")
@click.option("--role", type=click.Choice(["query", "document"]), help="Use its prompt.")
@options.model
@reporting
@_checking_output(".npy")
@on_devices
def embed(
    model: str, input_file: str, output: str, role: str | None, as_json: bool, **flags: Any
) -> None:
    """Write a vector for each row of a file."""
    from nlpkit.engine.inference import bulk
    from nlpkit.engine.inference.model import read_texts

    inputs = bulk.Inputs(read_texts(input_file, **reading_from(flags)))
    loaded = nlpkit.load(model, **settings_from(flags))
    bulk.embed_to_file(loaded, inputs, output, terminal.counted, role)
    terminal.err.print(f"Wrote {len(inputs)} vectors of {loaded.dimension} numbers to {output}")
    terminal.show_cut(inputs.cut, len(inputs))
    if as_json:
        print_json({**_written(inputs, output), "dimension": loaded.dimension})


@click.command(cls=DataCommand)
@click.argument("model")
@options.input_file(required=True)
@click.option("--out", required=True, metavar="DIR", help="A new index, or one to add to.")
@click.option("--id", metavar="COLUMN", help="A row replaces the one that has the same value here.")
@options.model
@reporting
def index(
    model: str, input_file: str, out: str, id: str | None, as_json: bool, **flags: Any
) -> None:
    """Embed a collection once, for `nlpkit search`."""
    reading = reading_from(flags)
    collection = nlpkit.Index(out, model, **settings_from(flags))
    before = len(collection)
    given = collection.add(input_file, track=terminal.counted, id=id, **reading)
    rows = len(collection)
    added = max(rows - before, 0)
    more = f", and replaced {given - added}" * (given > added)
    terminal.err.print(f"Added {added} rows to {out}, which now has {rows}{more}")
    if as_json:
        print_json({"path": out, "added": added, "replaced": given - added, "rows": rows})


@click.command(cls=DataCommand)
@click.argument("folder", metavar="DIR")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@options.input_file(required=False)
@click.option("--id", metavar="COLUMN", help="The ids' column, if `nlpkit index` wasn't given it.")
@options.moved_model
@options.model
@reporting
def unindex(
    folder: str,
    ids: tuple[str, ...],
    input_file: str | None,
    id: str | None,
    model: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Delete an index's rows that have each ID, or the ids in a file."""
    from nlpkit.engine.inference.search.index import read_ids

    if bool(ids) == bool(input_file):
        raise NlpkitError("Give either ids or --input FILE.")
    reading = reading_from(flags)
    collection = nlpkit.Index(folder, model, **settings_from(flags))
    wanted = read_ids(input_file, id or collection.id, **reading) if input_file else ids
    deleted, rows = collection.delete(wanted, id), len(collection)
    terminal.err.print(f"Deleted {deleted} rows from {folder}, which now has {rows}")
    if as_json:
        print_json({"path": folder, "deleted": deleted, "rows": rows})


@click.command(cls=DataCommand)
@click.argument("folder", metavar="DIR")
@click.argument("queries", nargs=-1, metavar="[QUERY]...")
@options.input_file(required=False)
@options.output
@click.option("-k", "--top-k", "--k", "k", type=int, default=10, help="Results per query (10).")
@click.option(
    "--where", multiple=True, metavar="COLUMN=VALUE", help="Only such rows. Repeat for several."
)
@click.option("--rerank", metavar="MODEL", help="A cross-encoder that orders the best hits again.")
@click.option("--candidates", type=click.IntRange(1), default=50, help="Hits to rerank (50).")
@options.moved_model
@options.model
@reporting
@_checking_output()
def search(
    folder: str,
    queries: tuple[str, ...],
    input_file: str | None,
    output: str | None,
    k: int,
    where: tuple[str, ...],
    rerank: str | None,
    candidates: int,
    model: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find an index's nearest rows to each QUERY, or row of a file."""
    from nlpkit.engine.data import outputs
    from nlpkit.engine.inference import bulk
    from nlpkit.engine.inference.model import read_texts

    _check_sources(queries, input_file)
    inputs = bulk.Inputs(read_texts(input_file or queries, **reading_from(flags)))
    if output:
        outputs.refuse_unfit(output, inputs.records(), len(inputs))
    else:
        require_stdout()
    wanted = options.conditions(where)
    machine = {key: flags[key] for key in ("backend", "device", "precision")}
    collection = nlpkit.Index(folder, model, **settings_from(flags))
    reranker = nlpkit.load(rerank, **machine) if rerank else None
    counts = collection.model.characters_embedded(inputs.rows(), "query")
    found = collection.stream(
        inputs.rows(), k, where=wanted, rerank=reranker, candidates=candidates
    )
    records = inputs.with_results(map(outputs.results_of, found, counts))
    if output:
        outputs.write_records(output, terminal.counted(records, len(inputs), lambda _: 1), "hits")
        _report_written(inputs, output, as_json)
    elif as_json:
        _print_records("results", records)
    else:
        for (query,), record in zip(inputs.rows(), records, strict=True):
            terminal.show_hits(query, record["output"])
        terminal.show_cut(inputs.cut, len(inputs))


@click.command(cls=DataCommand)
@click.argument("model")
@options.input_file(required=True)
@options.output
@click.option("--threshold", type=float, default=0.95, help="The lowest cosine in a group (0.95).")
@options.model
@reporting
@_checking_output(".jsonl", ".json", ".csv", ".tsv", ".xlsx")
def duplicates(
    model: str, input_file: str, output: str | None, threshold: float, as_json: bool, **flags: Any
) -> None:
    """Group the rows of a file that say nearly the same."""
    from nlpkit.engine.data import outputs

    if not output:
        require_stdout()
    reading = reading_from(flags)
    loaded = nlpkit.load(model, **settings_from(flags))
    groups = nlpkit.duplicates(
        loaded, input_file, threshold=threshold, track=terminal.counted, **reading
    )
    repeats = sum(map(len, groups)) - len(groups)
    if output:
        records = (
            outputs.with_results(
                own["row"], {"group": n, "index": own["index"], "score": own["score"]}
            )
            for n, group in enumerate(groups, 1)
            for own in group
        )
        outputs.write_records(output, records)
    elif not as_json:
        for n, group in enumerate(groups, 1):
            terminal.show_hits(f"Group {n}", group)
    written = f", written to {output}" * bool(output)
    terminal.err.print(f"{repeats} rows repeat an earlier one, in {len(groups)} groups{written}")
    if as_json:
        print_json({"repeats": repeats} | ({"path": output} if output else {"groups": groups}))


def _check_sources(texts: tuple[str, ...], input_file: str | None) -> None:

    if bool(texts) == bool(input_file):
        raise NlpkitError("Give either texts or --input FILE.")
    for text in filter(os.path.isfile, texts):
        terminal.err.print(f"{text} is read as a text. To read the file, use --input.")


def _report_written(inputs: "Inputs", output: str, as_json: bool) -> None:

    terminal.err.print(f"Wrote {len(inputs)} record{'s' * (len(inputs) != 1)} to {output}")
    terminal.show_cut(inputs.cut, len(inputs))
    if as_json:
        print_json(_written(inputs, output))


def _written(inputs: "Inputs", output: str) -> dict[str, Any]:
    cut = [{"row": n, "characters_read": count} for n, count in inputs.cut.items()]
    return {"path": output, "rows": len(inputs), **({"cut": cut} if cut else {})}


def _print_records(key: str, records: Iterable[dict[str, Any]]) -> None:
    """Print one JSON object once all its records are ready, without holding them in memory."""
    from nlpkit.engine.data.outputs import as_json
    from nlpkit.engine.data.row_store import RowStore

    texts = RowStore(map(as_json, records))
    echo(f'{{"{key}": [')
    for n, text in enumerate(texts):
        echo(", " * bool(n) + text)
    echo("]}\n")


COMMANDS = (predict, embed, index, unindex, search, duplicates)
