"""The base of every component's settings."""

from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, ValidationError


class Settings(BaseModel):
    """Users give one flat table of keys, and each component takes those that it declares.

    A field marked `frozen` shapes the trained model, so it can't be changed on loading.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


@dataclass(frozen=True)
class FromFile:
    """Marks a list setting that users may give as a file, of lines or of rows with `columns`."""

    columns: tuple[str, ...] = ()


def describe(error: ValidationError) -> str:
    """Put a validation error into words, with one clause for each invalid key."""
    faults = {
        str(fault["loc"][0]) if fault["loc"] else "": fault for fault in reversed(error.errors())
    }
    return "; ".join(
        f"{key} is missing"
        if fault["type"] == "missing"
        else f"{key} = {fault['input']!r}: {fault['msg']}"
        if key
        else fault["msg"].removeprefix("Value error, ")
        for key, fault in faults.items()
    )
