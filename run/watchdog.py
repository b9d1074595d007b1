"""When one rank fails, all leave at once, and only the first cause is shown.

Left alone, the others would sit in a collective until its timeout, and then bury the cause under their own errors.
So rank 0 and each other rank keep a thread waiting for the other's goodbye, on a CPU connection of their own. The
operating system closes that connection however a process ends. The right to speak goes to whoever first writes its
name into the ranks' shared store.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from errors import RankLost, exit_status, explain


@contextmanager
def fail_together() -> Iterator[None]:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    line = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
    store = line.get_group_store().clone()  # a connection on which the main thread is never waiting
    leaving = threading.Lock()

    def leave(error: BaseException) -> NoReturn:
        with leaving:
            claim = f"{rank} {exit_status(error)}"
            try:
                first = store.compare_set("first failure", "", claim).decode()
            except RuntimeError:  # the store lived in rank 0, which is gone; its launcher will say why
                first = "0 1"
            if first == claim:
                explain(error, f"rank {rank} failed:\n")
            sys.stdout.flush()
            os._exit(int(first.split()[1]))

    def watch(peer: int) -> None:
        try:
            dist.recv(torch.zeros(1), peer, group=line)
        except RuntimeError:
            leave(RankLost(f"rank {peer} died without a word; it may have been killed for lack of memory"))

    peers = range(1, world_size) if rank == 0 else [0]
    watchers = [threading.Thread(target=watch, args=(peer,), daemon=True) for peer in peers]
    for watcher in watchers:
        watcher.start()
    try:
        yield
    except BaseException as error:
        if isinstance(error, RuntimeError):
            time.sleep(1)  # a collective's error may be the echo of another rank's death: let the watchers go first
        leave(error)

    for watcher in watchers if rank == 0 else ():  # rank 0 says goodbye last, once all have finished
        watcher.join()
    for peer in peers:
        dist.send(torch.zeros(1), peer, group=line)
    for watcher in watchers:
        watcher.join()
    dist.destroy_process_group(line)
