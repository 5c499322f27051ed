"""The commands: parse, call the library, print. Imports wait, so that --help starts at once."""

import click

from nlpkit.cli import inference, runs, tools
from nlpkit.cli.shared import print_json, reporting


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="nlpkit")
@click.option("--debug", is_flag=True, help="Show tracebacks.")
def main(debug: bool) -> None:
    """Fine-tune and run NLP models on your own data. Start with: nlpkit run ernie-gen"""


@main.command(name="list")
@click.argument("kind", required=False)
@reporting
def list_(kind: str | None, as_json: bool) -> None:
    """List tasks, backbones, tokenizers, decoders, metrics and backends, or one KIND."""
    from nlpkit.cli import terminal
    from nlpkit.core.registry import registry

    listing = registry().listing(kind)
    if as_json:
        print_json(listing)
    else:
        for title, entries in listing.items():
            terminal.show_table(title.capitalize(), ["name", "about"], entries.items())


for _command in (*runs.COMMANDS, *inference.COMMANDS, *tools.COMMANDS):
    main.add_command(_command)
