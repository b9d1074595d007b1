"""Whether a checkpoint from elsewhere fits this run: its tensors, and for a run that moves here, its place."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from ckpt.foreign.arc import unscaled_frequencies
from ckpt.foreign.source import WEIGHTS, Source
from data.sources import parse_split
from errors import UserError, require
from run.build import whole_shapes
from run.parse import flag
from run.settings import Settings
from run.state import Progress


def check_fit(source: Source, s: Settings, tokenizer: str) -> tuple[set[str], list[str]]:
    """The weights that can be used, and the mismatches that the settings put up with."""
    ours = whole_shapes(replace(s, lora_dim=None))  # adapters start fresh
    theirs = {name: x.shape for name, x in source.part(WEIGHTS).items()}
    usable = {name for name in ours if theirs.get(name) == ours[name]}
    needed = [
        f"{name} is {list(theirs[name])} there, not {list(shape)}" if name in theirs else f"{name} is not there"
        for name, shape in ours.items()
        if name not in usable
    ]
    if source.tokenizer and json.loads(source.tokenizer).get("definition") != json.loads(tokenizer).get("definition"):
        needed.append("the tokenizer differs")
    for name, stored in list(source.contents.frequencies.items())[:1]:
        rates, want = stored.load().float(), unscaled_frequencies(s)
        if rates.shape != want.shape or not torch.allclose(rates, want, rtol=0.02, atol=1e-7):  # it may be bf16
            base = rates[1:2].sum() ** -len(rates)
            needed.append(f"{name} is for heads of width {2 * len(rates)} and a --rotary-base near {base:.2g}")
    spare = [f"{name} has no place in the model" for name in theirs if name not in ours]
    refused = {"raise_all": needed + spare, "raise_unexpected": needed, "log_all": []}[s.dist_ckpt_load_strictness]
    way_out = f"to {'train from what fits' if needed else 'leave these out'}, add --dist-ckpt-load-strictness "
    way_out += "log_all" if needed else "raise_unexpected"
    require(
        not refused,
        f"{source.path} does not fit the model: {'; '.join(refused[:5])}"
        + f"; and {len(refused) - 5} more" * (len(refused) > 5)
        + f". Check the model's settings; or, {way_out}",
    )
    if source.settings.get("fp8_hyena_projection") and (s.fp8 or not s.fp8_hyena_projection):
        spare.append("these weights need --fp8-hyena-projection, and may predict poorly in another precision")
    return usable, needed + spare


def check_move(source: Source, s: Settings) -> tuple[Progress, list[str]]:
    """Where a NeMo run stood, and which of its settings are now others."""
    job = source.job()
    require(s.data_path or s.dataset_config, f"to continue {source.path}, name its token files by --data-path")
    require(s.dist_ckpt_load_strictness != "log_all", "--resume-from-path needs every tensor; leave out log_all")
    changed = {
        name: f"{flag(name)} is {getattr(s, name)}, where it was {then}"
        for name, then in (source.settings | job.settings).items()
        if then is not None and then != getattr(s, name)
    }
    if parse_split(job.settings.get("split", s.split)) == parse_split(s.split):
        changed.pop("split", None)
    for name in changed.keys() & {"seed", "split", "seq_length"}:
        raise UserError(f"{changed[name]} in {source.path}, and that changes the samples; leave it out")
    require(job.step < s.max_steps, f"{source.path} is at step {job.step} already; raise --max-steps {s.max_steps}")
    samples = job.step * s.batch if job.samples is None else job.samples
    return Progress(job.step, samples, [job.requested or s.max_steps * s.batch]), list(changed.values())


def refuse_nemos_folder(folder: Path) -> None:
    """NeMo would resume there, so we must not quietly begin again."""
    for above in ("", "*/", "*/*/"):
        for index in folder.glob(f"{above}checkpoints/*/weights/.metadata"):
            raise UserError(
                f"{folder} holds NeMo's run; to continue it, give a folder of {index.parents[2]} as "
                "--resume-from-path, or else choose another --experiment-dir"
            )
