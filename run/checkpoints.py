"""A run's own checkpoints: it claims their folder, loads its origin, and from then on saves."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ckpt import directory
from ckpt.foreign import adapters
from ckpt.foreign.formats import open_source
from ckpt.foreign.source import Source
from ckpt.saver import Saver
from data.corpus import Corpus
from data.tokenizer import Tokenizer
from errors import require, user_path
from parallel.grid import Grid
from run.origin import Origin, choose_origin
from run.settings import Settings
from run.state import Progress, State

SLOW_DISK = 100e6  # bytes per second and rank: the guess until a save has been timed


@contextmanager
def open_checkpoints(s: Settings, grid: Grid, tokenizer: Tokenizer, source: Source | None) -> Iterator["Checkpoints"]:
    """`source` is the one of `configure`. A save in flight is finished on any way out."""
    with _claim(s, grid) as newest:
        if newest and not (source and source.path == newest):
            source = open_source(newest)
        origin = choose_origin(s, tokenizer.to_json(), source, has_saved=bool(newest))
        origin.progress.plan(s)
        with closing(Checkpoints(s, grid, tokenizer.to_json(), origin)) as checkpoints:
            yield checkpoints


@contextmanager
def _claim(s: Settings, grid: Grid) -> Iterator[Path | None]:
    """Rank 0 locks the run's folder, and tells all which checkpoint is the newest there."""
    with ExitStack() as stack:
        newest, word, lock, folder = None, None, s.folder / directory.LOCK, s.folder / "checkpoints"
        if grid.world.rank == 0:
            word = stack.enter_context(directory.claim(s.folder))
            newest = directory.newest(folder)
        name, word = grid.host.exchange([newest and newest.name, word])[0]
        require(
            s.disable_checkpointing or grid.world.rank == 0 or (lock.exists() and lock.read_text() == word),
            f"rank {grid.world.rank} does not see --experiment-dir {s.folder}; put it on storage that all nodes share",
        )
        if s.resume_from_path:
            require(
                user_path(s.resume_from_path).resolve() not in directory.published(folder.resolve())[:-1],
                f"{s.folder} has got further than --resume-from-path {s.resume_from_path}; to go back to it, choose "
                "another --experiment-dir",
            )
        yield folder / name if name else None


class Checkpoints:
    def __init__(self, s: Settings, grid: Grid, tokenizer: str, origin: Origin) -> None:
        self.s, self.grid, self.origin = s, grid, origin
        self.folder = s.folder / "checkpoints"
        self.saver: Saver | None = None
        self.constant: dict[str, Any] = {"tokenizer": tokenizer}  # the index's entries that every save repeats

    def restore(self, state: State, corpus: Corpus) -> list[str]:
        """Load what the run starts from, and get ready to save. Return lines for the log."""
        s, origin, self.state = self.s, self.origin, state
        origin.load(state, corpus.fingerprint)
        if not origin.checkpoint and directory.debris(self.folder):
            origin.notes.insert(0, "the beginning, since the first save was cut short")
        if self.grid.world.rank == 0:
            directory.sweep(self.folder)
        if s.disable_checkpointing:
            return origin.notes

        self.constant |= {"dna": corpus.train.rule.dna, "resumed_from": origin.resumed_from}
        unsaved: set[str] = set()
        if s.lora_dim and origin.source:
            unsaved, checked = origin.names, origin.checkpoint.index["base"] if origin.checkpoint else None
            self.constant["base"] = adapters.point_to(origin.source, unsaved, self.folder, checked)
            if origin.source.own:
                with suppress(OSError):  # its own run must not prune it now
                    (origin.source.path / directory.KEEP).touch()
        slices = state.slices(s.ckpt_save_optimizer, once=True, without=unsaved)
        self.saver = Saver(self.folder, slices, self.grid.host, s.save_top_k)
        return origin.notes

    def wait_for_copy(self) -> None:
        if self.saver:
            self.saver.wait_for_copy()

    def save(self, progress: Progress) -> None:
        if self.saver:
            about = {"settings": asdict(self.s), "progress": asdict(progress), "counters": self.state.counters()}
            self.saver.save(progress.step, about | self.constant)
            progress.val_loss = None  # it ranks one checkpoint only
            if not self.s.ckpt_async_save:
                self.saver.wait()

    def close(self) -> None:
        if self.saver:
            self.saver.close()

    @property
    def seconds_per_save(self) -> float:
        if not self.saver:
            return 0.0
        return self.saver.seconds or self.saver.file.size / SLOW_DISK
