"""Progress and results as lines of JSON, for a program that runs the command."""

import base64
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..core.progress import Progress, Throttle, Update
from .terminal import messages_shown

SHOWN_PICTURES = 4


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


def send_result(verb: str, result: Any) -> None:
    """What a host shows and no file holds: each arm's first pictures, or what a check found."""
    if verb == "audit" and hasattr(result, "arms"):  # several concepts have a page only
        pictures = {
            name: [{"url": url, "seen": arm.seen[index]} for index, url in enumerate(arm.thumbnails[:SHOWN_PICTURES])]
            for name, arm in result.arms.items()
        }
        print(json.dumps({"result": pictures}), flush=True)
    elif verb == "check":
        print(json.dumps({"result": vars(result)}), flush=True)


def _data_url(update: Update) -> str:
    from ..files.pictures import to_pil

    assert update.preview is not None
    buffer = io.BytesIO()
    to_pil(update.preview).save(buffer, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
