"""Markdown tables on the terminal."""

import statistics
from collections.abc import Sequence

import click


def row(*cells: object) -> None:
    click.echo(f"| {' | '.join(f'{cell:.0%}' if isinstance(cell, float) else str(cell) for cell in cells)} |")


def header(*names: str) -> None:
    click.echo()
    row(*names)
    click.echo("|---" * len(names) + "|")


def spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
