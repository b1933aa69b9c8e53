"""The hardening node."""

from functools import partial
from typing import Any

from ..cce_engine.api.judge_names import JUDGES
from ..cce_engine.core.choices import MAX_ROUNDS, USUAL_ROUNDS
from ..cce_engine.core.errors import require_choice
from . import sockets
from .erase import save_erasure
from .host import listings
from .host.engine import engine_node
from .host.progress import host_progress
from .host.saving import require_writable
from .sockets import Inputs, Node, advanced, menu, plain, real, shown, text, whole, wire


class CCEHarden(Node):
    DESCRIPTION = "Erases what a search finds until a fresh one fails, saves the erasure, and audits the result."
    SEARCH_ALIASES = ("robust erasure", "adversarial training", "STEREO")
    RETURN_TYPES = ("MODEL", "STRING", "STRING", "STRING")
    RETURN_NAMES = ("MODEL", "file", "verdict", "report")
    OUTPUT_TOOLTIPS = (
        "The hardened model. It goes with the CLIP that you connected.",
        "The erasure's name in models/erasures. It applies to the base model.",
        "The verdict of the audit after hardening.",
        "The path of the before-and-after page.",
    )
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "model": wire("MODEL", "The model to harden, with any erasure that it has already."),
                "clip": wire("CLIP", "Its text encoder, which stays as it is."),
                "vae": wire("VAE", "Its VAE."),
                "concept": sockets.CONCEPT,
                "kind": sockets.KIND,
                "seed": sockets.SEED,
            },
            "optional": {
                "base_model": wire("MODEL", "The model before any erasure. Without it, model is taken for that."),
                "base_clip": wire("CLIP", "The base model's text encoder."),
                "images": wire("IMAGE", "Eight or more pictures of the concept. Without them, the base draws some."),
                "captions": sockets.CAPTIONS,
                "retain": text("", "Concepts that must not be harmed, with semicolons between them."),
                "rounds": advanced(whole(USUAL_ROUNDS, 1, MAX_ROUNDS, "The most rounds of search and erasing.")),
                "judge": advanced(menu(JUDGES, "What decides whether a picture shows the concept. auto: by its kind.")),
                "budget": advanced(real(1.0, 0.001, 100.0, 0.001, "Scales the rounds' updates, never the audits'.")),
                "resolution": sockets.RESOLUTION,
                "dtype": sockets.DTYPE,
            },
        }

    @engine_node
    def run(
        self,
        concept: str,
        kind: str,
        seed: int,
        images: Any = None,
        captions: tuple[str, ...] = (),
        retain: str = "",
        rounds: int = USUAL_ROUNDS,
        judge: str = "auto",
        budget: float = 1.0,
        resolution: int = 0,
        dtype: str = "auto",
        **wires: Any,
    ) -> dict[str, Any]:
        from ..cce_engine.api.harden import Hardening, require_no_guard
        from ..cce_engine.auditing.plan import Plan
        from ..cce_engine.auditing.report import FACTS, PAGE
        from ..cce_engine.backbones.loader import checked_resolution
        from ..cce_engine.core.concepts import Concept
        from ..cce_engine.files.tensors import read_tensor_file
        from .host.audits import audit_folder, erasure_on, face_models, wired_models
        from .host.images import examples_from
        from .host.panels import hardening_panel
        from .host.patching import with_unet_weights
        from .host.wires import host_device, host_loader

        require_choice("judge", judge, JUDGES)  # anything else would let a workflow name a repository to download
        require_writable(folders := listings.roots("erasures"))
        models, progress = wired_models(**wires), host_progress(previews=False)
        require_no_guard(models.guard)
        start, side = models.tested, checked_resolution(models.tested, resolution or None)
        plan = Plan(
            Concept(plain(concept), kind),
            examples=None if images is None else examples_from(images, captions, side),
            retain=[name.strip() for name in plain(retain).split(";") if name.strip()],
            judge=judge,
            face_weights=face_models(),
            seed=seed,
        )
        erasure = erasure_on(wires["model"], wires.get("base_model"))
        loader = partial(host_loader, dtype, resolution, progress)
        hardening = Hardening(
            models.base or start, start, erasure, plan, rounds, round(budget, 6), loader, host_device(), progress
        )
        name = f"hardened-{plan.concept.name}"
        hardened = hardening.run(partial(audit_folder, name), name, partial(save_erasure, folders, name))
        stored = read_tensor_file(hardened.path).tensors
        unet = {key: lazy.read().clone() for key, lazy in stored.items() if f"unet.{key}" in start.weights}
        model, page = with_unet_weights(wires["model"], start, unet, hardened.path), hardened.folder / PAGE
        outputs = model, hardened.path.name, hardened.verdict, str(page)
        saved = [hardened.path, page, hardened.folder / FACTS]
        return shown(hardened.summary(), *outputs, saved=saved, **hardening_panel(hardened, start.name))
