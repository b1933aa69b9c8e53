"""`python -m benchmarks.small_devices`: peak memory at full size, counted on the meta device. It needs no GPU."""

import gc
import sys
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from cce_engine.files.tensors import LazyTensor
from cce_engine.lab.full_size import ARCHITECTURES, random_checkpoint
from cce_engine.runtime.optimizer import Optimizer
from cce_engine.weights.checkpoint import Checkpoint

from .stages import Stages, audit_stages, hardening_stages, sa_stages
from .tables import header, row

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from stand_in import DEVICE, card_of

OVERHEAD = 1.5e9  # bytes of a card that the driver, the desktop and gaps between tensors are taken to use
MAC_SHARE = 2 / 3  # of a 16 GB Mac's memory, that Metal recommends at most


@dataclass(frozen=True)
class Case:
    job: str
    family: str
    dtype: str
    gigabytes: int
    is_mac: bool = False
    stages: Stages = audit_stages
    stage_count: int | None = None  # to stop after the first few

    @property
    def limit(self) -> int:
        size = self.gigabytes * 2**30
        return int(size * MAC_SHARE if self.is_mac else size - OVERHEAD)


CASES = {
    "card": Case("SD 1.x audit", "sd1", "fp16", 8),
    "card in fp32": Case("SD 1.x audit", "sd1", "fp32", 8),
    "mac": Case("SD 1.x audit", "sd1", "fp16", 16, is_mac=True),
    "mac in fp32": Case("SD 1.x audit", "sd1", "fp32", 16, is_mac=True),
    "sdxl": Case("SDXL audit", "sdxl", "fp16", 12),
    "sdxl in fp32": Case("SDXL audit", "sdxl", "fp32", 24),
    "sa": Case("SA on all of SD 1.x's UNet", "sd1", "fp16", 24, stages=sa_stages),
    "hardening": Case("SD 1.x hardening", "sd1", "fp16", 16, stages=hardening_stages),
}


def count(case: Case, checkpoint: Checkpoint | None = None) -> dict[str, int]:
    """Each stage's peak in bytes, with the engine told of no more room than the limit."""
    backward = Optimizer._backward

    def shortened(optimizer: Optimizer, loss: Any, batch_size: int, size: int) -> torch.Tensor:
        parts = 2 if optimizer.steps else 1  # the second adds to gradients, and any further ones repeat it
        return backward(optimizer, loss, min(batch_size, parts * size), size)

    gc.collect()
    with (
        card_of(case.limit, is_hollow=True, is_mps=case.is_mac) as card,
        patch.object(Optimizer, "_backward", shortened),
        patch("cce_engine.runtime.optimizer.has_fused_adam", lambda device: not case.is_mac),
        patch.multiple("cce_engine.backbones.loader", tensor_digest=_no_digest, fingerprint_of=_no_digest),
    ):
        before, peaks = card.used, {}
        stages = case.stages(checkpoint or _without_values(case.family), DEVICE, case.dtype)
        for stage in islice(stages, case.stage_count):
            peaks[stage], card.peak = card.peak - before, card.used
    return peaks


def _no_digest(*given: Any, **options: Any) -> str:
    return ""


def _without_values(family: str) -> Checkpoint:
    checkpoint, zero = random_checkpoint(ARCHITECTURES[family]), torch.zeros((), dtype=torch.float16)
    shapes = checkpoint.architecture.shapes
    return replace(checkpoint, weights={name: LazyTensor(s, partial(zero.expand, s)) for name, s in shapes.items()})


def main() -> None:
    header("Job", "Precision", "Device", "Limit, GB", "Peak, GB", "Reached in")
    for case in CASES.values():
        stage, peak = max(count(case).items(), key=lambda item: item[1])
        device = f"{case.gigabytes} GB {'Mac' if case.is_mac else 'card'}"
        row(case.job, case.dtype, device, f"{case.limit / 1e9:.1f}", f"{peak / 1e9:.1f}", stage)


if __name__ == "__main__":
    main()
