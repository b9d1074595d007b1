"""A model for use, not for training: all frozen, so that it takes 2 bytes per parameter in bf16."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

from data.tokenizer import Tokenizer
from errors import UserError, flag, require
from model.decoder import Decoder
from model.settings import ModelSettings
from parallel.grid import Grid
from run.build import hold, make_model
from run.fit import check_fit
from run.launch import Place, join
from run.parse import HINTS, configure, convert
from run.resolve import choose_tokenizer, resolve
from run.settings import Settings
from run.state import load_weights

# Beside the model's own, these settings say how it is read and run. All others are for training, and passed over.
IN_USE = {
    *("tokenizer", "vocab_path", "merges_path", "eod_token", "json_key", "dna_loss", "dist_ckpt_load_strictness"),
    *("accelerator", "precision", "fp32_residual_connection", "kernels", "compile", "deterministic"),
    *("distributed_timeout_minutes", "nccl_communicator_config_path", *vars(ModelSettings())),
}
NOT_TRAINING = {name: x for name, x in vars(Settings()).items() if name not in IN_USE}
NOT_TRAINING |= {"freeze": ["*"], "sequence_parallel": False}
# Whoever gives one of these as a flag expects another result, and is told.
REFUSED = {
    *("experiment_dir", "ckpt_dir", "resume_from_path", "freeze", "lora_dim", "lora_alpha", "lora_targets"),
    *("fp8", "fp8_wgrad", "devices", "sequence_parallel"),
    *("tensor_parallel_size", "context_parallel_size", "pipeline_model_parallel_size"),
}


@dataclass
class Loaded:
    model: Decoder
    tokenizer: Tokenizer
    s: Settings
    grid: Grid
    dna: bool  # whether it was trained on DNA, in upper case


@contextmanager
def open_model(checkpoint: str, given: dict[str, Any]) -> Iterator[Loaded]:
    """Under a launcher, all ranks form one TP group."""
    place = Place.of(os.environ)
    launched = {"tensor_parallel_size": place.world_size, "devices": place.ranks_per_node}
    fixed = NOT_TRAINING | launched | {"ckpt_dir": checkpoint}
    for name in sorted(given.keys() & REFUSED):
        require(
            convert(given[name], HINTS[name], flag(name)) == fixed[name],
            f"{flag(name)} is for training; leave it out. To share the model among N GPUs, start this command with "
            "`torchrun --nproc-per-node N -m plait`",
        )
    with redirect_stdout(sys.stderr):  # its notes are no part of a generated text
        s, source = configure(given | fixed)
    if source is None:
        raise UserError(f"the checkpoint is {checkpoint!r}; give its path")
    tokenizer = choose_tokenizer(s, source)
    s = resolve(s, place.world_size, place.ranks_per_node, tokenizer.vocab_size)
    require(s.dist_ckpt_load_strictness != "log_all", "using a model needs every tensor; log_all is for training")
    _, notes = check_fit(source, s, tokenizer.to_json())
    for note in notes if place.rank == 0 else ():
        print(f"note: {note}", file=sys.stderr)
    dna = next(known for known in (s.dna_loss, source.dna, s.has_hyena) if known is not None)
    with join(s, place) as grid:
        model = make_model(s, grid)
        load_weights(hold(model, s, grid), source)
        yield Loaded(model, tokenizer, s, grid, dna and tokenizer.is_bytes)
