"""CCE: has this Stable Diffusion model really forgotten the concept that was erased from it?

The verbs load on first use, so importing the package loads neither torch nor diffusers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import CCEError

if TYPE_CHECKING:
    from .guidance import make_guard
    from .verbs.audit import audit
    from .verbs.demo import demo
    from .verbs.erase import erase
    from .verbs.export import export
    from .verbs.generate import generate
    from .verbs.inspect import inspect
    from .verbs.invert import invert
    from .verbs.ratings import ratings
    from .verbs.study import study
    from .verbs.sweep import sweep

__version__ = "0.2.0"
__all__ = [
    "CCEError",
    "audit",
    "demo",
    "erase",
    "export",
    "generate",
    "inspect",
    "invert",
    "make_guard",
    "ratings",
    "study",
    "sweep",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".guidance" if name == "make_guard" else f".verbs.{name}", __name__), name)
