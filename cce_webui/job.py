"""One run of the `cce` command in a child process. This imports no host."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from cce_engine.core.errors import CCEError

from . import packages
from .form import flag_of

PYTHON_VARIABLE = "CCE_PYTHON"
GRACE_SECONDS = 10  # for a cancelled child to remove its drafts


class Cancelled(Exception):
    pass


def device_options(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """For the device and the precision that the host draws with."""
    # DirectML and IPEX work only through the host's own patches. In place of fp16, auto first tries if it is sound.
    return {
        "device": str(device) if device.type in ("cuda", "mps") else "cpu",
        "dtype": {torch.float32: "fp32", torch.bfloat16: "bf16"}.get(dtype, "auto"),
    }


def command_line(verb: str, options: Mapping[str, Any]) -> list[str]:
    """Each value is joined to its option, so that no text of a user's can pass for an option."""
    python = os.environ.get(PYTHON_VARIABLE)
    if not python and not packages.folder().exists():
        raise CCEError(
            "CCE's private packages are missing. Start the web UI once without --skip-install, or run: "
            f'"{sys.executable}" "{packages.ROOT / "install.py"}" --webui'
        )
    start = [
        python or sys.executable,
        str(Path(__file__).with_name("child.py")),
        "" if python else str(packages.folder()),
    ]
    words = [*start, "--events", verb]
    for name, given in options.items():
        for value in given if isinstance(given, list) else [given]:
            if value is not None:
                words.append(flag_of(name) if value is True else f"{flag_of(name)}={value}")
    return words


class Job:
    def __init__(self) -> None:
        self.progress: dict[str, Any] = {}
        self.preview: dict[str, str] | None = None  # a data URL, and the phase that drew it
        self.result: dict[str, Any] = {}  # as --events prints it
        self.lines: deque[str] = deque(maxlen=30)  # the latest of all else that the child printed
        self.process: subprocess.Popen[str] | None = None
        self._is_cancelled = False
        self._starting = threading.Lock()

    def run(self, verb: str, options: Mapping[str, Any], variables: Mapping[str, str] | None = None) -> None:
        """Returns only if the command succeeded, or gave a result, as a check does that finds a fault."""
        with self._starting:
            if self._is_cancelled:
                raise Cancelled
            self.process = process = subprocess.Popen(
                command_line(verb, options),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                env={**os.environ, "PYTHONIOENCODING": "utf-8", **(variables or {})},
            )
        with process:
            for line in process.stdout or ():
                self._read(line.rstrip())
        if process.returncode and not self.result:
            raise Cancelled if self._is_cancelled else CCEError(self._failure(process.returncode))

    def _read(self, line: str) -> None:
        if line.startswith('{"progress":'):
            self.progress = json.loads(line)["progress"]
            if url := self.progress["preview"]:
                self.preview = {"url": url, "phase": self.progress["phase"]}
        elif line.startswith('{"result":'):
            self.result = json.loads(line)["result"]
        elif line:
            self.lines.append(line)

    def _failure(self, status: int) -> str:
        said = "\n".join(self.lines)
        if "\nError: " in f"\n{said}":
            return f"\n{said}".rsplit("\nError: ", 1)[1]
        return f"The command ended with status {status}. If it said nothing, it may have run out of memory.\n{said}"

    def cancel(self) -> None:
        """Returns once the child is gone."""
        with self._starting:
            self._is_cancelled = True
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()
