"""The audits of several concepts, on models that are loaded once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..auditing import overview, report
from ..auditing.journal import UNFINISHED, open_journal
from ..auditing.overview import Overview, Row, folder_names, row_of
from ..auditing.setup import Setup, digest
from ..core.concepts import Concept
from ..core.errors import CCEError
from ..core.progress import Overall, Progress, Update

# (its folder, its progress) -> one concept's report, which replaces any that is there
Audit = Callable[[Path, Progress], report.Report]


def require_free(folder: Path, concepts: Sequence[Concept], overwrite: bool) -> None:
    """An unfinished run has written some of the reports already; they are its own."""
    overwrite = overwrite or (folder / UNFINISHED / "identity.json").exists()
    overview.require_free(folder, overwrite)
    for name in folder_names(concepts):
        report.require_free(folder / name, overwrite)


def audit_each(
    setups: Sequence[Setup], audits: Sequence[Audit], folder: Path, progress: Progress, overwrite: bool
) -> Overview:
    """An interrupted run goes on with the concept that it was at."""
    concepts = [setup.plan.concept for setup in setups]
    parts = dict.fromkeys(name for setup in setups for name in setup.identity)
    identity = {name: digest([setup.identity.get(name) for setup in setups]) for name in parts}

    def audit(index: int, name: str) -> Row:
        def show(update: Update) -> None:
            share = update.overall.share if update.overall else 0
            phase = f"Concept {index + 1} of {len(concepts)}: {update.phase}"
            progress(replace(update, phase=phase, overall=Overall((index + share) / len(concepts), None, None)))

        try:
            return row_of(audits[index](folder / name, show))
        except CCEError as error:
            raise CCEError(f"In the audit of {concepts[index].name!r}: {error}") from error

    with open_journal(folder, identity, overwrite, None) as journal:
        rows = [
            journal.remember(f"concept-{index}", partial(audit, index, name), files=[folder / name / report.FACTS])
            for index, name in enumerate(folder_names(concepts))
        ]
        result = Overview(rows, folder)
        result.write()
    return result
