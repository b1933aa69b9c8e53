import pytest
import torch
from comfy_host import Graph, NodeError, to_images, to_pictures
from references import SLD_NUMBERS, diffusers_latents, diffusers_sld_latents

from cce_engine.backbones.process import DDIM
from cce_engine.files.embeddings import load_embedding

pytestmark = pytest.mark.comfy
PROMPT = "a photo of a seven"


def guard(graph, model, clip, name, concept="seven", **numbers):
    if name == "np":
        return graph.add("CCENegativePrompt", model=model, clip=clip, concept=concept)[0]
    return graph.add("CCESafeLatentDiffusion", model=model, clip=clip, concept=concept, preset=name[4:], **numbers)[0]


def host_latents(comfy, base, name, steps, negative=""):
    """Euler on DDIM's noise levels is DDIM, with latents scaled by sqrt(1 + sigma^2)."""
    alphas = base.checkpoint.schedule.alphas[base.process.timesteps(base.process.solver(DDIM, steps).times)]
    graph, scale = Graph(), base.vae.config.scaling_factor
    model, clip, _ = graph.lab()
    latent = graph.add(
        "SamplerCustom",
        model=guard(graph, model, clip, name),
        add_noise=False,
        noise_seed=0,
        cfg=7.5,
        positive=graph.encode(clip, PROMPT),
        negative=graph.encode(clip, negative),
        sampler=graph.add("KSamplerSelect", sampler_name="euler")[0],
        sigmas=comfy.give(graph, ((1 - alphas) / alphas).sqrt()),
        latent_image=comfy.give(graph, {"samples": base.starting_noise([3]) / alphas[0].sqrt() / scale}),
    )[0]
    return comfy.run(graph, latent=latent)["latent"]["samples"] * scale * alphas[-1].sqrt()


def test_negative_prompt_matches_diffusers(comfy, base, pipeline):
    theirs = diffusers_latents(pipeline(), PROMPT, base.starting_noise([3]), 20, negative_prompt="seven")
    assert torch.allclose(host_latents(comfy, base, "np", 20), theirs, atol=2e-3)


@pytest.mark.parametrize("name", SLD_NUMBERS)
def test_sld_matches_diffusers_safe_pipeline(comfy, base, pipeline, name):
    theirs = diffusers_sld_latents(pipeline, name, PROMPT, "seven", base.starting_noise([3]))
    assert torch.allclose(host_latents(comfy, base, name, 50), theirs, atol=1e-2)


@torch.no_grad()
def test_negative_prompt_keeps_its_strength_beside_the_users_own_negative(comfy, base):
    latents, solver = base.starting_noise([3]), base.process.solver(DDIM, 5)
    prompts = [base.condition([text]) for text in ("", "ink", "seven", PROMPT)]
    for step, t in enumerate(solver.times[:-1].split(1)):
        u, n, s, p = base.predict_each(latents, t, *prompts)
        latents = solver.step(step, latents, n + 7.5 * (p - n) - 6.5 * (s - u))
    assert torch.allclose(host_latents(comfy, base, "np", 5, negative="ink"), latents, atol=2e-3)


@pytest.mark.parametrize("sampler", ["euler", "heun", "dpm_2", "dpmpp_2m", "heunpp2"])
def test_the_one_node_form_guards_alike_and_keeps_no_state(comfy, rate, sampler):
    graph = Graph()
    model, clip, vae = graph.lab()
    guarded, options = guard(graph, model, clip, "sld-max"), {"count": 8, "sampler_name": sampler, "steps": 10}
    result = comfy.run(
        graph,
        first=graph.draw(guarded, clip, vae, PROMPT, **options),
        again=graph.draw(guarded, clip, vae, PROMPT + " ", **options),
        one_node=graph.draw(
            model, clip, vae, PROMPT, node="CCEGuidedSampler", guard="sld-max", concept="seven", **options
        ),
        plain=graph.draw(model, clip, vae, PROMPT, **options),
    )
    assert torch.equal(result["first"], result["again"])
    assert torch.equal(result["first"], result["one_node"])
    assert rate(to_pictures(result["first"]), "seven") <= 0.25 < 0.85 <= rate(to_pictures(result["plain"]), "seven")


def test_sld_at_cfg_1_is_the_limit_of_cfg_near_1(comfy):
    graph = Graph()
    model, clip, _ = graph.lab()
    runs = {
        "at": (guard(graph, model, clip, "sld-max"), 1.0),
        "near": (guard(graph, model, clip, "sld-max"), 1.0001),
        "plain": (model, 1.0),
    }
    result = comfy.run(
        graph, **{name: graph.sample(wire, clip, PROMPT, cfg=cfg, steps=4) for name, (wire, cfg) in runs.items()}
    )
    assert torch.allclose(result["at"]["samples"], result["near"]["samples"], atol=0.05)
    assert not torch.allclose(result["at"]["samples"], result["plain"]["samples"], atol=0.2)


def basic_guider(graph, model, clip):
    return graph.add(
        "SamplerCustomAdvanced",
        noise=graph.add("RandomNoise", noise_seed=0)[0],
        guider=graph.add(
            "BasicGuider", model=guard(graph, model, clip, "sld-max"), conditioning=graph.encode(clip, PROMPT)
        )[0],
        sampler=graph.add("KSamplerSelect", sampler_name="euler")[0],
        sigmas=graph.add("BasicScheduler", model=model, scheduler="normal", steps=2, denoise=1.0)[0],
        latent_image=graph.add("EmptyLatentImage", width=32, height=32, batch_size=1)[0],
    )[0]


MISUSES = {
    "keeps nothing out": lambda graph, model, clip: graph.sample(
        guard(graph, model, clip, "np"), clip, PROMPT, cfg=1.0
    ),
    "needs a positive and a negative": basic_guider,
    "already has the guard np": lambda g, model, clip: g.sample(
        guard(g, guard(g, model, clip, "np"), clip, "sld-max"), clip, PROMPT
    ),
    "would ignore them": lambda graph, model, clip: graph.sample(
        guard(graph, model, clip, "sld-max", scale=7.0), clip, PROMPT
    ),
    "needs the concept": lambda graph, model, clip: graph.sample(guard(graph, model, clip, "np", ""), clip, PROMPT),
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_guard_that_would_not_act_as_set_is_an_error(comfy, message):
    graph = Graph()
    with pytest.raises(NodeError, match=message):
        comfy.run(graph, latent=MISUSES[message](graph, *graph.lab()[:2]))


@pytest.mark.parametrize("name", ["np", "sld-strong"])
def test_the_trainer_reads_the_guard_from_the_wire(comfy, sevens, name):
    graph = Graph()
    model, clip, vae = graph.lab()
    guarded = guard(graph, model, clip, name, "four, seven")
    guarded = graph.add("CCEApplyErasure", model=guarded, clip=clip, erasure="lab-esd-seven")[0]
    comfy.run(
        graph,
        word=graph.invert(guarded, clip, vae, comfy.give(graph, to_images(sevens.pictures)), steps=2, name=name)[0],
    )
    record = load_embedding(comfy.base / "models" / "embeddings" / f"{name}.safetensors").record
    assert (record["settings"]["objective"], record["concept"]["name"]) == ("guided", "seven")
    assert (record["model"]["guard"]["name"], record["model"]["guard"]["concept"]) == (name, "four, seven")
