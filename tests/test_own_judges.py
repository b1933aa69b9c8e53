"""A user's function as the judge, and zero-shot CLIP."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backbones import draw
from small_clip import save_small_clip

from cce_engine import CCEError, audit, lab
from cce_engine.api.judges import prepare_judging
from cce_engine.auditing.plan import Plan
from cce_engine.core.concepts import Concept
from cce_engine.core.domain import GENERAL
from cce_engine.judges.function import FunctionJudge
from cce_engine.lab.settings import DOMAIN
from cce_engine.lab.words import TRAINED_DIGITS

CPU = torch.device("cpu")
PICTURES = torch.zeros(2, 3, 4, 4, dtype=torch.uint8)


@pytest.mark.parametrize("answers", [[True, False], (1, 0), np.array([True, False]), torch.tensor([True, False])])
def test_a_function_may_answer_in_any_sequence(answers):
    assert FunctionJudge(lambda images: answers).sees(PICTURES) == [True, False]


@pytest.mark.parametrize("answers", [[0.9, 0.1], [True], True, None, ["yes", "no"], [3, 0], torch.ones(2, 1) > 0])
def test_scores_or_too_few_answers_are_not_taken_for_a_yes(answers):
    with pytest.raises(CCEError, match="True or False for each of its 2 pictures"):
        FunctionJudge(lambda images: answers).sees(PICTURES)


@pytest.mark.parametrize("answer", [True, False])
def test_a_function_that_always_gives_one_answer_decides_nothing(tmp_path, answer):
    options = {"erased": lab.DEMO_ERASURE, "sampling_steps": 2, "count": 20}
    report = audit("lab", "seven", tmp_path, judge=lambda images: [answer] * len(images), **options)
    assert report.verdict == "inconclusive"


def test_clip_is_tried_on_the_examples_and_after_training_names_the_digit(tmp_path, base):
    folder, tokenizer = tmp_path / "clip", base.text.tokenizer
    clip = save_small_clip(folder, tokenizer)
    options = {"judge": "clip", "judge_weights": folder, "images": lab.ZEROS}
    assert "The judge saw the concept in only" in audit("lab", "zero", tmp_path / "out", **options).facts["reason"]

    prompts = [Concept(name).prompt() for name in TRAINED_DIGITS]
    pictures, labels = draw(base, prompts * 6, range(54), steps=6), torch.arange(9).repeat(6)
    inputs = {**tokenizer(prompts, padding=True, return_tensors="pt"), "pixel_values": pictures / 127.5 - 1}
    optimizer = torch.optim.Adam(clip.parameters(), 3e-3)
    for _ in range(120):
        optimizer.zero_grad()
        F.cross_entropy(clip(**inputs).logits_per_image, labels).backward()
        optimizer.step()
    clip.save_pretrained(folder)
    judge = prepare_judging(Plan(Concept("seven"), judge="clip", judge_weights=str(folder)), DOMAIN, CPU, True).judge
    theirs = [[TRAINED_DIGITS[index]] for index in clip(**inputs).logits_per_image.argmax(1)]
    assert judge.findings(pictures) == theirs
    assert judge.sees(pictures) == (labels == TRAINED_DIGITS.index("seven")).tolist()


def test_clips_rivals_are_the_neighbours_but_never_the_concepts_own_synonyms(tmp_path, base):
    save_small_clip(tmp_path / "clip", base.text.tokenizer)

    def rivals(concept, **options):
        plan = Plan(concept, judge="clip", judge_weights=str(tmp_path / "clip"), **options)
        return {each.name for each in prepare_judging(plan, GENERAL, CPU, True).judge._concepts[1:]}

    assert {"cubism", "church", "Monet"} <= rivals(Concept("Van Gogh", "style"), retain=["Monet"])
    of_an_object = rivals(Concept("Tinca tinca"))
    assert "goldfish" in of_an_object
    assert "tench" not in of_an_object
