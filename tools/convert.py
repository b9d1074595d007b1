"""Bring a model in from another project's format, or take one out.

    plait convert SmolLM2-135M-Instruct out/smollm2
    plait convert evo2_7b_base.pt out/evo2 --model-size 7b
    plait convert runs/tuned out/tuned --to hf

SOURCE is anything that --ckpt-dir reads. Where it does not describe its model, add --model-size, --config or train's
flags. DEST appears only when it is whole. Memory holds a few tensors at a time.
"""

import os
from dataclasses import asdict, fields, replace
from pathlib import Path

import torch

from ckpt.foreign import arc, hf
from ckpt.foreign.files import Tensors
from ckpt.foreign.source import Source
from ckpt.foreign.table import apply
from ckpt.index import WEIGHTS, Slice, write_index
from ckpt.write import RankFile
from errors import Parser, require, user_path
from model.settings import ModelSettings
from run.fit import check_fit
from run.flags import parse_with_flags
from run.inference import NOT_TRAINING
from run.parse import configure
from run.resolve import choose_tokenizer, resolve
from run.settings import Settings
from run.state import Progress
from tools.draft import drafted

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
    options, flags = parse_with_flags(parser, argv)
    dest = user_path(options.dest).absolute()
    require(not os.path.lexists(dest), f"{dest} exists already; choose another DEST")

    meant = {name: flags[name] for name in ("restore_optimizer_from_ckpt", "resume_from_path") if name in flags}
    given, source = configure(flags | NOT_TRAINING | meant | {"ckpt_dir": user_path(options.source).absolute()})
    assert source
    if given.restore_optimizer_from_ckpt:
        require(options.to == "plait", f"--to {options.to} has no place for an optimizer")
        source.take_adam()
        lora = any(".lora_" in name for name in source.adam.mean)
        require(not lora, f"the moments of {source.path} are its adapters'; leave out --restore-optimizer-from-ckpt")
    require(given.dist_ckpt_load_strictness != "log_all", "a conversion needs every tensor; log_all is for training")
    kept = [*(field.name for field in fields(ModelSettings)), "ckpt_dir", "dist_ckpt_load_strictness"]  # no layout
    tokenizer = choose_tokenizer(given, source)
    s = resolve(Settings(**{x: getattr(given, x) for x in kept}, accelerator="cpu"), 1, 1, tokenizer.vocab_size)
    usable, notes = check_fit(source, s, tokenizer.to_json())
    known = tokenizer.to_json() if source.tokenizer or given.names_tokenizer else None
    weights = {name: x for name, x in (source.weights | source.adam.masters).items() if name in usable}
    if options.dtype:
        for name in (name for name in weights if not name.endswith(NEVER_ROUNDED)):
            (weights[name],) = apply(lambda x: x.to(DTYPES[options.dtype]), {name: weights[name]})

    dna = source.dna if given.dna_loss is None else given.dna_loss
    with drafted(dest) as draft:
        if options.to == "plait":
            write_plait(draft, weights, s, known, dna, source)
        else:
            {"hf": hf, "vortex": arc}[options.to].write(draft, weights, s, known, dna)
        require(not os.path.lexists(dest), f"{dest} has appeared meanwhile; choose another DEST")

    if source.read_adam and not given.restore_optimizer_from_ckpt:
        notes.append("its optimizer is left out")
    if not known:
        notes.append("it has no tokenizer; to add one, give --tokenizer")
    size = sum(x.nbytes for x in weights.values())
    print(f"Wrote {dest}: {size / 2**20:,.1f} MiB of weights from {source.path}", *notes, sep="\n  but ")


def write_plait(
    folder: Path, weights: Tensors, s: Settings, tokenizer: str | None, dna: bool | None, source: Source
) -> None:
    """A checkpoint as if many ranks had saved it, in turn."""
    tensors = source.tensors(weights) | {WEIGHTS + name: x for name, x in weights.items()}
    folder.mkdir()
    receipts: list[dict] = []
    slices: list[Slice] = []
    for count, (name, tensor) in enumerate(tensors.items(), start=1):
        slices.append(Slice.whole(name, tensor.load()))
        if count == len(tensors) or sum(piece.values.nbytes for piece in slices) >= FILE_SIZE:
            file, slices = RankFile(slices), []
            file.copy(None)
            receipts.append(file.write(folder / f"rank-{len(receipts):05}.safetensors"))
            del file
    about = {"settings": asdict(replace(s, ckpt_save_optimizer=bool(source.adam.mean))), "progress": asdict(Progress())}
    about |= {"counters": {"adam_updates": source.adam.updates}}
    write_index(folder, receipts, about | {"tokenizer": tokenizer, "dna": dna})
