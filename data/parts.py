"""Turn every kind of input into the same thing: for each split, a list of token files with their weights.

Cost: a pass over each index and an excerpt of each .bin. Raw files are prepared into the cache the first time.
"""

import hashlib
import itertools
import resource
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data.cache import cached, digest, excerpt
from data.indexed import Sequences, map_file, read_pair
from data.prepare import read_stretches, split_by_tokens, tokenize, write_pair
from data.records import file_format
from data.settings import DataSettings
from data.sources import SPLITS, DataSource, parse_data_path, parse_split, read_blend
from data.tokenizer import Tokenizer
from errors import require


@dataclass(frozen=True)
class Part:
    """What one source gives to one split."""

    sequences: Sequences
    weight: float | None
    formats: frozenset[str]
    content: str  # a digest of the tokens


def open_splits(settings: DataSettings, tokenizer: Tokenizer) -> tuple[str, list[list[Part]]]:
    """A name for the data, and the parts of each split."""
    if settings.mock_data:
        return "", [[], [], []]
    allow_many_open_files()
    if settings.dataset_config:
        blend = read_blend(settings.dataset_config, settings.dataset_dir)
        return settings.dataset_config, [[open_pair(source, [1.0])[0] for source in sources] for sources in blend]
    shares = parse_split(settings.split)
    if not settings.data_path:
        return "Python's standard library", [[part] for part in open_builtin(tokenizer, shares)]
    sources = parse_data_path(settings.data_path)
    opened = [open_raw(s, shares, settings, tokenizer) if s.raw else open_pair(s, shares) for s in sources]
    return describe([path for source in sources for path in source.paths]), [list(parts) for parts in zip(*opened)]


def allow_many_open_files() -> None:
    """Each mapped file holds a descriptor, and a blend of a few hundred would pass the usual soft limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))


def describe(paths: Sequence[Path]) -> str:
    return str(paths[0]) + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")


def open_pair(source: DataSource, shares: list[float]) -> list[Part]:
    file = read_pair(source.paths[0])
    content = digest(file.tokens if file.tokens.nbytes <= 2**24 else excerpt(file.tokens, 64))
    return [Part(run, source.weight, frozenset(["tokens"]), content) for run in file.split(shares)]


def open_raw(source: DataSource, shares: list[float], settings: DataSettings, tokenizer: Tokenizer) -> list[Part]:
    def build(folder: Path) -> None:
        records = tokenize(source.paths, tokenizer, settings.json_key, folder / "records")
        for split, spans in zip(SPLITS, split_by_tokens(records, shares)):
            stretches = read_stretches(folder / "records", tokenizer.dtype, spans, f"writing {split}")
            documents = (itertools.chain(stretch.chunks(), [tokenizer.packed_eod]) for stretch in stretches)
            write_pair(folder / split, tokenizer.dtype, documents)
        with open(folder / "records", "rb") as file:
            (folder / "digest").write_text(hashlib.file_digest(file, "sha256").hexdigest())
        (folder / "records").unlink()

    def stamp(path: Path) -> tuple:
        """Any edit moves the change time. The excerpt catches one made within a tick of the file system's clock."""
        status = path.stat()
        blocks = max(2, 256 // len(source.paths))
        content = digest(excerpt(map_file(str(path)), blocks))
        return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, content

    formats = frozenset(map(file_format, source.paths))
    key = digest([stamp(path) for path in source.paths], shares, settings.json_key, tokenizer.to_json())
    folder = cached(settings.cache_dir / f"tokens-{key}", build)
    files = [read_pair(folder / split, describe(source.paths)) for split in SPLITS]
    return [Part(file, source.weight, formats, (folder / "digest").read_text()) for file in files]


def open_builtin(tokenizer: Tokenizer, shares: list[float]) -> list[Part]:
    """The top-level modules of the standard library, a document each."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    require(paths, "this Python has no source of its standard library to learn from; give --data-path")
    documents = [tokens + tokenizer.packed_eod for tokens in tokenizer.pack([path.read_bytes() for path in paths])]
    sizes = np.array([len(document) for document in documents], np.int64)
    tokens = np.frombuffer(b"".join(documents), tokenizer.dtype)
    file = Sequences("Python's standard library", tokens, np.cumsum(sizes) - sizes, sizes // tokens.itemsize)
    content = digest(tokens)
    return [Part(run, None, frozenset(["text"]), content) for run in file.split(shares)]
