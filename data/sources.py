"""Read what users write to name their data: a split string, a list of paths and weights, a blend YAML."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from data.yaml_file import read_yaml
from errors import require, user_path

SPLITS = ("train", "validation", "test")
HALVES = (".bin", ".idx")


@dataclass(frozen=True)
class DataSource:
    """One component of a blend: a .bin/.idx prefix, or raw files that are read one after another."""

    paths: tuple[Path, ...]
    raw: bool
    weight: float | None


def parse_split(text: str) -> list[float]:
    """`900,50,50` gives [0.9, 0.05, 0.05]. Shares left out are 0."""
    shares = [number(word, f"--split {text}") for word in re.findall(r"[^\s,/\[\]]+", text)]
    require(0 < len(shares) <= 3 and shares[0] > 0, f"--split {text} must be 1 to 3 shares, the first above 0: 90,5,5")
    shares += [0.0] * (3 - len(shares))
    total = shares[0] + shares[1] + shares[2]  # not sum(), whose rounding changed in Python 3.12
    return [share / total for share in shares]


def parse_data_path(words: list[str]) -> list[DataSource]:
    """`PATH PATH ...` or `WEIGHT PATH WEIGHT PATH ...`. Raw files without weights form a single source."""
    require(words, "--data-path is empty; name a file")
    if len(words) % 2 == 0 and all(re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?", word) for word in words[::2]):
        sources = [locate(path, number(weight, "--data-path")) for weight, path in zip(words[::2], words[1::2])]
        require(any(source.weight for source in sources), "--data-path: every weight is 0; raise one")
        return [source for source in sources if source.weight]
    sources = [locate(word, None) for word in without_twins(words)]
    raw = tuple(source.paths[0] for source in sources if source.raw)
    return [source for source in sources if not source.raw] + ([DataSource(raw, True, None)] if raw else [])


def without_twins(words: list[str]) -> list[str]:
    """`PREFIX.*` names each pair twice."""
    twins = {word[:-3] + "bin" for word in words if word.endswith(".idx")}
    return [word for word in words if word not in twins]


def locate(word: str, weight: float | None) -> DataSource:
    path = user_path(word)
    if os.path.isfile(path) and path.suffix not in HALVES:
        return DataSource((path,), True, weight)
    if not any(os.path.exists(f"{path}{half}") for half in HALVES):
        require(not os.path.isdir(path), f"--data-path: {word} is a folder; name the files in it, as in {path}/*")
        require(os.path.exists(path), f"--data-path: {word} is neither a file nor the prefix of a .bin/.idx pair")
    return DataSource((token_prefix(path, "--data-path"),), False, weight)


def token_prefix(path: Path, where: str) -> Path:
    """The pair's prefix, which may also be given as the name of either half."""
    prefix = path.with_suffix("") if path.suffix in HALVES and os.path.isfile(path) else path
    for half in HALVES:
        require_file(f"{prefix}{half}", where)
    return prefix


def read_blend(path: str, folder: str | None) -> list[list[DataSource]]:
    """The sources of each split, with weights that add up to 1."""
    keys = ["dataset_prefix", "dataset_split", "dataset_weight"]
    entries = read_yaml(path)
    require(isinstance(entries, list), f"{path} must be a list of entries with {', '.join(keys)}")
    splits: dict[str, list[tuple[Path, float]]] = {split: [] for split in SPLITS}
    for count, entry in enumerate(entries, 1):
        where = f"{path}, entry {count}"
        complete = isinstance(entry, dict) and sorted(entry) == keys
        require(complete, f"{where} must have {', '.join(keys)} and nothing else, but is {entry!s:.300}")
        split = entry["dataset_split"].strip().lower()
        require(split in SPLITS, f"{where}: dataset_split is {split!r}; use train, validation or test")
        prefix = user_path(folder or "") / user_path(entry["dataset_prefix"])
        prefix = token_prefix(prefix, f"{where} (relative prefixes start at --dataset-dir)")
        if weight := number(entry["dataset_weight"], f"{where}, dataset_weight"):
            splits[split].append((prefix, weight))
    require(splits["train"], f"{path} has no train entry with a weight above 0; add one")
    blend = []
    for members in splits.values():
        total = math.fsum(weight for _, weight in members)
        blend.append([DataSource((prefix,), False, weight / total) for prefix, weight in members])
    return blend


def require_file(name: str, where: str) -> Path:
    require(os.path.isfile(user_path(name)), f"{where}: there is no file {name}")
    return user_path(name)


def number(word: str, where: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    require(value >= 0, f"{where}: {word!r} is not a number of 0 or more, such as 0.7")
    require(value == 0 or 1e-100 <= value <= 1e100, f"{where}: {word} is outside 1e-100 to 1e100; scale it")
    return value
