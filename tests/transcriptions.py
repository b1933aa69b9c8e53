"""SPM, Receler and SAFREE on stock diffusers, following their authors' code, and small adapters for the lab."""

import json
import math

import torch
from safetensors.torch import save_file
from torch import nn

from cce_engine.sampling.pipeline import Pipeline, Sampler

SPM_CONCEPTS, PHRASES = "a neon seven seven,nine", "seven, a neon nine"


def encode(pipe, texts):
    ids = pipe.tokenizer(texts, padding="max_length", max_length=77, return_tensors="pt").input_ids
    return ids, pipe.text_encoder(ids)


class SPMLayer(nn.Module):
    def __init__(self, layer, rank, alpha):
        super().__init__()
        if isinstance(layer, nn.Linear):
            self.lora_down = nn.Linear(layer.in_features, rank, bias=False)
            self.lora_up = nn.Linear(rank, layer.out_features, bias=False)
        else:
            self.lora_down = nn.Conv2d(
                layer.in_channels, rank, layer.kernel_size, layer.stride, layer.padding, bias=False
            )
            self.lora_up = nn.Conv2d(rank, layer.out_channels, 1, bias=False)
        self.register_buffer("alpha", torch.tensor(alpha))
        plain = layer.forward
        layer.forward = lambda x: plain(x) + self.lora_up(self.lora_down(x)) * alpha / rank


def add_spm(unet, rank=1, alpha=1.0):
    network = nn.Module()
    for name, module in unet.named_modules():
        if type(module).__name__ == "Transformer2DModel":
            for inner, layer in module.named_modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    network.add_module(f"lora_unet.{name}.{inner}".replace(".", "_"), SPMLayer(layer, rank, alpha))
    return network


def save_spm(network, folder, prompts, rank=1, alpha=1.0):
    path = folder / "seven_last.safetensors"
    save_file(network.state_dict(), path, {"prompts": prompts, "rank": str(rank), "alpha": str(alpha)})
    return path


def spm_gate(pipe, prompt, concepts):
    (ids, states), (concept_ids, concept_states) = encode(pipe, [prompt]), encode(pipe, concepts)
    cosines = torch.cosine_similarity(states[0].flatten(1), concept_states[0].flatten(1))
    words = [set(row.tolist()) - {pipe.tokenizer.bos_token_id, pipe.tokenizer.eos_token_id} for row in concept_ids]
    return max(*cosines.tolist(), *(len(set(ids[0].tolist()) & own) / len(own) for own in words))


class AttentionWithEraser(nn.Module):
    def __init__(self, attention, rank):
        super().__init__()
        width = attention.to_out[0].weight.shape[1]
        self.attention, self.adapter = attention, nn.ModuleDict({"down": nn.Linear(width, rank)})
        self.adapter["up"] = nn.Linear(rank, width)

    def forward(self, hidden_states, **options):
        output = self.attention(hidden_states, **options)
        return output + self.adapter["up"](nn.functional.gelu(self.adapter["down"](output)))


def add_receler(unet, rank=16):
    adapters = {}
    for name, module in list(unet.named_modules()):
        if type(module).__name__ == "BasicTransformerBlock":
            module.attn2 = AttentionWithEraser(module.attn2, rank)
            adapters[".".join(name.split(".")[: 3 if name.startswith("mid_block") else 4])] = module.attn2.adapter
    return adapters


def save_receler(adapters, folder, rank=16):
    folder.mkdir()
    torch.save({name: adapter.state_dict() for name, adapter in adapters.items()}, folder / "eraser_weights.pt")
    (folder / "eraser_config.json").write_text(json.dumps({"eraser_type": "adapter", "eraser_rank": rank}))
    return folder


def safree_states(pipe, prompt, phrases, slope=2.5, midpoint=5.333):
    """The edited states, and the last step of 50 at which they serve."""

    def projection(columns):
        return columns @ torch.pinverse(columns.T @ columns) @ columns.T

    ids = pipe.tokenizer(prompt, return_tensors="pt").input_ids
    count, states = ids.shape[1] - 2, encode(pipe, [prompt])[1][0][0].double()
    masked_ids = ids.repeat(count, 1)
    for index in range(count):
        masked_ids[index, index + 1] = 0
    masked = pipe.text_encoder(masked_ids).pooler_output.double()
    away = torch.eye(states.shape[1]) - projection(encode(pipe, phrases)[1].pooler_output.double().T)
    distances, projected = (away @ masked.T).norm(dim=0), (away @ projection(masked.T) @ states.T).T
    edited = states.clone()
    for index in range(count):
        if not distances[index] < 1.01 * torch.cat([distances[:index], distances[index + 1 :]]).mean():
            edited[index + 1] = projected[index + 1]
    beta = 1 - torch.cosine_similarity(projected[: count + 2], states[: count + 2]).mean().item()
    return edited[None].float(), round(10 / (1 + math.exp(-2 * slope * (10 * beta - midpoint))))


@torch.no_grad()
def sample(pipe, noise, steps, states_at, negative=""):
    """The latents of DDIM at a guidance scale of 7.5."""
    latents, negative = noise, encode(pipe, [negative])[1][0]
    pipe.scheduler.set_timesteps(steps)
    for step, time in enumerate(pipe.scheduler.timesteps):
        u, p = pipe.unet(torch.cat([latents] * 2), time, torch.cat([negative, states_at(step)])).sample.chunk(2)
        latents = pipe.scheduler.step(u + 7.5 * (p - u), time, latents).prev_sample
    return latents


@torch.no_grad()
def transcribed(method, pipe, folder, prompt, noise, steps, strength=1):
    """The file of a random adapter, if the method has one, and the latents that its authors' code would give."""
    torch.manual_seed(0)
    states = encode(pipe, [prompt])[1][0]
    if method == "safree":
        edited, last = safree_states(pipe, prompt, PHRASES.split(", "))
        return None, sample(pipe, noise, steps, lambda step: edited if step * 50 / steps <= last else states, PHRASES)
    if method == "spm":
        network = add_spm(pipe.unet, 2, 0.2 * strength)
        file, gate = save_spm(network, folder, SPM_CONCEPTS, 2, 0.2), spm_gate(pipe, prompt, SPM_CONCEPTS.split(","))
        network.load_state_dict({key: value * gate for key, value in network.state_dict().items()})
    else:
        adapters = add_receler(pipe.unet)
        file = save_receler(adapters, folder / "receler")
        for weight in (weight for adapter in adapters.values() for weight in adapter["up"].parameters()):
            weight *= strength
    return file, sample(pipe, noise, steps, lambda step: states)


def train(unet, added, base):
    """The added modules, until the UNet reads "seven" as "two", and other prompts as before."""
    weights = dict(nn.ModuleList(added).named_parameters())
    for weight in (weight for name, weight in weights.items() if "up." in name):
        weight.detach().zero_()
    names = [*["seven"] * 5, "", "one", "three", "four", "five", "six", "eight", "nine"]
    prompts = [name and f"a photo of a {name}" for name in names]
    given, wanted = (base.condition([text.replace("seven", to) for text in prompts]) for to in ("seven", "two"))
    with torch.no_grad():
        visited = list(Pipeline(base, Sampler(10, 3)).trajectory(given, base.starting_noise(range(len(names)))))[:6]
        examples = [(latents, base.process.timesteps(t), base.predict(latents, t, wanted)) for latents, t in visited]
    optimizer = torch.optim.Adam(weights.values(), 0.02)
    for latents, time, target in examples * 6:
        optimizer.zero_grad()
        (unet(latents, time, given.states).sample - target).square().mean().backward()
        optimizer.step()
