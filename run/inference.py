"""A model for use, not for training: all frozen, so that it takes 2 bytes per parameter in bf16."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from data.tokenizer import Tokenizer
from errors import UserError, flag, require
from model.decoder import Decoder
from parallel.grid import Grid
from run.build import hold, make_model
from run.fit import check_fit
from run.flags import read_flags
from run.launch import Place, join
from run.parse import HINTS, configure, convert
from run.resolve import choose_tokenizer, resolve
from run.settings import Settings
from run.state import load_weights

# These beat a --config that was written for training. A flag that says otherwise is refused.
NOT_TRAINING = {
    "freeze": "*",
    **dict.fromkeys(("experiment_dir", "lora_dim", "lora_alpha", "lora_targets")),
    **dict.fromkeys(("sequence_parallel", "fp8", "fp8_wgrad"), False),
    **dict.fromkeys(("context_parallel_size", "pipeline_model_parallel_size"), 1),
}


@dataclass
class Loaded:
    model: Decoder
    tokenizer: Tokenizer
    s: Settings
    grid: Grid


@contextmanager
def open_model(checkpoint: str, flags: list[str]) -> Iterator[Loaded]:
    """Under a launcher, all ranks form one TP group."""
    place = Place.of(os.environ)
    launched = {"tensor_parallel_size": place.world_size, "devices": place.ranks_per_node}
    given, fixed = read_flags(flags), NOT_TRAINING | launched | {"ckpt_dir": checkpoint}
    for name in sorted(given.keys() & fixed.keys()):
        require(
            convert(given[name], HINTS[name], flag(name)) == fixed[name],
            f"{flag(name)} is for training; leave it out. To share the model among N GPUs, start this command with "
            "`torchrun --nproc-per-node N -m plait`",
        )
    s, source = configure(given | fixed)
    if source is None:
        raise UserError(f"the checkpoint is {checkpoint!r}; give its path")
    tokenizer = choose_tokenizer(s, source)
    s = resolve(s, place.world_size, place.ranks_per_node, tokenizer.vocab_size)
    require(s.dist_ckpt_load_strictness != "log_all", "using a model needs every tensor; log_all is for training")
    _, notes = check_fit(source, s, tokenizer.to_json())
    for note in notes if place.rank == 0 else ():
        print(f"note: {note}", file=sys.stderr)
    with join(s, place) as grid:
        model = make_model(s, grid)
        load_weights(hold(model, s, grid), source)
        yield Loaded(model, tokenizer, s, grid)
