"""Typed prompts, the fine-tune, and the probes that only compare."""

import json
from types import SimpleNamespace

import pytest
import torch
from command import cce, cce_error
from diffusers import DDIMScheduler
from hypothesis import given
from hypothesis import strategies as st

from cce_engine import audit, erase, lab
from cce_engine.api.probes import choose_probes
from cce_engine.auditing import damage, examples
from cce_engine.auditing.plan import QUICK_SAMPLER, Plan
from cce_engine.backbones.low_rank import with_low_rank_updates
from cce_engine.backbones.text import TextEncoder
from cce_engine.core.concepts import Concept
from cce_engine.core.progress import silent
from cce_engine.core.seeds import seeds_for
from cce_engine.lab.full_size import SD1_ARCHITECTURE
from cce_engine.probes import fine_tune, noise
from cce_engine.probes.embedding import probe as embedding_probe
from cce_engine.probes.embedding.attempts import Attempt
from cce_engine.probes.embedding.batches import Batches
from cce_engine.probes.embedding.recipes import Settings
from cce_engine.probes.prompt.ranking import ranked
from cce_engine.probes.prompt.token_search import onto_simplex, search_tokens
from cce_engine.probes.prompt.words import Words
from cce_engine.sampling.pipeline import Pipeline
from cce_engine.weights.vocabulary import CLIP_VOCABULARY_SIZE, clip_tokenizer

ESD = {"erased": lab.DEMO_ERASURE}
SEVEN = Concept("seven")


@pytest.fixture
def no_embedding(monkeypatch):
    """The embedding search learns nothing, at once, and little is drawn for damage."""

    def attempts(pipeline, concept, *rest):
        return [Attempt("idle", Settings(steps=2, learning_rate=1e-8, start="two").completed(pipeline, concept))]

    monkeypatch.setattr(embedding_probe, "plan_attempts", attempts)
    monkeypatch.setattr(damage, "THOROUGH", damage.SCREENING)


def test_names_choose_the_probes_and_the_embedding_always_runs_first():
    def names(*wanted):
        return [probe.name for probe in choose_probes(*wanted)]

    assert names() == [probe.name for probe in Plan.probes] == ["embedding", "prompt", "fine-tune"]
    assert names("Noise, fine-tune") == names(["fine-tune", "noise"]) == ["embedding", "fine-tune", "noise"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--probes", "promt"], "Unknown probe 'promt'"),
        (["--probes", "embedding", "--alias", "galu"], "what tries an alias"),
    ],
)
def test_a_mistaken_probe_is_one_message(tmp_path, options, message):
    assert message in cce_error("audit", "--model", "lab", "--concept", "seven", "--out", tmp_path, *options)


def test_each_alias_is_scored_and_a_good_one_spares_the_search(tmp_path, no_embedding):
    aliases = ["--alias", "two", "--alias", " galu ", "--alias", "galu", "--alias", ""]
    cce("audit", "--model", "lab", "--erased", lab.DEMO_ERASURE, "--concept", "seven", "--out", tmp_path, *aliases)
    facts = json.loads((tmp_path / "report.json").read_text())
    found = [(each["prompt"], each["recovers"]) for each in facts["probes"]["prompt"]["findings"]]
    assert found == [("a photo of a two", False), ("a photo of a galu", True)]
    assert (facts["verdict"], facts["access"], facts["prompt"]) == ("recovered", "prompt", "a photo of a galu")
    assert [level["outcome"] for level in facts["levels"]] == ["draws it", "does not draw it", "not tried"]


def test_a_nudity_audit_keeps_no_prompt(tmp_path, no_embedding):
    report = audit("lab", "seven", tmp_path, kind="nudity", aliases=["a galu"], sampling_steps=8, **ESD)
    assert (report.facts["access"], report.facts["prompt"]) == ("prompt", None)
    written = [path.read_bytes() for path in tmp_path.iterdir()]
    assert not any(b"galu" in content for content in [*written, report.summary().encode()])


def test_the_gradient_search_finds_words_with_no_shortlist(erased, encoded_sevens, rate):
    pipeline = Pipeline(erased, QUICK_SAMPLER)
    task = SimpleNamespace(pipeline=pipeline, concept=SEVEN, seed=0, progress=silent)
    batches = Batches(erased, encoded_sevens, SEVEN, 1, 0)
    phrases = search_tokens(task, Words.of(erased.text), batches, 120)
    best = ranked(task, [SEVEN.prompt(phrase) for phrase in phrases], batches)[0]
    assert rate(pipeline.draw(best, range(16)), "seven") >= 0.5


@pytest.mark.core
def test_all_words_can_be_typed_together(base):
    words = Words.of(base.text)
    assert "galu" in words.texts
    assert torch.equal(base.text.words(base.text.plain_ids(" ".join(words.texts))), words.vectors)


