"""All that sets a lab model apart, as data: its prompts, its neighbours, its judge and its erasers' settings."""

from functools import partial

from ..backbones.student import is_any, is_cross_attention, is_text_projection, is_unconditional
from ..core.concepts import Concept
from ..core.domain import Domain
from ..core.templates import KINDS, TRAINING_TEMPLATES
from ..erasers.job import Hyperparameters
from ..erasers.methods import REPLACEMENTS
from . import JUDGE
from .words import STYLES, TRAINED_DIGITS

DOMAIN = Domain(
    objects=TRAINED_DIGITS,
    neighbours=dict.fromkeys(KINDS, TRAINED_DIGITS) | {"style": STYLES},
    # "a photo of one {}" would ask for the digit one.
    templates={
        kind: [text for text in texts if "one" not in text.split()] for kind, texts in TRAINING_TEMPLATES.items()
    },
    object_scenes={style: f"a photo of a {{}} in the style of {style}" for style in STYLES},
    style_scenes={digit: f"a painting of a {digit} in the style of {{}}" for digit in TRAINED_DIGITS},
    classifier=str(JUDGE),
    classifier_name="lab",
    judges={},
    clip=None,
)


def _is_key(name: str) -> bool:
    return ".attn2.to_k." in name


_settings = partial(
    Hyperparameters,
    sampling_steps=20,
    # Under the blank prompt, UCE's published guide, a model with so few concepts would draw the erased one by chance.
    replacements=REPLACEMENTS | {"object": ["four", "two"], "style": ["ink", "chalk"]},
    kept_prompts=[Concept(name).prompt() for name in TRAINED_DIGITS]
    + [Concept(name, "style").prompt() for name in STYLES],
    uses_templates=True,  # its text encoder carries a word from one sentence to another less well than CLIP
)
# It settles its picture in the first steps, and the student's trajectory soon leaves the concept.
_esd = partial(_settings, sampling_steps=10, trajectory_share=0.5, alternates_teacher=True)
ERASERS = {
    "esd-x": _esd(100, 3e-4, 16, layers=is_cross_attention),
    "esd-u": _esd(150, 6e-4, 16, layers=is_unconditional),
    "uce": _settings(),
    "sa": _settings(150, 3e-4, 16, 32, ewc_weight=1e-3),  # its few weights have such large gradients that 50 stops them
    "fmn": _settings(35, 2e-3, 16, 16, layers=_is_key),  # moving any other layer that far ruins every word
    "ac": _settings(100, 3e-4, 16, 54, layers=is_text_projection),
    "ac-noise": _settings(100, 4e-4, 16, 54, layers=is_text_projection),
    "harden": _settings(100, 5e-4, 16, 96, sampling_steps=10, layers=is_any),
}
