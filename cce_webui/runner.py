"""One task at a time, each in a thread of its own, so that it outlives the page that started it."""

import logging
import threading
from collections.abc import Iterator

from cce_engine.core.errors import CCEError

from . import panel
from .form import Form, in_tab_words
from .job import Cancelled, Job
from .panel import Outcome
from .tasks import Task

HINT = "<p>To try it, choose the checkpoint lab, the erasure lab-esd-seven and the concept seven. Then press Audit.</p>"
REDRAW_SECONDS = 0.5
log = logging.getLogger("cce")


class Run(threading.Thread):
    def __init__(self, task: Task, form: Form) -> None:
        super().__init__(daemon=True)
        self.job, self.task, self.form = Job(), task, form
        self.outcome: Outcome | None = None

    def run(self) -> None:
        try:
            self.outcome = self.task.run(self.job, self.form)
        except Cancelled:
            self.outcome = Outcome(["Cancelled."])
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, CCEError))
            self.outcome = Outcome([f"Failed: {in_tab_words(str(error))}"])

    def html(self) -> str:
        return panel.render(self.task.title, self.form.shown(self.task.fields), self.job, self.outcome)


class Runner:
    def __init__(self) -> None:
        self._run: Run | None = None
        self._starting = threading.Lock()

    def start(self, task: Task, form: Form) -> bool:
        """False if an earlier task is still running."""
        with self._starting:
            if self._run and self._run.is_alive():
                return False
            run = Run(task, form)
            run.start()
            self._run = run
            return True

    def follow(self) -> Iterator[str]:
        """The latest task's panel, again and again until the task has ended."""
        if self._run is None:
            yield HINT
        while run := self._run:
            is_running = run.is_alive()
            yield run.html()
            if not is_running and run is self._run:
                return
            run.join(REDRAW_SECONDS)

    def is_for_other(self, form: Form) -> bool:
        """Whether the latest task tests something else than `form` says. Uploads are left out of this."""
        if (run := self._run) is None:
            return False
        names = [name for name in run.task.fields if name != "images"]
        return run.form.shown(names) != form.shown(names)

    def cancel(self) -> None:
        if self._run:
            self._run.job.cancel()
