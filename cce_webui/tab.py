"""The CCE tab. A task runs in a thread of its own, so it outlives the page that started it."""

import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import fields
from html import escape
from typing import Any

import gradio as gr

from cce_engine.core.choices import GUARDS, WEIGHT_SETS
from cce_engine.core.errors import CCEError
from cce_engine.core.templates import KINDS

from . import host, tasks
from .job import Cancelled, Job
from .tasks import NONE, Form, Outcome

Task = Callable[[Job, Form], Outcome]
REDRAW_SECONDS = 0.5
log = logging.getLogger("cce")


class Run(threading.Thread):
    def __init__(self, task: Task, form: Form) -> None:
        super().__init__(daemon=True)
        self.job, self._task, self._form = Job(), task, form
        self.outcome = Outcome("")

    def run(self) -> None:
        try:
            self.outcome = self._task(self.job, self._form)
        except Cancelled:
            self.outcome = Outcome("Cancelled.")
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, CCEError))
            self.outcome = Outcome(f"Failed: {error}")

    def html(self, note: str) -> str:
        parts = (
            [_text(note + self._status()), _bar(self.job.progress)] if self.is_alive() else [_text(self.outcome.text)]
        )
        if not self.is_alive() and self.outcome.report:
            style = "width:100%;height:75vh;border:0;background:white"
            parts.append(
                f'<iframe sandbox title="Report" style="{style}" srcdoc="{escape(self.outcome.report)}"></iframe>'
            )
        elif self.job.preview:
            parts.append(f'<img alt="Preview" style="width:min(100%,384px)" src="{escape(self.job.preview)}">')
        return "".join(parts)

    def _status(self) -> str:
        if not (now := self.job.progress):
            return "Starting." if self.job.process else "Waiting for the host's own job to end."
        parts = [f"{now['phase']}: {now['share']:.0%}", now["left"] and f"{now['left']} left"]
        status = ", ".join(filter(None, [*parts, now["loss"] and f"loss {now['loss']:.4f}"]))
        return f"{status}\n{now['finding']}" if now["finding"] else status


def _text(text: str) -> str:
    return f'<p style="white-space:pre-wrap">{escape(text)}</p>'


def _bar(progress: dict[str, Any]) -> str:
    amount = f'value="{progress["share"]}"' if progress else ""
    return f'<progress style="width:100%" {amount}></progress>'


class Runner:
    """One task at a time."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._starting = threading.Lock()

    def starter(self, task: Task) -> Callable[..., Iterator[str]]:
        def start(*values: Any) -> Iterator[str]:
            with self._starting:
                note = "An earlier task is still running, so this one was not started.\n"
                if not (self._run and self._run.is_alive()):
                    self._run, note = Run(task, Form(*values)), ""
                    self._run.start()
                run = self._run
            while run.is_alive():
                yield run.html(note)
                run.join(REDRAW_SECONDS)
            yield run.html(note)

        return start

    def cancel(self) -> None:
        if self._run:
            self._run.job.cancel()


RUNNER = Runner()


def _inputs() -> dict[str, Any]:
    def menu(label: str, choices: Any, name: str) -> Any:
        return gr.Dropdown(list(choices), value=next(iter(choices)), label=label, elem_id=f"cce_{name}")

    def number(label: str, info: str, precision: int | None = 0) -> Any:
        return gr.Number(0, label=label, info=info, precision=precision, min_width=120)

    with gr.Row():
        made = {"model": menu("Checkpoint", host.models(), "model")}
        made["erasure"] = menu("Erasure", [NONE, *host.erasures()], "erasure")
        made["guard"] = menu("Guard", [NONE, *GUARDS], "guard")
    with gr.Row():
        made["concept"] = gr.Textbox("", label="Concept", placeholder="As a prompt would say it", elem_id="cce_concept")
        made["kind"] = menu("Kind", KINDS, "kind")
        made["name"] = gr.Textbox("", label="Embedding name", placeholder="cce-concept", elem_id="cce_name")
    label = "Example pictures and captions; without any, the checkpoint draws some"
    made["pictures"] = gr.File(label=label, file_count="multiple", elem_id="cce_pictures")
    with gr.Accordion("More settings (0: the default)", open=False):
        with gr.Row():
            made["vectors"] = number("Vectors", "Invert: word vectors to learn")
            made["steps"] = number("Updates", "Invert: training steps")
            made["batch_size"] = number("Batch", "Invert: pictures an update")
            made["count"] = number("Pictures an arm", "Audit: pictures for each rate")
        with gr.Row():
            made["budget"] = number("Budget", "Audit: scales the attempts", None)
            made["resolution"] = number("Resolution", "The pictures' side")
            made["seed"] = number("Seed", "The same seed repeats a run")
            made["weights"] = menu("EMA or plain weights", WEIGHT_SETS, "weights")
        made["trusts_pickles"] = gr.Checkbox(
            label="I trust these .ckpt and .pt files; this host's torch cannot check them"
        )
    for component in made.values():
        component.do_not_save_to_config = True  # or the host would bring its first lists back at every start
    return made


def _refreshed() -> list[Any]:
    host.refresh_checkpoints()
    return [gr.update(choices=list(host.models())), gr.update(choices=[NONE, *host.erasures()])]


def tabs() -> list[tuple[Any, str, str]]:
    with gr.Blocks(analytics_enabled=False) as tab, gr.Row():
        with gr.Column():
            inputs = _inputs()
            with gr.Row():
                buttons = {
                    tasks.audit: gr.Button("Audit", variant="primary", elem_id="cce_audit"),
                    tasks.invert: gr.Button("Invert", elem_id="cce_invert"),
                    tasks.export: gr.Button("Save merged checkpoint", elem_id="cce_export"),
                }
            with gr.Row():
                gr.Button("Refresh lists").click(_refreshed, outputs=[inputs["model"], inputs["erasure"]])
                gr.Button("Cancel", variant="stop", elem_id="cce_cancel").click(RUNNER.cancel, queue=False)
        with gr.Column():
            hint = "To try it: the checkpoint lab, the erasure lab-esd-seven, the concept seven, then Audit."
            output = gr.HTML(_text(hint), elem_id="cce_output")
        for task, button in buttons.items():
            form = [inputs[field.name] for field in fields(Form)]
            button.click(RUNNER.starter(task), form, output, show_progress="hidden")
    return [(tab, "CCE", "cce")]
