"""What a run starts from. All of it is decided and checked here, before any data is prepared or memory taken.

the source                               weights   moments      step and sample
the run's own newest checkpoint          yes       yes          go on
else --resume-from-path, ours or NeMo's  yes       yes          go on
else --ckpt-dir                          yes       on request   0
else none                                random    no           0
"""

from dataclasses import dataclass, field, fields
from typing import Any

from ckpt.foreign.nemo import refuse_run
from ckpt.foreign.source import JOB_SETTINGS, Source
from ckpt.read import Checkpoint
from data.sources import parse_split
from errors import UserError, flag, require, user_path
from model.lora import FineTuneSettings
from model.settings import ModelSettings
from precision.settings import PrecisionSettings
from run.build import whole_shapes
from run.fit import check_fit
from run.settings import Settings
from run.state import Progress, State

MAY_CHANGE_ON_RESUME = {"hidden_dropout", "attention_dropout", "init_method_std"}


@dataclass
class Origin:
    progress: Progress
    notes: list[str]  # for the log
    source: Source | None = None  # gives the weights called `names`; under LoRA, these are never saved
    names: set[str] = field(default_factory=set)
    checkpoint: Checkpoint | None = None  # of a run that resumes: gives all the rest
    resumed_from: str | None = None  # the --resume-from-path that this folder's run began with, made absolute

    def load(self, state: State, data_fingerprint: str) -> None:
        if self.checkpoint:
            require(
                self.progress.data_fingerprint == data_fingerprint,
                f"{self.checkpoint.folder} was trained on other data, or with another --seed, --split or loss mask "
                "(see its run's config.yaml); to train on this, give it as --ckpt-dir with another --experiment-dir",
            )
        self.progress.data_fingerprint = data_fingerprint
        if self.source:
            state.start_from(self.source, self.names)
        if self.checkpoint:
            state.resume(self.checkpoint, without=self.names)


def choose_origin(s: Settings, tokenizer: str, source: Source | None, has_saved: bool) -> Origin:
    began_with = _descent(s, source.own.index) if has_saved and source and source.own else s.resume_from_path
    origin = _start(s, tokenizer, source, has_saved)
    origin.resumed_from = began_with and str(user_path(began_with).resolve())
    return origin


def _start(s: Settings, tokenizer: str, source: Source | None, has_saved: bool) -> Origin:
    if source and source.own and (has_saved or s.resume_from_path):
        return _resume(s, tokenizer, source, source.own)
    if source and s.resume_from_path:
        return _move_from_nemo(s, tokenizer, source)
    refuse_run(s.folder, "choose another --experiment-dir")  # or we would quietly begin again
    if source:
        return _take_weights(s, tokenizer, source, s.restore_optimizer_from_ckpt)
    warning = "random weights, of which the frozen ones will stay so; did you mean to give --ckpt-dir?"
    return Origin(Progress(), [warning] if s.lora_dim or s.freeze else [])


def _descent(s: Settings, index: dict[str, Any]) -> str | None:
    """Where the folder's run came from. The same command goes on with it; one that means another run must not."""
    as_typed, absolute = index["settings"].get("resume_from_path"), index.get("resumed_from")
    if path := s.resume_from_path:
        place = user_path(path).resolve()
        require(
            path == as_typed or str(place) == absolute or place.is_relative_to(s.folder.resolve()),
            f"{s.folder} holds a run that is not known to come from --resume-from-path {path}; choose another "
            "--experiment-dir or, to go on with that run, leave the flag out",
        )
    return absolute or as_typed


def _resume(s: Settings, tokenizer: str, source: Source, checkpoint: Checkpoint) -> Origin:
    stored, way_out = checkpoint.index["settings"], "for a new run, choose another --experiment-dir"
    counts = {x.name: checkpoint.index["progress"][x.name] for x in fields(Progress) if x.name != "val_loss"}
    progress = Progress(**counts)
    require(progress.samples <= sum(progress.segments), f"{source.path} counts more samples than its run had planned")
    for name in (x.name for x in (*fields(ModelSettings), *fields(FineTuneSettings))):
        then, now = stored.get(name, getattr(Settings, name)), getattr(s, name)
        require(
            then == now or name in MAY_CHANGE_ON_RESUME,
            f"{flag(name)} is {now}, but {source.path} was trained with {then}; {way_out}",
        )
    require(source.tokenizer == tokenizer, f"{source.path} has another tokenizer; {way_out}")
    require(
        stored["ckpt_save_optimizer"] or progress.step >= s.max_steps,
        f"{source.path} holds weights only, and so cannot resume; start from it with --ckpt-dir and another "
        "--experiment-dir",
    )
    watched = (*JOB_SETTINGS, *vars(PrecisionSettings()), "hidden_dropout", "attention_dropout", "ckpt_dir")
    changes = _changes(s, {name: stored.get(name, getattr(Settings, name)) for name in watched})
    changes.pop("init_loss_scale", None)  # the saved scale goes on
    if "ckpt_dir" in changes:
        changes["ckpt_dir"] += "; a run that resumes does not read it"
    heading = str(source.path)
    if progress.step >= s.last_step:
        heading += f", so nothing is left to do before step {s.last_step}"
    borrowed = set(checkpoint.index["base"]["tensors"] if source.base else ())
    return Origin(progress, [heading, *(f"  but {x}" for x in changes.values())], source.base, borrowed, checkpoint)


def _move_from_nemo(s: Settings, tokenizer: str, source: Source) -> Origin:
    job = source.job()
    require(s.data_path or s.dataset_config, f"to continue {source.path}, name its token files by --data-path")
    require(s.dist_ckpt_load_strictness != "log_all", "--resume-from-path needs every tensor; leave out log_all")
    changes = _changes(s, {name: x for name, x in (source.settings | job.settings).items() if x is not None})
    if parse_split(job.settings.get("split", s.split)) == parse_split(s.split):
        changes.pop("split", None)
    for name in changes.keys() & {"seed", "split", "seq_length"}:
        raise UserError(f"{changes[name]} in {source.path}, and that changes the samples; leave it out")
    require(job.step < s.max_steps, f"{source.path} is at step {job.step} already; raise --max-steps {s.max_steps}")
    samples = job.step * s.global_batch if job.samples is None else job.samples

    origin = _take_weights(s, tokenizer, source, moments=True)
    origin.progress = Progress(job.step, samples, [job.requested or s.max_steps * s.global_batch])
    origin.notes[0] += f", at step {job.step} and sample {samples:,}"
    origin.notes += [f"  but {x}" for x in changes.values()]
    return origin


def _take_weights(s: Settings, tokenizer: str, source: Source, moments: bool) -> Origin:
    if moments:
        source.take_adam()
        require(not s.lora_dim, f"new adapters have no moments in {source.path}; take only its weights")
    usable, notes = check_fit(source, s, tokenizer)
    for name in sorted(usable & whole_shapes(s, trainable_only=True).keys()) if moments else ():
        require(
            name in source.adam.mean and name in source.adam.square,
            f"{source.path} has no Adam moments for {name}; take only its weights, with a plain --ckpt-dir",
        )
    if not (source.tokenizer or s.names_tokenizer):
        notes.append("it has no tokenizer, so text is read as bytes")
    heading = f"the {'weights and moments' if moments else 'weights'} of {source.path}"
    return Origin(Progress(), [heading, *(f"  but {x}" for x in notes)], source, usable)


def _changes(s: Settings, stated: dict[str, Any]) -> dict[str, str]:
    now = {name: getattr(s, name) for name in stated}
    return {name: f"{flag(name)} is {now[name]}, where it was {x}" for name, x in stated.items() if x != now[name]}
