"""A run's dealings with checkpoints: what it starts from, whether that fits, and its saves."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path

from ckpt import directory
from ckpt.read import Checkpoint
from ckpt.saver import Saver
from data.corpus import Corpus
from data.tokenizer import Tokenizer
from errors import require
from model.settings import ModelSettings
from parallel.grid import Grid
from run.build import whole_shapes
from run.parse import flag
from run.settings import Settings
from run.state import MEAN, WEIGHTS, Progress, State, describe

MAY_CHANGE_ON_RESUME = {"hidden_dropout", "attention_dropout", "init_method_std"}
SLOW_DISK = 100e6  # bytes per second and rank: the guess until a save has been timed


@contextmanager
def open_checkpoints(s: Settings, grid: Grid, tokenizer: Tokenizer) -> Iterator["Checkpoints"]:
    """Claim the run's folder. However the run ends, a save in flight is finished before it is given up."""
    with ExitStack() as stack:
        latest = None
        if grid.world.rank == 0:
            stack.enter_context(directory.claim(s.folder))
            latest = directory.newest(s.folder / "checkpoints")
        name = grid.host.exchange(latest and latest.name)[0]
        require(
            s.disable_checkpointing or (s.folder / directory.LOCK).exists(),
            f"rank {grid.world.rank} does not see --experiment-dir {s.folder}; put it on storage that all nodes share",
        )
        yield Checkpoints(s, grid, tokenizer, Checkpoint(s.folder / "checkpoints" / name) if name else None, stack)


class Checkpoints:
    def __init__(
        self, s: Settings, grid: Grid, tokenizer: Tokenizer, latest: Checkpoint | None, stack: ExitStack
    ) -> None:
        self.s, self.grid, self.tokenizer, self.latest, self.stack = s, grid, tokenizer.to_json(), latest, stack
        self.saver: Saver | None = None
        self.progress = Progress(**latest.index["progress"]) if latest else Progress()
        if latest:
            self._check_resume(latest)
        self.progress.plan(s)

    def _check_resume(self, latest: Checkpoint) -> None:
        s, stored = self.s, latest.index["settings"]
        way_out = "for a new run, choose another --experiment-dir"
        for name in (field.name for field in fields(ModelSettings) if field.name not in MAY_CHANGE_ON_RESUME):
            then, now = stored.get(name, getattr(ModelSettings, name)), getattr(s, name)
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
            state.resume(self.latest)
            done = f", so nothing is left to do before step {s.last_step}" * (self.progress.step >= s.last_step)
            notes.append(f"{self.latest.folder}{done}")
        else:
            if directory.debris(folder):
                notes.append("the beginning, since the first save was cut short")
            if s.ckpt_dir:
                notes += self._start_from(Checkpoint(directory.find(Path(s.ckpt_dir).expanduser())), state)
        self.progress.data_fingerprint, self.state = corpus.fingerprint, state

        if self.grid.world.rank == 0:
            directory.sweep(folder)
        if not s.disable_checkpointing:
            self.saver = Saver(folder, state.slices(s.ckpt_save_optimizer, once=True), self.grid.host, s.save_top_k)
            self.stack.callback(self.saver.close)
        return notes

    def _start_from(self, source: Checkpoint, state: State) -> list[str]:
        s, ours = self.s, whole_shapes(self.s)
        theirs = {
            name.removeprefix(WEIGHTS): shape for name, shape in source.shapes.items() if name.startswith(WEIGHTS)
        }
        usable = {name for name in ours if theirs.get(name) == ours[name]}
        needed = [
            f"{name} is {list(theirs[name])} there, not {list(shape)}" if name in theirs else f"{name} is not there"
            for name, shape in ours.items()
            if name not in usable
        ]
        needed += ["the tokenizer differs"] * (source.index["tokenizer"] != self.tokenizer)
        spare = [f"{name} has no place in the model" for name in theirs if name not in ours]
        refused = {"raise_all": needed + spare, "raise_unexpected": needed, "log_all": []}[s.dist_ckpt_load_strictness]
        require(
            not refused,
            f"{source.folder} does not fit the model: {'; '.join(refused[:5])}"
            + f"; and {len(refused) - 5} more" * (len(refused) > 5)
            + ". To load what fits, add --dist-ckpt-load-strictness log_all",
        )
        moments = s.restore_optimizer_from_ckpt
        require(
            not moments or any(name.startswith(MEAN) for name in source.shapes),
            f"{source.folder} holds weights only; leave out --restore-optimizer-from-ckpt",
        )
        state.start_from(source, usable, moments)
        return [f"the weights{' and moments' * moments} of {source.folder}", *(f"  but {x}" for x in needed + spare)]

    def wait_for_copy(self) -> None:
        if self.saver:
            self.saver.wait_for_copy()

    def save(self) -> None:
        if self.saver:
            self.saver.save(self.progress.step, describe(self.s, self.tokenizer, self.progress, self.state))
            if not self.s.ckpt_async_save:
                self.saver.wait()

    @property
    def seconds_per_save(self) -> float:
        return (self.saver.seconds or self.saver.file.size / SLOW_DISK) if self.saver else 0.0
