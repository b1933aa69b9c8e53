"""Reading text and JSON, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from ..core.errors import CCEError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise CCEError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise CCEError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise CCEError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise CCEError(f"{path} should hold a JSON object.")
    return value
