"""The right half of the tab, as HTML: one task, what it tests, and its progress or its outcome."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from .form import in_tab_words
from .job import Job

LAST_PHASES = ("Inverting", "Merging")  # nearly all of their tasks' time
_TEMPLATES = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.filters |= {"percent": "{:.0%}".format, "worded": in_tab_words}


@dataclass(frozen=True)
class Audit:
    facts: Mapping[str, Any]  # report.json
    pictures: Mapping[str, Any]  # by arm: data URLs, and whether the judge counted each
    page: str  # report.html


@dataclass(frozen=True)
class Outcome:
    paragraphs: list[str]
    audit: Audit | None = None
    checkup: Mapping[str, Any] | None = None


def render(title: str, tested: Mapping[str, str], job: Job, outcome: Outcome | None) -> str:
    """With no `outcome`, the task is still running."""
    now = job.progress
    # Where the engine knows the whole job's share, it sends that in place of the phase's.
    is_overall = bool(now) and (now["phase"] in LAST_PHASES or now["share"] != now["done"] / now["total"])
    warnings = [line for line in list(job.lines) if line.startswith(("Erasure ", "Warning: "))]
    return _TEMPLATES.get_template("panel.html").render(
        title=title, tested=tested, job=job, now=now, is_overall=is_overall, outcome=outcome, warnings=warnings
    )
