"""The log-likelihood of each record under a model, or the effect of each variant. Natural logarithms.

    plait score runs/ecoli genes.fa --output scores.tsv
    plait score runs/ecoli genome.fa --variants calls.vcf --output effects.tsv

Other flags are those of train.py that describe the model, such as --precision and --model-size. Under torchrun, the
ranks share the model by tensor parallelism.
"""

import argparse
import csv
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor
from tqdm import tqdm

from data import dna
from data.genome import COMPLEMENT
from data.indexed import read_pair
from data.records import file_format, read_records
from data.sources import DataSource, parse_data_path, without_twins
from data.variants import alleles_in_context, read_vcf
from errors import Parser, require, user_path
from run.flags import parse_with_flags
from run.inference import Loaded, open_model
from run.scoring import score
from tools.draft import drafted

AMBIGUOUS = "N or other letters that training gives no weight; these can swamp a sum, and --per-token tells them apart"


def parse(argv: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    parser = Parser("plait score", __doc__)
    add = parser.add_argument
    add("checkpoint", help="anything that --ckpt-dir reads")
    add("input", nargs="+", help="FASTA, text or JSONL files, or .bin/.idx prefixes")
    add("--output", type=user_path, required=True, metavar="FILE.tsv", help="a row per record, or per variant")
    add("--per-token", type=user_path, metavar="FILE.safetensors", help="log p of each token after a record's first")
    add("--embeddings", type=user_path, metavar="FILE.safetensors", help="the residual stream at each token")
    add("--layer", type=int, default=-1, help="after which layer, from 0 (default: -1, the last)")
    add("--mean", action="store_true", help="average each record's embeddings over its tokens")
    add("--both-strands", action="store_true", help="average the scores of a record and its reverse complement")
    add("--variants", type=user_path, metavar="FILE.vcf", help="score these variants of INPUT: ALT minus REF")
    add("--window", type=int, help="bases around a variant (default: the model's sequence length)")
    args, flags = parse_with_flags(parser, argv)
    require(not (args.variants and (args.per_token or args.embeddings)), "--variants writes only --output")
    require(args.window is None or args.window > 2, f"--window is {args.window}, but must be 3 or more")
    taken = [user_path(args.checkpoint), args.variants]
    taken += [Path(f"{source.paths[0]}{end}") for source in inputs(args) for end in ("", ".bin", ".idx")]
    for path in filter(None, (args.output, args.per_token, args.embeddings)):
        require(str(path) != "-" and (path.is_file() or not path.exists()), f"{path} is not a file; name one to write")
        require(path.resolve() not in [x.resolve() for x in taken if x], f"{path} is given twice; name another output")
        taken.append(path)
    return args, flags


def inputs(args: argparse.Namespace) -> list[DataSource]:
    return [source for word in without_twins(args.input) for source in parse_data_path([word])]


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
    alleles = alleles_in_context(variants, genome, flank, loaded.s.longest_input, args.variants)
    stretches = (np.frombuffer(x, np.uint8) for x in alleles)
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
    s, longest, complement = loaded.s, loaded.s.longest_input, np.frombuffer(COMPLEMENT, np.uint8)

    def strands() -> Iterator[Tensor]:
        for ids in records:
            require(len(ids) <= longest, f"a record has {len(ids)} tokens; this model takes {longest}")
            for token in (ids.min(), ids.max()) if len(ids) else ():
                require(0 <= token < s.vocabulary, f"a record holds the id {token}; the model has {s.vocabulary}")
            for strand in (ids, complement[ids[::-1]]) if both_strands else (ids,):
                yield torch.from_numpy(strand.astype(np.int64))

    results = score(loaded.model, strands(), layer, longest)
    for per_token, embedding in results:
        other = next(results)[0] if both_strands else per_token
        yield float(per_token.double().sum() + other.double().sum()) / 2, per_token, embedding


def tokenized(loaded: Loaded, args: argparse.Namespace, need_dna: bool) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each record's name, its tokens and whether it is DNA, in the order given. DNA is upper-cased, as in training."""
    s, tokenizer = loaded.s, loaded.tokenizer

    def encode(text: bytes) -> np.ndarray:
        return np.frombuffer(text, np.uint8) if tokenizer.is_bytes else np.array(tokenizer.encode(text.decode()))

    for source in inputs(args):
        (path,) = source.paths
        if source.raw:
            records = ((name, encode(text)) for name, text in read_records(path, s.json_key))
            looks_like_dna = file_format(path) == "fasta"
        else:
            sequences = read_pair(path)
            records = ((f"{path.name}:{i}", sequences[i]) for i in range(len(sequences)))
            looks_like_dna = loaded.dna
        is_dna = tokenizer.is_bytes and looks_like_dna if s.dna_loss is None else s.dna_loss
        require(is_dna or not need_dna, f"--variants and --both-strands need DNA as bytes, and {path} is not read so")
        yield from ((name, dna.model_ids(ids) if is_dna else ids, is_dna) for name, ids in records)


def cell(value: object) -> object:
    """A spreadsheet would run a name that begins like a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@")):
        return "'" + value
    return f"{value:.9g}" if isinstance(value, float) else value
