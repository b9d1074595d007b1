"""The folder of a run's checkpoints. A name tells what a folder is, and only a rename changes that.

    step-00000100                 complete and durable
    step-00000200.TAG.partial     being written, or left by a kill; TAG starts with `first` if nothing came before
    step-00000050.removed         being deleted

So a kill at any instant leaves every `step-N` whole, and the next run sweeps up the rest.
"""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ckpt.index import INDEX, read_index
from errors import UserError, require

LOCK = ".lock"
KEEP = "keep"  # a checkpoint that holds a file of this name is never pruned
LOCK_PATIENCE = 5.0  # seconds for a killed run's last process to go


def _matching(folder: Path, pattern: str) -> list[Path]:
    paths = (path for path in folder.glob("step-*") if re.fullmatch(r"step-\d{8,}" + pattern, path.name))
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def published(folder: Path) -> list[Path]:
    """Oldest first."""
    return _matching(folder, "")


def debris(folder: Path) -> list[Path]:
    return _matching(folder, r"\.(\w+\.partial|removed)")


def find(path: Path) -> Path | None:
    """The checkpoint that `path` stands for: itself, or the newest of a run."""
    if (path / INDEX).exists():
        return path
    found = published(path / "checkpoints") or published(path)
    return found[-1] if found else None


def newest(folder: Path) -> Path | None:
    """What a run resumes from. None only if no save was ever finished."""
    if found := published(folder):
        return found[-1]
    for path in debris(folder):
        require(
            ".first" in path.name,
            f"{path} is unfinished, and the checkpoints before it are gone; restore one, or move {folder} away to "
            "start from the beginning",
        )
    return None


def sweep(folder: Path) -> None:
    for path in debris(folder):
        shutil.rmtree(path, ignore_errors=True)


def publish(partial: Path) -> None:
    """Each file in it is durable already. Make its entries durable, then its new name."""
    _sync(partial)
    partial.rename(partial.with_name(partial.name.split(".")[0]))
    for folder in partial.resolve().parents[:3]:  # checkpoints/ and the run's own folder may be new, too
        _sync(folder)


def _sync(folder: Path) -> None:
    with suppress(PermissionError):  # a folder that we cannot read is not one that we made
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Merit(NamedTuple):
    loss: float | None
    validation: tuple  # what decides the samples of that loss
    resumes: bool
    skipped: bool  # whether its last step overflowed, as all do once a run in fp16 has diverged

    @staticmethod
    def of(index: dict[str, Any]) -> "Merit":
        s, progress, scaler = index["settings"], index["progress"], index["counters"].get("scaler") or {}
        validation = progress["validation_samples"], (s.get("limit_val_batches") or 0) * s["global_batch_size"]
        return Merit(progress.get("val_loss"), validation, s["ckpt_save_optimizer"], scaler.get("skipped", False))


class Pruner:
    """Keeps the newest, the newest to resume from, and the `keep` with the lowest loss on the same samples."""

    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self.keep = folder, keep
        self.known: dict[Path, Merit] = {}  # an index is read once

    def prune(self) -> None:
        paths = published(self.folder)
        for path in set(paths) - self.known.keys():
            with suppress(UserError):  # touch nothing that is not provably ours
                self.known[path] = Merit.of(read_index(path))
        ours = {path: self.known[path] for path in paths if path in self.known}
        resumable = [path for path in ours if ours[path].resumes]
        kept = {paths[-1], *resumable[-1:], *[path for path in resumable if not ours[path].skipped][-1:]}
        for validation in {merit.validation for merit in ours.values()}:
            ranked = [(x.loss, path) for path, x in ours.items() if x.validation == validation and x.loss is not None]
            kept |= {path for _, path in sorted(ranked)[: self.keep]}
        for path in ours.keys() - kept:
            if not (path.is_symlink() or (path / KEEP).exists()):
                shutil.rmtree(path.rename(f"{path}.removed"), ignore_errors=True)


@contextmanager
def claim(run: Path) -> Iterator[str]:
    """Be the only live run in a folder. The operating system drops the lock however the process ends.

    Yields a word that it has written into the lock file: a rank that reads the same there sees the same folder.
    """
    made = [folder for folder in (run, *run.parents) if not folder.exists()]
    try:
        run.mkdir(parents=True, exist_ok=True)
        lock = (run / LOCK).open("ab", buffering=0)
    except OSError as error:
        raise UserError(f"cannot write to --experiment-dir {run}: {error.strerror}") from None
    with lock:
        # A run whose launcher was killed still finishes the save that it had begun: wait for that one.
        in_flight, deadline = debris(run / "checkpoints"), time.monotonic() + LOCK_PATIENCE
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if any(path.exists() for path in in_flight):
                    deadline = time.monotonic() + LOCK_PATIENCE
                require(time.monotonic() < deadline, f"another run is using {run}; choose another --experiment-dir")
                time.sleep(0.1)
            except OSError as error:
                raise UserError(f"cannot lock {run / LOCK}: {error.strerror}; use a file system with flock") from None
        try:
            word = os.urandom(8).hex()
            with suppress(OSError):  # a full disk is reported by whatever needs it next
                lock.truncate(0)
                lock.write(word.encode())
                os.fsync(lock.fileno())
            yield word
        finally:
            if [path.name for path in run.glob("*")] == [LOCK]:  # refused before it began: leave nothing behind
                with suppress(OSError):
                    (run / LOCK).unlink()
                    for folder in made:
                        folder.rmdir()
