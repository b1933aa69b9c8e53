"""The optimisation loop shared by the lab's networks."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import trange


def fit(network: nn.Module, loss: Callable[[], Tensor], steps: int, learning_rate: float, name: str) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), learning_rate, betas=(0.9, 0.98), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, total_steps=steps, pct_start=0.04, anneal_strategy="linear", cycle_momentum=False
    )
    reduced = torch.cpu._is_avx512_bf16_supported()
    network.train()
    average = 0.0
    for step in (bar := trange(steps, desc=name, mininterval=10)):
        # The fused attention kernel's backward pass is slow in bfloat16 on a CPU.
        with torch.autocast("cpu", torch.bfloat16, enabled=reduced), sdpa_kernel(SDPBackend.MATH):
            value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0, error_if_nonfinite=True, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        average += (value.item() - average) / min(step + 1, 100)
        bar.set_postfix(loss=f"{average:.4f}", refresh=False)
    network.eval()
