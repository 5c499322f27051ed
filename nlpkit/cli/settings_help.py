"""Settings in help and in the manual, straight from their declarations."""

import json
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import click

from nlpkit.cli.options import DataCommand
from nlpkit.core.errors import NlpkitError


def setting_rows(kind: Any, defaults: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Each setting's name, default and meaning."""
    for name, field in kind.model_fields.items():
        key = field.alias or name
        default = defaults.get(key, None if field.is_required() else field.get_default())
        choices = [
            str(choice).lower()
            for part in (field.annotation, *typing.get_args(field.annotation))
            if typing.get_origin(part) is typing.Literal
            for choice in typing.get_args(part)
        ]
        meaning = ". ".join(
            filter(None, [field.description, ", ".join(choices) * (len(choices) > 1)])
        )
        shown = "" if default in (None, []) else json.dumps(default).strip('"')
        yield key, shown, meaning


class TaskCommand(DataCommand):
    """Its help lists the settings of the task, and of the decoder and metrics in use."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["words"] = [word.rpartition("=")[2] for word in args]
        return super().parse_args(ctx, args)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        words = [word for word in ctx.meta.get("words", []) if not word.startswith("-")]
        if not words:
            return
        from nlpkit.core.registry import registry
        from nlpkit.engine.settings import TrainingSettings

        def named(kind: str) -> list[str]:
            return [word for word in words if registry().has(kind, word)]

        for name in named("task")[:1]:
            try:
                task = registry().load("task", name)
                parts = {name: task.Settings}
                for kind, usual in (("decoder", [task.decoder_name]), ("metric", task.metrics)):
                    for part in filter(None, named(kind) or usual):
                        if (settings := registry().load(kind, part).Settings) not in parts.values():
                            parts[f"the {part} {kind}"] = settings
            except NlpkitError as error:
                raise click.UsageError(str(error)) from error
            for title, settings in (parts | {"training": TrainingSettings}).items():
                if rows := list(setting_rows(settings, registry().task_defaults(name))):
                    with formatter.section(f"Settings of {title}, for --set"):
                        formatter.write_dl([(f"{k}={v}".rstrip("="), m) for k, v, m in rows])
