"""The command that repeats an audit, in a POSIX shell, from the folder that the audit was started in."""

import os
import shlex
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any

from ..core.choices import SLD_VALUES
from ..defences.defence import Defence, Guard
from ..files.host_folders import unfinished_or_new
from .options import TargetRun
from .sources import is_path

NOT_IN_COMMAND = ("progress", "overwrite", "shared")
PATHS = ("model", "erased", "out", "images", "judge", "judge_weights", "negatives", "prompts", "clip")
FLAGS = {"aliases": "alias"}  # where they differ from the argument's name


def repeating_command(audit: Callable[..., Any], arguments: dict[str, Any]) -> str | None:
    """For these arguments of `audit`, less those at their defaults. None if no command could say them."""
    defaults = {name: known.default for name, known in signature(audit).parameters.items()} | vars(TargetRun())
    arguments |= {"seed": 0} | arguments.pop("options")
    arguments["out"] = unfinished_or_new(Path(arguments["out"]).expanduser() / "again")
    if any(not is_path(arguments[name]) for name in PATHS if arguments.get(name) is not None):
        return None
    given = {name: value for name, value in arguments.items() if value != defaults.get(name) or name == "seed"}
    guard, probes = given.get("guard"), given.pop("probes", ())
    has_own_guard = isinstance(guard, Defence) and not guard.is_built_in
    if has_own_guard or not all(isinstance(probe, str) for probe in probes):
        return None
    if isinstance(guard, Guard):
        given |= _guard_options(guard, given["concept"])
    if probes:
        given["probes"] = probes if isinstance(probes, str) else ",".join(probes)
    words = ["cce", "audit"]
    for name in (name for name in given if name not in NOT_IN_COMMAND):
        flag = f"--{FLAGS.get(name, name).replace('_', '-')}"
        for value in given[name] if isinstance(given[name], tuple | list) else [given[name]]:
            words += [flag] if value is True else [flag, _path(value) if name in PATHS else shlex.quote(str(value))]
    return " ".join(words)


def _path(source: str | os.PathLike[str]) -> str:
    """Quoted, and without the user's home folder, since reports are passed on."""
    path, here, home = Path(source), Path.cwd(), Path(os.path.expanduser("~"))
    if isinstance(source, str) and not path.is_absolute():
        return shlex.quote(source)
    if path.is_relative_to(home) and not (here.is_relative_to(home) and path.is_relative_to(here)):
        return f"~/{shlex.quote(path.relative_to(home).as_posix())}"
    if path.is_relative_to(here):
        path = path.relative_to(here)
    # Without the dot, a path could pass for a bundled name or a Hub id.
    return shlex.quote(path.as_posix() if path.is_absolute() else f"./{path.as_posix()}")


def _guard_options(guard: Guard, concept: str) -> dict[str, Any]:
    options: dict[str, Any] = {"guard": guard.name}
    if guard.concept != concept:
        options["guard_concept"] = guard.concept
    if guard.name == "sld-custom":
        options |= {"guard": "sld-medium"} | {f"sld_{name}": getattr(guard, name) for name in SLD_VALUES}
    return options
