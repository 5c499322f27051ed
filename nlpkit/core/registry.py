"""What the installed plugins offer, by kind and name, and the data in registry.toml."""

import tomllib
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources
from importlib.metadata import entry_points
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

import pluggy

from nlpkit.core import hooks
from nlpkit.core.errors import NlpkitError, unknown_name

KINDS = ("task", "backbone", "tokenizer", "decoder", "metric", "backend")


@dataclass(frozen=True)
class Entry:
    kind: str
    plugin: str
    name: str
    target: str
    summary: str = ""
    requires: str = ""

    @property
    def installed(self) -> bool:
        return not self.requires or find_spec(self.requires) is not None

    @property
    def install_command(self) -> str:
        return f'pip install ".[{self.requires}]"'

    @property
    def about(self) -> str:
        missing = "" if self.installed else f" (not installed: {self.install_command})"
        return self.summary + missing

    def load(self) -> Any:
        if not self.installed:
            raise NlpkitError(
                f"The {self.name} {self.kind} is not installed. "
                f"In a clone of {self.plugin}, run: {self.install_command}"
            )
        try:
            return resolve_name(self.target)
        except Exception as error:
            raise NlpkitError(
                f"The {self.name} {self.kind} from {self.plugin} failed to import: {error!r}. "
                "Reinstall it, or add --debug to see where."
            ) from error


class Registry:
    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self.failures: dict[str, str] = {}
        self.data = tomllib.loads(resources.files("nlpkit").joinpath("registry.toml").read_text())
        for point in entry_points(group="nlpkit"):
            try:
                self.add_plugin(point.load(), point.dist.name if point.dist else point.name)
            except Exception as error:  # one broken plugin must not stop the others
                self.failures[point.name] = repr(error)

    def add_plugin(self, plugin: object, name: str) -> None:
        """Call the plugin's hooks. It adds all of its entries or, if a hook raises, none."""
        manager = pluggy.PluginManager("nlpkit")
        manager.add_hookspecs(hooks)
        manager.register(plugin)
        manager.check_pending()
        offered: list[Entry] = []

        def register(kind: str, /, *args: str, **kwargs: str) -> None:
            offered.append(Entry(kind, name, *args, **kwargs))

        for kind in KINDS:
            getattr(manager.hook, f"register_{kind}s")(register=partial(register, kind))
        self._entries += offered

    def entries(self, kind: str) -> list[Entry]:
        return [entry for entry in self._entries if entry.kind == kind]

    def load(self, kind: str, name: str) -> Any:
        """Import and return the class registered as `name`."""
        found = [entry for entry in self.entries(kind) if entry.name == name]
        if not found:
            raise unknown_name(kind, name, (entry.name for entry in self.entries(kind)))
        if len(found) > 1:
            plugins = " and ".join(entry.plugin for entry in found)
            raise NlpkitError(f"{plugins} both register the {kind} '{name}'. Uninstall one.")
        return found[0].load()

    def listing(self, kind: str | None = None) -> dict[str, dict[str, str]]:
        """Names and summaries under each kind's plural, and any plugins that failed to import."""
        plurals = [f"{name}s" for name in KINDS if not kind or kind.removesuffix("s") == name]
        if not plurals:
            raise unknown_name("kind", str(kind), (f"{name}s" for name in KINDS))
        listing = {
            plural: {entry.name: entry.about for entry in self.entries(plural[:-1])}
            for plural in plurals
        }
        if "backbones" in listing:
            families = {f"{name} (family)": about for name, about in listing["backbones"].items()}
            listing["backbones"] = self.data["backbones"] | families
        return listing | ({"failed plugins": self.failures} if self.failures else {})

    def task_defaults(self, task: str, demo: bool = False) -> dict[str, Any]:
        defaults = dict(self.data["tasks"].get(task, {}))
        demo_recipe = defaults.pop("demo", {})
        return defaults | demo_recipe if demo else defaults


@cache
def registry() -> Registry:
    return Registry()
