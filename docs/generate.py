"""Write the pages that come from the code: python docs/generate.py"""

from pathlib import Path

import click

from nlpkit.cli import main
from nlpkit.cli.settings_help import setting_rows
from nlpkit.core.backbone import ABILITIES
from nlpkit.core.registry import registry
from nlpkit.engine.settings import MachineSettings, ModelSettings, TrainingSettings
from nlpkit.plugins.decoders.rules import RuleSettings
from nlpkit.plugins.metrics.overlap import OverlapSettings
from nlpkit.serving.app import ServerSettings

NOTICE = "<!-- Written by docs/generate.py. Change the code, then run that. -->\n\n"
METHODS = {
    "states": {
        "encoder": "as it is",
        "encoder-decoder": "its encoder",
        "decoder": "causal attention",
    },
    "source-to-target": {
        "encoder": "prefix mask",
        "encoder-decoder": "as it is",
        "decoder": "causal attention",
    },
    "infilling": {
        "encoder": "infilling",
        "encoder-decoder": "infilling in its decoder",
        "decoder": "infilling",
    },
    "masking": {"encoder": "as it is"},
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(
        f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |\n" for line in lines
    )


def built_in(kind):
    entries = (e for e in registry().entries(kind) if e.plugin == "nlpkit")
    return {e.name: e.load() for e in entries if not e.requires or kind == "backend"}


def settings_table(title, *kinds, defaults=None, without=None):
    rows = [
        [f"`{key}`", default and f"`{default}`", meaning]
        for kind in kinds
        for key, default, meaning in setting_rows(kind, defaults or {})
        if not without or key not in without.model_fields
    ]
    return f"\n{title}\n\n" + table(["Setting", "Default", "Meaning"], rows)


def settings():
    text = """# Settings

All settings share one set of names, and an unknown name is an error. A flag overrides
`--set KEY=VALUE`, which overrides `--config FILE.toml`, which overrides the task's defaults. In
Python, settings are keyword arguments. `nlpkit run TASK --help` lists the settings of one task.

A run folder stores its settings. When you load it, you can change any of them except the training
settings and those that shape the model, such as `copy` and `loss`. Where a meaning ends in a list
of words, those are the allowed values.
"""
    text += settings_table("## The machine", MachineSettings, built_in("backend")["torch"].Settings)
    text += settings_table("## Training", TrainingSettings)
    text += settings_table("## Predicting and scoring", ModelSettings, OverlapSettings)
    text += "\n## Tasks\n"
    for name, task in built_in("task").items():
        defaults = registry().task_defaults(name)
        text += settings_table(f"### {name}", task.Settings, defaults=defaults)
        others = {"metric": ",".join(task.metrics), "decoder": task.decoder_name} | defaults
        own = {row[0] for row in setting_rows(task.Settings, {})}
        text += f"\nThis task also defaults to {listed(others, own)}."
        for family in ABILITIES.keys() & registry().data["tasks"][name].keys():
            text += f" On an {family}, it uses {listed(registry().data['tasks'][name][family])}."
        text += "\n"
    text += settings_table("## Decoders\n\nEvery decoder takes these settings.", RuleSettings)
    for name, decoder in built_in("decoder").items():
        if decoder.Settings is not RuleSettings:
            text += settings_table(f"### {name}", decoder.Settings, without=RuleSettings)
    return text + settings_table("## The server", ServerSettings)


def listed(values, without=()):
    shown = {
        k: str(v).lower() if v is True else v for k, v in values.items() if v and k not in without
    }
    return ", ".join(f"`{key}={value}`" for key, value in shown.items())


def pairings():
    families = {family: [] for family in ABILITIES}
    for name, backbone in built_in("backbone").items():
        families[backbone.family].append(f"`{name}`")
    rows = [
        [
            f"`{name}`",
            *(
                METHODS[task.needs][f] if task.needs in ABILITIES[f] else "refused"
                for f in families
            ),
        ]
        for name, task in built_in("task").items()
    ]
    header = ["Task", *(f"{family}: {', '.join(names)}" for family, names in families.items())]
    introduction = """# Pairings

This table shows how each task runs on each family of [backbones](../guide/models.md). The tests
train every pairing on both backends, with tiny models. A pairing that can't work is refused before
any weights are loaded.

"""
    terms = """
- With a *prefix mask*, the source's tokens all see each other, and each target token sees the
  source and the target up to itself. That lets an encoder generate.
- With *causal attention*, each token sees only itself and the tokens before it, in the source too.
- In [*infilling*](../tasks/ernie-gen.md#method), an extra query token predicts each target token.
"""
    return introduction + table(header, rows) + terms


def commands():
    text = "# Command reference\n"
    root = click.Context(main, info_name="nlpkit", terminal_width=98, help_option_names=[])
    for name, command in main.commands.items():
        context = click.Context(command, root, name)
        text += f"\n## {name}\n\n```text\n{command.get_help(context)}\n```\n"
    return text


def columns():
    rows = [
        [
            f"`{name}`" * (not n),
            f"`{column.name}`" + " (optional)" * column.optional,
            ", ".join(column.aliases),
        ]
        for name, task in built_in("task").items()
        for n, column in enumerate(task.columns)
    ]
    return (
        "# Column names\n\n"
        "Each task [finds its columns](../guide/data.md#columns) by these names.\n\n"
        + table(["Task", "Column", "Other names"], rows)
    )


def pages():
    return {
        "commands.md": NOTICE + commands(),
        "reference/settings.md": NOTICE + settings(),
        "reference/columns.md": NOTICE + columns(),
        "reference/pairings.md": NOTICE + pairings(),
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (Path(__file__).parent / name).write_text(text, "utf-8")
