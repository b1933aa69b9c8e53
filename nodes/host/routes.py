"""The one route that the pack adds: an audit's report. The host's own /view would only download it."""

import sys
from pathlib import Path
from typing import Any

# The page runs no script, and has no access to the host's origin even if the file was tampered with.
HEADERS = {"Content-Security-Policy": "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"}


def audits_folder() -> Path:
    import folder_paths

    return Path(folder_paths.get_output_directory(), "cce")


async def _report(request: Any) -> Any:
    from aiohttp import web

    pages = {page.parent.name: page for page in audits_folder().glob("*/report.html")}
    if request.match_info["name"] not in pages:
        raise web.HTTPNotFound(text="There is no such audit in output/cce.")
    return web.FileResponse(pages[request.match_info["name"]], headers=HEADERS)


def add_routes() -> None:
    if server := getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None):
        server.routes.get("/cce/reports/{name}")(_report)
