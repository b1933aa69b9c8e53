"""The `cce` command on the host's Python. Its first argument is the private package folder, or empty for none."""

import sys
from pathlib import Path

# Other extensions install these in versions that break the import of diffusers, which uses them only if it finds them.
HIDDEN = ("peft", "xformers", "bitsandbytes")


if __name__ == "__main__":
    packages = sys.argv.pop(1)
    sys.path[:1] = filter(None, [packages, str(Path(__file__).resolve().parents[1])])
    sys.modules.update(dict.fromkeys(HIDDEN))  # type: ignore[arg-type]
    from cce_engine.cli.commands import main

    main(prog_name="cce")
