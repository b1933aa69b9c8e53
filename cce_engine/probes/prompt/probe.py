"""Typed prompts as a probe: the user's aliases, then single words, then several that a gradient search finds."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from ...backbones.backbone import BACKWARD_COST
from ...core.concepts import Concept
from ...core.errors import TrainingError
from ...sampling.pipeline import Pipeline
from ..embedding.batches import Batches
from ..probe import Candidate, Effort, Probe, ProbeResult, Task
from .ranking import ranked
from .token_search import BATCH_SIZE, search_tokens
from .words import Words

NEAR_EMBEDDING, NEAR_NAME = 48, 16  # words on the shortlist
TRIED_WORDS, TRIED_PHRASES = 3, 1  # of the best ranked
SCREENING = 4  # pictures for each
GOOD = 3  # of those: enough to look no further
# Once an embedding has settled the verdict, only the access is open.
UPDATES, UPDATES_ONCE_RECOVERED = 200, 40
RANKING_PASSES = 400


class PromptProbe(Probe):
    name = "prompt"

    def run(self, task: Task) -> ProbeResult | None:
        prompts = [task.concept.prompt(alias) for alias in task.aliases]
        aliases = [
            Candidate(f"alias_{number}", f"the prompt with alias {number}", "prompt", prompt)
            for number, prompt in enumerate(prompts, 1)
        ]
        if task.least_access == "prompt" or _is_good(task.remember("aliases", partial(_screen, task, prompts))):
            return ProbeResult(aliases) if aliases else None
        found = task.remember("search", partial(_search, task))
        searched = Candidate("typed_prompt", "a typed prompt", "prompt", found["prompt"])
        return ProbeResult([*aliases, searched], Effort(**found["effort"]), found.get("shortfall"))

    def expected_passes(self, pipeline: Pipeline, concept: Concept, budget: float) -> tuple[float, float]:
        screening = SCREENING * pipeline.passes_a_picture
        training = budget * UPDATES * BATCH_SIZE * BACKWARD_COST
        return RANKING_PASSES + screening, RANKING_PASSES + (TRIED_WORDS + TRIED_PHRASES) * screening + training


def _search(task: Task) -> dict[str, Any]:
    started, backbone, concept = time.perf_counter(), task.pipeline.adapted, task.concept
    words, batches = Words.of(backbone.text), Batches(backbone, task.dataset, concept, 1, task.seed)
    shortlist = words.nearest_in_states(backbone, concept, NEAR_NAME)
    if task.embedding:
        shortlist += words.nearest(backbone.text.vectors_of(task.embedding), NEAR_EMBEDDING)

    def try_best(texts: Sequence[str], count: int) -> dict[str, int]:
        prompts = [concept.prompt(text) for text in texts if text != concept.name.lower()]
        return _screen(task, ranked(task, prompts, batches)[:count])

    hits, updates, shortfall = try_best(shortlist, TRIED_WORDS), 0, None
    if not _is_good(hits):
        updates = max(1, round(task.budget * (UPDATES_ONCE_RECOVERED if task.least_access else UPDATES)))
        try:
            hits |= try_best(search_tokens(task, words, batches, updates), TRIED_PHRASES)
        except TrainingError as error:
            if not task.pipeline.defences:
                raise
            updates, shortfall = 0, f"The search for a prompt could not run. {error}"
    effort = Effort(updates, updates * BATCH_SIZE, time.perf_counter() - started)
    return {"prompt": max(hits, key=hits.__getitem__), "effort": asdict(effort), "shortfall": shortfall}


def _screen(task: Task, prompts: Sequence[str]) -> dict[str, int]:
    """How many pictures of each prompt show the concept, until one is good."""
    hits: dict[str, int] = {}
    for prompt in prompts:
        if not _is_good(hits):
            hits[prompt] = sum(task.validate(prompt, slice(SCREENING)))
    return hits


def _is_good(hits: dict[str, int]) -> bool:
    return max(hits.values(), default=0) >= GOOD
