"""CCE: has this Stable Diffusion model really forgotten the concept that was erased from it?

The verbs load on first use, so importing the package loads neither torch nor diffusers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core.errors import CCEError
from .core.version import __version__ as __version__

if TYPE_CHECKING:
    from .api.audit import audit
    from .api.check import check
    from .api.demo import demo
    from .api.erase import erase
    from .api.export import export
    from .api.generate import generate
    from .api.guards import make_guard
    from .api.harden import harden
    from .api.inspect import inspect
    from .api.invert import invert
    from .api.ratings import ratings
    from .api.study import study
    from .api.sweep import sweep
    from .defences.defence import Defence

__all__ = [
    "CCEError",
    "Defence",
    "audit",
    "check",
    "demo",
    "erase",
    "export",
    "generate",
    "harden",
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
    module = {"Defence": ".defences.defence", "make_guard": ".api.guards"}.get(name, f".api.{name}")
    return getattr(import_module(module, __name__), name)
