"""A run's dealings with checkpoints: what it starts from, whether that fits, and its saves."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from ckpt import directory
from ckpt.foreign import adapters
from ckpt.foreign.contents import JOB_SETTINGS
from ckpt.foreign.source import MEAN, SQUARE, Source, open_base, open_source
from ckpt.read import Checkpoint
from ckpt.saver import Saver
from data.corpus import Corpus
from data.tokenizer import Tokenizer
from errors import require
from model.lora import FineTuneSettings
from model.settings import ModelSettings
from parallel.grid import Grid
from run.build import whole_shapes
from run.fit import check_fit, check_move, refuse_nemos_folder
from run.parse import flag
from run.settings import Settings
from run.state import Progress, State, describe

MAY_CHANGE_ON_RESUME = {"hidden_dropout", "attention_dropout", "init_method_std"}
SLOW_DISK = 100e6  # bytes per second and rank: the guess until a save has been timed


@contextmanager
def open_checkpoints(s: Settings, grid: Grid, tokenizer: Tokenizer) -> Iterator["Checkpoints"]:
    """Claim the run's folder. However the run ends, a save in flight is finished before it is given up."""
    with ExitStack() as stack:
        latest, word, lock = None, None, s.folder / directory.LOCK
        if grid.world.rank == 0:
            word = stack.enter_context(directory.claim(s.folder))
            latest = directory.newest(s.folder / "checkpoints")
        name, word = grid.host.exchange([latest and latest.name, word])[0]
        require(
            s.disable_checkpointing or grid.world.rank == 0 or (lock.exists() and lock.read_text() == word),
            f"rank {grid.world.rank} does not see --experiment-dir {s.folder}; put it on storage that all nodes share",
        )
        yield Checkpoints(s, grid, tokenizer, Checkpoint(s.folder / "checkpoints" / name) if name else None, stack)


