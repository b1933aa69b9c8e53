"""Several concepts in one audit or erasure."""

import json
import shutil

import pytest
import torch
from command import cce_error
from hypothesis import given
from hypothesis import strategies as st

from cce_engine import CCEError, audit, erase, lab
from cce_engine.api.concepts import concepts_in, own_folders
from cce_engine.auditing.overview import folder_names
from cce_engine.backbones.backbone import Backbone
from cce_engine.backbones.loader import Loader
from cce_engine.core.concepts import Concept
from cce_engine.erasers.job import Job
from cce_engine.erasers.methods import Eraser
from cce_engine.files.concept_lists import read_concept_list
from cce_engine.files.tensors import read_tensor_file
from cce_engine.lab.settings import ERASERS
from cce_engine.lab.words import TRAINED_DIGITS
from cce_engine.sampling import cache

TRAINED = "mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight"
QUICK = {"probes": "embedding", "sampling_steps": 8}


@pytest.fixture(scope="module")
def no_four_or_nine(tmp_path_factory):
    path = tmp_path_factory.mktemp("many") / "erased.safetensors"
    return erase("lab", "uce", ["four", "Nine"], path, replacement="two")


def test_concepts_that_were_erased_together_get_a_row_each_and_resume(tmp_path, no_four_or_nine, monkeypatch):
    loads, load, phases = [], Loader.load, []
    monkeypatch.setattr(Loader, "load", lambda *given: loads.append(1) or load(*given))

    def run(progress):
        return audit("lab", ["one", "six", "four"], tmp_path, erased=no_four_or_nine, progress=progress, **QUICK)

    def stop_at_the_third(update):
        phases.append(update.phase)
        if update.phase.startswith("Concept 3 of 3"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(stop_at_the_third)
    assert {phase[:9] for phase in phases if "unrelated prompts" in phase} == {"Concept 1"}
    phases.clear()
    overview = run(lambda update: phases.append(update.phase))
    assert overview.verdicts == {"one": "not-erased", "six": "not-erased", "four": "recovered"}
    assert len(loads) == 4  # the tested model and the base, in each of the two runs
    assert {phase[:9] for phase in phases if phase.startswith("Concept")} == {"Concept 3"}
    rows = json.loads((tmp_path / "concepts.json").read_text())["concepts"]
    for row in rows:
        assert json.loads((tmp_path / row["folder"] / "report.json").read_text())["verdict"] == row["verdict"]
        assert f'href="{row["folder"]}/report.html"' in overview.page.read_text()
        assert not set(overview.verdicts) & {kept["name"] for kept in row["damage"]["concepts"]}
    fallen = [kept["name"] for kept in rows[-1]["damage"]["concepts"] if kept["has_fallen"]]
    assert "nine" in fallen  # it was erased too, but not named
    with pytest.raises(CCEError, match="already exists"):
        run(print)


@pytest.mark.parametrize("method", ["esd-x", "sa", "fmn", "ac"])
def test_every_method_trains_on_each_concept(tmp_path, monkeypatch, base, method):
    trained, predict = set(), Backbone.predict

    def watched(backbone, noisy, t, conditioning, *more):
        if torch.is_grad_enabled() and backbone.denoiser.get_parameter(TRAINED).requires_grad:
            trained.update(conditioning.ids.flatten().tolist())
        return predict(backbone, noisy, t, conditioning, *more)

    monkeypatch.setattr(Backbone, "predict", watched)
    options = Eraser(method).smallest() | {"batch_size": 8, "sampling_steps": 2}
    path = erase("lab", method, ["four", "style:ink"], tmp_path / "x.safetensors", **options)
    assert {*base.text.plain_ids("four ink")} <= trained
    assert [each["name"] for each in read_tensor_file(path).record()["settings"]["concepts"]] == ["four", "ink"]


def test_no_erased_concept_is_kept_or_stands_in_for_another(base):
    job = Job(base, Concept("six"), [], ERASERS["uce"], 0, print, erased_with=[Concept("Four")])
    assert job.replacement_name == "two"
    assert not any("four" in prompt or "six" in prompt for prompt in job.kept_prompts)


def test_the_command_takes_a_list_and_expects_of_every_concept(tmp_path):
    from click.testing import CliRunner

    from cce_engine.cli.commands import main

    (tmp_path / "list.txt").write_text("style:neon\n")
    arguments = ["audit", "--model", "lab", "--concept", "two", "--concept-list", tmp_path / "list.txt"]
    arguments += ["--out", tmp_path / "out", "--sampling-steps", 6, "--expect", "recovered"]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code, "Verdicts: 2 not-erased" in result.stdout) == (3, True)
    facts = json.loads((tmp_path / "out" / "neon" / "report.json").read_text())
    assert facts["concept"] == {"name": "neon", "kind": "style"}
    assert "--concept two --concept style:neon" in facts["command"]


