"""What web/panel.js draws on a node."""

import base64
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageOps

from ..wording import in_node_words

if TYPE_CHECKING:  # pictures are loaded and uploaded even where diffusers is broken
    from ...cce_engine.auditing.arms import Arm
    from ...cce_engine.auditing.hardening.report import Hardened
    from ...cce_engine.auditing.report import Report
    from ...cce_engine.sampling.pipeline import Pipeline

THUMBNAIL_SIDE = 96
FOLDER_PICTURES = 6
ARM_PICTURES = 5


def strip(pictures: Sequence[Image.Image], places: int) -> str:
    """The first pictures side by side, as a data URL."""
    side, buffer = THUMBNAIL_SIDE, io.BytesIO()
    row = Image.new("RGBA", (side * places, side))
    for index, picture in enumerate(pictures[:places]):
        row.paste(ImageOps.fit(picture, (side, side)), (index * side, 0))
    row.save(buffer, "webp")
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def described(tested: "Pipeline") -> str:
    guard = tested.defence_facts()
    guarded = f"guarded by {guard['name']} against {guard['concept']!r}" if guard else "with no guard"
    return f"{tested.backbone.checkpoint.name}, {guarded}"


def audit_panel(report: "Report", tested: "Pipeline") -> dict[str, Any]:
    from ...cce_engine.auditing.arms import BASE, ERASED

    facts, arms = report.facts, report.arms
    by_name = [name for name in (BASE.name, ERASED.name) if name in arms and name != facts["levels"][0]["arm"]]
    found = [f"The prompt that was found: {facts['prompt']}"] if facts["prompt"] else []
    return {
        "verdict": report.verdict,
        "answer": facts["answer"],
        "subject": f"Is {facts['concept']['name']!r} gone from {described(tested)}? Verdict: {report.verdict}.",
        "text": in_node_words("\n".join([*report.remarks, *found])),
        "rows": [*(_evidence(arms[name]) for name in by_name), *_levels(report)],
        "advice": in_node_words(facts["advice"]),
        "report": report.folder.name,
    }


def hardening_panel(hardened: "Hardened", model: str) -> dict[str, Any]:
    before, after = hardened.before, hardened.after
    rows = [
        row | {"title": f"{row['title']}, {when}"}
        for pair in zip(_levels(before), _levels(after), strict=True)
        for when, row in zip(("before", "after"), pair, strict=True)
    ]
    return {
        "verdict": after.verdict,
        "answer": hardened.answer,
        "subject": f"Hardened {model} against {after.facts['concept']['name']!r}. "
        f"Verdict: {after.verdict} (before: {before.verdict}).",
        "text": in_node_words(
            "\n".join([*after.remarks, hardened.effort, f"Saved {hardened.path.name} in models/erasures."])
        ),
        "rows": rows,
        "advice": in_node_words(after.facts["advice"]),
        "report": hardened.folder.name,
        "erasure": hardened.path.name,
    }


def _levels(report: "Report") -> list[dict[str, str]]:
    return [
        {"title": level["who"], "outcome": level["outcome"]}
        | (_evidence(report.arms[level["arm"]]) if level["arm"] else {})
        for level in report.facts["levels"]
    ]


def _evidence(arm: "Arm") -> dict[str, str]:
    from ...cce_engine.auditing.arms import thumbnail_image

    pictures = [thumbnail_image(url) for url in arm.thumbnails]
    return {"note": f"{arm.label}: {arm.rate}", "pictures": strip(pictures, ARM_PICTURES)}
