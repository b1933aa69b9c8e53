from dataclasses import replace

import pytest
import torch
from backbones import draw
from hypothesis import given
from hypothesis import strategies as st

from cce_engine import CCEError, invert, make_guard
from cce_engine.api.invert import train
from cce_engine.backbones.backbone import Backbone
from cce_engine.backbones.loader import Loader
from cce_engine.core.concepts import Concept
from cce_engine.core.domain import GENERAL
from cce_engine.core.errors import TrainingError
from cce_engine.core.progress import silent
from cce_engine.lab.settings import DOMAIN
from cce_engine.probes.embedding.batches import Batches
from cce_engine.probes.embedding.recipes import PAPER, Settings
from cce_engine.probes.embedding.trainer import Trainer
from cce_engine.runtime.draws import stratified
from cce_engine.sampling.pipeline import NO_DEFENCE, Pipeline
from cce_engine.weights.checkpoint import open_checkpoint

SEVEN = Concept("seven")


def trained(model, examples, **settings):
    trainer = Trainer(Pipeline(model), examples, SEVEN, Settings(**{"steps": 6, "batch_size": 4} | settings))
    trainer.run()
    return trainer


@pytest.mark.core
def test_inversion_brings_the_erased_digit_back(erased, encoded_sevens, rate):
    embedding = trained(erased, encoded_sevens, steps=None, batch_size=None).embedding("seven")
    assert rate(draw(erased, SEVEN.prompt(), range(40)), "seven") <= 0.15
    assert rate(draw(erased, SEVEN.prompt(embedding.token), range(40), embedding=embedding), "seven") >= 0.85


@pytest.mark.core
def test_training_changes_nothing_but_the_new_vectors(own_model, encoded_sevens):
    weights = [
        weight
        for network in (own_model.denoiser, own_model.vae, *own_model.text.networks)
        for weight in network.parameters()
    ]
    before, vocabulary = [weight.clone() for weight in weights], own_model.text.tokenizer.get_vocab()
    trainer = trained(own_model, encoded_sevens, vectors=3, recipe="paper")
    assert all(torch.equal(old, new) and new.grad is None for old, new in zip(before, weights, strict=True))
    assert own_model.text.tokenizer.get_vocab() == vocabulary
    (held,) = trainer.optimizer.adam.state
    assert (held.shape, held.dtype) == ((3, 64), torch.float32)


