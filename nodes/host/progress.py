"""Progress for the host's own bar, and for the panel that web/ draws on the node."""

import time
from typing import Any

from ...cce_engine.progress import Progress, TimeLeft, Update

EVENT = "cce.progress"
EVENT_SECONDS = 0.2
PREVIEW_SIDE = 512


def host_progress(previews: bool = True) -> Progress:
    from comfy.model_management import throw_exception_if_processing_interrupted
    from comfy.utils import ProgressBar

    from ...cce_engine.pictures import to_pil

    bars: dict[str, Any] = {}
    panel = _Panel()

    def report(update: Update) -> None:
        throw_exception_if_processing_interrupted()  # the bar looks only when it redraws
        if update.phase not in bars:
            bars[update.phase] = ProgressBar(update.total)
        preview = None if update.preview is None or not previews else ("JPEG", to_pil(update.preview), PREVIEW_SIDE)
        bars[update.phase].update_absolute(update.done, update.total, preview)
        panel.show(update)

    return report


class _Panel:
    def __init__(self) -> None:
        self._time_left = TimeLeft()
        self._sent_at = 0.0
        self._sent: tuple[str, float | None] = ("", None)

    def show(self, update: Update) -> None:
        from comfy_execution.utils import get_executing_context
        from server import PromptServer

        left, context = self._time_left.after(update), get_executing_context()
        is_news = (update.phase, update.loss) != self._sent or update.done == update.total
        if context and (is_news or time.monotonic() - self._sent_at > EVENT_SECONDS):
            self._sent_at, self._sent = time.monotonic(), (update.phase, update.loss)
            facts = {name: getattr(update, name) for name in ("phase", "done", "total", "loss")}
            server = PromptServer.instance
            server.send_sync(EVENT, facts | {"node": context.node_id, "left": left}, server.client_id)
