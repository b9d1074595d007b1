"""The log-likelihood of each record under a model, or the effect of each variant. Natural logarithms.

    plait score runs/ecoli genes.fa --output scores.tsv
    plait score runs/ecoli genome.fa --variants calls.vcf --output effects.tsv

Other flags are those of train.py that describe the model, such as --precision and --model-size. Under torchrun, the
ranks share the model by tensor parallelism.
"""

import argparse
import csv
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import tee
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor
from tqdm import tqdm

from data import dna
from data.genome import COMPLEMENT
from data.indexed import read_pair
from data.records import file_format, read_records
from data.sources import parse_data_path
from data.variants import alleles_in_context, read_vcf
from errors import Parser, require
from run.inference import Loaded, open_model
from run.scoring import score
from tools.draft import drafted

AMBIGUOUS = "N or other letters that training gives no weight; these can swamp a sum, and --per-token tells them apart"


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser("plait score", __doc__)
    add = parser.add_argument
    add("checkpoint", help="anything that --ckpt-dir reads")
    add("input", nargs="+", help="FASTA, text or JSONL files, or .bin/.idx prefixes")
    add("--output", type=Path, required=True, metavar="FILE.tsv", help="a row per record, or per variant")
    add("--per-token", type=Path, metavar="FILE.safetensors", help="log p of each token after a record's first")
    add("--embeddings", type=Path, metavar="FILE.safetensors", help="the residual stream at each token")
    add("--layer", type=int, default=-1, help="after which layer, from 0 (default: -1, the last)")
    add("--mean", action="store_true", help="average each record's embeddings over its tokens")
    add("--both-strands", action="store_true", help="average the scores of a record and its reverse complement")
    add("--variants", type=Path, metavar="FILE.vcf", help="score these variants of INPUT: ALT minus REF")
    add("--window", type=int, help="bases around a variant (default: the model's sequence length)")
    args, flags = parser.parse_known_args(argv)
    require(not (args.variants and (args.per_token or args.embeddings)), "--variants writes only --output")
    require(args.window is None or args.window > 2, f"--window is {args.window}, but must be 3 or more")
    taken = [Path(args.checkpoint), args.variants, *(x for source in parse_data_path(args.input) for x in source.paths)]
    taken += [Path(f"{word}{suffix}") for word in args.input for suffix in (".bin", ".idx")]
    for path in filter(None, (args.output, args.per_token, args.embeddings)):
        require(str(path) != "-" and (path.is_file() or not path.exists()), f"{path} is not a file; name one to write")
        require(path.resolve() not in [x.resolve() for x in taken if x], f"{path} is given twice; name another output")
        taken.append(path)
    return args, flags


def main(argv: list[str]) -> None:
    args, flags = parse(argv)
    with open_model(args.checkpoint, flags) as loaded, ExitStack() as stack:
        layers, writes = len(loaded.s.pattern), loaded.grid.world.rank == 0
        require(-layers <= args.layer < layers, f"--layer is {args.layer}, but the model has layers 0 to {layers - 1}")
        paths = {name: getattr(args, name) for name in ("output", "per_token", "embeddings") if getattr(args, name)}
        drafts = {name: stack.enter_context(drafted(path.resolve())) for name, path in paths.items() if writes}
        tensors: dict[str, dict[str, Tensor]] = {name: {} for name in paths if name != "output"}
        rows = variant_rows(loaded, args) if args.variants else record_rows(loaded, args, tensors)
        table = list(tqdm(rows, unit=" rows", disable=None if writes else True))
        if writes:
            with drafts["output"].open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, "excel-tab", lineterminator="\n").writerows(map(cell, row) for row in table)
            for name, by_record in tensors.items():
                drafts[name].write_bytes(save(by_record))
    if writes:
        print(f"Wrote {', '.join(map(str, paths.values()))}: {len(table) - 1:,} row(s)", file=sys.stderr)


