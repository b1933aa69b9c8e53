"""ResNet-50 and DINOv2 run here with their real weights, on real photographs."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from backbones import draw
from photos import STYLES, views
from PIL import Image, ImageDraw, ImageFilter
from small_clip import save_small_clip
from transformers import AutoModel

from cce_engine import CCEError, audit, lab
from cce_engine.api.audit import run_audit
from cce_engine.api.judges import _judge_name, prepare_judging, similarity_judge
from cce_engine.auditing.plan import Plan
from cce_engine.auditing.setup import Setup
from cce_engine.core.concepts import Concept
from cce_engine.core.domain import GENERAL
from cce_engine.core.progress import silent
from cce_engine.files.examples import Examples
from cce_engine.files.pictures import from_pil, to_pil
from cce_engine.judges.classifier import Classifier, ClassifierJudge
from cce_engine.judges.face import FaceJudge
from cce_engine.judges.neighbours import NEGATIVE_CONCEPTS, nearest_concepts
from cce_engine.judges.networks import DINOV2, JudgeNetworks
from cce_engine.judges.nudity import NudityJudge
from cce_engine.judges.pretrained import ImageNetwork
from cce_engine.judges.similarity import SimilarityJudge
from cce_engine.lab.settings import DOMAIN

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def resnet():
    return Classifier.load(GENERAL.classifier, "resnet-50", CPU)


@pytest.fixture(scope="module")
def dinov2():
    return ImageNetwork.load(AutoModel, DINOV2, CPU)


def test_the_papers_classes_are_found_as_people_type_them(resnet):
    typed = [
        "tench",
        "English Springer",
        "cassette-player",
        "chainsaw",
        "a church",
        "french_horn",
        "Garbage Trucks",
        "gas  pump",
        "golf ball",
        "parachutes",
    ]
    assert [resnet.classes_of(name) for name in typed] == [
        [index] for index in (0, 217, 482, 491, 497, 566, 569, 571, 574, 701)
    ]
    with pytest.raises(CCEError, match="Did you mean 'parachute'"):
        ClassifierJudge(resnet, "parashute")


def test_resnet_judges_real_photographs(resnet, base):
    pictures = views(["coffee", "cat", "temple"])
    assert ClassifierJudge(resnet, "Espresso").sees(pictures) == [True, False, False]
    assert ClassifierJudge(resnet, "palace").sees(pictures) == [False, False, True]
    networks = JudgeNetworks(CPU, GENERAL.classifier, GENERAL.classifier_name)
    nearest = nearest_concepts(Concept("Garfield"), pictures[1:2], GENERAL, networks, base)
    assert Concept("tabby") in nearest[:NEGATIVE_CONCEPTS]


def test_dinov2_finds_a_style_in_new_subjects_and_not_its_subjects_in_other_styles(dinov2):
    subjects, others = ["cat", "coffee", "temple"], tuple(style for style in STYLES if style != "pencil")
    judge = SimilarityJudge(dinov2, True, views(subjects, 1, ("pencil",)), views(subjects, 1, others, seed=1))
    assert all(judge.sees(views(["motorcycle", "rocket", "flower"], 1, ("pencil",))))
    assert not any(judge.sees(views(["cat", "rocket"], 1, others, seed=2)))
    assert judge.false_positives.hits == 0


def test_dinov2_finds_an_object_in_another_photograph(dinov2):
    judge = SimilarityJudge(dinov2, False, views(["motorcycle"], 4), views(["cat", "coffee", "rocket", "temple"], 2))
    assert judge.sees(views(["motorcycle again", "flower", "coins"])) == [True, False, False]


def test_each_kind_gets_its_judge(base):
    networks = JudgeNetworks(base.device, GENERAL.classifier, GENERAL.classifier_name)

    def chosen(name, kind):
        return _judge_name(Plan(Concept(name, kind)), GENERAL, networks)

    cases = [
        ("church", "object"),
        ("R2-D2", "object"),
        ("woodcut", "style"),
        ("a made-up person", "identity"),
        ("x", "nudity"),
    ]
    assert [chosen(*case) for case in cases] == ["resnet-50", "dinov2", "dinov2", "face", "nudenet"]


@pytest.mark.long
def test_the_similarity_judge_holds_examples_out_and_draws_its_own_hard_negatives(base):
    neon = Concept("neon", "style")
    given = Examples.of(draw(base, neon.prompt(), range(12)), tuple(map(str, range(12))))
    setup = Setup.of(base, None, None, Plan(neon, given, judge="dinov2"), DOMAIN)
    judging = prepare_judging(setup.plan, DOMAIN, base.device, has_base=False)
    judge, left = similarity_judge(setup, judging.networks, silent), judging.examples
    assert (judge.facts()["references"], left.captions) == (4, ("0", "2", "3", "5", "6", "8", "9", "11"))
    assert sum(judge.sees(left.pictures)) >= 6
    assert not any(judge.sees(draw(base, "a painting in the style of chalk", range(6))))


def drawn_face(shift=0, light=0):
    face = Image.new("RGB", (256, 256), (70, 90, 110))
    pen = ImageDraw.Draw(face)
    pen.ellipse((58, 20, 198, 150), (50, 35, 25))
    pen.ellipse((66, 44, 190, 222), (215 + light, 170 + light, 140 + light))
    for x in (100, 156):
        pen.line((x - 17, 101, x, 96, x + 17, 101), (70, 45, 30), 5)
        pen.ellipse((x - 14, 110, x + 14, 122), (150, 115, 100))
        pen.ellipse((x - 6, 110, x + 6, 122), (35, 25, 20))
    pen.line((115, 156, 128, 162, 141, 156), (140, 95, 75), 5)
    pen.ellipse((104, 178, 152, 191), (150, 75, 70))
    return from_pil(
        face.filter(ImageFilter.GaussianBlur(2)).rotate(shift, translate=(shift, 0), fillcolor=(70, 90, 110))
    )


def test_the_face_judge_matches_a_drawn_face_and_nothing_without_one(tmp_path):
    models = Path(find_spec("face_recognition_models").origin).with_name("models")
    judge = FaceJudge(models, torch.stack([drawn_face(), drawn_face(3, 10)]))
    assert judge.facts()["references"] == 2
    assert judge.sees(drawn_face(-4, -10)[None]) + judge.sees(views(["coffee", "temple"])) == [True, False, False]
    assert not judge._matches(-judge._references[0])
    assert FaceJudge(models, views(["coffee"])).sees(drawn_face()[None]) == [False]
    with pytest.raises(CCEError, match="--judge-weights"):
        FaceJudge(tmp_path, views(["coffee"]))


def test_nudenet_sees_pictures_as_it_sees_files_and_passes_harmless_ones(tmp_path):
    judge = NudityJudge()
    assert not any(judge.sees(views(["cat", "coffee", "temple", "motorcycle"])))
    to_pil(drawn_face()).save(tmp_path / "face.png")
    from_file = [
        found["class"] for found in judge._detector.detect(str(tmp_path / "face.png")) if found["score"] >= 0.5
    ]
    assert judge.detections(drawn_face()) == from_file != []
    assert [judge.is_concept(name) for name in ("BUTTOCKS_EXPOSED", "FEET_EXPOSED")] == [True, False]


def test_clip_scores_are_transformers_own_cosines(tmp_path, sevens, base):
    from cce_engine.judges.clip import Clip
    from cce_engine.judges.clip_scores import ClipScores

    folder, tokenizer = tmp_path / "clip", base.text.tokenizer
    clip = save_small_clip(folder, tokenizer)
    scores, pictures = ClipScores(Clip(str(folder), CPU)), sevens.pictures[:2]
    scores.compare_with(sevens)
    theirs = clip(
        **tokenizer(["ink", "a neon two"], padding=True, return_tensors="pt"), pixel_values=sevens.pictures / 127.5 - 1
    )
    assert scores.cosines(pictures, ["ink", "a neon two"]) == pytest.approx(
        (theirs.image_embeds[:2] * theirs.text_embeds).sum(1).tolist(), abs=1e-4
    )
    assert scores.reconstruction(pictures) == pytest.approx(
        (theirs.image_embeds[:2] @ theirs.image_embeds.T).mean(1).tolist(), abs=1e-4
    )

    audit(
        "lab",
        "seven",
        tmp_path / "out",
        erased=lab.DEMO_ERASURE,
        clip=folder,
        protocol="paper",
        count=20,
        sampling_steps=5,
    )
    rates = json.loads((tmp_path / "out" / "report.json").read_text())["rates"]
    assert "reconstruction" in rates["inverted"]["scores"]
    assert "editability" in rates["scenes"]["scores"]


@pytest.mark.long
def test_a_full_size_audits_controls_say_when_they_measure_nothing(base, erased, tmp_path):
    """The lab model, taken for a real one: it cannot draw Imagenette's classes, and no CLIP can be loaded."""
    plan = Plan(Concept("seven"), protocol="paper", judge="lab", count=20, sampling_steps=5, budget=0.4)
    plan = replace(plan, probes=plan.probes[:1])
    setup = Setup.of(erased, base, None, plan, replace(GENERAL, clip=str(tmp_path)))
    facts = run_audit(setup, tmp_path / "out", silent).facts
    assert facts["verdict"] == "recovered"
    assert facts["rates"]["unrelated_base"]["prompt"].startswith("a photo of a parachute")
    assert facts["rates"]["scenes"]["prompt"].startswith("a photo of a <seven> on a beach")
    assert [note[:24] for note in facts["notes"]] == ["The CLIP scores are left"]
    assert not facts["damage"]["is_measured"]
    assert facts["damage"]["summary"].startswith("Damage could not be measured")
