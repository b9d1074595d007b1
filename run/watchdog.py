"""When one rank fails, all leave at once, and only the first cause is shown.

Left alone, the others would sit in a collective until its timeout, and then bury the cause under their own errors.
So each rank has a line of its own to rank 0, on the CPU, with a thread listening at either end. A rank's last words
go up the line: "done", or why it failed. Rank 0 prints the first failure and sends every rank the exit status.
The operating system closes a line however a process ends, which is how a rank that was killed is noticed.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from ckpt.saver import THREAD_NAME
from errors import describe

MESSAGE_BYTES = 2**14  # a status, then text


@contextmanager
def fail_together(timeout: timedelta) -> Iterator[None]:
    """`timeout` is for making the lines."""
    watchdog = _Watchdog(timeout)
    try:
        yield
    except BaseException as error:
        if isinstance(error, RuntimeError):
            time.sleep(1)  # a collective's error may be the echo of another rank's death: let that news go first
        watchdog.fail(*describe(error, f"rank {watchdog.rank} failed:\n"))
    watchdog.finish()


class _Watchdog:
    def __init__(self, timeout: timedelta) -> None:
        self.rank = dist.get_rank()
        self.peers = range(1, dist.get_world_size()) if self.rank == 0 else range(1)
        self.line = dist.new_group(backend="gloo", timeout=timeout)
        self.leaving = threading.Lock()
        self.listeners = [threading.Thread(target=self._listen, args=(peer,), daemon=True) for peer in self.peers]
        for listener in self.listeners:
            listener.start()

    def finish(self) -> None:
        """Returns once every rank has finished."""
        if self.rank:
            self._tell(0, "")
        for listener in self.listeners:
            listener.join()
        if not self.rank:
            self._tell(0, "")
        dist.destroy_process_group(self.line)

    def fail(self, status: int, text: str) -> NoReturn:
        if self.rank:
            self._tell(status, text)
            self.listeners[0].join(30)  # rank 0's answer ends this process
        self._leave(status, text)

    def _listen(self, peer: int) -> None:
        message = torch.zeros(MESSAGE_BYTES, dtype=torch.uint8)
        try:
            self.line.recv([message], peer, 0).wait(timedelta(days=3650))
        except RuntimeError:
            text = f"error: rank {peer} died without a word; it may have been killed for lack of memory\n"
            self._leave(1, text if self.rank <= 1 else "")  # rank 1 speaks for rank 0
        if status := int(message[0]):
            self._leave(status, message[1:].numpy().tobytes().rstrip(b"\0").decode(errors="replace"))

    def _tell(self, status: int, text: str) -> None:
        """Rank 0 tells all the others; any other tells rank 0."""
        message = (bytes([status]) + text.encode(errors="replace")[1 - MESSAGE_BYTES :]).ljust(MESSAGE_BYTES, b"\0")
        for peer in self.peers:
            with suppress(RuntimeError):  # it is gone already
                dist.send(torch.frombuffer(bytearray(message), dtype=torch.uint8), peer, group=self.line)

    def _leave(self, status: int, text: str) -> NoReturn:
        with self.leaving:  # never released: later causes wait here for the end
            print(text, end="", file=sys.stderr, flush=True)
            if not self.rank:
                self._tell(status, "")
            _exit(status)


@contextmanager
def follow_launcher(launcher: int) -> Iterator[None]:
    """A launcher that is killed leaves its ranks running, where they would hold the GPUs and the run's folder."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            if os.getppid() != launcher:
                _exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _exit(status: int) -> NoReturn:
    """From any thread, and whatever the main one is stuck in. A save in flight is finished first."""
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME and thread.is_alive():
            thread.join()
    os._exit(status)
