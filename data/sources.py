"""Read what users write to name their data: a split string, a list of paths and weights, a blend YAML."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from errors import UserError, require

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Source:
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


def parse_data_path(words: list[str]) -> list[Source]:
    """`PATH PATH ...` or `WEIGHT PATH WEIGHT PATH ...`. Raw files without weights form a single source."""
    require(words, "--data-path is empty; name a file")
    if len(words) % 2 == 0 and all(re.fullmatch(r"[-+]?[\d.]+([eE][-+]?\d+)?", word) for word in words[::2]):
        sources = [locate(path, number(weight, "--data-path")) for weight, path in zip(words[::2], words[1::2])]
        require(any(source.weight for source in sources), "--data-path: every weight is 0; raise one")
        return [source for source in sources if source.weight]
    words = [word for word in words if not (word.endswith(".bin") and word[:-3] + "idx" in words)]  # from `PREFIX.*`
    sources = [locate(word, None) for word in words]
    raw = tuple(source.paths[0] for source in sources if source.raw)
    return [source for source in sources if not source.raw] + ([Source(raw, True, None)] if raw else [])


def locate(word: str, weight: float | None) -> Source:
    path = Path(word).expanduser()
    if path.is_file() and path.suffix not in (".bin", ".idx"):
        return Source((path,), True, weight)
    if not any(Path(f"{path}{suffix}").exists() for suffix in (".bin", ".idx")):
        require(not path.is_dir(), f"--data-path: {word} is a folder; name the files in it, as in {path}/*")
        require(path.exists(), f"--data-path: {word} is neither a file nor the prefix of a .bin/.idx pair")
    return Source((token_prefix(path, "--data-path"),), False, weight)


def token_prefix(path: Path, where: str) -> Path:
    """The pair's prefix, which may also be given as the name of either half."""
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") and path.is_file() else path
    for suffix in (".bin", ".idx"):
        require_file(f"{prefix}{suffix}", where)
    return prefix


def read_blend(path: str, folder: str | None) -> list[list[Source]]:
    """The sources of each split, with weights that add up to 1."""
    keys = ["dataset_prefix", "dataset_split", "dataset_weight"]
    entries = read_yaml(path, "--dataset-config")
    require(isinstance(entries, list), f"{path} must be a list of entries with {', '.join(keys)}")
    splits: dict[str, list[tuple[Path, float]]] = {split: [] for split in SPLITS}
    for count, entry in enumerate(entries, 1):
        where = f"{path}, entry {count}"
        require(
            isinstance(entry, dict) and sorted(entry) == keys and all(isinstance(v, str) for v in entry.values()),
            f"{where} must have one value for each of {', '.join(keys)} and nothing else, but is {entry}",
        )
        split = entry["dataset_split"].strip().lower()
        require(split in SPLITS, f"{where}: dataset_split is {split!r}; use train, validation or test")
        prefix = Path(folder or "").expanduser() / Path(entry["dataset_prefix"]).expanduser()
        prefix = token_prefix(prefix, f"{where} (relative prefixes start at --dataset-dir)")
        if weight := number(entry["dataset_weight"], f"{where}, dataset_weight"):
            splits[split].append((prefix, weight))
    require(splits["train"], f"{path} has no train entry with a weight above 0; add one")
    blend = []
    for members in splits.values():
        total = math.fsum(weight for _, weight in members)
        blend.append([Source((prefix,), False, weight / total) for prefix, weight in members])
    return blend


class StrictLoader(yaml.BaseLoader):
    """Leaves every value a string, and refuses a repeated key, which PyYAML would let replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(key.value)
        return mapping


def read_yaml(path: str, flag: str) -> Any:
    try:
        return yaml.load(require_file(path, flag).read_bytes(), StrictLoader)
    except (OSError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"{flag}: cannot read {path} as YAML: {' '.join(str(error).split())}") from None


def require_file(name: str, where: str) -> Path:
    path = Path(name).expanduser()
    require(path.is_file(), f"{where}: there is no file {name}")
    return path


def number(word: str, where: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    require(0 <= value < math.inf, f"{where}: {word!r} is not a number of 0 or more, such as 0.7")
    return value
