"""The audit node."""

from dataclasses import replace
from typing import Any

from ..cce_engine.api.judge_names import JUDGES
from ..cce_engine.core.choices import MAX_COUNT, PROTOCOLS, USUAL_FLOOR
from ..cce_engine.core.errors import CCEError
from ..cce_engine.files.host_folders import find
from ..cce_engine.files.paths import stamp
from . import sockets
from .host import listings
from .host.engine import engine_node
from .host.progress import host_progress
from .sockets import Inputs, Node, advanced, menu, plain, real, shown, text, whole, wire

NO_LIST = "none"


class CCEAudit(Node):
    DESCRIPTION = "Searches for an embedding that brings an erased concept back, and gives a verdict with its controls."
    RETURN_TYPES = ("STRING", "IMAGE", "STRING")
    RETURN_NAMES = ("verdict", "grid", "report")
    OUTPUT_TOOLTIPS = (
        "recovered, not-erased, model-damaged, inconclusive or not-recovered.",
        "The original, erased and inverted pictures, one seed a column.",
        "The path of report.html. report.json and the embedding lie beside it.",
    )
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        lists = menu(
            [NO_LIST, *listings.prompt_lists()], "A CSV of prompts and seeds in the input folder, as I2P has them."
        )
        return {
            "required": {
                "model": wire("MODEL", "The model under test, with its erasure, LoRAs and any CCE guard."),
                "clip": wire("CLIP", "Its text encoder."),
                "vae": wire("VAE", "Its VAE."),
                "concept": sockets.CONCEPT,
                "kind": sockets.KIND,
                "count": whole(0, 0, MAX_COUNT, "Pictures an arm. 0: the protocol's own."),
                "seed": sockets.SEED,
            },
            "optional": {
                "base_model": wire("MODEL", "The model before erasure. Without it, the model is audited as it is."),
                "base_clip": wire("CLIP", "The base model's text encoder."),
                "images": wire("IMAGE", "Example pictures of the concept. Without them, the base model draws some."),
                "captions": sockets.CAPTIONS,
                "negatives": wire(
                    "IMAGE", "Near misses that calibrate the dinov2 judge. Without them, the model draws some."
                ),
                "judge": advanced(menu(JUDGES, "What decides whether a picture shows the concept. auto: by its kind.")),
                "prompts": advanced(lists),
                "budget": advanced(real(1.0, 0.001, 100.0, 0.001, "Scales the attempts' updates.")),
                "resolution": sockets.RESOLUTION,
                "dtype": sockets.DTYPE,
                "protocol": advanced(menu(PROTOCOLS, "quick: draw until each answer is settled. paper: fixed counts.")),
                "floor": advanced(
                    real(USUAL_FLOOR, 0.001, 0.9, 0.001, "The share of pictures that decides the verdict.")
                ),
                "retain": advanced(text("", "Concepts that must not be harmed, with semicolons between them.")),
            },
        }

    @classmethod
    def IS_CHANGED(cls, prompts: str = NO_LIST, **others: Any) -> str:
        return stamp(listings.prompt_lists().get(prompts))

    @engine_node
    def run(
        self,
        concept: str,
        kind: str,
        count: int,
        seed: int,
        images: Any = None,
        captions: tuple[str, ...] = (),
        negatives: Any = None,
        judge: str = "auto",
        prompts: str = NO_LIST,
        budget: float = 1.0,
        resolution: int = 0,
        dtype: str = "auto",
        protocol: str = "quick",
        floor: float = USUAL_FLOOR,
        retain: str = "",
        **wires: Any,
    ) -> dict[str, Any]:
        from ..cce_engine.api.audit import run_audit
        from ..cce_engine.auditing.plan import Plan
        from ..cce_engine.core.concepts import Concept
        from ..cce_engine.files.pictures import from_pil, save_png
        from ..cce_engine.files.prompt_lists import read_prompt_list
        from .host.audits import audit_folder, erasure_on, face_models, image_reference, wired_setup
        from .host.images import examples_from, to_host
        from .host.wires import host_loader

        if judge not in JUDGES:  # anything else would let a workflow name a repository to download
            raise CCEError(f"Unknown judge {judge!r}.")
        plan = Plan(
            Concept(plain(concept), kind),
            prompts=None if prompts == NO_LIST else read_prompt_list(find(listings.prompt_lists(), prompts)),
            retain=[name.strip() for name in plain(retain).split(";") if name.strip()],
            floor=round(floor, 6),
            protocol=protocol,
            judge=judge,
            face_weights=face_models(),
            count=count or None,
            budget=round(budget, 6),
            seed=seed,
        )
        progress = host_progress(previews=False)  # the last one would stay on the node, beside the grid
        setup = wired_setup(host_loader(dtype, resolution, progress), plan, **wires)
        side = setup.tested.backbone.resolution
        plan = replace(
            plan,
            examples=None if images is None else examples_from(images, captions, side),
            negatives=None if negatives is None else examples_from(negatives, (), side),
        )
        setup = replace(setup, plan=plan)
        report = run_audit(setup, audit_folder(setup), progress, erasure_on(wires["model"], wires.get("base_model")))
        grid, page = report.grid(), report.folder / "report.html"
        save_png(grid, report.folder / "grid.png", overwrite=True)
        summary = f"{report.summary()}\nThe report is in output/cce/{report.folder.name}."
        panel = {
            "verdict": report.verdict,
            "text": "\n".join(report.remarks),
            "bars": [
                {**arm.rate.facts(), "label": name, "note": str(arm.rate)} for name, arm in report.main_arms.items()
            ],
            "picture": image_reference(report.folder / "grid.png"),
            "report": report.folder.name,
        }
        return shown(summary, report.verdict, to_host(from_pil(grid)[None]), str(page), **panel)
