"""What `prepare` can do to a genome on its way into a token file: filters, strands, taxonomy tags, padding.

Each is a step from chunks of bytes to chunks of bytes, so a record of any length takes a few megabytes.
"""

import itertools
import random
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from data import dna
from data.prepare import Stretch
from data.yaml_file import read_yaml
from errors import UserError, require

COMPLEMENT = bytes.maketrans(b"ACGTURYKMBVDHacgturykmbvdh", b"TGCAAYRMKVBHDtgcaayrmkvbhd")
TRANSCRIBE = {"transcribe": bytes.maketrans(b"Tt", b"Uu"), "back_transcribe": bytes.maketrans(b"Uu", b"Tt")}
RANKS = ("domain", "phylum", "clazz", "order", "family", "genus", "species")  # BioNeMo's spelling; `class` works too

Lineage = list[str | None]  # a name for each rank


class Taxonomy:
    """A YAML mapping from a part of a record's id to its ranks."""

    def __init__(self, path: str) -> None:
        entries = read_yaml(path, spell=str)  # ids keep their letter case
        require(entries and isinstance(entries, dict), f"{path} must map record ids to ranks: NC_0009: {{genus: ...}}")
        self.lineages = [read_lineage(ranks, f"{path}, under {key}") for key, ranks in entries.items()]
        self.places = {key: place for place, key in enumerate(entries)}
        self.key_lengths = {len(key) for key in entries}

    def find(self, header: str) -> Lineage | None:
        """The lineage of the first key that occurs in the id, which is the header's first word."""
        name = "".join(header.split()[:1])
        substrings = (name[start : start + size] for size in self.key_lengths for start in range(len(name)))
        places = [self.places[key] for key in substrings if key in self.places]
        return self.lineages[min(places)] if places else None


def read_lineage(ranks: object, where: str) -> Lineage:
    if not isinstance(ranks, dict):
        raise UserError(f"{where}: expected ranks such as `genus: Escherichia`, but found {ranks!r}")
    lineage: Lineage = [None] * len(RANKS)
    for key, name in ranks.items():
        rank = key.lower().replace("class", "clazz")
        require(rank in RANKS, f"{where}: {key} is not a rank; use {', '.join(RANKS)}")
        name = unicodedata.normalize("NFKC", name).strip()  # a no-break space would give the same name other tokens
        require(name.isprintable() and "|" not in name, f"{where}: {key} must be printable, without '|', not {name!r}")
        lineage[RANKS.index(rank)] = None if name.lower() in ("", "~", "null") else name
    require(len(tag(lineage)) <= dna.LONGEST_TAG, f"{where}: the tag has over {dna.LONGEST_TAG} bytes; shorten it")
    return lineage


def tag(lineage: Lineage) -> bytes:
    return ("|" + ";".join(f"{rank[0]}__{name}" for rank, name in zip(RANKS, lineage)) + "|").encode()


def has_nnn(stretch: Stretch) -> bool:
    tail = b""
    for chunk in stretch.chunks():
        tail = tail[-2:] + chunk.upper()  # a run may straddle two chunks
        if b"NNN" in tail:
            return True
    return False


@dataclass(kw_only=True)
class Recipe:
    """How stretches of records become documents. The fields are `prepare`'s options of the same names."""

    append_eod: bool = True
    random_reverse_complement: float = 0.0
    embed_reverse_complement: bool = False
    force_uppercase: bool = False
    transcribe: str | None = None
    random_lineage_dropout: float = 0.0
    prompt_spacer_length: int = 131072
    enforce_sample_length: int | None = None
    seed: int = 1234
    lineages: list[Lineage | None] = field(default_factory=list)  # of each record, if there is a taxonomy

    def __post_init__(self) -> None:
        self.rng = random.Random(self.seed)

    def documents(self, stretches: Iterable[Stretch], eod: bytes) -> Iterator[Iterable[bytes]]:
        for stretch in stretches:
            flipped = self.rng.random() < self.random_reverse_complement
            for reverse in (flipped, not flipped) if self.embed_reverse_complement else (flipped,):
                chunks = self.strand(stretch, reverse)
                if self.lineages and (lineage := self.lineages[stretch.record]):
                    kept = [None if self.rng.random() < self.random_lineage_dropout else name for name in lineage]
                    chunks = tagged(chunks, tag(kept), self.prompt_spacer_length)
                if self.append_eod:
                    chunks = itertools.chain(chunks, [eod])
                if self.enforce_sample_length:
                    chunks = padded(chunks, self.enforce_sample_length, stretch.record)
                yield chunks

    def strand(self, stretch: Stretch, reverse: bool) -> Iterator[bytes]:
        for chunk in stretch.chunks(backwards=reverse):
            if reverse:
                chunk = chunk.translate(COMPLEMENT)
            if self.force_uppercase:
                chunk = chunk.upper()
            if self.transcribe:
                chunk = chunk.translate(TRANSCRIBE[self.transcribe])
            yield chunk


def tagged(chunks: Iterable[bytes], tag: bytes, spacing: int) -> Iterator[bytes]:
    """Start a tag every `spacing` tokens."""
    require(len(tag) < spacing, f"--prompt-spacer-length {spacing} leaves no room after a tag of {len(tag)}; raise it")
    room = 0  # bases until the next tag
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            if room == 0:
                yield tag
                room = spacing - len(tag)
            run, rest = rest[:room], rest[room:]
            room -= len(run)
            yield bytes(run)


def padded(chunks: Iterable[bytes], length: int, record: int) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        yield chunk
    require(size <= length, f"record {record + 1} gives {size} tokens, over --enforce-sample-length {length}; raise it")
    for start in range(size, length, 2**20):
        yield bytes([dna.PAD]) * min(2**20, length - start)
