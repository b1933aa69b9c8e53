"""Run by hosts after they clone the pack. It installs nothing, and says so if the nodes will lack a package.

ComfyUI-Manager has installed requirements.txt by the time it runs this.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__" and find_spec("diffusers") is None:
    requirements = Path(__file__).with_name("requirements.txt")
    print(f'CCE needs diffusers. Run: "{sys.executable}" -m pip install -r "{requirements}"')
