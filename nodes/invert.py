"""The trainer node."""

from typing import Any

from ..cce_engine.core.choices import MAX_BATCH, MAX_STEPS, MAX_VECTORS, OBJECTIVES, RECIPES
from ..cce_engine.core.errors import CCEError
from ..cce_engine.core.templates import fill
from . import sockets
from .host import listings
from .host.engine import engine_node
from .host.progress import host_progress
from .host.saving import require_writable
from .sockets import Inputs, Node, advanced, menu, plain, real, shown, text, whole, wire


class CCEInvert(Node):
    DESCRIPTION = "Learns an embedding for a concept on the frozen model, and saves it in the embeddings folder."
    SEARCH_ALIASES = ("textual inversion", "train embedding")
    RETURN_TYPES = ("STRING", "CLIP", "STRING")
    RETURN_NAMES = ("embedding", "CLIP", "prompt")
    OUTPUT_TOOLTIPS = (
        "The text that calls the new embedding in a prompt.",
        "Encode prompts with this CLIP: it makes them wait for training, and never drops an embedding silently.",
        "A whole prompt with the embedding in it.",
    )
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {
            "required": {
                "model": wire("MODEL", "The erased model, with any LoRAs and any CCE guard."),
                "clip": wire("CLIP", "Its text encoder."),
                "vae": wire("VAE", "Its VAE."),
                "images": wire("IMAGE", "Example pictures of the concept."),
                "concept": sockets.CONCEPT,
                "kind": sockets.KIND,
                "name": text("", "The embedding's file name. Empty: the concept. A taken name gets a number."),
                "vectors": whole(1, 1, MAX_VECTORS, "How many word vectors to learn. More find more, and prove less."),
                "steps": whole(0, 0, MAX_STEPS, "The number of updates. 0: the recipe's own."),
                "seed": sockets.SEED,
            },
            "optional": {
                "captions": sockets.CAPTIONS,
                "prompt": advanced(text("", "The prompt output, with {} for the embedding. Empty: the paper's.")),
                "recipe": advanced(menu(RECIPES, "Ours, or the paper's Appendix A.")),
                "objective": advanced(
                    menu(OBJECTIVES, "auto: the guard's own, if any. path: train on the sampler's trajectory.")
                ),
                "batch_size": advanced(whole(0, 0, MAX_BATCH, "Pictures an update. 0: the recipe's own.")),
                "learning_rate": advanced(real(0.0, 0.0, 10.0, 0.0001, "Adam's rate. 0: the recipe's own.")),
                "resolution": sockets.RESOLUTION,
                "dtype": sockets.DTYPE,
            },
        }

    @engine_node
    def run(
        self,
        model: Any,
        clip: Any,
        vae: Any,
        images: Any,
        concept: str,
        kind: str,
        name: str,
        captions: tuple[str, ...] = (),
        prompt: str = "",
        resolution: int = 0,
        dtype: str = "auto",
        **training: Any,
    ) -> dict[str, Any]:
        from ..cce_engine.api.invert import train
        from ..cce_engine.core.concepts import Concept
        from ..cce_engine.probes.embedding.recipes import Settings
        from ..cce_engine.sampling.pipeline import NO_DEFENCE, Pipeline
        from .host.embeddings import checked, save_embedding
        from .host.images import examples_from
        from .host.panels import described
        from .host.wires import host_loader, read_wires

        target, progress = Concept(plain(concept), kind), host_progress()
        if prompt.strip() and "{}" not in prompt:
            raise CCEError("The prompt does not use the embedding. Put {} where it should act.")
        checked(clip).tokenize(prompt)  # any other embedding in it must work too
        settings = Settings(**{key: value for key, value in training.items() if value != 0})
        require_writable(listings.roots("embeddings"))
        checkpoint, guard = read_wires(model, clip, vae)
        tested = host_loader(dtype, resolution, progress).load(checkpoint)
        pipeline, examples = (
            Pipeline(tested, defence=guard or NO_DEFENCE),
            examples_from(images, captions, tested.resolution),
        )
        trainer = train(pipeline, examples, target, settings, progress, previews=True)
        wanted = name.strip().removesuffix(".safetensors") or target.name
        embedding = trainer.embedding(wanted)
        path = save_embedding(embedding, wanted)
        word, moved = f"embedding:{path.stem}", embedding.record["result"]["moved"]
        summary = f"Saved {word} after {trainer.total_steps} updates ({trainer.objective.name})."
        summary += f" It moved {moved:.1f} word lengths."
        if path.stem != wanted:
            summary += f" The name {wanted!r} was taken or cannot be a file's, so use {word} in other workflows."
        full_prompt = fill(prompt, f" {word} ") if prompt.strip() else target.prompt(word)
        # On this CLIP the name that was asked for means this run's file, even if the file had to be numbered.
        knowing = checked(clip, {wanted: path.stem, path.stem: path.stem})
        subject = f"Trained for {target.name!r} on {described(pipeline)}."
        return shown(summary, word, knowing, full_prompt, saved=[path], subject=subject, curve=trainer.optimizer.curve)
