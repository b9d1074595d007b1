"""From what users type to `Settings`: defaults, the --model-size preset, the model of --ckpt-dir, --config, and flags.

Flags and YAML values alike arrive as text and are converted by the field's type. So `3e-4` is a number and `no` is
not mistaken for a boolean, whatever YAML's own rules say.
"""

import difflib
import math
import os
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from ckpt import directory
from ckpt.foreign.formats import open_source
from ckpt.foreign.source import Source
from data.yaml_file import read_yaml
from errors import UserError, flag, require
from run import nemo
from run.settings import Settings

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
PRESETS = {path.stem.removeprefix("evo2-"): path for path in sorted(CONFIGS.glob("*.yaml"))}
HINTS = typing.get_type_hints(Settings)
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def load(given: Mapping[str, Any]) -> Settings:
    """`given` holds settings by name, and may name a `config` file and a `model_size`."""
    return configure(given)[0]


def configure(given: Mapping[str, Any]) -> tuple[Settings, Source | None]:
    """As `load`, and the checkpoint that had to be opened for it."""
    flags = dict(given)
    config = flags.pop("config", None)
    from_file = read_mapping(config) if config else {}
    size, inherited = flags.pop("model_size", None), from_file.pop("model_size", None)
    preset = _preset(size, "--model-size") if size else _preset(inherited, f"{config}: model_size")
    idle = {name: layer.pop(name) for layer in (from_file, flags) for name in nemo.NO_EFFECT if name in layer}
    own = _merge(_typed(from_file, config), _typed(flags))
    s = Settings(**_merge(preset, own))
    path = path_of_weights(s)
    source = open_source(path) if path else None
    if source:
        stated = _typed(source.settings | (source.job().settings if s.resume_from_path else {}), source.path)
        trained = _merge(preset, stated)
        s = Settings(**_merge(trained, own))
        _require_known(source, s, {*trained, *own})
        scaled = own.get("seq_len_interpolation_factor") or own.get("rope_scaling_factor")
        if (preset or "seq_length" in stated) and not scaled:
            _require_same_context(source, Settings(**trained), s)
    nemo.settle(s, [name for name, value in idle.items() if name in nemo.CHOICES or convert(value, bool, name)])
    if s.wandb_project and not s.model_name:
        s.model_name = str(size or Path(config or "custom").stem).removeprefix("evo2-")
    return s, source


def path_of_weights(s: Settings) -> Path | None:
    """Where a run that starts from a checkpoint gets its model. Once it has saved, it no longer needs that one."""
    require(not (s.ckpt_dir and s.resume_from_path), "--ckpt-dir and --resume-from-path conflict; give only one")
    if not (path := s.ckpt_dir or s.resume_from_path):
        return None
    own = directory.published(s.folder / "checkpoints") if s.experiment_dir else []
    return own[-1] if own else Path(path)


def _require_known(source: Source, s: Settings, known: set[str]) -> None:
    """Our defaults must not stand in for what shapes cannot tell."""
    require(
        "num_attention_heads" in known,
        f"{source.path} does not state its heads and rotary settings; name its model by --model-size or --config",
    )
    for name in ("max_steps", "global_batch_size", "seed", "lr", "warmup_steps") if s.resume_from_path else ():
        require(name in known, f"{source.path} does not state its run's {flag(name)}; give the value that it had")


def _require_same_context(source: Source, trained: Settings, s: Settings) -> None:
    """Positions past the trained ones mean nothing to a model, unless the user says how to map them."""
    factor, length = trained.seq_len_interpolation_factor or 1, trained.seq_length
    longest = length if "seq_length" in source.settings else length * factor  # a preset's is the unstretched length
    require(
        s.seq_length <= max(longest, trained.max_position_embeddings or 0)
        or s.position_embedding_type != "rope"
        or "*" not in s.pattern,
        f"--seq-length {s.seq_length} is beyond the {longest:g} that {source.path} was trained at; add "
        f"--seq-len-interpolation-factor {factor * s.seq_length / longest:g} to stretch its positions, or {factor:g} "
        "to leave them",
    )


def _merge(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    if later.get("grad_acc_batches"):  # it is another way to say the global batch size
        earlier = {name: value for name, value in earlier.items() if name != "global_batch_size"}
    return earlier | later


def _preset(value: Any, label: str) -> dict[str, Any]:
    """A file of configs/, over those that it builds on."""
    if (name := convert(value, str | None, label)) is None:
        return {}
    key = name.lower().removeprefix("evo2-")
    require(key in PRESETS, f"{label} {name} is not a preset; choose from {', '.join(PRESETS)}")
    path, values = PRESETS[key], read_mapping(PRESETS[key])
    return _merge(_preset(values.pop("model_size", None), f"{path}: model_size"), _typed(values, path))


def read_mapping(path: str | Path) -> dict[str, Any]:
    values = read_yaml(path)
    is_blend = isinstance(values, list) and any("dataset_prefix" in entry for entry in values)
    require(not is_blend, f"{path} lists token files, not settings; give it as -d (--dataset-config)")
    require(isinstance(values, dict), f"{path} is empty, or does not hold lines of the form `name: value`")
    return values


def _typed(values: dict[str, Any], file: object = None) -> dict[str, Any]:
    """The settings of one file, or else of the flags, each converted to its field's type."""
    typed = {}
    for name, value in values.items():
        label = f"{file}: {name}" if file else flag(name)
        if name not in HINTS:
            raise UserError(f"{label if file else name} is not a setting{suggestion(name, HINTS)}")
        no_limit = name == "save_top_k" and str(value) == "-1"  # as NeMo says it
        typed[name] = None if no_limit else convert(value, HINTS[name], label)
    return typed


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(nemo.MEANT.get(word, word), list(known), n=1)
    return f"; did you mean {close[0]}?" if close else "; see --help"


def unwrap(hint: Any) -> tuple[Any, bool]:
    """`int | None` -> (int, True)"""
    if get_origin(hint) in (UnionType, typing.Union):
        return next(arg for arg in get_args(hint) if arg is not NoneType), True
    return hint, False


def convert(value: Any, hint: Any, name: str) -> Any:
    kind, optional = unwrap(hint)
    cleared = isinstance(value, list) and value[-1:] == ["none"]  # a repeated flag adds to its list
    if optional and (cleared or str(value).lower() in ("", "~", "null", "none")):
        return None
    if get_origin(kind) is list:
        (item,) = get_args(kind)
        items = value if isinstance(value, list | tuple) else [value]
        if item is int:  # also 6,6,7 or `6 6 7`
            items = [word for entry in items for word in str(entry).replace(",", " ").split()]
        return [convert(entry, item, name) for entry in items]

    require(isinstance(value, str | int | float | os.PathLike), f"{name} takes a single value, not {value!r}")
    text = str(value).strip()
    if kind is str:
        return text
    if kind is bool or get_origin(kind) is Literal:
        choices = BOOLEANS if kind is bool else {choice.lower(): choice for choice in get_args(kind)}
        expected = "true or false" if kind is bool else "one of " + ", ".join(get_args(kind))
        require(text.lower() in choices, f"{name} is {text!r}, but must be {expected}")
        return choices[text.lower()]
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if kind is int:
        require(number % 1 == 0 and 0 <= number < 2**53, f"{name} is {text!r}, but must be a whole number, 0 or more")
    require(0 <= number < math.inf, f"{name} is {text!r}, but must be a number, 0 or more")
    return kind(number)
