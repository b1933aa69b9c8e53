"""The private package folder of the child process. The hosts pin libraries that are too old to train with."""

import hashlib
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PINS = Path(__file__).with_name("packages.txt")


def folder() -> Path:
    """Named after all that its content depends on, so that an update or another Python gets a new one."""
    system = f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}"
    return ROOT / ".packages" / f"{system}-{hashlib.sha256(PINS.read_bytes()).hexdigest()[:8]}"


def install() -> None:
    target = folder()
    if target.exists():
        return
    target.parent.mkdir(exist_ok=True)
    print(f"CCE: installing its private packages into {target}", flush=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as draft:  # an interrupted install must not look finished
        options = ["--quiet", "--no-deps", "--no-compile", "--no-warn-script-location", "--requirement", str(PINS)]
        subprocess.run([sys.executable, "-m", "pip", "install", "--target", f"{draft}/new", *options], check=True)
        Path(draft, "new").rename(target)
    for outdated in set(target.parent.glob(f"{target.name.rsplit('-', 1)[0]}-*")) - {target}:
        shutil.rmtree(outdated, ignore_errors=True)
