"""A checkpoint in diffusers' own pipeline, in fp32 on the CPU. It shares only the weights as read with our backbone."""

import copy
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..weights.checkpoint import Checkpoint
from .loader import assembled


class Reference:
    def __init__(self, checkpoint: Checkpoint) -> None:
        architecture, schedule = checkpoint.architecture, checkpoint.schedule
        weights = {lazy: nn.Parameter(lazy.read().float().clone(), False) for lazy in checkpoint.weights.values()}
        parts = {name: assembled(checkpoint, name, weights, torch.device("cpu")) for name in architecture.networks}
        self._encoders = [parts[name] for name in parts if name.startswith("text_encoder")]
        paddings = architecture.padding or [checkpoint.tokenizer.pad_token_id]
        for name, padding in zip(("tokenizer", "tokenizer_2"), paddings, strict=False):
            parts[name] = tokenizer = copy.deepcopy(checkpoint.tokenizer)
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)
            tokenizer.model_max_length = self._encoders[0].config.max_position_embeddings
        parts["scheduler"] = diffusers.DDIMScheduler(
            len(schedule.alphas),
            trained_betas=schedule.betas,
            clip_sample=False,
            set_alpha_to_one=False,
            steps_offset=1,
            prediction_type="v_prediction" if schedule.predicts_v else "epsilon",
        )
        self._is_xl, self._skip = len(self._encoders) > 1, dict[str, int]()
        options: dict[str, Any]
        if self._is_xl:
            options = {"force_zeros_for_empty_prompt": False, "add_watermarker": False}
            self._pipe: Any = diffusers.StableDiffusionXLPipeline(**parts, **options)
            self._skip = {"clip_skip": -2 - architecture.text_layer}
        else:
            options = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
            self._pipe = diffusers.StableDiffusionPipeline(**parts, **options)
        self._pipe.set_progress_bar_config(disable=True)

    def _encode(self, prompt: str) -> tuple[Tensor, Tensor | None]:
        """The states, and SDXL's pooled output."""
        options = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
        encoded = self._pipe.encode_prompt(prompt, **options, **self._skip)
        return encoded[0], encoded[2] if self._is_xl else None

    def states(self, prompt: str) -> Tensor:
        return self._encode(prompt)[0]

    def predict(self, prompt: str, noisy: Tensor, t: float) -> Tensor:
        """The noise."""
        pipe, (states, pooled) = self._pipe, self._encode(prompt)
        side, timestep = noisy.shape[-1] * pipe.vae_scale_factor, int(t * len(pipe.scheduler))
        added = {"text_embeds": pooled, "time_ids": torch.tensor([[side, side, 0, 0, side, side]])}
        output = pipe.unet(noisy, timestep, states, added_cond_kwargs=added if self._is_xl else None).sample
        if pipe.scheduler.config.prediction_type == "epsilon":
            return output
        alpha = pipe.scheduler.alphas_cumprod[timestep]
        return alpha.sqrt() * output + (1 - alpha).sqrt() * noisy

    @torch.enable_grad()
    def word_gradient(self, prompt: str, word: str, noisy: Tensor, t: float) -> Tensor:
        """Of the prediction's mean square, in the word's rows of the token tables."""
        tables = [encoder.get_input_embeddings().weight.requires_grad_() for encoder in self._encoders]
        gradients = torch.autograd.grad(F.mse_loss(self.predict(prompt, noisy, t), torch.zeros_like(noisy)), tables)
        ids = self._pipe.tokenizer(word, add_special_tokens=False).input_ids
        return torch.cat([gradient[ids] for gradient in gradients], 1)

    def draw(self, prompt: str, noise: Tensor, steps: int, guidance: float) -> Tensor:
        """From 0 to 255."""
        side = noise.shape[-1] * self._pipe.vae_scale_factor
        # diffusers skips no layer for the negative prompt, so both are encoded here.
        (states, pooled), (empty, empty_pooled) = self._encode(prompt), self._encode("")
        options = {"prompt_embeds": states, "negative_prompt_embeds": empty, "height": side, "width": side}
        if self._is_xl:
            options |= {"pooled_prompt_embeds": pooled, "negative_pooled_prompt_embeds": empty_pooled}
        sampling = {"latents": noise, "num_inference_steps": steps, "guidance_scale": guidance, "output_type": "pt"}
        return 255 * self._pipe(**options, **sampling).images
