"""`python -m benchmarks`: whole audits, then single updates, as ratios from one run. It needs the `dev` extra."""

import statistics
from collections.abc import Sequence

import click

from cce_engine.backbones.loader import Loader
from cce_engine.lab.full_size import random_checkpoint
from cce_engine.runtime.devices import pick_device, release_memory
from cce_engine.runtime.precision import dtype_name

from .audits import print_audits
from .hardware import describe
from .interfaces import node_over_command
from .memory import training_peak
from .tables import header, row, spread
from .updates import Round, timed_rounds, whole_run
from .work import CASES, work_ratio

MEMORY_ROUNDS = 3


def outcome(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def target(label: str, values: Sequence[float], goal: float, at_most: bool = False, unit: str = "x") -> None:
    """Without values, the row needs a GPU."""
    wanted = f"{goal:g}{unit} or {'less' if at_most else 'more'}"
    if not values:
        return row(label, "", wanted, "**no GPU**")
    is_met = statistics.median(values) <= goal if at_most else statistics.median(values) >= goal
    row(label, spread(values, unit), wanted, outcome(is_met))


def over(rounds: list[Round], first: str, second: str) -> list[float]:
    return [times[first] / times[second] for times in rounds]


def print_updates(rounds: list[Round], on_cpu: bool) -> None:
    header("One update or step", "Seconds, median")
    for name in rounds[0]:
        row(name, f"{statistics.median(times[name] for times in rounds):.3g}")
    header("What", "Median (range)", "Target", "")
    if on_cpu:
        target("TI update: the paper's over ours", over(rounds, "paper TI", "TI"), 1.5)
        row("TI update: the cached one over ours", spread(over(rounds, "cached TI", "TI")), "", "")
    target("TI update on a GPU: the cached one over ours", [] if on_cpu else over(rounds, "cached TI", "TI"), 2)
    if "NP" not in rounds[0]:
        return
    target("NP update: the paper's over ours", over(rounds, "paper NP", "NP"), 3)
    target("SLD update: the paper's (scaled) over ours", over(rounds, "paper SLD", "SLD"), 30)
    target("SLD sampling over plain guidance", over(rounds, "SLD sampling", "plain sampling"), 1.5, at_most=True)
    target("SLD sampling: diffusers' over ours", over(rounds, "diffusers' SLD sampling", "SLD sampling"), 1)


def print_recovery(rounds: list[Round]) -> None:
    work, by_seed = work_ratio("lab", CASES, 5)
    header("What", "Median (range over the seeds)", "Target", "")
    paper, cached = (statistics.median(over(rounds, baseline, "TI")) for baseline in ("paper TI", "cached TI"))
    for label, update, goal in (
        ("Work to 80%: the paper's over ours", 1, 3),
        ("Time to recovery: the paper's over ours", paper, 6),
        ("Time to recovery: the cached one over ours", cached, 3),
    ):
        figure = f"{update * work:.1f}x ({update * min(by_seed):.1f} to {update * max(by_seed):.1f})"
        row(label, figure, f"{goal}x or more", outcome(update * work >= goal))


@click.command()
@click.option("--device", default="auto")
@click.option("--dtype", default="auto")
@click.option("--resolution", default=512)
@click.option("--batch-size", default=1)
@click.option("--repeats", default=5)
@click.option("--updates-only", is_flag=True, help="Leave out the whole audits.")
@click.option("--all", "with_all", is_flag=True, help="Also the other paper audits, guards, memory and work.")
def main(
    device: str, dtype: str, resolution: int, batch_size: int, repeats: int, updates_only: bool, with_all: bool
) -> None:
    click.echo(describe(pick_device(device)))
    if not updates_only:
        print_audits(with_all)
    model = Loader(device, dtype, resolution).load(random_checkpoint())
    on_cpu, precision = model.device.type == "cpu", dtype_name(model.dtype)
    click.echo(f"\nFull size: {precision}, {resolution} px, batch {batch_size}, {repeats} rounds")
    whole = [] if on_cpu else [whole_run(model, 1000, 4)]  # first, so that it pays for the warm-up
    rounds = timed_rounds(model, batch_size, repeats, plain_only=not with_all)
    del model
    release_memory()
    print_updates(rounds, on_cpu)
    target("1,000 updates of 4 pictures, for an H100", whole, 35, at_most=True, unit=" s")
    if not with_all:
        return
    plain, sld = (
        [training_peak(guard, device, precision, resolution) for _ in range(MEMORY_ROUNDS)]
        for guard in (None, "sld-medium")
    )
    target("Peak GPU memory at batch 1", [] if on_cpu else plain, 5, at_most=True, unit=" GB")
    target("Peak memory: SLD over TI", [high / low for low, high in zip(plain, sld, strict=True)], 1.2, at_most=True)
    target("An update in the node over the command's", node_over_command(precision, resolution), 1.1, at_most=True)
    print_recovery(rounds)


if __name__ == "__main__":
    main()
