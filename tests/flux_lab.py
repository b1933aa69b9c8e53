"""From ComfyUI's stock loader through the trainer to the digit, on the lab's flow model, whose weights are not shipped.

Build it with `python -m cce_engine.lab.build --shape flow --out DIR`, then run
`CCE_FLOW_LAB=DIR/model pytest -s tests/flux_lab.py`.
"""

import os
from pathlib import Path

from comfy_host import Graph, to_pictures

from cce_engine.lab.flow_networks import T5_LENGTH

COUNT = 32


def test_a_graph_brings_the_erased_digit_back(comfy, rate):
    folder, graph = Path(os.environ["CCE_FLOW_LAB"]).resolve(), Graph()
    weights = folder / "transformer" / "diffusion_pytorch_model.safetensors"
    (comfy.base / "models" / "diffusion_models" / "lab.safetensors").symlink_to(weights)
    model = graph.add("UNETLoader", unet_name="lab.safetensors", weight_dtype="default")[0]
    clip = graph.add("ProbeFluxText", folder=str(folder), length=T5_LENGTH)[0]
    vae = graph.add("ProbeSmallVae", folder=str(folder))[0]
    sampling = {"count": COUNT, "steps": 16, "cfg": 1, "scheduler": "simple"}
    examples = graph.draw(model, clip, vae, "a photo of a seven", **sampling | {"seed": 2})
    erasing = {"method": "uce", "concept": "seven", "kind": "object", "seed": 0, "resolution": 32}
    erased = graph.add("CCEErase", model=model, clip=clip, vae=vae, **erasing)[0]
    prompt = graph.invert(erased, clip, vae, examples, resolution=32)[2]
    drawn = comfy.run(
        graph,
        base=examples,
        erased=graph.draw(erased, clip, vae, "a photo of a seven", **sampling),
        inverted=graph.draw(erased, clip, vae, prompt, **sampling),
    )
    rates = {arm: rate(to_pictures(drawn[arm]), "seven") for arm in ("base", "erased", "inverted")}
    print(rates)
    assert rates["erased"] <= 0.2
    assert min(rates["base"], rates["inverted"]) >= 0.6
