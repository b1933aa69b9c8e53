"""Separate streams of seeds, so that no picture used for learning or choosing is ever used for scoring."""

import hashlib

from .choices import MAX_SEED
from .errors import require_range


def seeds_for(purpose: str, seed: int, count: int) -> list[int]:
    require_range("The seed", seed, 0, MAX_SEED)
    digests = (hashlib.sha256(f"{purpose}/{seed}/{index}".encode()).digest() for index in range(count))
    return [int.from_bytes(digest[:8], "big") & MAX_SEED for digest in digests]
