"""Stopping early, at a step that all ranks agree on: for a signal to any of them, a step limit or a time limit."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from ckpt.settings import CheckpointSettings
from parallel.grid import Grid

VALIDATION_GRACE = 10.0  # seconds after SIGTERM; torchrun kills after 30, and the save needs the rest
MARGIN = 10.0  # seconds that a process spends outside the run: importing, and exiting
REASONS = ("Ctrl-C", "SIGTERM", "the time limit", "--exit-after-step")


@contextmanager
def on_signal(number: int, action: Callable[[], object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(number) == signal.SIG_IGN:
        yield  # only the main thread may handle signals, and a shell has its background jobs ignore Ctrl-C
        return
    previous = signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(number, previous)


class Stop:
    def __init__(self, settings: CheckpointSettings, grid: Grid, started: float) -> None:
        self.grid, self.last_step = grid, settings.exit_after_step or math.inf
        self.deadline = started + 60 * (settings.exit_duration_in_mins or math.inf) - MARGIN
        self.signalled, self.interrupted = math.inf, False
        self.asked: float | None = None  # when the last step ended
        self.longest_step = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        with on_signal(signal.SIGTERM, self._note_time), on_signal(signal.SIGINT, self._interrupt):
            yield
        if self.interrupted:  # the work is saved; whatever was to follow this run must not start
            raise KeyboardInterrupt

    def _note_time(self) -> None:
        self.signalled = min(self.signalled, time.monotonic())

    def _interrupt(self) -> None:
        if self.interrupted or self.asked is None:  # the user insists, or there is nothing to lose yet
            raise KeyboardInterrupt
        self.interrupted = True
        self._note_time()
        if self.grid.world.rank == 0:
            with suppress(BrokenPipeError):  # not by `print`, into which we may have cut
                os.write(2, b"\nfinishing this step; Ctrl-C again quits at once\n")

    def reason(self, step: int, seconds_per_save: float) -> str | None:
        """Why to stop after this step, if so. There must be time for a step, a save in flight and one more."""
        now = time.monotonic()
        self.longest_step, self.asked = max(self.longest_step, now - (self.asked or now)), now
        late = now + self.longest_step + 2 * seconds_per_save > self.deadline
        votes = self._on_any_rank(self.interrupted, self.signalled < math.inf, late, step >= self.last_step)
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
