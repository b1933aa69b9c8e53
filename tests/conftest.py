import os
import shutil

import pytest
import torch
from hypothesis import settings

from cce_engine import lab
from cce_engine.api.sources import open_erasure, open_model
from cce_engine.backbones.loader import Loader
from cce_engine.core.concepts import Concept
from cce_engine.core.progress import silent
from cce_engine.judges.classifier import Classifier, ClassifierJudge
from cce_engine.lab.settings import DOMAIN
from cce_engine.sampling.datasets import draw_examples, encode_examples
from cce_engine.sampling.pipeline import Pipeline, Sampler
from cce_engine.weights.checkpoint import save_single_file

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, one worker has the ComfyUI and the full-size files, and a module's fixtures are made once."""
    for item in items:
        is_heavy = {"comfy", "full_size_file"} & set(item.fixturenames)
        item.add_marker(pytest.mark.xdist_group("host" if is_heavy else item.path.stem))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI") and item.get_closest_marker("comfy"):
        report.outcome, report.longrepr = "failed", f"ComfyUI and browser tests must run in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def checkpoint():
    return open_model("lab")


@pytest.fixture(scope="session")
def base(checkpoint):
    return Loader("cpu").load(checkpoint)


@pytest.fixture(scope="session")
def erased(checkpoint):
    return Loader("cpu").load(open_erasure(lab.DEMO_ERASURE, checkpoint).applied_to(checkpoint))


@pytest.fixture
def own_model(checkpoint):
    """For tests that tamper with a model."""
    return Loader("cpu").load(checkpoint)


@pytest.fixture(scope="session")
def sevens(base):
    return draw_examples(Pipeline(base, Sampler(20)), Concept("seven"), 0, silent)


@pytest.fixture(scope="session")
def encoded_sevens(base, sevens):
    return encode_examples(base, sevens, DOMAIN.templates["object"])


@pytest.fixture(scope="session")
def rate():
    classifier = Classifier.load(str(lab.JUDGE), "lab", torch.device("cpu"))
    return lambda pictures, concept: sum(ClassifierJudge(classifier, concept).sees(pictures)) / len(pictures)


@pytest.fixture(scope="session")
def pipeline():
    from diffusers import StableDiffusionPipeline

    def load(kind=StableDiffusionPipeline):
        loaded = kind.from_pretrained(str(lab.MODEL)).to(torch.float32)
        loaded.set_progress_bar_config(disable=True)
        return loaded

    return load


@pytest.fixture(scope="session", params=["sd2", "sdxl"])
def shaped(request, tmp_path_factory):
    """A diffusers folder of the lab's size, with random weights."""
    from cce_engine.lab.networks import new_networks

    folder = tmp_path_factory.mktemp("shaped") / request.param
    shutil.copytree(lab.MODEL / "vae", folder / "vae")
    torch.manual_seed(0)
    new_networks(folder, request.param).save(folder)
    return folder


@pytest.fixture(scope="session")
def full_size_file(tmp_path_factory):
    """A single-file checkpoint as people have them: LDM names, fp16, and no header of ours."""
    from safetensors.torch import load_file, save_file

    from cce_engine.lab.full_size import random_checkpoint

    folder = tmp_path_factory.mktemp("full-size")
    save_single_file(random_checkpoint(), folder / "exported.safetensors", None, {}, False)
    save_file(load_file(folder / "exported.safetensors"), folder / "random-sd1.safetensors")
    (folder / "exported.safetensors").unlink()
    yield folder / "random-sd1.safetensors"
    (folder / "random-sd1.safetensors").unlink()


@pytest.fixture(scope="session")
def comfy(tmp_path_factory):
    from comfy_host import Host

    with Host.booted(tmp_path_factory.mktemp("comfy")) as host:
        yield host
