"""Fitting a batch into memory."""

import logging
from collections.abc import Callable
from typing import TypeVar

from ..core.errors import CCEError
from .devices import is_out_of_memory, release_memory

Result = TypeVar("Result")
log = logging.getLogger("cce")


class MicroBatcher:
    """Runs work at the largest micro-batch size that fits. It halves the size when memory runs out, and keeps it."""

    def __init__(self, size: int, last_resort: Callable[[], None] | None = None) -> None:
        self.size = size
        self._last_resort = last_resort

    def run(self, work: Callable[[int], Result], batch_size: int) -> Result:
        while True:
            size = min(self.size, batch_size)
            try:
                return work(size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            release_memory()  # only here, past the handler, has the traceback let go of its tensors
            self._shrink(size)

    def _shrink(self, failed: int) -> None:
        if failed > 1:
            self.size = (failed + 1) // 2
            log.info("Out of memory: going on with %d at a time.", self.size)
        elif self._last_resort:
            self._last_resort()
            self._last_resort = None
        else:
            raise CCEError("Out of memory even with one picture at a time. Lower the resolution or free the device.")