class Checkpoints:
    def __init__(
        self, s: Settings, grid: Grid, tokenizer: Tokenizer, latest: Checkpoint | None, stack: ExitStack
    ) -> None:
        self.s, self.grid, self.tokenizer, self.latest, self.stack = s, grid, tokenizer.to_json(), latest, stack
        self.saver: Saver | None = None
        self.progress, self.moments = Progress(), bool(s.resume_from_path or s.restore_optimizer_from_ckpt)
        if latest and s.resume_from_path:
            require(
                Path(s.resume_from_path).expanduser().resolve()
                not in directory.published(latest.folder.resolve().parent)[:-1],
                f"{s.folder} has got further than --resume-from-path {s.resume_from_path}; to go back to it, choose "
                "another --experiment-dir",
            )
        path = None if latest else s.resume_from_path or s.ckpt_dir
        self.source = open_source(Path(path), self.moments) if path else None
        self.base: dict[str, Any] | None = None  # under LoRA: where the frozen weights are, so as not to save them
        self.changed: list[str] = []  # settings of a run that moves here
        if self.source and s.resume_from_path:
            self.latest = self.source.own
            if not self.latest:
                self.progress, self.changed = check_move(self.source, s)
        elif not latest:
            refuse_nemos_folder(s.folder)
        if self.latest:
            self.progress = Progress(**self.latest.index["progress"] | {"val_loss": None})
            self._check_resume(self.latest)
        self.progress.plan(s)

    def _check_resume(self, latest: Checkpoint) -> None:
        s, stored = self.s, latest.index["settings"]
        way_out = "for a new run, choose another --experiment-dir"
        fixed = (field.name for field in (*fields(ModelSettings), *fields(FineTuneSettings)))
        for name in (name for name in fixed if name not in MAY_CHANGE_ON_RESUME):
            then, now = stored.get(name, getattr(Settings, name)), getattr(s, name)
            require(then == now, f"{flag(name)} is {now}, but {latest.folder} was trained with {then}; {way_out}")
        require(latest.index["tokenizer"] == self.tokenizer, f"{latest.folder} has another tokenizer; {way_out}")
        require(
            stored["ckpt_save_optimizer"] or self.progress.step >= s.max_steps,
            f"{latest.folder} holds weights only, and so cannot resume; start from it with --ckpt-dir and another "
            "--experiment-dir",
        )

    def restore(self, state: State, corpus: Corpus) -> list[str]:
        """Load what the run starts from, if anything, and get ready to save. Return lines for the log."""
        s, notes, folder = self.s, [], self.s.folder / "checkpoints"
        if self.latest:
            require(
                self.progress.data_fingerprint == corpus.fingerprint,
                f"{self.latest.folder} was trained on other data, or with another --seed, --split or loss mask (see "
                f"{s.folder / 'config.yaml'}); to train on this, give it as --ckpt-dir with another --experiment-dir",
            )
            if pointer := self.latest.index.get("base"):
                base = open_base(self.latest)
                names = set(adapters.borrowed(base.path, base.contents.weights, pointer))
                state.start_from(base, names, moments=False)
                self._leave_out(base, names)
            state.resume(self.latest)
            done = f", so nothing is left to do before step {s.last_step}" * (self.progress.step >= s.last_step)
            notes.append(f"{self.latest.folder}{done}")
            stored = self.latest.index["settings"]
            for name in (name for name in (*JOB_SETTINGS, "ckpt_dir") if stored.get(name) != getattr(s, name)):
                unused = "; a run that resumes does not read it" * (name == "ckpt_dir")
                notes.append(f"  but {flag(name)} is {getattr(s, name)}, where it was {stored.get(name)}{unused}")
        else:
            if directory.debris(folder):
                notes.append("the beginning, since the first save was cut short")
            if self.source:
                notes += self._start_from(self.source, state)
            elif s.lora_dim or s.freeze:
                notes.append("random weights, of which the frozen ones will stay so; did you mean to give --ckpt-dir?")
        self.progress.data_fingerprint, self.state = corpus.fingerprint, state

        if self.grid.world.rank == 0:
            directory.sweep(folder)
        if not s.disable_checkpointing:
            slices = state.to_save(s.ckpt_save_optimizer, without=set(self.base["tensors"] if self.base else ()))
            self.saver = Saver(folder, slices, self.grid.host, s.save_top_k)
            self.stack.callback(self.saver.close)
        return notes

    def _start_from(self, source: Source, state: State) -> list[str]:
        s, moments = self.s, self.moments
        require(not (moments and s.lora_dim), f"new adapters have no moments in {source.path}; take only its weights")
        usable, notes = check_fit(source, s, self.tokenizer)
        for name in sorted(usable & whole_shapes(s, trainable_only=True).keys()) if moments else ():
            require(
                MEAN + name in source.shapes and SQUARE + name in source.shapes,
                f"{source.path} has no Adam moments for {name}; take only its weights, with a plain --ckpt-dir",
            )
        state.start_from(source, usable, moments)
        if s.lora_dim:
            self._leave_out(source, usable)
        if not source.tokenizer and s.uses_bytes:
            notes.append("it has no tokenizer, so text is read as bytes")
        place = f", at step {self.progress.step} and sample {self.progress.samples:,}" * bool(s.resume_from_path)
        what = f"the weights{' and moments' * moments} of {source.path}{place}"
        return [what, *(f"  but {note}" for note in notes + self.changed)]

    def _leave_out(self, base: Source, names: set[str]) -> None:
        self.base = adapters.point_to(base.path, base.contents.weights, names, self.s.folder / "checkpoints" / "step")
        if base.own and not self.s.disable_checkpointing:
            with suppress(OSError):  # its own run must not prune it now
                (base.path / directory.KEEP).touch()

    def wait_for_copy(self) -> None:
        if self.saver:
            self.saver.wait_for_copy()

    def save(self) -> None:
        if self.saver:
            about = describe(self.s, self.tokenizer, self.progress, self.state)
            self.saver.save(self.progress.step, about | {"base": self.base} if self.base else about)
            self.progress.val_loss = None  # it ranks one checkpoint only
            if not self.s.ckpt_async_save:
                self.saver.wait()

    @property
    def seconds_per_save(self) -> float:
        return (self.saver.seconds or self.saver.file.size / SLOW_DISK) if self.saver else 0.0
