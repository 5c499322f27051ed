"""The commands: parse, call the library, print. Imports wait, so that --help starts at once."""

import click

from nlpkit.cli import inference, runs, tools


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="nlpkit")
@click.option("--debug", is_flag=True, help="Show tracebacks.")
def main(debug: bool) -> None:
    """Fine-tune and run NLP models on your own data.

    Start with: nlpkit run ernie-gen
    """


for _command in (*runs.COMMANDS, *inference.COMMANDS, *tools.COMMANDS):
    main.add_command(_command)
