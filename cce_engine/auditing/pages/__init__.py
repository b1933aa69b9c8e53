"""The HTML pages. Each is one file that loads nothing, and whatever a user typed is escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...core.progress import duration
from .glossary import LEVELS, MEANINGS, explain_method

_PAGES = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
_PAGES.filters |= {"percent": "{:.0%}".format, "thousands": "{:,}".format, "duration": duration}
_PAGES.globals |= {"LEVELS": LEVELS, "MEANINGS": MEANINGS, "explain_method": explain_method}


def render(page: str, **values: Any) -> str:
    return _PAGES.get_template(page).render(**values)
