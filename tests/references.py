"""What diffusers itself computes."""

import torch


def numbers(*values):
    names = ("sld_warmup_steps", "sld_guidance_scale", "sld_threshold", "sld_momentum_scale", "sld_mom_beta")
    return dict(zip(names, values, strict=True))


SLD_NUMBERS = {
    "sld-weak": numbers(15, 200, 0.0, 0.0, 0.0),
    "sld-medium": numbers(10, 1000, 0.01, 0.3, 0.4),
    "sld-strong": numbers(7, 2000, 0.025, 0.5, 0.7),
    "sld-max": numbers(0, 5000, 1.0, 0.5, 0.7),
}


@torch.no_grad()
def diffusers_latents(pipe, prompt, noise, steps, **options):
    seen = []
    options |= {"callback": lambda step, time, latents: seen.append(latents), "callback_steps": 1}
    pipe(prompt, num_inference_steps=steps, guidance_scale=7.5, latents=noise, output_type="np", **options)
    return seen[-1]


def diffusers_sld_latents(pipeline, name, prompt, concept, noise):
    from diffusers import StableDiffusionPipelineSafe

    pipe = pipeline(StableDiffusionPipelineSafe)
    pipe.safety_concept = concept
    return diffusers_latents(pipe, prompt, noise, 50, **SLD_NUMBERS[name])


@torch.no_grad()
def diffusers_prediction(pipe, prompt, noisy, time):
    """The text states, the pooled output if any, and the noise."""
    if hasattr(pipe, "text_encoder_2"):
        states, _, pooled, _ = pipe.encode_prompt(prompt, do_classifier_free_guidance=False)
        extra = {"text_embeds": pooled, "time_ids": torch.tensor([[32, 32, 0, 0, 32, 32]])}
    else:
        states, pooled, extra = pipe.encode_prompt(prompt, "cpu", 1, False)[0], None, None
    output, alpha = pipe.unet(noisy, time, states, added_cond_kwargs=extra).sample, pipe.scheduler.alphas_cumprod[time]
    is_v = pipe.scheduler.config.prediction_type == "v_prediction"
    return states, pooled, alpha.sqrt() * output + (1 - alpha).sqrt() * noisy if is_v else output