def record_rows(loaded: Loaded, args: argparse.Namespace, tensors: dict[str, dict[str, Tensor]]) -> Iterator[tuple]:
    yield "index", "name", "tokens", "log_likelihood", "mean_log_likelihood"
    named, records = tee(tokenized(loaded, args, need_dna=args.both_strands))
    layer = args.layer % len(loaded.s.pattern) if args.embeddings else None
    results = totals(loaded, (ids for _, ids, _ in records), args.both_strands, layer)
    ambiguous = 0
    for index, ((name, ids, is_dna), (total, per_token, embedding)) in enumerate(zip(named, results)):
        if is_dna and not dna.label_weights(ids[1:]).all():
            ambiguous += 1
        if args.per_token:
            tensors["per_token"][str(index)] = per_token
        if args.embeddings:
            tensors["embeddings"][str(index)] = embedding.sum(0) / max(1, len(ids)) if args.mean else embedding
        yield index, name, len(ids), total, total / (len(ids) - 1) if len(ids) > 1 else ""
    if ambiguous and loaded.grid.world.rank == 0:
        tqdm.write(f"note: {ambiguous:,} record(s) hold {AMBIGUOUS}", file=sys.stderr)


def variant_rows(loaded: Loaded, args: argparse.Namespace) -> Iterator[tuple]:
    yield "chrom", "pos", "id", "ref", "alt", "ref_log_likelihood", "alt_log_likelihood", "delta"
    variants, flank = read_vcf(args.variants), ((args.window or loaded.s.seq_length) - 1) // 2
    genome = ((name, ids.astype(np.uint8).tobytes()) for name, ids, _ in tokenized(loaded, args, need_dna=True))
    stretches = (np.frombuffer(x, np.uint8) for x in alleles_in_context(variants, genome, flank, args.variants))
    scores = (total for total, *_ in totals(loaded, stretches, args.both_strands, None))
    for v in variants:
        if v.spelled_out:
            ref, alt = next(scores), next(scores)
            yield v.chrom, v.pos, v.id, v.ref, v.alt, ref, alt, alt - ref
        else:
            yield v.chrom, v.pos, v.id, v.ref, v.alt, "", "", ""


def totals(
    loaded: Loaded, records: Iterable[np.ndarray], both_strands: bool, layer: int | None
) -> Iterator[tuple[float, Tensor, Tensor]]:
    """Each record's log-likelihood, and its own strand's per-token scores and embeddings."""
    s, complement = loaded.s, np.frombuffer(COMPLEMENT, np.uint8)
    longest = s.max_position_embeddings if s.position_embedding_type == "learned_absolute" else None

    def strands() -> Iterator[Tensor]:
        for ids in records:
            require(len(ids) <= (longest or math.inf), f"a record has {len(ids)} tokens; this model takes {longest}")
            for token in (ids.min(), ids.max()) if len(ids) else ():
                require(0 <= token < s.vocabulary, f"a record holds the id {token}; the model has {s.vocabulary}")
            for strand in (ids, complement[ids[::-1]]) if both_strands else (ids,):
                yield torch.from_numpy(strand.astype(np.int64))

    results = score(loaded.model, strands(), layer, longest or math.inf)
    for per_token, embedding in results:
        other = next(results)[0] if both_strands else per_token
        yield float(per_token.double().sum() + other.double().sum()) / 2, per_token, embedding


def tokenized(loaded: Loaded, args: argparse.Namespace, need_dna: bool) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each record's name, its tokens and whether it is DNA, in the order given. DNA is upper-cased, as in training."""
    s, tokenizer = loaded.s, loaded.tokenizer
    reads_bytes = tokenizer.encode("ACGT") == list(b"ACGT")

    def encode(text: bytes) -> np.ndarray:
        return np.frombuffer(text, np.uint8) if reads_bytes else np.array(tokenizer.encode(text.decode()))

    for word in args.input:
        (source,) = parse_data_path([word])
        (path,) = source.paths
        if source.raw:
            records = ((name, encode(text)) for name, text in read_records(path, s.json_key))
            looks_like_dna = file_format(path) == "fasta"
        else:
            sequences = read_pair(path)
            records = ((f"{path.name}:{i}", sequences[i]) for i in range(len(sequences)))
            looks_like_dna = s.has_hyena
        is_dna = reads_bytes and looks_like_dna if s.dna_loss is None else s.dna_loss
        require(is_dna or not need_dna, f"--variants and --both-strands need DNA as bytes, and {path} is not read so")
        yield from ((name, dna.model_ids(ids) if is_dna else ids, is_dna) for name, ids in records)


def cell(value: object) -> object:
    """A spreadsheet would run a name that begins like a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@")):
        return "'" + value
    return f"{value:.9g}" if isinstance(value, float) else value
