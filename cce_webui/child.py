"""The `cce` command on the host's Python. Its first argument is the private package folder, or empty for none."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

# Other extensions install these in versions that break the import of diffusers, which uses them only if it finds them.
HIDDEN = ("peft", "xformers", "bitsandbytes")
SHOWN_PICTURES = 4


def with_result(run: Callable[..., Any], verb: str, **arguments: Any) -> Any:
    """Prints what the tab shows and no file holds: each arm's first pictures, or what a check found."""
    result = run(verb, **arguments)
    if verb == "audit":
        pictures = {
            name: [{"url": url, "seen": arm.seen[index]} for index, url in enumerate(arm.thumbnails[:SHOWN_PICTURES])]
            for name, arm in result.arms.items()
        }
        print(json.dumps({"result": pictures}), flush=True)
    elif verb == "check":
        print(json.dumps({"result": vars(result)}), flush=True)
    return result


if __name__ == "__main__":
    packages = sys.argv.pop(1)
    sys.path[:1] = filter(None, [packages, str(Path(__file__).resolve().parents[1])])
    sys.modules.update(dict.fromkeys(HIDDEN))  # type: ignore[arg-type]
    from cce_engine.cli import commands

    commands._run = partial(with_result, commands._run)
    commands.main(prog_name="cce")
