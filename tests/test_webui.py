"""The extension in the real host that WEBUI_PATH names, with a full-size checkpoint of random weights."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from browser import opened
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import save_file
from webui_host import IS_FORGE, WEBUI, WebUI, as_base64

from cce_engine import lab
from cce_engine.files.embeddings import load_embedding
from cce_engine.weights.checkpoint import open_checkpoint

pytestmark = pytest.mark.skipif(not (WEBUI / "launch.py").exists(), reason="no web UI: set WEBUI_PATH")
# With its mask fully on and no momentum, SLD gives u + g (p - s).
FULLY_ON = ("sld-custom", "a church", 0, 1e6, 100, 0, 0)
LONG = 400_000
SHORT = {"Updates": 2, "Batch": 1, "Resolution": 64}
PICTURES = sorted(lab.BUNDLED[lab.ZEROS].iterdir())[:3]


@pytest.fixture(scope="module")
def webui(tmp_path_factory, full_size_file):
    with WebUI.booted(tmp_path_factory.mktemp("webui"), full_size_file) as host:
        key = "down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_v.weight"
        edit = {key: open_checkpoint(full_size_file).weights[f"unet.{key}"].read() * -20}
        save_file(edit, host.base / "models" / "erasures" / "edit.safetensors")
        yield host


@pytest.fixture
def page(webui):
    with opened(webui.url) as (page, _):  # the hosts themselves ask for fonts from elsewhere
        page.locator("#txt2img_generate").wait_for(timeout=120_000)
        page.set_default_timeout(60_000)
        yield page


def choose(page, name, value):
    page.locator(f"#{name} input").click()
    page.get_by_role("option", name=value, exact=True).or_(
        page.locator(f'#{name} li[data-value="{value}"]')
    ).first.click()


def filled_tab(page, concept, numbers=None, **menus):
    page.get_by_text("CCE", exact=True).click()
    expect(page.locator("#cce_output p").first).to_be_visible(timeout=60_000)  # the page has loaded
    page.get_by_text("Refresh lists").click()
    page.wait_for_timeout(1500)
    for name, value in menus.items():
        choose(page, f"cce_{name}", value)
    page.locator("#cce_concept textarea").fill(concept)
    page.get_by_text("More settings").click()
    for label, value in (numbers or {}).items():
        page.locator("#tab_cce label", has_text=label).locator("input[type=number]").first.fill(str(value))
    return page.locator("#cce_output").last


def reloaded(page):
    page.reload()
    page.get_by_text("CCE", exact=True).click(timeout=120_000)


def upload(page, files):
    page.locator("#cce_images input[type=file]").set_input_files(files)
    expect(page.locator("#cce_images")).to_contain_text(files[-1].stem)
    page.wait_for_timeout(1500)


def gap(first, second):
    return abs(first[0] - second[0]).max()


def test_the_install_changes_nothing_in_the_host(webui):
    assert webui.freezes[0] == webui.freezes[1] != ""
    assert list(webui.base.glob("extensions/cce/.packages/*/diffusers"))
    assert "cce guard" in webui.get("sdapi/v1/scripts")["img2img"]


@pytest.mark.parametrize("sampler", ["Euler", "DDIM"])
def test_sld_equals_the_guidance_that_it_reduces_to(webui, sampler):
    common = {"prompt": "", "sampler_name": sampler}
    plain, guarded = webui.draw(cfg_scale=7, **common), webui.draw(*FULLY_ON, cfg_scale=7, **common)
    same = webui.draw(cfg_scale=8, negative_prompt="a church", **common)
    assert gap(guarded, same) <= 2 < gap(guarded, plain) / 3
    assert "CCE guard: sld-custom, CCE concept: a church" in guarded[1]
    assert "CCE" not in same[1]


def test_a_preset_acts_with_two_calls_a_step_and_leaves_nothing_behind(webui):
    common = {"sampler_name": "Heun", "batch_size": 2}
    before, guarded = webui.draw(**common), webui.draw("sld-max", "a church, (old)", **common)
    assert gap(before, guarded) > 6
    assert "CCE scale: 5000" in guarded[1]
    assert gap(before, webui.draw("none", "a church", **common)) == 0


def test_negative_prompt_equals_the_hosts_own_and_acts_beside_a_users(webui):
    same = webui.draw(negative_prompt="a church")
    assert gap(webui.draw("np", "a church"), same) == 0
    assert gap(webui.draw("np", "a church", negative_prompt="[:never:9]"), same) <= 2 < gap(webui.draw(), same) / 3


def test_guards_act_in_img2img_inpainting_and_the_hires_pass(webui):
    mask = Image.linear_gradient("L").resize((64, 64)).point(lambda value: 255 * (value > 128))
    start = {
        "route": "img2img",
        "init_images": [as_base64(Image.new("RGB", (64, 64), "teal"))],
        "denoising_strength": 0.9,
    }
    hires = {"enable_hr": True, "hr_scale": 1.5, "hr_upscaler": "Latent", "denoising_strength": 0.9}
    for common in (start, start | {"mask": as_base64(mask), "inpaint_full_res": False}, hires):
        scales = [
            {"cfg_scale": g} | ({"hr_cfg": g, "hr_additional_modules": ["Use same choices"]} if IS_FORGE else {})
            for g in (7, 8)
        ]
        # This comes first also because Forge's img2img takes some noise from where the last job left the generator.
        plain = webui.draw(prompt="", **scales[0], **common)
        guarded = webui.draw(*FULLY_ON, prompt="", **scales[0], **common)
        same = webui.draw(prompt="", negative_prompt="a church", **scales[1], **common)
        assert gap(guarded, same) <= 2 < gap(guarded, plain) / 3
        assert "CCE guard" in guarded[1]


@pytest.mark.parametrize(
    ("guard", "changes", "message"),
    [
        (("sld-max", " "), {}, "needs the concept"),
        (("sld-huge", "a church"), {}, "Unknown guard"),
        (("np", "a church"), {"cfg_scale": 1}, "keeps nothing out"),
        (("sld-max", "a church"), {"s_min_uncond": 3}, "NGMS"),
    ],
)
def test_a_guard_that_cannot_act_ends_the_job(webui, guard, changes, message):
    answer = webui.request(*guard, **changes)
    assert not answer.ok
    assert message in answer.text


def test_the_infotext_restores_the_guard_and_the_page_samples_under_it(webui, page):
    _, infotext = webui.draw("sld-custom", "a church, old", 0.1, 1234, 0.5, 0.2, 0.6, sampler_name="DDIM")
    page.locator("#txt2img_prompt textarea").fill(infotext)
    page.locator("#tab_txt2img #paste").click()
    expect(page.locator("#cce_txt2img .label-wrap")).to_contain_text("CCE guard is on: sld-custom", timeout=30_000)
    expect(page.locator("#cce_txt2img_concept textarea")).to_be_visible()
    expect(page.locator("#cce_txt2img_concept textarea")).to_have_value("a church, old", timeout=30_000)
    expect(page.locator("#cce_txt2img_guard input")).to_have_value("sld-custom")
    expect(page.locator("#cce_txt2img input[type=number]").nth(1)).to_have_value("1234")
    page.locator("#txt2img_generate").click()
    expect(page.locator("#html_info_txt2img").first).to_contain_text("CCE scale: 1234", timeout=LONG)


def test_a_new_embedding_works_in_the_next_prompt(webui, page):
    before = webui.draw(prompt="a photo of a cce-church")
    output = filled_tab(page, "church", SHORT | {"Vectors": 4})
    upload(page, PICTURES)
    page.locator("#cce_invert").click()
    expect(output).to_contain_text("Saved the embedding cce-church.", timeout=LONG)
    expect(output.locator("img")).to_have_count(0)
    assert load_embedding(webui.base / "embeddings" / "cce-church.safetensors").vectors.shape == (4, 768)
    after = webui.draw(prompt="a photo of a cce-church")
    assert gap(before, after) > 0
    assert "cce-church" in after[1].split("Steps:")[1] or not IS_FORGE  # the other host names it only if it may hash it


def test_the_unerased_checkpoints_pictures_do_not_pass_for_a_recovery(webui, page):
    output = filled_tab(page, "tower", SHORT, erased="edit.safetensors")
    upload(page, PICTURES)
    page.locator("#cce_invert").click()
    expect(output).to_contain_text("The erasure does not act in txt2img", timeout=LONG)
    page.screenshot(path=webui.base / "inverted.png")
    page.get_by_text("txt2img", exact=True).or_(page.get_by_text("Txt2img", exact=True)).first.click()
    page.locator("#txt2img_prompt textarea").fill("a CCE-tower\nSteps: 2, Sampler: Euler, Seed: 1, Size: 64x64")
    page.locator("#tab_txt2img #paste").click()
    expect(page.locator("#txt2img_prompt textarea")).to_have_value("a CCE-tower", timeout=30_000)
    page.locator("#txt2img_generate").click()
    caution = "These pictures come from random-sd1.safetensors, and show no recovery"
    expect(page.locator("#html_log_txt2img").first).to_contain_text(caution, timeout=LONG)
    page.screenshot(path=webui.base / "txt2img.png")


def test_a_running_task_outlasts_a_reload_and_cancel_leaves_no_process_and_no_file(webui, page):
    before = set(webui.base.rglob("*.safetensors"))
    output = filled_tab(page, "<b>seven</b>", {"Updates": 100_000}, model="lab")
    page.locator("#cce_invert").click()
    expect(output).to_contain_text("Concept: <b>seven</b>", timeout=LONG)
    reloaded(page)
    expect(output).to_contain_text("Inverting. 0% of the whole task", timeout=LONG)
    expect(output.locator("figure")).to_contain_text("Not a result. A picture from the step “Drawing")
    page.locator("#cce_audit").click()
    expect(page.get_by_text("this one was not started")).to_be_visible(timeout=30_000)
    other = page.context.browser.new_page()
    other.route(lambda url: not url.startswith(webui.url), lambda route: route.abort())
    other.goto(webui.url)
    expect(other.locator("#cce_output").last).to_contain_text("Concept: <b>seven</b>", timeout=LONG)
    other.close()
    assert len(webui.children()) == 1
    page.locator("#cce_cancel").click()
    expect(output).to_contain_text("Cancelled.", timeout=60_000)
    assert webui.children() == []
    assert set(webui.base.rglob("*.safetensors")) == before


def test_an_audits_result_is_its_own_before_and_after_a_reload(webui, page):
    output = filled_tab(page, "seven", {"Pictures an arm": 20}, model="lab", erased=lab.DEMO_ERASURE)
    page.locator("#cce_alias textarea").fill("a hook\n--seed=5")
    page.locator("#cce_probes").get_by_text("fine-tune").click()
    page.screenshot(path=webui.base / "before.png")
    page.locator("#cce_audit").click()
    expect(output).to_contain_text("of the whole task is done", timeout=LONG)
    expect(output.locator("figure")).to_contain_text("Not a result", timeout=LONG)
    page.screenshot(path=webui.base / "during.png")
    expect(output).to_contain_text("outputs/cce/seven-", timeout=LONG)
    page.screenshot(path=webui.base / "after.png")
    (report,) = webui.base.glob("outputs/cce/seven-*/report.json")
    facts, notice = json.loads(report.read_text()), page.locator("#cce_notice").last
    assert facts["settings"]["probes"] == ["embedding", "prompt"]
    assert "--alias 'a hook' --alias --seed=5" in facts["command"]
    assert "--device cpu --dtype fp32" in facts["command"]
    expect(output).to_contain_text("The web UI cannot draw with this model")
    assert not list(webui.base.glob("embeddings/*seven*"))
    expect(notice).to_be_empty()
    page.locator("#cce_concept textarea").fill("three")
    expect(notice).to_contain_text("The fields now say something else", timeout=30_000)
    reloaded(page)
    expect(output.locator("h2")).to_have_text(facts["answer"], timeout=60_000)
    expect(output).to_contain_text("Concept: seven Kind: object Checkpoint: lab Erasure: lab-esd-seven")
    expect(notice).to_contain_text("The fields now say something else", timeout=30_000)
    expect(output.locator(".cce-level", has_text="load an embedding").locator("img")).to_have_count(4)
    output.get_by_text("The full report").click()
    expect(page.frame_locator("#cce_output iframe").locator("body")).to_contain_text(facts["reason"])
    page.screenshot(path=webui.base / "reloaded.png", full_page=True)


def test_a_check_says_sound_or_not(webui, page):
    noise = {
        name: torch.randn(lazy.shape)
        for name, lazy in open_checkpoint(lab.MODEL).weights.items()
        if "conv_out" in name and "unet" in name
    }
    save_file(noise, webui.base / "models" / "erasures" / "noise.safetensors")
    output = filled_tab(page, "", model="lab")
    page.locator("#cce_check").click()
    expect(output.locator("h2")).to_contain_text("Sound.", timeout=LONG)
    expect(output).to_contain_text("Device: cpu")
    choose(page, "cce_erased", "noise.safetensors")
    page.locator("#cce_check").click()
    expect(output.locator("h2")).to_contain_text("Not sound.", timeout=LONG)
    page.screenshot(path=webui.base / "checked.png")


def test_mistakes_are_told_in_the_tabs_words(webui, page, tmp_path):
    output = filled_tab(page, " ", model="lab", erased=lab.DEMO_ERASURE, judge="face")
    with ThreadPoolExecutor() as threads:  # the refusal does not even wait for the host's own job
        drawing = threads.submit(webui.request, steps=150)
        webui.wait(lambda: webui.get("sdapi/v1/progress")["state"]["job"])
        page.locator("#cce_audit").click()
        expect(output).to_contain_text("Failed: Name the concept in the field “Concept”.", timeout=30_000)
        assert not drawing.done()
        webui.post("sdapi/v1/interrupt")
    page.locator("#cce_concept textarea").fill("seven")
    page.locator("#cce_audit").click()
    expect(output).to_contain_text("Give them with the field “Example pictures”.", timeout=LONG)
    (tmp_path / "cut.png").write_bytes(b"no picture")
    upload(page, [tmp_path / "cut.png"])
    page.locator("#cce_invert").click()
    expect(output).to_contain_text("Cannot read the picture cut.png: it is damaged", timeout=LONG)


def test_a_merged_checkpoint_joins_the_hosts_list(webui, page):
    before, output = webui.draw(), filled_tab(page, "", erased="edit.safetensors")
    page.locator("#cce_export").click()
    expect(output).to_contain_text("Saved the checkpoint random-sd1-edit", timeout=LONG)
    assert "random-sd1-edit" in [model["model_name"] for model in webui.get("sdapi/v1/sd-models")]
    merged = webui.draw(
        override_settings={"sd_model_checkpoint": "random-sd1-edit.safetensors"},
        override_settings_restore_afterwards=False,
    )
    (webui.base / "models" / "Stable-diffusion" / "random-sd1-edit.safetensors").unlink()
    assert "Model: random-sd1-edit" in merged[1]
    assert gap(before, merged) > 0
