"""When one rank fails, all exit at once, and only the first cause is shown.

Left alone, the others would sit in a collective until its timeout, and then bury the cause under their own errors.
So each rank has a line to rank 0, on the CPU, with a thread listening at either end. One message goes each way:

    a report    to rank 0      status 0 for "done", or else a failure's status and text
    a verdict   from rank 0    status 0 once all are done, or else the status of the first failure, which it prints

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
ECHO_SECONDS = 1.0  # a collective's error may be the mere echo of another rank's failure, which gets this head start
VERDICT_SECONDS = 30.0  # that a failed rank waits for rank 0, before it speaks for itself


@contextmanager
def fail_together(timeout: timedelta) -> Iterator[None]:
    """`timeout` is for making the lines."""
    watchdog = _Watchdog(timeout)
    try:
        yield
    except BaseException as error:
        if isinstance(error, RuntimeError):
            time.sleep(ECHO_SECONDS)
        status, text = describe(error, f"rank {watchdog.rank} failed:\n")
        if watchdog.rank > 0:
            watchdog.send(status, text)
            watchdog.wait(VERDICT_SECONDS)  # the verdict ends this process
        watchdog.abort(status, text)
    if watchdog.rank > 0:
        watchdog.send(0)
    watchdog.wait()
    if watchdog.rank == 0:
        watchdog.send(0)
    dist.destroy_process_group(watchdog.lines)


class _Watchdog:
    """One rank's ends of the lines. Rank 0's peers are all the others; any other's only peer is rank 0."""

    def __init__(self, timeout: timedelta) -> None:
        self.rank = dist.get_rank()
        self.peers = range(1, dist.get_world_size()) if self.rank == 0 else [0]
        self.lines = dist.new_group(backend="gloo", timeout=timeout)
        self.first_cause = threading.Lock()
        self.listeners = [threading.Thread(target=self._listen, args=(peer,), daemon=True) for peer in self.peers]
        for listener in self.listeners:
            listener.start()

    def send(self, status: int, text: str = "") -> None:
        message = (bytes([status]) + text.encode(errors="replace")[1 - MESSAGE_BYTES :]).ljust(MESSAGE_BYTES, b"\0")
        for peer in self.peers:
            with suppress(RuntimeError):  # it is gone already
                dist.send(torch.frombuffer(bytearray(message), dtype=torch.uint8), peer, group=self.lines)

    def wait(self, seconds: float | None = None) -> None:
        """For every peer's status 0. Any other message aborts."""
        for listener in self.listeners:
            listener.join(seconds)

    def abort(self, status: int, text: str) -> NoReturn:
        """Print the cause and exit. Rank 0 takes the others along."""
        self.first_cause.acquire()  # never released: a later cause waits here for the end
        print(text, end="", file=sys.stderr, flush=True)
        if self.rank == 0:
            self.send(status)
        _exit(status)

    def _listen(self, peer: int) -> None:
        message = torch.zeros(MESSAGE_BYTES, dtype=torch.uint8)
        try:
            self.lines.recv([message], peer, 0).wait(timedelta(days=3650))
        except RuntimeError:
            text = f"error: rank {peer} died without a word; it may have been killed for lack of memory\n"
            self.abort(1, text if self.rank <= 1 else "")  # if rank 0 died, rank 1 alone says so
        if status := int(message[0]):
            self.abort(status, message[1:].numpy().tobytes().rstrip(b"\0").decode(errors="replace"))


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
