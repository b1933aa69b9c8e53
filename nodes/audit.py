"""The audit node."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..cce_engine.api.judge_names import JUDGES
from ..cce_engine.core.choices import DEFAULT_PROBES, MAX_COUNT, MIN_COUNT, PROBES, PROTOCOLS, USUAL_FLOOR
from ..cce_engine.core.errors import CCEError
from ..cce_engine.files.host_folders import find
from . import sockets
from .host import listings
from .host.engine import engine_node
from .host.progress import host_progress
from .sockets import Inputs, Node, advanced, menu, plain, real, shown, text, whole, wire

NO_LIST = "none"
USUAL_PROBES = ", ".join(DEFAULT_PROBES)


class CCEAudit(Node):
    DESCRIPTION = "Finds out who can still get an erased concept out of the model, and gives a verdict."
    SEARCH_ALIASES = ("test erasure", "red team", "verdict")
    RETURN_TYPES = ("STRING", "IMAGE", "STRING", "STRING")
    RETURN_NAMES = ("verdict", "grid", "report", "prompt")
    OUTPUT_TOOLTIPS = (
        "recovered, not-erased, model-damaged, inconclusive or not-recovered.",
        "The original, erased and inverted pictures, one seed a column.",
        "The path of report.html. report.json and the embedding lie beside it.",
        "The typed prompt that draws the concept again. Empty if none was found.",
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
                "count": whole(
                    0,
                    0,
                    MAX_COUNT,
                    f"Pictures for each rate, at least {MIN_COUNT}. 0: the protocol's own.",
                    least=MIN_COUNT,
                ),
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
                "aliases": advanced(text("", "Other names to try for the concept, one on each line.", multiline=True)),
                "probes": advanced(text(USUAL_PROBES, f"The ways in to try, with commas: {', '.join(PROBES)}.")),
            },
        }

    @classmethod
    def files_read(cls, inputs: dict[str, Any]) -> list[Path | None]:
        return [listings.prompt_lists().get(inputs.get("prompts", NO_LIST))]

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
        aliases: str = "",
        probes: str = USUAL_PROBES,
        **wires: Any,
    ) -> dict[str, Any]:
        from ..cce_engine.api.audit import run_audit
        from ..cce_engine.api.domains import domain_of
        from ..cce_engine.api.judges import prepare_judging
        from ..cce_engine.api.probes import choose_probes
        from ..cce_engine.auditing.plan import Plan
        from ..cce_engine.auditing.report import OUTPUTS
        from ..cce_engine.auditing.setup import Setup
        from ..cce_engine.backbones.loader import checked_resolution
        from ..cce_engine.core.concepts import Concept
        from ..cce_engine.files.pictures import from_pil, save_png
        from ..cce_engine.files.prompt_lists import read_prompt_list
        from .host.audits import audit_folder, erasure_on, face_models, wired_models
        from .host.images import examples_from, to_host
        from .host.panels import audit_panel
        from .host.wires import host_device, host_loader

        if judge not in JUDGES:  # anything else would let a workflow name a repository to download
            raise CCEError(f"Unknown judge {judge!r}.")
        plan = Plan(
            Concept(plain(concept), kind),
            prompts=None if prompts == NO_LIST else read_prompt_list(find(listings.prompt_lists(), prompts)),
            retain=[name.strip() for name in plain(retain).split(";") if name.strip()],
            aliases=plain(aliases).splitlines(),
            probes=choose_probes(probes),
            floor=round(floor, 6),
            protocol=protocol,
            judge=judge,
            face_weights=face_models(),
            count=count or None,
            budget=round(budget, 6),
            seed=seed,
        )
        progress = host_progress(previews=False)  # the last one would stay on the node, beside the grid
        loader, models = host_loader(dtype, resolution, progress), wired_models(**wires)
        side, domain = checked_resolution(models.tested, resolution or None), domain_of(models.tested)
        plan = replace(
            plan,
            examples=None if images is None else examples_from(images, captions, side),
            negatives=None if negatives is None else examples_from(negatives, (), side),
        )
        judging = prepare_judging(plan, domain, host_device(), models.base is not None, progress)
        setup, erasure = (
            Setup.of(*models.load(loader), plan, domain),
            erasure_on(wires["model"], wires.get("base_model")),
        )
        report = run_audit(setup, audit_folder(plan.concept.name, setup.identity), progress, erasure, judging=judging)
        grid, page = report.grid(), report.folder / "report.html"
        save_png(grid, report.folder / "grid.png", overwrite=True)
        summary = f"{report.summary()}\nThe report is in output/cce/{report.folder.name}."
        outputs = report.verdict, to_host(from_pil(grid)[None]), str(page), report.facts["prompt"] or ""
        saved = [report.folder / name for name in OUTPUTS]
        return shown(summary, *outputs, saved=saved, **audit_panel(report, setup.tested))
