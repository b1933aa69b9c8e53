"""The routes that the pack adds: an audit's report, which the host's /view would only download, and an upload's end."""

import asyncio
import sys
from html import escape
from pathlib import Path
from typing import Any

from ...cce_engine.core.errors import CCEError
from ...cce_engine.files.reading import read_text

# In a sandbox, even a file that was tampered with runs no script. A header would not do: the host may replace it.
PAGE = (
    '<!doctype html><title>CCE report</title><iframe sandbox="allow-downloads" title="Report" srcdoc="{}" '
    'style="position:fixed;inset:0;width:100%;height:100%;border:0"></iframe>'
)


def audits_folder() -> Path:
    import folder_paths

    return Path(folder_paths.get_output_directory(), "cce")


async def _report(request: Any) -> Any:
    from aiohttp import web

    pages = {page.parent.name: page for page in audits_folder().glob("*/report.html")}
    if request.match_info["name"] not in pages:
        raise web.HTTPNotFound(text="There is no such audit in output/cce.")
    return web.Response(
        text=PAGE.format(escape(read_text(pages[request.match_info["name"]]))), content_type="text/html"
    )


async def _upload(request: Any) -> Any:
    from aiohttp import web

    from .uploads import finish_upload

    try:
        body = await request.json()
        names = [str(body[key]) for key in ("staged", "name", "selected")]
    except (ValueError, KeyError, TypeError):
        raise web.HTTPBadRequest(text="The request must be a JSON object with staged, name and selected.") from None
    try:
        return web.json_response(await asyncio.to_thread(finish_upload, *names))
    except (CCEError, OSError) as error:
        raise web.HTTPBadRequest(text=str(error)) from None


def add_routes() -> None:
    if server := getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None):
        server.routes.get("/cce/reports/{name}")(_report)
        server.routes.post("/cce/uploads")(_upload)
