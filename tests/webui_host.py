"""A real Automatic1111 or Forge on loopback, with the extension installed into a data folder of its own."""

import base64
import io
import json
import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import requests
from comfy_host import ROOT, Host, free_port
from PIL import Image

WEBUI = Path(os.environ.get("WEBUI_PATH", ROOT / ".hosts" / "webui"))
PYTHON = os.environ.get("WEBUI_PYTHON", str(WEBUI / "venv" / "bin" / "python"))
IS_FORGE = (WEBUI / "modules_forge").exists()
ON_CPU = ["--always-cpu"] if IS_FORGE else ["--use-cpu", "all", "--no-half", "--no-download-sd-model"]
VARIABLES = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def in_host(*arguments):
    return subprocess.run(
        [PYTHON, *arguments], cwd=WEBUI, env=VARIABLES, check=True, capture_output=True, text=True
    ).stdout


class WebUI(Host):
    @staticmethod
    @contextmanager
    def booted(base, checkpoint):
        extension, port = base / "extensions" / "cce", free_port()
        shutil.copytree(ROOT, extension, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        for folder in ("models/Stable-diffusion", "embeddings"):
            (base / folder).mkdir(parents=True)
        (base / "models" / "Stable-diffusion" / checkpoint.name).symlink_to(checkpoint)
        freezes = [in_host("-m", "pip", "freeze")]
        in_host("-c", f"from modules import launch_utils; launch_utils.run_extension_installer({str(extension)!r})")
        freezes.append(in_host("-m", "pip", "freeze"))
        flags = ["--skip-prepare-environment", "--skip-torch-cuda-test", "--api", "--no-hashing", *ON_CPU]
        flags += [
            "--data-dir",
            str(base),
            "--gradio-allowed-path",
            str(WEBUI),
            "--port",
            str(port),
            *shlex.split(os.environ.get("WEBUI_ARGS", "")),
        ]
        (base / "config.json").write_text(json.dumps({"auto_launch_browser": "Disable", "live_previews_enable": False}))
        with (base / "log.txt").open("w") as log:
            variables = VARIABLES | {
                "GRADIO_ANALYTICS_ENABLED": "False",
                "HF_HUB_OFFLINE": "1",
                "PYTHONUNBUFFERED": "1",
            }
            process = subprocess.Popen([PYTHON, "launch.py", *flags], cwd=WEBUI, stdout=log, stderr=log, env=variables)
        host = WebUI(base, port, process)
        host.freezes = freezes
        try:
            host.wait(lambda: "Startup time" in host.log(), 180)  # a request before then can break its start
            yield host
        finally:
            process.kill()
            process.wait()

    def children(self):
        return [
            child for child in psutil.Process(self.process.pid).children(True) if "child.py" in str(child.cmdline())
        ]

    def request(self, *guard, route="txt2img", **changes):
        body = {
            "prompt": "a photo of a house",
            "seed": 1,
            "steps": 2,
            "width": 64,
            "height": 64,
            "sampler_name": "Euler",
        }
        body |= {"alwayson_scripts": {"CCE guard": {"args": guard}}} if guard else {}
        return requests.post(f"{self.url}/sdapi/v1/{route}", json=body | changes, timeout=900)

    def draw(self, *guard, **changes):
        """The picture, and its infotext."""
        answer = self.request(*guard, **changes)
        assert answer.ok, answer.text + self.log()
        picture = Image.open(io.BytesIO(base64.b64decode(answer.json()["images"][-1])))
        return np.asarray(picture).astype(int), json.loads(answer.json()["info"])["infotexts"][-1]


def as_base64(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
