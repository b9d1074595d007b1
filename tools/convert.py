"""Bring a model in from another project's format, or take one out.

    plait convert SmolLM2-135M-Instruct out/smollm2
    plait convert evo2_7b_base.pt out/evo2 --model-size 7b
    plait convert runs/tuned out/tuned --to hf

SOURCE is anything that --ckpt-dir reads. Where it does not describe its model, add --model-size, --config or train's
flags. DEST appears only when it is whole. Memory holds a few tensors at a time.
"""

import os
import tempfile
from dataclasses import asdict, fields, replace
from pathlib import Path

import torch

from ckpt.foreign import arc, hf
from ckpt.foreign.files import Tensors
from ckpt.foreign.source import MEAN, SQUARE, WEIGHTS, Source, open_source
from ckpt.foreign.table import apply
from ckpt.index import Slice, write_index
from ckpt.write import RankFile
from data.cache import flush_files
from errors import Parser, UserError, require
from model.settings import ModelSettings
from run.fit import check_fit
from run.parse import load, read_flags
from run.resolve import choose_tokenizer, resolve
from run.settings import Settings
from run.state import Progress

FILE_SIZE = 2**26  # bytes of tensors that are gathered for one file of a Plait checkpoint
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NEVER_ROUNDED = ("mixer.p", "mixer.gamma", "mixer.residues")  # a long filter magnifies their errors


def main(argv: list[str]) -> None:
    parser = Parser("plait convert", __doc__)
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE")
    add("dest", type=Path, metavar="DEST", help="a new folder; for Vortex a new file, .pt or .safetensors")
    add("--to", choices=("plait", "hf", "vortex"), default="plait", help="(default: plait)")
    add("--dtype", choices=list(DTYPES), help="of the weights (default: as in SOURCE)")
    options, rest = parser.parse_known_args(argv)
    dest = options.dest.expanduser().absolute()
    require(not os.path.lexists(dest), f"{dest} exists already; choose another DEST")

    given = load(read_flags(rest) | {"ckpt_dir": options.source})
    source, tokenizer = open_source(options.source, given.restore_optimizer_from_ckpt), choose_tokenizer(given)
    require(options.to == "plait" or not source.updates, f"--to {options.to} has no place for an optimizer")
    model = {
        field.name: getattr(given, field.name) for field in fields(ModelSettings)
    }  # a preset's layout is no matter
    s = resolve(Settings(**model, accelerator="cpu"), 1, 1, tokenizer.vocab_size)
    s.dist_ckpt_load_strictness = given.dist_ckpt_load_strictness
    require(s.dist_ckpt_load_strictness != "log_all", "a conversion needs every tensor; log_all is for training")
    known = tokenizer.to_json() if source.tokenizer or not given.uses_bytes else None
    usable, notes = check_fit(source, s, tokenizer.to_json())
    weights = {name: source.tensors[WEIGHTS + name] for name in usable}
    if options.dtype:
        for name in (name for name in weights if not name.endswith(NEVER_ROUNDED)):
            (weights[name],) = apply(lambda x: x.to(DTYPES[options.dtype]), {name: weights[name]})

    try:
        dest.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{dest.name}.draft-", dir=dest.parent) as drafts:
            draft = Path(drafts, dest.name)
            if options.to == "plait":
                write_plait(draft, weights, s, known, source)
            else:
                {"hf": hf, "vortex": arc}[options.to].write(draft, weights, s, known)
            flush_files(draft if draft.is_dir() else draft.parent)
            require(not os.path.lexists(dest), f"{dest} has appeared meanwhile; choose another DEST")
            draft.rename(dest)
    except OSError as error:
        raise UserError(f"cannot write {dest}: {error}") from None

    notes += ["its optimizer is left out"] * bool(source.contents.optimizer and not source.updates)
    notes += ["it has no tokenizer; to add one, give --tokenizer"] * (known is None)
    size = sum(x.nbytes for x in weights.values())
    print(f"Wrote {dest}: {size / 2**20:,.1f} MiB of weights from {source.path}", *notes, sep="\n  but ")


def write_plait(folder: Path, weights: Tensors, s: Settings, tokenizer: str | None, source: Source) -> None:
    """A checkpoint as if many ranks had saved it, in turn."""
    tensors = {WEIGHTS + name: x for name, x in weights.items()}
    tensors |= {kind + name: x for kind in (MEAN, SQUARE) for name, x in source.part(kind).items() if name in weights}
    folder.mkdir()
    receipts: list[dict] = []
    slices: list[Slice] = []
    for left, (name, tensor) in enumerate(tensors.items(), start=1 - len(tensors)):
        slices.append(Slice.whole(name, tensor.load()))
        if left == 0 or sum(piece.values.nbytes for piece in slices) >= FILE_SIZE:
            file, slices = RankFile(slices), []
            file.copy(None)
            receipts.append(file.write(folder / f"rank-{len(receipts):05}.safetensors"))
            del file
    about = {"settings": asdict(replace(s, ckpt_save_optimizer=bool(source.updates))), "progress": asdict(Progress())}
    write_index(folder, receipts, about | {"counters": {"adam_updates": source.updates}, "tokenizer": tokenizer})
