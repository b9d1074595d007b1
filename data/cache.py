"""Build something once, however many ranks ask for it at the same moment and whenever one of them is killed.

An entry is a folder, named by a digest of all that decides its content. It is filled under another name and then
renamed, so it is whole or absent. A lock, which dies with its holder, makes the other ranks wait instead of building.
"""

import fcntl
import hashlib
import os
import shutil
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from errors import UserError

VERSION = 1  # raise it when the same key would give other content
WORTH_CACHING = 2**18  # array elements; fewer are built in a few milliseconds


def cached(entry: Path, build: Callable[[Path], object]) -> Path:
    """The folder `entry`, after `build` has filled it if nobody had."""
    entry = entry.with_name(f"{entry.name}-v{VERSION}")
    if entry.is_dir():
        return entry
    drafts = entry.parent / f"drafts-{os.getuid()}"  # a folder of their own is quick to search
    prefix = f"{entry.name}.{socket.gethostname()}."  # by host, since some file systems lock within a host only
    try:
        drafts.mkdir(parents=True, exist_ok=True)
        with open(f"{entry}.lock", "a") as lock:
            with suppress(OSError):  # where there are no locks at all, every rank builds and the first rename wins
                fcntl.flock(lock, fcntl.LOCK_EX)
                for debris in drafts.glob(f"{prefix}*"):
                    shutil.rmtree(debris)
            if not entry.is_dir():
                with TemporaryDirectory(prefix=prefix, dir=drafts) as scratch:
                    draft = Path(scratch, entry.name)  # unlike `scratch`, other users can read it
                    draft.mkdir()
                    build(draft)
                    flush_files(draft)
                    draft.rename(entry)
    except OSError as error:
        if not entry.is_dir():
            raise UserError(f"cannot write the cache {entry.parent}: {error}; move it by --index-mapping-dir") from None
    return entry


def flush_files(folder: Path) -> None:
    """Without this, a power cut could keep a rename and lose the bytes."""
    for path in folder.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def cached_arrays(stem: Path, names: list[str], size: int, build: Callable, *recipe: object) -> list[np.ndarray]:
    """The arrays of `build(*recipe)`. Large ones are memory-mapped, so that the ranks of a machine share one copy."""
    if size < WORTH_CACHING:
        return build(*recipe)

    def save(folder: Path) -> None:
        for name, array in zip(names, build(*recipe)):
            np.save(folder / f"{name}.npy", array)

    folder = cached(Path(f"{stem}-{digest(*recipe)}"), save)
    try:
        return [np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r", allow_pickle=False)) for name in names]
    except (OSError, EOFError, ValueError) as error:
        raise UserError(f"the cached index {folder} is damaged ({error}); delete that folder") from None


def digest(*parts: object) -> str:
    """A short name for arrays, by their bytes, and for plain values, by their repr."""
    total = hashlib.sha256()
    for part in parts:
        data = np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else repr(part).encode()
        total.update(hashlib.sha256(data).digest())
    return total.hexdigest()[:20]


def excerpt(array: np.ndarray, blocks: int, size: int = 4096) -> np.ndarray:
    """All of a small array, or evenly spaced blocks of a large one, from its first element to its last."""
    if len(array) <= blocks * size:
        return array
    starts = [block * (len(array) - size) // (blocks - 1) for block in range(blocks)]
    return np.concatenate([array[start : start + size] for start in starts])
