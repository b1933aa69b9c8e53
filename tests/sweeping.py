"""The stored sweep, and stopping a sweep before it does any work."""

import json
import shutil
from pathlib import Path


class Started(BaseException):
    """Stops a sweep at a cell's first work. A cell catches every ordinary exception."""


def stop(update):
    raise Started


def stop_at(phase):
    return lambda update: update.phase == phase and stop(update)


def stored_sweep(folder):
    """A finished sweep of UCE on "two", beside its plan."""
    shutil.copytree(Path(__file__).parent / "stored" / "0.2.0", folder, dirs_exist_ok=True)
    return folder / "sweep"


def edited(out, old, new):
    plan = out.with_name("plan.toml")
    assert old in plan.read_text()
    plan.write_text(plan.read_text().replace(old, new))
    return plan


def cells_of(folder):
    return json.loads((folder / "table.json").read_text())["cells"]
