"""One way to open a checkpoint of any format, ours included.

Opening reads only the descriptions. `read` then loads each foreign tensor that is wanted, whole, one at a time.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from functools import partial
from pathlib import Path

from ckpt import directory
from ckpt.foreign import adapters, arc, hf, nemo
from ckpt.foreign.contents import JOB_SETTINGS, Contents, Job, Optimizer
from ckpt.foreign.files import Span, Stored, Tensors, list_archive, list_folder, read_safetensors, reading
from ckpt.foreign.pickles import read_state_dict
from ckpt.index import DTYPES, INDEX, Slice
from ckpt.read import Checkpoint
from errors import UserError, require
from model.lora import FineTuneSettings
from model.settings import ModelSettings

WEIGHTS, MEAN, SQUARE = "weights/", "adam_mean/", "adam_square/"
FORMATS = "a Plait, Hugging Face or torch_dist folder, a .nemo, or a .pt or .safetensors of Vortex, Savanna or NeMo"


class Source:
    def __init__(self, path: Path, contents: Contents, moments: bool, own: Checkpoint | None = None) -> None:
        self.path, self.contents, self.own, self.updates = path, contents, own, 0
        self.settings, self.tokenizer = contents.settings, contents.tokenizer  # as far as it states them
        parts = {WEIGHTS: contents.weights}
        if moments:
            if contents.optimizer is None:
                raise UserError(f"{path} holds weights only, and no optimizer; give it as a plain --ckpt-dir")
            adam = contents.optimizer()
            parts = {WEIGHTS: contents.weights | adam.masters, MEAN: adam.mean, SQUARE: adam.square}
            self.updates = adam.updates
        self.tensors = {prefix + name: x for prefix, part in parts.items() for name, x in part.items()}
        self.shapes = {name: x.shape for name, x in self.tensors.items()}

    def part(self, prefix: str) -> Tensors:
        return {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}

    def job(self) -> Job:
        if self.contents.job is None:
            raise UserError(f"{self.path} holds weights only, and so cannot resume; start from it with --ckpt-dir")
        with reading(f"the state of the run in {self.path}"):
            return self.contents.job()

    def read(self, wanted: Iterable[Slice]) -> None:
        """Fill each slice's values."""
        if self.own and not self.own.index["settings"].get("lora_dim"):
            self.own.read(wanted)
            return
        by_name = defaultdict(list)
        for target in wanted:
            by_name[target.name].append(target)
        for name, targets in by_name.items():
            with reading(f"{name} of {self.path}"):
                whole = self.tensors[name].load()
            for target in targets:
                target.values.copy_(whole[target.box])


def open_source(path: Path, moments: bool = False) -> Source:
    """A run of ours stands for its newest checkpoint. With `moments`: Adam's too, and the weights before rounding."""
    path = path.expanduser()
    require(path.exists(), f"{path} holds no checkpoint: there is no such file or folder")
    if (path / INDEX).exists() or directory.published(path) or directory.published(path / "checkpoints"):
        own = Checkpoint(directory.find(path))
        return Source(own.folder, _own(own), moments, own)
    with reading(path):
        contents = _foreign(path)
        layers = int(contents.settings.get("num_layers") or 0)
        require(layers < len(contents.weights), f"{path} has {len(contents.weights)} tensors for {layers} layers")
        return Source(path, contents, moments)


def open_base(checkpoint: Checkpoint) -> Source:
    """The weights that a LoRA checkpoint leaves out."""
    return open_source(adapters.locate(checkpoint.folder, checkpoint.index["base"]))


def _own(checkpoint: Checkpoint) -> Contents:
    index = checkpoint.index

    def part(prefix: str) -> Tensors:
        return {
            name.removeprefix(prefix): Stored(tuple(x["shape"]), DTYPES[x["dtype"]], partial(checkpoint.tensor, name))
            for name, x in index["tensors"].items()
            if name.startswith(prefix)
        }

    model = {x.name: index["settings"][x.name] for x in fields(ModelSettings) if x.name in index["settings"]}
    weights = part(WEIGHTS)
    if "base" in index:
        base = open_base(checkpoint)
        weights = adapters.borrowed(base.path, base.contents.weights, index["base"]) | weights
    lora = FineTuneSettings(**{name: index["settings"].get(name) for name in ("lora_dim", "lora_alpha")})
    contents = Contents(adapters.merge(weights, lora.lora_scale), model, index["tokenizer"])
    if part(MEAN):
        carried = {name: index["settings"][name] for name in JOB_SETTINGS if name in index["settings"]}
        contents.job = lambda: Job(carried, index["progress"]["step"])
        contents.optimizer = lambda: Optimizer({}, part(MEAN), part(SQUARE), index["counters"]["adam_updates"])
    return contents


def _foreign(path: Path) -> Contents:
    if path.is_dir():
        unfinished = Path(f"{path.resolve()}-unfinished")
        require(not unfinished.exists(), f"NeMo never finished writing {path}, as {unfinished} says; take an older one")
        files = list_folder(path)
        if "config.json" in files:
            return hf.read(files)
        nemos = any(name.endswith((".metadata", "metadata.json", ".distcp", "model_config.yaml")) for name in files)
        require(nemos, f"{path} holds no checkpoint: {path / INDEX} is missing; expected {FORMATS}")
        return nemo.read(files, path)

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
    return nemo.read_tensors(tensors)
