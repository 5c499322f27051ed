"""Commands that put a model to use."""

import os
from typing import Any

import click

from nlpkit.cli.shared import (
    DataCommand,
    decoder_option,
    echo,
    input_option,
    model_options,
    on_devices,
    output_option,
    print_json,
    reading_from,
    reporting,
    settings_from,
    task_option,
)
from nlpkit.core.errors import NlpkitError


@click.command(cls=DataCommand)
@click.argument("model")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@input_option(required=False)
@output_option
@task_option
@decoder_option
@model_options
@reporting
@on_devices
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
    """Give MODEL's output for each TEXT, or each row of a file.

    Pairs are TEXTs two by two.
    """
    from nlpkit.cli import terminal
    from nlpkit.engine import bulk, outputs
    from nlpkit.engine.loading import load

    _check_sources(texts, input_file, output)
    reading = reading_from(flags)
    loaded = load(model, **settings_from(pairs, flags))
    loaded.task.require_predictions()
    width = len(loaded.task.input_columns)
    if len(texts) % width:
        raise NlpkitError(f"This model reads {width} texts at a time, and was given {len(texts)}.")
    typed = [texts[n : n + width] for n in range(0, len(texts), width)]
    inputs = loaded.read_inputs(
        input_file or typed, columns if input_file else range(1, width + 1), **reading
    )
    if output:
        count = bulk.predict_to_file(loaded, inputs, output, terminal.counted)
        _report_written(count, output, as_json)
        return
    inputs.count()
    results = loaded.stream(inputs.rows())
    if as_json:
        print_json({"predictions": list(map(outputs.with_output, inputs.records(), results))})
    else:
        for result in results:
            echo(outputs.as_lines(result))


@click.command(cls=DataCommand)
@click.argument("model")
@input_option(required=True)
@click.option("--output", required=True, metavar="FILE.npy")
@model_options
@reporting
@on_devices
def embed(
    model: str,
    input_file: str,
    output: str,
    columns: str | None,
    pairs: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Write a vector for each row of a file."""
    from nlpkit.cli import terminal
    from nlpkit.engine import bulk, data
    from nlpkit.engine.loading import load
    from nlpkit.engine.model import TEXT

    inputs = data.input_dataset(input_file, [TEXT], [], columns, **reading_from(flags))
    loaded = load(model, **settings_from(pairs, flags))
    count = bulk.embed_to_file(loaded, inputs, output, terminal.counted)
    terminal.err.print(f"Wrote {count} vectors of {loaded.dimension} numbers to {output}")
    if as_json:
        print_json({"path": output, "rows": count, "dimension": loaded.dimension})


@click.command(cls=DataCommand)
@click.argument("model")
@input_option(required=True)
@click.option("--out", required=True, metavar="DIR", help="A new index, or one to add to.")
@model_options
@reporting
def index(
    model: str,
    input_file: str,
    out: str,
    columns: str | None,
    pairs: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Embed a collection once, for `nlpkit search`."""
    from nlpkit.cli import terminal
    from nlpkit.engine.index import Index

    reading = reading_from(flags)
    collection = Index(out, model, **settings_from(pairs, flags))
    added = collection.add(input_file, columns, terminal.counted, **reading)
    terminal.err.print(f"Added {added} rows to {out}, which now has {len(collection)}")
    if as_json:
        print_json({"path": out, "added": added, "rows": len(collection)})


@click.command(cls=DataCommand)
@click.argument("folder", metavar="DIR")
@click.argument("queries", nargs=-1, metavar="[QUERY]...")
@input_option(required=False)
@output_option
@click.option("-k", "--top-k", "--k", "k", type=int, default=10, help="Results per query (10).")
@click.option("--model", metavar="MODEL", help="Where the index's model is, if it has moved.")
@model_options
@reporting
def search(
    folder: str,
    queries: tuple[str, ...],
    input_file: str | None,
    output: str | None,
    k: int,
    model: str | None,
    columns: str | None,
    pairs: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Find an index's nearest rows to each QUERY, or row of a file."""
    from nlpkit.cli import terminal
    from nlpkit.engine import data, outputs
    from nlpkit.engine.index import Index
    from nlpkit.engine.model import TEXT

    _check_sources(queries, input_file, output)
    inputs = data.input_dataset(input_file or queries, [TEXT], [], columns, **reading_from(flags))
    count = inputs.count()
    results = Index(folder, model, **settings_from(pairs, flags)).stream(inputs.rows(), k)
    records = map(outputs.with_output, inputs.records(), results)
    if output:
        outputs.write_records(output, terminal.counted(records, count, lambda _: 1))
        _report_written(count, output, as_json)
    elif as_json:
        print_json({"results": list(records)})
    else:
        for (query,), hits in zip(inputs.rows(), results, strict=True):
            terminal.show_hits(query, hits)


def _check_sources(texts: tuple[str, ...], input_file: str | None, output: str | None) -> None:
    from nlpkit.cli import terminal
    from nlpkit.engine.outputs import refuse_overwriting

    if bool(texts) == bool(input_file):
        raise NlpkitError("Give either texts or --input FILE.")
    refuse_overwriting(input_file, output)
    for text in filter(os.path.isfile, texts):
        terminal.err.print(f"{text} is read as a text. To read the file, use --input.")


def _report_written(count: int, output: str, as_json: bool) -> None:
    from nlpkit.cli import terminal

    terminal.err.print(f"Wrote {count} record{'s' * (count != 1)} to {output}")
    if as_json:
        print_json({"path": output, "rows": count})


COMMANDS = (predict, embed, index, search)