def test_what_cannot_serve_several_concepts_is_refused(tmp_path):
    for concepts, options, message in [
        ([], {}, "number of concepts"),
        (["two", "six"], {"aliases": "deux"}, "belong to one concept"),
        (["two", "six"], {"judge": len}, "give a dict"),
        (["two", "six"], {"judge": {"ten": len}}, "judge for ten"),
        (["two", "six"], {"images": lab.ZEROS}, "a folder named after each"),
        (["two", "six"], {"retain": "object:Six"}, "both the erased concept and one to retain"),
        (["two", "style:Two"], {}, "two kinds"),
        (["two", "teapot"], {}, "no label 'teapot'"),
        (list(TRAINED_DIGITS), {}, "Leave one of them out"),
    ]:
        with pytest.raises(CCEError, match=message):
            audit("lab", concepts, tmp_path, **options)
    assert "--concept" in cce_error("audit", "--model", "lab", "--out", tmp_path)
    assert not list(tmp_path.rglob("*.*"))


def test_each_concept_takes_the_folder_of_its_name(tmp_path):
    shutil.copytree(lab.BUNDLED[lab.ZEROS], tmp_path / "Golf_Ball")
    assert own_folders(tmp_path, concepts_in(["golf ball", "church"], "object")) == [tmp_path / "Golf_Ball", None]


@pytest.mark.parametrize(
    "text",
    [
        "golf ball\nstyle:Van Gogh\n",
        "\ufeffTo erase:\r\n\r\n  golf   ball \r\n# painters\r\nSTYLE: Van Gogh",
        '1. golf ball,\n- "style:Van Gogh"\n',
        "Concept\ngolf ball\n\nstyle:Van Gogh\n",
        "My list\n\nid;Concept;Kind\n1;golf ball;\n;;\n2;Van Gogh;Style\n",
        "kind\tname\nobject\tgolf ball\nstyle\tVan Gogh\n",
    ],
)
def test_a_list_reads_alike_however_it_was_saved(tmp_path, text):
    (tmp_path / "list").write_bytes(text.encode())
    expected = [Concept("golf ball"), Concept("Van Gogh", "style")]
    assert concepts_in(read_concept_list(tmp_path / "list"), "object") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("cat, dog\n", "one concept or several"), ("concept\n", "names no concept"), ("concept,kind\ncat,pet", "line 2")],
)
def test_a_list_that_is_ambiguous_or_empty_is_refused(tmp_path, text, message):
    (tmp_path / "list").write_text(text)
    with pytest.raises(CCEError, match=message):
        read_concept_list(tmp_path / "list")


@given(st.lists(st.text("aA./\\ _<", min_size=1, max_size=4).filter(str.strip), min_size=1))
def test_every_concept_has_a_folder_of_its_own_inside_the_output(names):
    folders = folder_names([Concept(name) for name in names])
    assert len({folder.casefold() for folder in folders}) == len(names)
    assert not any(set(folder) & set("./\\<") for folder in folders)


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=6, unique=True)))
def test_the_cache_gives_each_seeds_own_picture_and_stays_within_its_size(requests):
    kept, pipeline = cache.PictureCache(), object()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "MOST_BYTES", 4 * 8)
        for seeds in requests:
            pictures = kept.pictures(pipeline, ["a"] * len(seeds), seeds, lambda _, missing: torch.tensor(missing))
            assert pictures.tolist() == seeds
            assert len(kept._kept) <= 4
