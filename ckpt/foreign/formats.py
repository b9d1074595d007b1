"""One way to open a checkpoint of any format, ours included. Opening reads descriptions, and a LoRA run's base."""

import json
from dataclasses import fields
from functools import partial
from pathlib import Path

from ckpt import directory
from ckpt.foreign import adapters, arc, hf, nemo
from ckpt.foreign.files import Span, Stored, Tensors, list_archive, list_folder, read_safetensors
from ckpt.foreign.pickles import read_state_dict
from ckpt.foreign.source import JOB_SETTINGS, Adam, Job, Source
from ckpt.index import DTYPES, INDEX, MEAN, RUN, SQUARE, WEIGHTS, advice, reading
from ckpt.read import Checkpoint
from errors import UserError, require, user_path
from model.lora import FineTuneSettings
from model.settings import ModelSettings

FORMATS = "a Plait, Hugging Face or torch_dist folder, a .nemo, or a .pt or .safetensors of Vortex, Savanna or NeMo"
SINCE_ADDED = {"fp8_hyena_projection": False}  # model settings that an early checkpoint lacks, and what it means


def open_source(path: Path, above: tuple[Path, ...] = ()) -> Source:
    """A run of ours stands for its newest checkpoint. `above` are the LoRA checkpoints that have led here."""
    path = user_path(path)
    require(path.exists(), f"{path} holds no checkpoint: there is no such file or folder")
    folder = directory.find(path)
    with reading(folder / INDEX, advice(folder)) if folder else reading(path):
        source = _own(folder, above) if folder else _foreign(path)
        source.path, count = folder or path, len(source.weights)
        layers = float(source.settings.get("num_layers") or 0)
        require(layers < count, f"{source.path} has {count} tensors for {layers:.0f} layers")
    return source


def _own(folder: Path, above: tuple[Path, ...]) -> Source:
    """A LoRA checkpoint reads as the merged model."""
    checkpoint = Checkpoint(folder, RUN)
    index, stored = checkpoint.index, checkpoint.index["settings"]

    def part(prefix: str) -> Tensors:
        return {
            name.removeprefix(prefix): Stored(tuple(x["shape"]), DTYPES[x["dtype"]], partial(checkpoint.tensor, name))
            for name, x in checkpoint.tensors.items()
            if name.startswith(prefix)
        }

    model = {x.name: (SINCE_ADDED | stored)[x.name] for x in fields(ModelSettings)}
    source = Source(part(WEIGHTS), model, index.get("tokenizer"), dna=index.get("dna"), own=checkpoint)
    if source.tokenizer is not None:
        require(json.loads(source.tokenizer)["kind"] in ("bytes", "bpe"), f"{folder} has an unknown kind of tokenizer")
    try:
        if pointer := index.get("base"):
            require(folder.resolve() not in above, "its adapters point to themselves")
            source.base = open_source(adapters.locate(folder, pointer), (*above, folder.resolve()))
            source.weights = adapters.borrowed(source.base, pointer) | source.weights
        lora = FineTuneSettings(lora_dim=stored.get("lora_dim"), lora_alpha=stored.get("lora_alpha"))
        source.weights = adapters.merge(source.weights, lora)
    except UserError as error:
        raise UserError(f"cannot use {folder}: {error}") from None
    if part(MEAN):
        job = Job({name: stored[name] for name in JOB_SETTINGS if name in stored}, index["progress"]["step"])
        adam = Adam({}, part(MEAN), part(SQUARE), index["counters"]["adam_updates"])
        source.read_job, source.read_adam = lambda: job, lambda: adam
    return source


def _foreign(path: Path) -> Source:
    if path.is_dir():
        if path.name == "weights" and (path.parent / "context" / "model.yaml").is_file():  # half of NeMo's checkpoint
            path = path.parent
        unfinished = Path(f"{path.resolve()}-unfinished")
        require(not unfinished.exists(), f"NeMo never finished writing {path}, as {unfinished} says; take an older one")
        files = list_folder(path)
        if "config.json" in files:
            return hf.read(files)
        nemos = any(name.endswith((".metadata", "metadata.json", ".distcp", "model_config.yaml")) for name in files)
        if nemos:
            return nemo.read(files, path)
        nemo.refuse_run(path.parent if path.name == "checkpoints" else path, "name one of them for its weights alone")
        raise UserError(f"{path} holds no checkpoint: {path / INDEX} is missing; expected {FORMATS}")

    file = Span.of(path)
    start = file.part(0, min(file.size, 262)).read()
    if start.startswith(b"PK"):
        tensors, records = read_state_dict(file)
        stated = records[arc.SETTINGS].read().decode() if arc.SETTINGS in records else None
    elif start[8:9] == b"{":
        tensors, metadata = read_safetensors(file)
        stated = metadata.get(arc.SETTINGS)
    else:
        require(
            start.startswith(b"\x1f\x8b") or start[257:] == b"ustar",
            f"{path} starts with {start[:16]!r}, and so is not {FORMATS}",
        )
        return nemo.read(list_archive(path), path)

    tensors = {name.removeprefix("module."): x for name, x in tensors.items()}
    if any(name.startswith("blocks.") for name in tensors):
        return arc.read_vortex(tensors, stated)
    if any(name.startswith("sequential.") for name in tensors):
        return arc.read_savanna(tensors)
    require(
        any("decoder.layers." in name for name in tensors),
        f"{path} has tensors such as {next(iter(tensors), None)}; expected Vortex's blocks.*, Savanna's sequential.* "
        "or NeMo's decoder.layers.*. For Hugging Face or Plait, give the folder",
    )
    return nemo.read_tensors(tensors, {})
