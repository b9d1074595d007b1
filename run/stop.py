"""Stopping early, at a step that all ranks agree on: for SIGTERM to any of them, a step limit or a time limit."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ckpt.settings import CheckpointSettings
from parallel.grid import Grid

VALIDATION_GRACE = 10.0  # seconds after SIGTERM; torchrun kills after 30, and the save needs the rest
MARGIN = 10.0  # seconds that a process spends outside the run: importing, and exiting
REASONS = ("SIGTERM", "the time limit", "--exit-after-step")


@contextmanager
def on_sigterm(action: Callable[[], object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class Stop:
    def __init__(self, settings: CheckpointSettings, grid: Grid, started: float) -> None:
        self.grid, self.last_step = grid, settings.exit_after_step or math.inf
        self.deadline = started + 60 * (settings.exit_duration_in_mins or math.inf) - MARGIN
        self.signalled = math.inf
        self.asked: float | None = None
        self.longest_step = 0.0

    def signal(self) -> None:
        self.signalled = min(self.signalled, time.monotonic())

    def reason(self, step: int, seconds_per_save: float) -> str | None:
        """Why to stop after this step, if so. There must be time for a step, a save in flight and one more."""
        now = time.monotonic()
        self.longest_step, self.asked = max(self.longest_step, now - (self.asked or now)), now
        late = now + self.longest_step + 2 * seconds_per_save > self.deadline
        votes = self._on_any_rank(self.signalled < math.inf, late, step >= self.last_step)
        return next((reason for reason, vote in zip(REASONS, votes) if vote), None)

    def urgent(self, seconds_per_save: float) -> bool:
        """Whether a validation must be given up for the save's sake."""
        now = time.monotonic()
        return any(
            self._on_any_rank(now > min(self.signalled + VALIDATION_GRACE, self.deadline - 2 * seconds_per_save))
        )

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        if self.grid.world.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32, device=self.grid.device)
        return self.grid.world.all_reduce(votes).wait().bool().tolist()
