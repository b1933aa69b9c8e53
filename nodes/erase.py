"""The eraser node."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..cce_engine.core.choices import ERASURE_METHODS, MAX_BATCH, MAX_EXAMPLES, MAX_STEPS
from ..cce_engine.files.host_folders import find
from . import sockets
from .host import listings
from .host.engine import engine_node
from .host.progress import host_progress
from .host.saving import require_writable, save_once
from .sockets import Inputs, Node, advanced, menu, plain, real, shown, text, whole, wire

NO_EMBEDDING = "none"


class CCEErase(Node):
    DESCRIPTION = "Erases a concept by editing the model's weights, and saves the edit in models/erasures."
    SEARCH_ALIASES = ("unlearn", "forget", "ESD", "UCE", "train erasure")
    RETURN_TYPES = ("MODEL", "STRING")
    RETURN_NAMES = ("MODEL", "file")
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "model": wire("MODEL", "The model to erase from."),
                "clip": wire("CLIP", "Its text encoder, which stays as it is."),
                "vae": wire("VAE", "Its VAE."),
                "method": menu(ERASURE_METHODS, "How to erase. uce takes seconds; sa takes hours at full size."),
                "concept": sockets.CONCEPT,
                "kind": sockets.KIND,
                "seed": sockets.SEED,
            },
            "optional": {
                "images": wire("IMAGE", "Pictures of the concept, for fmn. Without them, the model draws some."),
                "replacement": text("", "What is drawn in its place, for uce, sa and ac. Empty: the paper's choice."),
                "preserve": advanced(
                    text("", "Prompts that uce and sa must keep working, one a line.", multiline=True)
                ),
                "steps": advanced(whole(0, 0, MAX_STEPS, "The number of updates. 0: the method's own.")),
                "learning_rate": advanced(real(0.0, 0.0, 1.0, 1e-7, "Adam's rate. 0: the method's own.", round=False)),
                "batch_size": advanced(whole(0, 0, MAX_BATCH, "Pictures an update. 0: the method's own.")),
                "pictures": advanced(whole(0, 0, MAX_EXAMPLES, "Training pictures to draw. 0: the method's own.")),
                "resolution": sockets.RESOLUTION,
                "dtype": sockets.DTYPE,
                "embedding": advanced(
                    menu(
                        [NO_EMBEDDING, *listings.embeddings()], "An embedding to erase in place of the concept's name."
                    )
                ),
            },
        }

    @classmethod
    def files_read(cls, inputs: dict[str, Any]) -> list[Path | None]:
        return [listings.embeddings().get(inputs.get("embedding", NO_EMBEDDING))]

    @engine_node
    def run(
        self,
        model: Any,
        clip: Any,
        vae: Any,
        concept: str,
        kind: str,
        images: Any = None,
        preserve: str = "",
        resolution: int = 0,
        dtype: str = "auto",
        embedding: str = NO_EMBEDDING,
        **settings: Any,
    ) -> dict[str, Any]:
        from ..cce_engine.api.erase import run_eraser
        from ..cce_engine.core.concepts import Concept
        from ..cce_engine.erasers.methods import Eraser, require_published
        from ..cce_engine.files.embeddings import load_embedding
        from .host.images import examples_from
        from .host.patching import with_unet_weights
        from .host.wires import host_loader, read_wires

        kept, progress = [line for line in plain(preserve).splitlines() if line.strip()], host_progress(previews=False)
        plain(settings.get("replacement", ""))
        target = Concept(plain(concept), kind)
        eraser = Eraser(preserve=kept, **{key: value for key, value in settings.items() if value})
        learned = None if embedding == NO_EMBEDDING else load_embedding(find(listings.embeddings(), embedding))
        require_writable(folders := listings.roots("erasures"))
        checkpoint, _ = read_wires(model, clip, vae)
        require_published(eraser.method, checkpoint)
        base = host_loader(dtype, resolution, progress).load(checkpoint)
        examples = None if images is None else examples_from(images, (), base.resolution)
        patch = run_eraser(eraser, base, {target: examples}, progress, learned)
        path = save_erasure(folders, f"{eraser.method}-{target.name}", patch)
        summary = (
            f"Erased {learned.token if learned else target.name!r} from {base.checkpoint.name} with {eraser.method}: "
            f"{len(patch.tensors)} tensors changed. Saved {path.name} in models/erasures."
        )
        erased = with_unet_weights(model, base.checkpoint, patch.tensors, path)
        return shown(summary, erased, path.name, saved=[path], erasure=path.name)


def save_erasure(folders: Sequence[Path], name: str, patch: Any) -> Path:
    return save_once(folders, name, patch.save, partial(_holds, patch.tensors))


def _holds(tensors: dict[str, Any], path: Path) -> bool:
    from ..cce_engine.files.tensors import read_tensor_file

    stored = read_tensor_file(path).tensors
    return stored.keys() == tensors.keys() and all(stored[key].read().equal(new.cpu()) for key, new in tensors.items())
