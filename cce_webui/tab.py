"""The CCE tab: its fields, its buttons, and what they are wired to."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any

import gradio as gr

from cce_engine.core.choices import DEFAULT_PROBES, GUIDANCE_GUARDS, PROBES, WEIGHT_SETS
from cce_engine.core.templates import KINDS

from . import host
from .form import LABELS, MAIN_PROBE, NONE, Form
from .runner import Runner
from .tasks import TASKS, Task

OUT_OF_DATE = "<p>The fields now say something else. What follows is only about the settings that it names.</p>"
RUNNER = Runner()


def _inputs() -> dict[str, Any]:
    made = {}

    def add(component: Any, name: str, *arguments: Any, **options: Any) -> None:
        made[name] = component(*arguments, label=LABELS[name], elem_id=f"cce_{name}", **options)
        made[name].do_not_save_to_config = True  # or the host would bring its first lists back at every start

    def menu(name: str, choices: Iterable[str], info: str) -> None:
        add(gr.Dropdown, name, list(choices), value=next(iter(choices)), info=info)

    def number(name: str, info: str, precision: int | None = 0) -> None:
        add(gr.Number, name, 0, info=info, precision=precision, min_width=120)

    with gr.Row():
        menu("model", host.models(), "The model before its erasure")
        menu("erased", [NONE, *host.erasures()], "Put yours in models/erasures")
        menu("guard", [NONE, *GUIDANCE_GUARDS], "Acts while the model draws")
    with gr.Row():
        add(gr.Textbox, "concept", "", info="As a prompt would say it")
        menu("kind", KINDS, "Picks the prompts")
        menu("judge", host.judges(), "Spots the concept in a picture")
    add(gr.File, "images", file_count="multiple")
    gr.HTML("<small>Captions can go with the pictures. Without any pictures, the checkpoint draws some.</small>")
    with gr.Accordion("More settings (0: the default)", open=False):
        further, usual = ([name for name in names if name != MAIN_PROBE] for names in (PROBES, DEFAULT_PROBES))
        add(gr.CheckboxGroup, "probes", further, value=usual, info="Audit: what it tries besides an embedding")
        with gr.Row():
            add(gr.Textbox, "alias", "", lines=2, info="Audit: one on each line, to be tried in prompts")
            add(gr.Textbox, "name", "", placeholder="cce-concept", info="The word for it in the web UI's prompts")
        with gr.Row():
            number("vectors", "Invert: word vectors to learn")
            number("steps", "Invert: training steps")
            number("batch_size", "Invert: pictures an update")
            number("count", "Audit: pictures for each rate")
        with gr.Row():
            number("budget", "Audit: scales the attempts", None)
            number("resolution", "The pictures' side")
            number("seed", "The same seed repeats a run")
            menu("weights", WEIGHT_SETS, "Where a file has both")
        add(gr.Checkbox, "trusts_pickles", info="This web UI's torch cannot check them")
    return made


def _menus() -> list[Any]:
    return [gr.update(choices=list(names)) for names in (host.models(), [NONE, *host.erasures()], host.judges())]


def _refreshed() -> list[Any]:
    host.refresh_checkpoints()
    return _menus()


def _start(task: Task, *values: Any) -> str:
    if not RUNNER.start(task, Form(*values)):
        gr.Warning("An earlier task is still running, so this one was not started.")
    return _notice(*values)


def _notice(*values: Any) -> str:
    return OUT_OF_DATE if RUNNER.is_for_other(Form(*values)) else ""


def _buttons() -> dict[Task, Any]:
    made = {}
    for verb, task in TASKS.items():
        variant = "primary" if verb == "audit" else "secondary"
        made[task] = gr.Button(task.title, variant=variant, min_width=90, elem_id=f"cce_{verb}")
    gr.Button("Cancel", variant="stop", min_width=90, elem_id="cce_cancel").click(RUNNER.cancel, queue=False)
    return made


def tabs() -> list[tuple[Any, str, str]]:
    with suppress(OSError):  # models may be on a read-only disk
        host.erasures_folder().mkdir(parents=True, exist_ok=True)
    with gr.Blocks(analytics_enabled=False) as tab:
        with gr.Row():
            with gr.Column():
                inputs, refresh = _inputs(), gr.Button("Refresh lists")
            with gr.Column():
                with gr.Row():
                    buttons = _buttons()
                notice, output = gr.HTML(elem_id="cce_notice"), gr.HTML(elem_id="cce_output")
        form = [inputs[field.name] for field in fields(Form)]
        settings = form[:-1]  # all but the uploads, which Gradio would copy at every keystroke
        menus = [inputs[name] for name in ("model", "erased", "judge")]
        follow = {"fn": RUNNER.follow, "outputs": output, "show_progress": "hidden"}
        if not gr.__version__.startswith("3."):
            follow["concurrency_limit"] = None  # or only one page at a time could follow a task
        for task, button in buttons.items():
            button.click(partial(_start, task), form, notice, show_progress="hidden").then(**follow)
        for event in (tab.load, *(setting.change for setting in settings)):
            event(_notice, settings, notice, show_progress="hidden", queue=False)
        refresh.click(_refreshed, outputs=menus)
        tab.load(_menus, outputs=menus, show_progress="hidden")
        tab.load(**follow)
    return [(tab, "CCE", "cce")]
