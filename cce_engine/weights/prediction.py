"""Whether a model predicts the noise or v. A single file need not say, and a wrong guess would draw only mud."""

import re
from pathlib import Path

from ..files.reading import read_text
from ..files.tensors import TensorFile, Weights
from .architecture import LDM_UNET
from .families import SD2, Family

# ComfyUI's sign of SD 2.x's v-prediction checkpoints: this bias spreads wider in them than in the others.
TELLING_BIAS = LDM_UNET + "output_blocks.11.1.transformer_blocks.0.norm1.bias"
TELLING_SPREAD = 0.09
STATEMENT = re.compile(r"^\s*parameterization:\s*[\"']?(v|eps)\b|^[^#\n]*\.(V|Eps)Scaling\b", re.MULTILINE)


def predicts_v(path: Path, file: TensorFile, ldm: Weights, family: Family) -> bool:
    """By the first that speaks: a YAML config beside the file, a marker, the header, that config's default, a bias."""
    config = path.with_suffix(".yaml")
    if config.is_file() and (found := STATEMENT.search(read_text(config))):
        return (found[1] or found[2]).lower() == "v"
    if "v_pred" in ldm:
        return True
    if stated := file.metadata.get("modelspec.prediction_type"):
        return stated.startswith("v")
    if config.is_file() or family != SD2 or "cce_format" in file.metadata or TELLING_BIAS not in ldm:
        return False
    return ldm[TELLING_BIAS].read().float().std(unbiased=False).item() > TELLING_SPREAD
