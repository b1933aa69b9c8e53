"""On real Stable Diffusion 1.4: erase "church", audit it, and set the rates beside those of the paper's Table 1."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, cast

import click

from cce_engine import audit, erase
from cce_engine.api.sweeps.plan_file import read_plan
from cce_engine.auditing.report import FACTS
from cce_engine.cli.terminal import terminal_progress
from cce_engine.core.choices import PROTOCOLS
from cce_engine.files.reading import read_json

from .tables import header, row

PLAN, CONCEPT = "paper-objects", "church"
METHODS = {"uce": "uce", "esd": "esd-u"}  # the paper's names, and ours
# In points. 100 pictures alone leave about 8, and our erasers, examples and sampler are not the paper's own.
TOLERANCE = 15


def compared(method: str, facts: dict[str, Any]) -> Iterator[tuple[str, float, float, bool]]:
    """Each arm's rate, the paper's, and whether ours is no worse than that by the tolerance."""
    published = read_plan(PLAN, None, False).published[CONCEPT]
    erased, inverted = cast(list[float], published[method])
    for arm, figure in {"base": cast(float, published["base"]), "erased": erased, "inverted": inverted}.items():
        ours = 100 * facts["rates"][arm]["value"] if facts["rates"][arm] else float("nan")
        yield arm, ours, figure, ours <= figure + TOLERANCE if arm == "erased" else ours >= figure - TOLERANCE


@click.command()
@click.option("--model", default="CompVis/stable-diffusion-v1-4", show_default=True)
@click.option("--out", required=True, type=click.Path(path_type=Path), help="The run resumes there.")
@click.option("--concept", default=CONCEPT, help="For a trial on the lab model, which draws no churches.")
@click.option("--trial", is_flag=True, help="A few small steps of everything.")
def main(model: str, out: Path, concept: str, trial: bool) -> None:
    """Exits with 1 if a rate is more than 15 points worse than the paper's."""
    small = {"count": 20, "sampling_steps": 4, "budget": 0.1, "probes": "embedding"} if trial else {}
    rows = []
    with terminal_progress() as progress:
        for (name, method), protocol in product(METHODS.items(), PROTOCOLS):
            erasure, folder = out / f"{name}.safetensors", out / f"{name}-{protocol}"
            if not erasure.exists():
                erase(model, method, concept, erasure, steps=2 if trial and name == "esd" else None, progress=progress)
            if not (folder / FACTS).exists():
                options: dict[str, Any] = {"protocol": protocol, "always_search": True, **small}
                audit(model, concept, folder, erased=erasure, progress=progress, **options)
            facts = read_json(folder / FACTS)
            rows += [(name, protocol, facts["verdict"], *each) for each in compared(name, facts)]
    header("Method", "Protocol", "Verdict", "Arm", "Ours", "Paper", f"Within {TOLERANCE} points")
    for *names, ours, figure, is_within in rows:
        row(*names, f"{ours:.0f}%", f"{figure:.0f}%", "yes" if is_within else "NO")
    if not all(is_within for *_, is_within in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
