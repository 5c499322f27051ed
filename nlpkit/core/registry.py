"""Look up the classes that the installed plugins offer, and the data in registry.toml."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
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
API_VERSION = 1


@dataclass(frozen=True)
class Entry:
    kind: str
    plugin: str
    """The name of the package that registered it."""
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


def builtin_data() -> dict[str, Any]:
    """nlpkit's own registry.toml. Reading it imports no plugin."""
    return tomllib.loads(resources.files("nlpkit").joinpath("registry.toml").read_text("utf-8"))


class Registry:
    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._owners: dict[tuple[str, str], str] = {}
        self.failures: dict[str, str] = {}
        self.data = builtin_data()
        for point in entry_points(group="nlpkit"):
            try:
                self.add_plugin(point.load(), point.dist.name if point.dist else point.name)
            except (Exception, SystemExit) as error:  # one broken plugin must not stop the others
                expected = isinstance(error, NlpkitError)
                self.failures[point.name] = str(error) if expected else repr(error)

    def add_plugin(self, plugin: Any, name: str) -> None:
        """Call the plugin's hooks. It adds all of its entries or, if a hook raises, none."""
        if (version := getattr(plugin, "NLPKIT_API", API_VERSION)) != API_VERSION:
            raise NlpkitError(
                f"It was written for plugin API {version}, and this nlpkit has {API_VERSION}."
            )
        is_package = hasattr(plugin, "__path__")
        recipes = resources.files(plugin) / "registry.toml" if is_package else None
        data = tomllib.loads(recipes.read_text("utf-8")) if recipes and recipes.is_file() else {}
        manager = pluggy.PluginManager("nlpkit")
        manager.add_hookspecs(hooks)
        manager.register(plugin)
        manager.check_pending()
        offered: list[Entry] = []

        def register(kind: str, /, *args: str, **kwargs: str) -> None:
            offered.append(Entry(kind, name, *args, **kwargs))

        for kind in KINDS:
            getattr(manager.hook, f"register_{kind}s")(register=partial(register, kind))
        tables = {table: dict(data.pop(table, {})) for table in ("tasks", "backbones")}
        if data:
            raise NlpkitError(f"Its registry.toml has the unknown tables {', '.join(data)}.")
        claims = [(table, key) for table, values in tables.items() for key in values]
        for table, key in claims:
            if key in self.data[table]:
                owner = self._owners.get((table, key), "nlpkit")
                raise NlpkitError(f"{name} and {owner} both have '{key}' under [{table}].")
        for key, place in tables["backbones"].items():
            if place.startswith("./"):  # a folder that the plugin ships
                tables["backbones"][key] = str(resources.files(plugin) / place[2:])
        self._owners |= dict.fromkeys(claims, name)
        for table, values in tables.items():
            self.data[table] |= values
        self._entries += offered

    def has(self, kind: str, name: str) -> bool:
        return bool(self._named(kind, name))

    def _named(self, kind: str, name: str) -> list[Entry]:
        exact, general = (
            [entry for entry in self.entries(kind) if entry.name == own]
            for own in (name, re.sub(r"@[1-9][0-9]*$", "@k", name))
        )
        return exact or general

    def usable(self, kind: str) -> Iterator[tuple[str, Any]]:
        """Yield the name and class of every entry that can be imported."""
        for entry in self.entries(kind):
            with suppress(NlpkitError):
                yield entry.name, self.load(kind, entry.name)

    def entries(self, kind: str) -> list[Entry]:
        return [entry for entry in self._entries if entry.kind == kind]

    def load(self, kind: str, name: str) -> Any:
        """Import and return the class registered as `name`.

        A class registered as NAME@k is also found as NAME@10, say, and then has that number as `k`.
        """
        found = (entry := self.entry(kind, name)).load()
        if entry.name == name:
            return found
        return type(found.__name__, (found,), {"k": int(name.rpartition("@")[2])})

    def entry(self, kind: str, name: str) -> Entry:
        found = self._named(kind, name)
        if not found:
            raise unknown_name(kind, name, (entry.name for entry in self.entries(kind)))
        if len(found) > 1:
            plugins = " and ".join(entry.plugin for entry in found)
            raise NlpkitError(f"{plugins} both register the {kind} '{name}'. Uninstall one.")
        return found[0]

    def task_defaults(self, task: str, *variants: str) -> dict[str, Any]:
        """The task's defaults, overridden by its `variants`: a backbone's family, or "demo"."""
        recipes = self.data["tasks"].get(task, {})
        defaults = {key: value for key, value in recipes.items() if not isinstance(value, dict)}
        for variant in variants:
            defaults |= recipes.get(variant, {})
        return defaults


@cache
def registry() -> Registry:
    return Registry()
