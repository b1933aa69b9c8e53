"""Progress for the host's own bar, and for the panel that web/ draws on the node."""

from ...cce_engine.core.progress import Progress, Throttle, Update
from ..wording import in_node_words

EVENT = "cce.progress"
PREVIEW_SIDE = 512
BAR_STEPS = 1000


def host_progress(previews: bool = True) -> Progress:
    from comfy.model_management import throw_exception_if_processing_interrupted
    from comfy.utils import ProgressBar
    from comfy_execution.utils import get_executing_context
    from server import PromptServer

    from ...cce_engine.files.pictures import to_pil

    bar, throttle, server = ProgressBar(BAR_STEPS), Throttle(), PromptServer.instance

    def report(update: Update) -> None:
        throw_exception_if_processing_interrupted()  # the bar looks only when it redraws
        if not (status := throttle.status(update)):
            return
        preview = None if update.preview is None or not previews else ("JPEG", to_pil(update.preview), PREVIEW_SIDE)
        bar.update_absolute(round(status["share"] * BAR_STEPS), BAR_STEPS, preview)
        if context := get_executing_context():
            status["finding"] = in_node_words(status["finding"] or "")
            server.send_sync(
                EVENT, {**status, "node": context.node_id, "prompt_id": context.prompt_id}, server.client_id
            )

    return report