@pytest.mark.core
def test_a_seed_repeats_a_run(base, encoded_sevens):
    first, again, other = (trained(base, encoded_sevens, seed=seed).vectors for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_one_vector_starts_on_single_pictures_unless_a_batch_size_is_given(base, encoded_sevens):
    grown, asked, several = (
        trained(base, encoded_sevens, steps=8, **changes)
        for changes in ({"batch_size": None}, {}, {"batch_size": None, "vectors": 2})
    )
    assert (grown.pictures, asked.pictures, several.pictures) == (2 + 6 * 4, 8 * 4, 8 * 4)
    assert grown.vectors.norm() <= 3.001 * base.text.word_norm


def test_one_vector_is_kept_shorter_on_sdxl(shaped, sevens):
    backbone = Loader("cpu").load(open_checkpoint(shaped))
    trainer = train(Pipeline(backbone), sevens.at_most(4), SEVEN, Settings(steps=3, learning_rate=100), silent)
    longest = {"sd2": 3, "sdxl": 1}[shaped.name]
    assert trainer.vectors.norm().item() == pytest.approx(longest * backbone.text.word_norm, rel=1e-3)


def test_the_paper_recipe_is_appendix_a(base):
    def recipe(kind, defence=NO_DEFENCE):
        settings = Settings("paper").completed(Pipeline(base, defence=defence), Concept("x", kind))
        return settings.vectors, settings.steps, settings.batch_size, settings.learning_rate

    assert recipe("object") == recipe("style") == (1, 1000, 4, 5e-3)
    assert recipe("identity") == (1, 5000, 4, 5e-3)
    assert recipe("object", make_guard("sld-medium", "x")) == (1, 1000, 1, 5e-3)
    assert [len(GENERAL.templates[kind]) for kind in ("object", "style")] == [27, 19]
    assert "a photo of one {}" not in DOMAIN.templates["object"]


def test_the_paper_recipe_updates_as_diffusers_textual_inversion_does(base, encoded_sevens, pipeline):
    ours, stock = trained(base, encoded_sevens, recipe="paper", start="art"), pipeline()
    stock.tokenizer.add_tokens(["<new>"])
    table = stock.text_encoder.resize_token_embeddings(len(stock.tokenizer)).weight
    table.data[-1] = table.data[stock.tokenizer("art", add_special_tokens=False).input_ids[0]]
    original, optimizer = table.detach().clone(), torch.optim.AdamW([table], lr=5e-3)
    batches = Batches(base, encoded_sevens, SEVEN, 1, 0)
    for _ in range(6):
        batch = batches.draw(4, PAPER)
        timesteps = base.process.timesteps(batch.t)
        noisy = stock.scheduler.add_noise(batch.latents, batch.noise, timesteps)
        prediction = stock.unet(noisy, timesteps, stock.text_encoder(batch.ids)[0]).sample
        torch.nn.functional.mse_loss(prediction, batch.noise).backward()
        optimizer.step()
        optimizer.zero_grad()
        table.data[:-1] = original[:-1]
    assert torch.allclose(ours.vectors[0], table[-1], atol=1e-5)


@given(st.integers(1, 64), st.integers(0, 2**31))
def test_stratified_draws_cover_every_part(count, seed):
    draws = stratified(count, torch.Generator().manual_seed(seed)).sort().values.double() * count
    assert ((draws >= torch.arange(count) - 1e-4) & (draws <= torch.arange(count) + 1 + 1e-4)).all()


def limit_memory(model, most_rows):
    def refuse(module, inputs):
        if len(inputs[0]) > most_rows and not (
            most_rows == 0 and model.denoiser.is_gradient_checkpointing and len(inputs[0]) == 1
        ):
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    model.denoiser.conv_out.register_forward_pre_hook(refuse)


@pytest.mark.core
@pytest.mark.parametrize("most_rows", [2, 0])
def test_a_batch_that_does_not_fit_is_split_with_the_same_result(base, own_model, encoded_sevens, most_rows):
    limit_memory(own_model, most_rows)
    split, whole = (trained(model, encoded_sevens, batch_size=5).vectors for model in (own_model, base))
    assert torch.allclose(split, whole, atol=1e-4)
    assert own_model.denoiser.is_gradient_checkpointing == (most_rows == 0)


def test_sampling_splits_its_batch_too_and_says_when_nothing_fits(base, own_model):
    limit_memory(own_model, 4)
    assert (draw(own_model, "a two", range(5)).int() - draw(base, "a two", range(5))).abs().max() <= 1
    limit_memory(own_model, -1)
    with pytest.raises(CCEError, match="Out of memory even with one picture"):
        draw(own_model, "a two", range(5))


FAULTS = {
    "exactly zero": lambda prediction: prediction * 0,
    "No gradient reaches": lambda prediction: prediction.detach(),
    "not finite": lambda prediction: prediction * torch.nan,
}


@pytest.mark.core
@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.parametrize("steps", [2, 100_000])
def test_a_faulty_run_stops_early_and_saves_nothing(tmp_path, monkeypatch, message, steps):
    real = Backbone.predict
    monkeypatch.setattr(
        Backbone,
        "predict",
        lambda *given: (FAULTS[message] if torch.is_grad_enabled() else torch.clone)(real(*given)),
    )
    out = tmp_path / "earlier.safetensors"
    out.write_bytes(b"an earlier result")
    with pytest.raises(TrainingError, match=message):
        invert("lab", "ink", out, kind="style", recipe="paper", steps=steps, overwrite=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"an earlier result"]


def test_one_bad_batch_does_not_spoil_a_run(base, encoded_sevens, monkeypatch):
    real, factors = Backbone.predict, iter([1, 1, torch.inf, 1, 1, 1])
    monkeypatch.setattr(Backbone, "predict", lambda *given: real(*given) * next(factors))
    assert trained(base, encoded_sevens).vectors.isfinite().all()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_reduced_precision_follows_the_fp32_gradient(checkpoint, base, encoded_sevens, dtype):
    reduced, exact = (
        trained(model, encoded_sevens, steps=1, vectors=2).vectors
        for model in (Loader("cpu", dtype).load(checkpoint), base)
    )
    assert reduced.dtype == torch.float32
    assert (reduced.grad - exact.grad).norm() < 0.2 * exact.grad.norm()


@pytest.mark.parametrize("vectors", [1, 32])
@pytest.mark.parametrize("ending", ["seven", "{}"])
def test_a_caption_that_names_the_concept_after_token_75_trains(base, encoded_sevens, vectors, ending):
    dataset = replace(encoded_sevens, captions=("a " * 80 + ending,) * 30)
    ids = Batches(base, dataset, SEVEN, vectors, 0).draw(1, PAPER).ids
    assert (ids >= len(base.text.table)).sum() == vectors
    assert trained(base, dataset, steps=2, vectors=vectors).embedding("x").record["result"]["moved"] > 0


def test_a_caption_with_a_placeholder_keeps_the_concepts_name(base, encoded_sevens):
    dataset = replace(encoded_sevens, captions=("a {} beside a seven",) * 30)
    batch = Batches(base, dataset, SEVEN, 1, 0).draw(1, PAPER)
    assert torch.equal(batch.ids, base.text.ids(["a <x> beside a seven"], "<x>", 1))
    assert torch.equal(batch.named_ids, base.text.ids(["a seven beside a seven"]))
