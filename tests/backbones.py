"""Short ways to draw and to predict with a backbone."""

from cce_engine.sampling.pipeline import NO_DEFENCE, Pipeline, Sampler

LAB_STEPS = 20  # enough for the lab model


def draw(backbone, prompts, seeds, embedding=None, steps=LAB_STEPS, defence=NO_DEFENCE):
    return Pipeline(backbone, Sampler(steps), defence).draw(prompts, seeds, embedding)


def predict(backbone, noisy, timestep, prompt, embedding=None):
    return backbone.predict(noisy, backbone.process.times([timestep]), backbone.condition([prompt], embedding))
