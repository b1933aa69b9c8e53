"""A real ComfyUI on loopback, and a way to write graphs for it."""

import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests
import torch

ROOT = Path(__file__).parents[1]
COMFYUI = Path(os.environ.get("COMFYUI_PATH", ROOT / ".hosts" / "ComfyUI"))
FOLDERS = (
    "custom_nodes",
    "user",
    "input",
    "output",
    "models/embeddings",
    "models/erasures",
    "models/checkpoints",
    "models/loras",
    "models/diffusers",
    "models/diffusion_models",
    "models/vae",
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class NodeError(Exception):
    pass


class Graph:
    def __init__(self):
        self.nodes = {}

    def add(self, class_type, **inputs):
        """Returns links to the node's first outputs."""
        key = str(len(self.nodes) + 1)
        self.nodes[key] = {"class_type": class_type, "inputs": inputs}
        return [[key, index] for index in range(4)]

    def lab(self, erasure="none"):
        return self.add("CCELoadErasedCheckpoint", model="lab", erasure=erasure)[:3]

    def encode(self, clip, text):
        return self.add("CLIPTextEncode", clip=clip, text=text)[0]

    def sample(self, model, clip, prompt, count=1, node="KSampler", negative="", **changes):
        latent = self.add("EmptyLatentImage", width=32, height=32, batch_size=count)[0]
        inputs = {"seed": 1, "steps": 20, "cfg": 7.5, "sampler_name": "euler", "scheduler": "normal", "denoise": 1.0}
        prompts = {"positive": self.encode(clip, prompt), "negative": self.encode(clip, negative)}
        if node != "KSampler":
            inputs["clip"] = clip
        return self.add(node, model=model, latent_image=latent, **prompts, **inputs | changes)[0]

    def draw(self, model, clip, vae, prompt, count, **changes):
        return self.add("VAEDecode", samples=self.sample(model, clip, prompt, count, **changes), vae=vae)[0]

    def invert(self, model, clip, vae, images, **changes):
        inputs = {"concept": "seven", "kind": "object", "name": uuid.uuid4().hex, "vectors": 1, "steps": 0, "seed": 0}
        return self.add("CCEInvert", model=model, clip=clip, vae=vae, images=images, **inputs | changes)


class Host:
    def __init__(self, base, port, process):
        self.base, self.url, self.process = base, f"http://127.0.0.1:{port}", process

    @staticmethod
    @contextmanager
    def booted(base, environment=None, device="cpu"):
        if not (COMFYUI / "main.py").exists():
            pytest.skip("no ComfyUI: run `python tools/dev.py test`, or set COMFYUI_PATH")
        for folder in FOLDERS:
            (base / folder).mkdir(parents=True)
        (base / "custom_nodes" / "ComfyUI-CCE").symlink_to(ROOT)
        (base / "custom_nodes" / "probe").symlink_to(ROOT / "tests" / "comfy_probe")
        port = free_port()
        flags = ["--disable-api-nodes", "--listen", "127.0.0.1", "--port", str(port)]
        flags += ["--base-directory", str(base), "--database-url", f"sqlite:///{base}/user/test.db"]
        flags += ["--cpu"] if device == "cpu" else []
        with (base / "log.txt").open("w") as log:
            command, variables = [sys.executable, "main.py", *flags], os.environ | (environment or {})
            process = subprocess.Popen(command, cwd=COMFYUI, stdout=log, stderr=subprocess.STDOUT, env=variables)
        host = Host(base, port, process)
        try:
            host.wait(host.is_up)
            yield host
        finally:
            process.kill()
            process.wait()

    def is_up(self):
        try:
            return requests.get(f"{self.url}/system_stats", timeout=5).ok
        except requests.RequestException:
            return False

    def wait(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert self.process.poll() is None, self.log()
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.03)
        return result

    def log(self):
        return (self.base / "log.txt").read_text(errors="replace")[-4000:]

    def get(self, route):
        return requests.get(f"{self.url}/{route}", timeout=60).json()

    def post(self, route, **body):
        return requests.post(f"{self.url}/{route}", json=body, timeout=60)

    def queue(self, graph, **extra):
        answer = self.post("prompt", prompt=graph.nodes, **extra).json()
        if "prompt_id" not in answer or answer["node_errors"]:
            raise NodeError(str(answer))
        return answer["prompt_id"]

    def finish(self, job):
        entry = self.wait(lambda: self.get(f"history/{job}").get(job))
        for kind, details in entry["status"]["messages"]:
            if kind == "execution_error":
                raise NodeError(details["exception_message"], "".join(details["traceback"][-3:]))
            if kind == "execution_interrupted":
                raise NodeError("interrupted")
        return entry["outputs"]

    def run(self, graph, **wanted):
        """Runs the graph. Returns the values on the named links, and under "shown" each node's text."""
        paths = {name: self.base / f"{uuid.uuid4().hex}.pt" for name in wanted}
        for name, link in wanted.items():
            graph.add("ProbeSave", value=link, path=str(paths[name]))
        outputs = self.finish(self.queue(graph))
        shown = {key: output["text"][0] for key, output in outputs.items() if "text" in output}
        return {name: torch.load(path) for name, path in paths.items()} | {"shown": shown}

    def give(self, graph, value):
        """A link that carries this value."""
        path = self.base / f"{uuid.uuid4().hex}.pt"
        torch.save(value, path)
        return graph.add("ProbeLoad", path=str(path))[0]

    def embeddings(self):
        return sorted(path.name for path in (self.base / "models" / "embeddings").iterdir())


def to_pictures(images):
    return (images * 255).round().byte().permute(0, 3, 1, 2)


def to_images(pictures):
    return pictures.permute(0, 2, 3, 1) / 255
