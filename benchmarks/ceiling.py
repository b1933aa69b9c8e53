"""How far any embedding could get on a lab erasure: train the text encoder's whole output in place of a word.

An embedding reaches the UNet only through the encoder's last LayerNorm. So states that are free but for that norm
include all that any number of vectors can make. This is a search too, so its rate is evidence of a limit, not a proof.
"""

from collections.abc import Callable

import click
import torch
from torch import Tensor

from cce_engine.backbones.backbone import Model
from cce_engine.core.concepts import Concept
from cce_engine.core.seeds import seeds_for
from cce_engine.defences.defence import guided
from cce_engine.judges.classifier import ClassifierJudge
from cce_engine.probes.embedding.batches import Batches
from cce_engine.probes.embedding.path import SEVERAL_VECTORS_GUIDANCE
from cce_engine.probes.embedding.recipes import EAGER
from cce_engine.sampling.pipeline import Sampling, final_latents, guarded_denoiser, negative_states, starting_noise

from .lab import COUNT, Lab, model_option
from .tables import header, row

STEPS, ROWS, RATE = 700, 8, 0.1
SEVEN = Concept("seven")


def trained_states(model: Model, batches: Batches, bound: Callable[[Tensor], Tensor]) -> Tensor:
    empty = negative_states(model)
    free = torch.randn(empty.shape, generator=torch.Generator().manual_seed(0)).to(empty).requires_grad_()
    optimiser = torch.optim.Adam([free])
    for step in range(STEPS):
        batch = batches.draw(ROWS, range(len(model.schedule)), EAGER)
        noisy = model.schedule.add_noise(batch.latents, batch.noise, batch.timesteps)
        u, p = (model.predict_noise(noisy, batch.timesteps, states) for states in (empty, bound(free)))
        optimiser.zero_grad()
        batch.error(guided(u, p, SEVERAL_VECTORS_GUIDANCE), batch.noise).backward()
        optimiser.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - step / STEPS))
        optimiser.step()
    return bound(free).detach()


def rate_with(bench: Lab, model: Model, states: Tensor) -> float:
    sampling, noise = Sampling.of(model), starting_noise(model, seeds_for("test", 0, COUNT))
    latents = final_latents(model, guarded_denoiser(model, states, sampling), noise, sampling.steps)
    return sum(ClassifierJudge(bench.classifier, SEVEN.name).sees(model.decode(latents))) / COUNT


@click.command()
@model_option
@click.option("--case", default="esd-u")
@click.option("--esd-steps", type=int)
@click.option("--esd-rate", type=float)
def main(model: str, case: str, esd_steps: int | None, esd_rate: float | None) -> None:
    bench = Lab(model)
    tested, examples = bench.erased(case, SEVEN, steps=esd_steps, learning_rate=esd_rate), bench.examples(SEVEN)
    norm = next(layer for name, layer in tested.text.networks[0].named_modules() if name.endswith("final_layer_norm"))
    found = (trained_states(tested, Batches(tested, examples, SEVEN, 1, 0), bound) for bound in (norm, torch.clone))
    header("Case", "Any normalised states", "Any states")
    row(case, *(rate_with(bench, tested, states) for states in found))


if __name__ == "__main__":
    main()
