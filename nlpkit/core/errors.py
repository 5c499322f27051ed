"""Errors that a user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class NlpkitError(Exception):
    """A mistake in input or set-up. The message says what is wrong, where, and how to fix it."""


def unknown_name(what: str, name: str, valid: Iterable[str]) -> NlpkitError:
    names = sorted(valid)
    close = get_close_matches(name, names, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    return NlpkitError(f"Unknown {what} '{name}'.{hint} Choose from: {', '.join(names)}.")
