"""`python -m benchmarks`: every speed target, as a ratio from this one run. It needs the `dev` and `lab` extras."""

import statistics

import click

from cce_engine.devices import dtype_name, release_memory
from cce_engine.lab.full_size import random_checkpoint
from cce_engine.models.model import Builder

from .hardware import describe
from .interfaces import node_over_command
from .memory import sld_over_ti
from .tables import header, row, spread
from .updates import timed_rounds
from .work import CASES, work_ratio


def target(label: str, ratios: list[float], least: float | None = None, most: float | None = None) -> None:
    middle, goal = statistics.median(ratios), f"{least:g}x or more" if least else f"{most:g}x or less" if most else ""
    is_met = middle >= least if least else middle <= (most or 0)
    row(label, spread(ratios) if ratios[1:] else f"{middle:.2f}x", goal, goal and ("met" if is_met else "**missed**"))


@click.command()
@click.option("--device", default="auto")
@click.option("--dtype", default="auto")
@click.option("--resolution", default=512)
@click.option("--batch-size", default=1)
@click.option("--repeats", default=5)
@click.option("--quick", is_flag=True, help="Only updates and sampling: no memory, ComfyUI or lab runs.")
def main(device: str, dtype: str, resolution: int, batch_size: int, repeats: int, quick: bool) -> None:
    model = Builder(device, dtype, resolution).build(random_checkpoint())
    on_cpu, precision = model.device.type == "cpu", dtype_name(model.dtype)
    click.echo(f"{describe(model.device)}; {precision}, {resolution} px, batch {batch_size}, {repeats} rounds")
    rounds = timed_rounds(model, batch_size, repeats)
    del model
    release_memory()
    header("One update or step", "Seconds, median")
    for name in rounds[0]:
        row(name, f"{statistics.median(times[name] for times in rounds):.3g}")

    def over(first: str, second: str, factor: float = 1) -> list[float]:
        return [factor * times[first] / times[second] for times in rounds]

    header("Ratio", "Median (range)", "Target", "")
    target("TI update: the paper's over ours", over("paper TI", "TI"), 2 if on_cpu else None)
    target("TI update: the cached one over ours", over("cached TI", "TI"), None if on_cpu else 2)
    target("NP update: the paper's over ours", over("paper NP", "NP"), 3)
    target("SLD update: the paper's (scaled) over ours", over("paper SLD", "SLD"), 30)
    target("SLD sampling over plain guidance", over("SLD sampling", "plain sampling"), most=1.5)
    target("SLD sampling: diffusers' over ours", over("diffusers' SLD sampling", "SLD sampling"), 1)
    if quick:
        return
    target("Peak memory: SLD over TI", [sld_over_ti(device, precision, resolution)], most=1.2)
    target("An update in the node over the command's", node_over_command(precision, resolution), most=1.1)
    work = work_ratio("lab", CASES, 5)
    header("Ratio", "Median (range)", "Target", "")
    target("Work to 80%: the paper's over ours", [work], 3)
    target("Time to recovery: the paper's over ours", over("paper TI", "TI", work), 6)
    target("Time to recovery: the cached one over ours", over("cached TI", "TI", work), 3)


if __name__ == "__main__":
    main()
