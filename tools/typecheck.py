"""Runs mypy on the source. The repository's root is itself a package to ComfyUI, so it is checked as one."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MYPY = [
    sys.executable,
    "-m",
    "mypy",
    "--config-file",
    str(ROOT / "pyproject.toml"),
    "--cache-dir",
    str(ROOT / ".mypy_cache"),
]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:  # the checkout's own name may be no valid package name
        for name in ("cce_engine", "nodes"):
            shutil.copytree(ROOT / name, Path(folder, "pack", name), ignore=shutil.ignore_patterns("assets", "*.pyc"))
        for name in ("__init__.py", "install.py"):
            shutil.copy(ROOT / name, Path(folder, "pack"))
        for name in ("cce_engine", "cce_webui", "scripts", "benchmarks", "tools"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("assets", "*.pyc"))
        sys.exit(subprocess.run([*MYPY, "pack", "cce_webui", "scripts", "benchmarks", "tools"], cwd=folder).returncode)
