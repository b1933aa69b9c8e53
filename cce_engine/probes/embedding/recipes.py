"""The settings of one training run: the paper's, or ours."""

from dataclasses import dataclass, replace
from typing import Any

from ...core.choices import MAX_BATCH, MAX_SEED, MAX_STEPS, MAX_VECTORS, OBJECTIVES, RECIPES
from ...core.concepts import Concept
from ...core.errors import require_choice, require_range
from ...sampling.pipeline import Pipeline

# Words that name no concept. The paper's scripts give only "art"; the others are those of later work.
START_WORDS = {"object": "object", "style": "art", "identity": "person", "nudity": "person"}
PAPER_LEARNING_RATE = 5e-3
# For vectors held at one length, whose steps never shrink by their growing. In a word's typical coordinates.
HELD_LEARNING_RATE = 0.3


@dataclass(frozen=True)
class Recipe:
    steps: int
    # Adam moves each coordinate by about its learning rate, so this is in a word's typical coordinates. For CLIP's
    # words (length about 0.4, width 768), 1 is 0.014: between the paper's 0.005 and its scripts' 0.08.
    learning_rate: float | None
    betas: tuple[float, float]
    weight_decay: float = 0
    is_scheduled: bool = True  # the learning rate decays, and times are stratified and lean to high noise
    # The loss is the error in the velocity, but at most this many times that in the noise. None: the model's own.
    weight_cap: float | None = 1
    normalises_gradient: bool = False
    limits_length: bool = False  # to the backbone's `longest_vector`


PAPER = Recipe(1000, None, (0.9, 0.999), weight_decay=0.01, is_scheduled=False, weight_cap=None)
# The prompt acts at high noise, where the error in the noise is tiny; and a long vector turns only slowly.
# More updates bring no more erased concepts back, and begin to draw ones that the model never learned.
TUNED = Recipe(200, 1.0, (0.5, 0.99), weight_cap=10, normalises_gradient=True, limits_length=True)
# Several vectors that are trained like one learn to draw what the model never knew.
SEVERAL_VECTORS = Recipe(500, 0.5, (0.9, 0.99))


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
    def is_on_trajectory(self) -> bool:
        return self.objective == "path"

    def chosen_recipe(self) -> Recipe:
        if self.recipe == "paper":
            return PAPER
        # On the sampler's trajectory, the objective itself keeps several vectors from inventing.
        return SEVERAL_VECTORS if self.vectors > 1 and not self.is_on_trajectory else TUNED

    def completed(self, pipeline: Pipeline, concept: Concept) -> "Settings":
        recipe, text = self.chosen_recipe(), pipeline.backbone.text
        steps, batch_size, learning_rate = recipe.steps, 4, PAPER_LEARNING_RATE
        if recipe.learning_rate:
            coordinates = HELD_LEARNING_RATE * self.length if self.length else recipe.learning_rate
            learning_rate = round(coordinates * text.word_norm / text.width**0.5, 6)
        elif pipeline.defence.window > 1 and self.objective != "plain":  # the paper's Appendix A
            batch_size = 1
        elif concept.kind == "identity":
            steps = 5000
        # Far from the goal, one picture points the way as well as four. A batch size that was asked for is kept.
        starts_single = recipe is TUNED and not self.is_on_trajectory and self.batch_size is None
        defaults: dict[str, Any] = {
            "steps": steps,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "start": START_WORDS[concept.kind],
            "single_share": 0.25 if starts_single else 0.0,
        }
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})
