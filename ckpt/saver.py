"""Saving in the background, on all ranks at once.

    training    step n | forward, backward of n+1 | wait | update | ...
    a thread           | copy to the host         |      write, fsync | tell rank 0 | index, rename, prune

The state changes only in the update, so the copy hides behind the next step. One save runs at a time.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ckpt import directory
from ckpt.index import Slice, write_index
from ckpt.write import RankFile
from errors import UserError, require
from parallel.collectives import Group

THREAD_NAME = "checkpoint"


class Saver:
    def __init__(self, folder: Path, slices: Sequence[Slice], host: Group, keep: int | None) -> None:
        """`slices` are this rank's share of the live state. `host` is all ranks, on the CPU, for the saver alone."""
        self.folder, self.host, self.file = folder, host, RankFile(slices)
        self.pruner = None if keep is None else directory.Pruner(folder, keep)
        self.tag = host.exchange(os.urandom(4).hex())[0]  # a killed run's last ranks may still write under theirs
        self.copied = threading.Event()
        self.copied.set()
        self.error: BaseException | None = None
        self.seconds: float | None = None  # that the last save took
        self._start(self.file.pin)

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.error = error
            finally:
                self.copied.set()

        self.thread = threading.Thread(target=run, name=THREAD_NAME)
        self.thread.start()

    def save(self, step: int, about: dict[str, Any]) -> None:
        """Begin to save the state as it is now. Call `wait_for_copy` before changing it."""
        self.wait()
        ready = torch.cuda.current_stream(self.file.gpu).record_event() if self.file.gpu else None
        self.copied.clear()
        self._start(lambda: self._save(step, about, ready))

    def wait_for_copy(self) -> None:
        self.copied.wait()
        if error := self.error:
            self.error = None
            raise error

    def wait(self) -> None:
        self.thread.join()
        self.wait_for_copy()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self.file.unpin()

    def _save(self, step: int, about: dict[str, Any], ready: torch.cuda.Event | None) -> None:
        start = time.monotonic()
        is_first = self.host.exchange(not directory.published(self.folder))[0]
        tag = f"first{self.tag}" if is_first else self.tag
        partial = self.folder / f"step-{step:08}.{tag}.partial"
        path = partial / f"rank-{self.host.rank:05}.safetensors"
        try:
            partial.mkdir(parents=True, exist_ok=True)
            self.file.copy(ready)
            self.copied.set()
            receipt = self.file.write(path)
        except OSError as error:
            receipt = {"error": f"cannot write {path}: {error.strerror}"}
        receipts = self.host.exchange(receipt)
        failure = next((receipt["error"] for receipt in receipts if "error" in receipt), None)
        if self.host.rank == 0:
            try:
                if failure:
                    shutil.rmtree(partial, ignore_errors=True)  # most likely, space is short
                else:
                    write_index(partial, receipts, about)
                    directory.publish(partial)
                    if self.pruner:
                        self.pruner.prune()
            except OSError as error:
                raise UserError(f"cannot finish {partial}: {error.strerror}; earlier checkpoints are whole") from None
        require(not failure, f"{failure}; earlier checkpoints are whole, so make room and run the same command again")
        self.seconds = time.monotonic() - start
