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


def spread(values: Sequence[float], unit: str = "x") -> str:
    median = f"{statistics.median(values):.2f}{unit}"
    return f"{median} ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else median
