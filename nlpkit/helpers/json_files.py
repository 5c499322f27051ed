"""Read the JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from nlpkit.core.errors import NlpkitError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise NlpkitError(f"Can't read {path}: {error}") from error
