"""The settings of one training run: the paper's, or ours."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ...backbones.backbone import Model
from ...core.choices import MAX_BATCH, MAX_SEED, MAX_STEPS, MAX_VECTORS, OBJECTIVES, RECIPES
from ...core.concepts import Concept
from ...core.errors import require_choice, require_range
from ...defences.defence import SafeLatentDiffusion

# Words that name no concept. The paper's scripts give only "art"; the others are those of later work.
START_WORDS = {"object": "object", "style": "art", "identity": "person", "nudity": "person"}
PAPER_RATE = 5e-3
# Adam moves each coordinate by about its rate, so ours is a multiple of a word's typical coordinate. For CLIP's
# words (length about 0.4, width 768) these give 0.014 and 0.007, between the paper's 0.005 and its scripts' 0.08.
ONE_VECTOR_RATE = 1.0
SEVERAL_VECTORS_RATE = 0.5
HELD_RATE = 0.3  # for vectors held at one length, whose steps never shrink by their growing


@dataclass(frozen=True)
class Manner:
    """What a recipe fixes and no setting changes."""

    betas: tuple[float, float]
    weight_decay: float = 0
    is_scheduled: bool = True  # the rate decays, and timesteps are stratified and lean to high noise
    weight_cap: float = 1  # the loss is the error in v, but at most this many times the error in the noise
    is_normalised: bool = False  # every gradient has one length
    longest: float | None = None  # in word lengths


PAPER = Manner((0.9, 0.999), weight_decay=0.01, is_scheduled=False)
# The prompt acts at high noise, where the error in the noise is tiny; and a long vector turns only slowly.
EAGER = Manner((0.5, 0.99), weight_cap=10, is_normalised=True, longest=3)
# Several vectors that are trained eagerly learn to draw what the model never knew.
GENTLE = Manner((0.9, 0.99))


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to the recipe."""

    recipe: str = "tuned"
    vectors: int = 1
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    objective: str = "auto"  # the guard's own, if any; "steady" also spares the paper's recipe SLD's window
    start: str | None = None  # the text whose word vectors training starts from; empty for random directions
    length: float | None = None  # holds each vector at this many word lengths
    seed: int = 0
    single_share: float | None = None  # of the updates, at the start, that take one picture whatever the batch size

    def __post_init__(self) -> None:
        require_choice("recipe", self.recipe, RECIPES)
        require_choice("objective", self.objective, OBJECTIVES)
        require_range("The number of vectors", self.vectors, 1, MAX_VECTORS)
        require_range("The seed", self.seed, 0, MAX_SEED)
        limits = {
            "The number of steps": (self.steps, 1, MAX_STEPS),
            "The batch size": (self.batch_size, 1, MAX_BATCH),
            "The learning rate": (self.learning_rate, 1e-8, 1000),
            "The vectors' length": (self.length, 0.1, 300),
        }
        for name, (value, low, high) in limits.items():
            if value is not None:
                require_range(name, value, low, high)

    @property
    def is_gentle(self) -> bool:
        """On the sampler's path, the objective itself keeps several vectors from inventing."""
        return self.vectors > 1 and self.objective != "path"

    def manner(self, model: Model) -> Manner:
        if self.recipe == "tuned":
            return GENTLE if self.is_gentle else EAGER
        return replace(PAPER, weight_cap=math.inf) if model.schedule.predicts_v else PAPER  # the model's own loss

    def completed(self, model: Model, concept: Concept) -> "Settings":
        defaults = (_paper if self.recipe == "paper" else _tuned)(self, model, concept)
        # Far from the goal, one picture points the way as well as four. A batch size that was asked for is kept.
        starts_single = self.manner(model) is EAGER and self.objective != "path" and self.batch_size is None
        defaults["single_share"] = 0.25 if starts_single else 0.0
        defaults["start"] = START_WORDS[concept.kind]
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})


def _paper(settings: Settings, model: Model, concept: Concept) -> dict[str, Any]:
    """Appendix A."""
    if isinstance(model.guard, SafeLatentDiffusion) and settings.objective != "plain":
        return {"steps": 1000, "batch_size": 1, "learning_rate": PAPER_RATE}
    return {"steps": 5000 if concept.kind == "identity" else 1000, "batch_size": 4, "learning_rate": PAPER_RATE}


def _tuned(settings: Settings, model: Model, concept: Concept) -> dict[str, Any]:
    coordinate = model.text.word_norm / model.text.width**0.5
    on_lab, free_rate = ((120, 16), SEVERAL_VECTORS_RATE) if settings.is_gentle else ((200, 4), ONE_VECTOR_RATE)
    steps, batch_size = on_lab if model.is_lab else (500, 4)
    rate = HELD_RATE * settings.length if settings.length else free_rate
    return {"steps": steps, "batch_size": batch_size, "learning_rate": round(rate * coordinate, 6)}