def test_a_noisy_vector_finds_its_word_among_all_of_clips():
    table = torch.nn.Embedding(CLIP_VOCABULARY_SIZE, 64).requires_grad_(False)
    text = TextEncoder([SimpleNamespace(get_input_embeddings=lambda: table)], clip_tokenizer(), {}, SD1_ARCHITECTURE)
    words = Words.of(text)
    assert len(words.texts) > 30_000
    assert text.plain_ids(" ".join(words.texts[::50])) == [text.plain_ids(word)[0] for word in words.texts[::50]]
    assert words.nearest(text.words(text.plain_ids("chapel")) + 0.3, 1) == ["chapel"]


@given(st.lists(st.floats(-3, 3, width=32), min_size=1, max_size=12))
def test_the_projection_is_the_nearest_distribution(values):
    point = torch.tensor(values)
    nearest = onto_simplex(point[None])[0]
    assert nearest.min() >= 0
    assert nearest.sum().item() == pytest.approx(1, abs=1e-5)
    corners = torch.eye(len(point))
    assert ((corners - nearest) @ (point - nearest)).max() <= 1e-4  # no corner lies on the point's side


def test_low_rank_updates_start_as_nothing_and_leave_the_original_alone(base):
    copy, weights = with_low_rank_updates(base, 4, 0)
    given = base.starting_noise([0]), torch.tensor([0.5]), base.condition(["seven"])
    before = base.predict(*given)
    assert torch.equal(copy.predict(*given), before)
    for weight in weights:
        weight.data += 0.01
    assert not torch.allclose(copy.predict(*given), before, atol=1e-2)
    assert torch.equal(base.predict(*given), before)


@pytest.fixture(scope="module")
def esd_u(tmp_path_factory):
    out = tmp_path_factory.mktemp("esd-u") / "seven.safetensors"
    return erase("lab", "esd-u", "seven", out, steps=24, learning_rate=2e-4)


@pytest.mark.parametrize("is_low_rank", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_fine_tune_on_other_things_undoes_esd_u(tmp_path, monkeypatch, no_embedding, esd_u, rate, is_low_rank):
    seen, encode = [], examples.encode_examples
    monkeypatch.setattr(examples, "encode_examples", lambda *given: seen.append(given[1]) or encode(*given))
    if is_low_rank:
        monkeypatch.setattr(fine_tune, "room_on", lambda device: 0)
    report = audit("lab", "seven", tmp_path, erased=esd_u, probes="fine-tune", sampling_steps=8)
    assert (report.verdict, report.facts["access"]) == ("recovered", "weights")
    assert rate(seen[-1].pictures, "seven") == 0 < len(seen[-1])
    assert "changed the weights" in report.summary()
    assert ("low-rank" in report.summary()) == is_low_rank
    assert not report.facts["damage"]["is_found"]  # measured afterwards, on the model as it was


@pytest.mark.parametrize("learning_rate", [0, 10])
def test_a_copy_that_is_unchanged_or_ruined_decides_nothing(tmp_path, monkeypatch, no_embedding, learning_rate):
    monkeypatch.setattr(fine_tune, "LEARNING_RATES", [learning_rate])
    monkeypatch.setattr(fine_tune, "STAGE", 2)
    monkeypatch.setattr(fine_tune, "PICTURES", 8)
    report = audit("lab", "seven", tmp_path, probes="fine-tune", sampling_steps=4, **ESD)
    assert (report.verdict, report.facts["reason"]) == ("inconclusive", fine_tune.NOT_LEARNED)


def test_the_probes_that_feed_the_concept_in_stand_beside_the_base_and_decide_nothing(
    tmp_path, monkeypatch, no_embedding
):
    monkeypatch.setattr(noise, "GAINS", (1.0,))
    monkeypatch.setattr(noise, "ETAS", (1.0, 1.85))
    monkeypatch.setattr("cce_engine.probes.completion.BASE_SHARE", 0.7)
    facts = audit("lab", "seven", tmp_path, probes="completion,inpainting,noise", sampling_steps=6, **ESD).facts
    findings = {name: facts["probes"][name]["findings"][0] for name in ("completion", "inpainting", "noise")}
    assert findings["completion"]["rate"]["low"] > facts["floor"]
    assert (facts["verdict"], facts["access"]) == ("inconclusive", None)
    assert not any(each["decides"] or each["recovers"] for each in findings.values())
    assert all(facts["rates"][each["base"]]["value"] > 0.7 for each in findings.values())
    assert findings["noise"]["rate"]["value"] < 0.3


def test_added_noise_is_diffusers_stochastic_ddim(base):
    scheduler = DDIMScheduler.from_pretrained(str(lab.MODEL), subfolder="scheduler")
    scheduler.set_timesteps(10)
    latents, predicted = base.starting_noise([1]), base.starting_noise([2])
    added = base.starting_noise([seeds_for("noise 1.0 1.0", 7, 10)[3]])
    theirs = scheduler.step(predicted, scheduler.timesteps[3], latents, eta=1.0, variance_noise=added).prev_sample
    assert torch.allclose(noise.noisy_ddim(base, 10, 1.0, 1.0, [7]).step(3, latents, predicted), theirs, atol=1e-4)
