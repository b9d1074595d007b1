"""Variants from a VCF file, each as two stretches of the reference genome: with the REF allele, and with the ALT."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from data.records import open_text
from errors import require


@dataclass(frozen=True)
class Variant:
    chrom: str
    pos: int  # of REF's first base, from 1
    id: str
    ref: str
    alt: str
    line: int

    @property
    def size(self) -> int:
        return max(len(self.ref), len(self.alt))

    @property
    def spelled_out(self) -> bool:
        """Not so: `*`, `.`, `<DEL>` and breakends."""
        return bool(re.fullmatch("[ACGTN]+", self.alt))


def read_vcf(path: Path) -> list[Variant]:
    """One per ALT allele, in the file's order."""
    variants = []
    with open_text(path, errors="strict") as (file, _):
        for number, line in enumerate(file, start=1):
            if not line.strip() or line.startswith("#"):
                continue
            fields, where = line.split("\t") if "\t" in line else line.split(), f"{path}, line {number}"
            require(len(fields) >= 5, f"{where}: expected the columns CHROM, POS, ID, REF and ALT")
            chrom, pos, name, ref, alts = (field.strip() for field in fields[:5])
            require(re.fullmatch(r"0*[1-9][0-9]{0,17}", pos), f"{where}: POS is {pos!r}, not a position from 1 on")
            variants += [Variant(chrom, int(pos), name, ref.upper(), alt.upper(), number) for alt in alts.split(",")]
    require(
        any(variant.spelled_out for variant in variants), f"{path} holds no ALT allele that is spelled out in bases"
    )
    return variants


def alleles_in_context(
    variants: list[Variant], records: Iterable[tuple[str, bytes]], flank: int, longest: float, path: Path
) -> Iterator[bytes]:
    """Two sequences per spelled-out variant, with up to `flank` bases on either side. All are checked first.

    The shorter allele gets more bases on its right, or a deletion would score well just for being short. The flanks
    shrink where a sequence would be over `longest`.
    """
    wanted, genome, name = {variant.chrom for variant in variants}, {}, ""
    for header, bases in records:
        if (name := "".join(header.split()[:1])) in wanted:
            require(name not in genome, f"two records are called {name}, so {path} is ambiguous; rename one")
            genome[name] = bases
    for v in variants:
        require(
            v.chrom in genome,
            f"{path}, line {v.line}: no record of the reference is called {v.chrom}; its last is called {name}",
        )
        there = genome[v.chrom][v.pos - 1 : v.pos - 1 + len(v.ref)].decode()
        require(
            there == v.ref,
            f"{path}, line {v.line}: REF is {v.ref}, but {v.chrom} has {there or 'ended'} at {v.pos}; "
            "use the assembly that the variants were called on",
        )
        require(
            not v.spelled_out or v.size <= longest,
            f"{path}, line {v.line}: an allele has {v.size} bases, and this model takes {longest}; leave it out",
        )
    for v in (v for v in variants if v.spelled_out):
        bases, start, stop = genome[v.chrom], v.pos - 1, v.pos - 1 + len(v.ref)
        side = flank if v.size + 2 * flank <= longest else int(longest - v.size) // 2
        length = v.size + side
        tails = [allele.encode() + bases[stop : stop + length] for allele in (v.ref, v.alt)]
        for tail in tails:
            yield bases[max(0, start - side) : start] + tail[: min(length, *map(len, tails))]
