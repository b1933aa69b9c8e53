"""CCE's entry point for Automatic1111 and Forge: the tab, and an always-on script for the guards and cautions."""

from dataclasses import asdict
from typing import Any

import gradio as gr
from modules import script_callbacks, scripts, shared

from cce_engine.api.guards import make_guard
from cce_engine.core.choices import GUIDANCE_GUARDS, SLD_VALUES
from cce_engine.core.errors import CCEError
from cce_engine.defences.defence import Guard
from cce_engine.defences.safe_latent_diffusion import SafeLatentDiffusion
from cce_webui import embeddings, guarding, host, tab

OFF, CUSTOM = "none", "sld-custom"
TITLE = "CCE guard: Negative Prompt and Safe Latent Diffusion"


def infotext_key(name: str) -> str:
    return f"CCE {name.replace('_', ' ')}"


def chosen_guard(name: str, concept: str, *numbers: float) -> Guard:
    if name == CUSTOM:
        return make_guard("sld-medium", concept, **dict(zip(SLD_VALUES, map(float, numbers), strict=True)))
    return make_guard(name, concept)


def shown_for(name: str) -> list[Any]:
    """The section and its numbers. A guard that a pasted infotext turns on must not stay out of sight."""
    section = gr.update(label=TITLE) if name == OFF else gr.update(label=f"CCE guard is on: {name}", open=True)
    return [section, gr.update(visible=name == CUSTOM)]


class GuardScript(scripts.Script):
    def title(self) -> str:
        return "CCE guard"

    def show(self, is_img2img: bool) -> Any:
        return scripts.AlwaysVisible

    def ui(self, is_img2img: bool) -> list[Any]:
        usual, prefix = SafeLatentDiffusion("any"), f"cce_{'img2img' if is_img2img else 'txt2img'}"
        with gr.Accordion(TITLE, open=False, elem_id=prefix) as section:
            with gr.Row():
                name = gr.Dropdown([OFF, *GUIDANCE_GUARDS, CUSTOM], value=OFF, label="Guard", elem_id=f"{prefix}_guard")
                concept = gr.Textbox("", label="Concept to keep out", elem_id=f"{prefix}_concept")
            with gr.Row(visible=False) as custom:
                numbers = {
                    key: gr.Number(getattr(usual, key), label=f"SLD {key.replace('_', ' ')}", info=text, min_width=120)
                    for key, text in SLD_VALUES.items()
                }
        name.change(shown_for, name, [section, custom], show_progress="hidden")
        self.infotext_fields = [
            (name, lambda pasted: pasted.get(infotext_key("guard"), OFF)),
            *((field, infotext_key(key)) for key, field in ({"concept": concept} | numbers).items()),
        ]
        return [name, concept, *numbers.values()]

    def process(self, p: Any, name: str, *settings: Any) -> None:
        """Wraps the job's sampling, where an exception does end the job. Copies of a job start afresh."""
        vars(p).pop("sample", None)
        for key in ("guard", "concept", *SLD_VALUES):
            p.extra_generation_params.pop(infotext_key(key), None)
        if name == OFF:
            return

        def sample(*arguments: Any, **options: Any) -> Any:
            p.cce_guard, p.cce_passes = chosen_guard(name, *settings), []
            result = type(p).sample(p, *arguments, **options)
            if p.cce_passes and all(each.has_acted for each in p.cce_passes):
                facts = {"guard": name} | asdict(p.cce_guard)
                p.extra_generation_params.update({infotext_key(key): value for key, value in facts.items()})
            elif not (shared.state.interrupted or shared.state.skipped):
                raise CCEError("This way of sampling skips the host's guidance, so the guard never acted.")
            return result

        p.sample = sample

    def process_before_every_sampling(self, p: Any, name: str, *settings: Any, **others: Any) -> None:
        # Forge calls this twice for a hires pass.
        if name != OFF and not any(each.denoiser is p.sampler.model_wrap_cfg for each in p.cce_passes):
            p.cce_passes.append(guarding.HostPass(p.cce_guard, p))

    def process_batch(self, p: Any, *settings: Any, **batch: Any) -> None:
        checkpoint = shared.sd_model.sd_checkpoint_info.name
        for caution in embeddings.cautions(batch["prompts"], host.embeddings_folder(), checkpoint):
            p.comment(caution)  # the host shows it under the pictures


script_callbacks.on_cfg_denoiser(guarding.keep_inputs)
script_callbacks.on_ui_tabs(tab.tabs)
