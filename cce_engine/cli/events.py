"""Progress as lines of JSON, for a program that runs the command."""

import base64
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager

from ..core.progress import Progress, Throttle, Update
from .terminal import messages_shown


@contextmanager
def event_progress() -> Iterator[Progress]:
    """If the reader has gone, the next line fails, which ends the command."""
    throttle = Throttle()

    def send(update: Update) -> None:
        if status := throttle.status(update):
            preview = None if update.preview is None else _data_url(update)
            print(json.dumps({"progress": {**status, "preview": preview}}), flush=True)

    with messages_shown():
        yield send


def _data_url(update: Update) -> str:
    from ..files.pictures import to_pil

    assert update.preview is not None
    buffer = io.BytesIO()
    to_pil(update.preview).save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
