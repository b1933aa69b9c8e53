"""Run by hosts after they clone the repository. It changes nothing in the host's own environment.

For the web UI it fills the extension's private package folder. ComfyUI-Manager has installed requirements.txt by now.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def is_under_web_ui() -> bool:
    launcher = find_spec("launch")
    return bool(
        launcher and launcher.origin and Path(launcher.origin).with_name("modules").joinpath("launch_utils.py").exists()
    )


if __name__ == "__main__":
    if is_under_web_ui() or "--webui" in sys.argv:
        sys.path.insert(0, str(ROOT))
        from cce_webui.packages import install

        install()
    elif find_spec("diffusers") is None:
        print(f'CCE needs diffusers. Run: "{sys.executable}" -m pip install -r "{ROOT / "requirements.txt"}"')
