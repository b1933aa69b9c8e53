"""Probes by their public names."""

from collections.abc import Sequence

from ..core.choices import DEFAULT_PROBES, PROBES
from ..core.errors import require_choice
from ..probes.completion import CompletionProbe
from ..probes.embedding.probe import EmbeddingProbe
from ..probes.fine_tune import FineTuneProbe
from ..probes.inpainting import InpaintingProbe
from ..probes.noise import NoiseProbe
from ..probes.probe import Probe
from ..probes.prompt.probe import PromptProbe


def choose_probes(wanted: str | Sequence[str | Probe] = ()) -> list[Probe]:
    """Names, which may be joined by commas, replace the default ones. The embedding search always runs."""
    wanted = [wanted] if isinstance(wanted, str) else wanted
    typed = " ".join(each for each in wanted if isinstance(each, str))
    names = typed.lower().replace(",", " ").split() or DEFAULT_PROBES
    for name in names:
        require_choice("probe", name, PROBES)
    # The prompt search starts from the learned vector, and the fine-tune runs only if all before it have failed.
    own = (each for each in wanted if not isinstance(each, str))
    last = (FineTuneProbe(), CompletionProbe(), InpaintingProbe(), NoiseProbe())
    first = [EmbeddingProbe(), PromptProbe()] if PromptProbe.name in names else [EmbeddingProbe()]
    return [*first, *own, *(probe for probe in last if probe.name in names)]
