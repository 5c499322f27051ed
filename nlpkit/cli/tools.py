"""Commands around a model: serving, exporting, plugins and the installation."""

from typing import Any

import click

import nlpkit
from nlpkit.cli import options
from nlpkit.cli.options import settings_from
from nlpkit.cli.shared import print_json, reporting, terminal
from nlpkit.core.errors import NlpkitError


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--host", default="127.0.0.1", help="Any but a loopback address needs an API key.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, help="8000; 0 takes a free one."
)
@click.option("--api-key", envvar="NLPKIT_API_KEY", metavar="KEY", help="Or set NLPKIT_API_KEY.")
@options.task
@options.decoder
@options.machine
@reporting
def serve(
    models: tuple[str, ...], host: str, port: int, api_key: str | None, as_json: bool, **flags: Any
) -> None:
    """Serve models and indexes over HTTP, with a page to try them."""
    from nlpkit.engine.installation import has_extra

    if not has_extra("serve"):
        raise NlpkitError('Serving is an extra. In a clone of nlpkit, run: pip install ".[serve]"')
    from nlpkit.serving import server

    def announce(url: str) -> None:
        terminal.err.print(f"Serving on {url}")
        if as_json:
            print_json({"url": url})

    server.serve(models, host, port, api_key, announce, **settings_from(flags))


@click.command()
@click.argument("model")
@click.option("--to", required=True, metavar="transformers|sentence-transformers|paddlenlp|peft")
@click.option("--out", "--output", metavar="DIR", help="Default: MODEL-LIBRARY.")
@options.task
@options.decoder
@options.machine
@reporting
def export(model: str, as_json: bool, **flags: Any) -> None:
    """Write MODEL as a folder that another library loads."""
    path = nlpkit.export(model, **settings_from(flags))
    if as_json:
        return print_json({"path": str(path)})
    click.echo(f"Wrote {path}")


@click.command(name="new-plugin")
@click.argument("name")
@click.option("--kind", required=True, metavar="task|backbone|tokenizer|decoder|metric")
@click.option("--out", metavar="DIR", help="Default: NAME.")
@reporting
def new_plugin(name: str, kind: str, out: str | None, as_json: bool) -> None:
    """Write a working plugin called NAME, with its tests."""
    import shlex

    from nlpkit.scaffold import write_plugin

    path = write_plugin(name, kind, out)
    if as_json:
        return print_json({"path": str(path)})
    place = shlex.quote(str(path.resolve()))
    click.echo(
        f"Wrote {path}. Install and test it:\n  pip install pytest -e {place} && pytest {place}"
    )


@click.command(name="list")
@click.argument("kind", required=False)
@reporting
def list_(kind: str | None, as_json: bool) -> None:
    """List what is there to choose from.

    KIND is tasks, backbones, tokenizers, decoders, metrics or backends.
    """
    from nlpkit.engine.installation import listing

    if as_json:
        return print_json(listing(kind))
    for title, entries in listing(kind).items():
        terminal.show_table(title.capitalize(), ["name", "about"], entries.items())


@click.command()
@reporting
def doctor(as_json: bool) -> None:
    """Show what this installation can do, and how to add the rest."""
    from nlpkit.engine.installation import diagnose

    report = diagnose()
    if as_json:
        return print_json(report)
    terminal.out.print(f"Python {report['python']} on {report['machine']}\n")
    for name, facts in report["backends"].items():
        terminal.show_facts(f"Backend {name}", facts)
    terminal.show_facts(
        "Extras", {k: v.get("install", "installed") for k, v in report["extras"].items()}
    )
    terminal.show_facts(
        "Plugins", {k: v.get("error") or v["version"] for k, v in report["plugins"].items()}
    )


COMMANDS = (serve, export, new_plugin, list_, doctor)
