"""Progress for the host's own bar, and for the panel that web/ draws on the node."""

from typing import Any

from ...cce_engine.core.progress import Progress, Reporter, Update

EVENT = "cce.progress"
PREVIEW_SIDE = 512


def host_progress(previews: bool = True) -> Progress:
    from comfy.model_management import throw_exception_if_processing_interrupted
    from comfy.utils import ProgressBar
    from comfy_execution.utils import get_executing_context
    from server import PromptServer

    from ...cce_engine.files.pictures import to_pil

    bars: dict[str, Any] = {}
    reporter, server = Reporter(), PromptServer.instance

    def report(update: Update) -> None:
        throw_exception_if_processing_interrupted()  # the bar looks only when it redraws
        if update.phase not in bars:
            bars[update.phase] = ProgressBar(update.total)
        preview = None if update.preview is None or not previews else ("JPEG", to_pil(update.preview), PREVIEW_SIDE)
        bars[update.phase].update_absolute(update.done, update.total, preview)
        if (facts := reporter.news(update)) and (context := get_executing_context()):
            server.send_sync(EVENT, facts | {"node": context.node_id}, server.client_id)

    return report
