"""Turn FASTA, text or JSONL files into Megatron token files, a document per record.

    plait prepare genomes/*.fa.gz --output out/genomes --split 90,5,5 --embed-reverse-complement
    plait prepare articles.jsonl --output out/articles --tokenizer tokenizer.json

Everything is written to a hidden folder beside the output, and moved into place only when all of it is there.
"""

import argparse
import os
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from data.cache import flush_files
from data.genome import TRANSCRIBE, Recipe, Taxonomy, has_nnn
from data.indexed import write_index
from data.prepare import read_stretches, split_by_tokens, tokenize, write_pair
from data.records import file_format
from data.settings import DataSettings
from data.sources import SPLITS, parse_split, require_file
from data.tokenizer import load_tokenizer
from errors import Parser, UserError, flag, require, user_path

FASTA_OPTIONS = (
    "random_reverse_complement",
    "embed_reverse_complement",
    "force_uppercase",
    "transcribe",
    "nnn_filter",
    "taxonomy_data",
    "enforce_sample_length",
)


def parse_options(argv: list[str]) -> argparse.Namespace:
    parser = Parser("plait prepare", __doc__)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="FASTA, text or JSONL files; may be .gz, .bz2 or .xz")
    add("--output", required=True, metavar="PREFIX", help="writes PREFIX.bin and PREFIX.idx")
    add("--split", help="shares such as 90,5,5: writes PREFIX_train and so on, and PREFIX_blend.yaml")
    add("--tokenizer", help="`bytes` (the default), or the path of a tokenizer.json")
    add("--vocab-path", help="a GPT-2 style vocab.json")
    add("--merges-path", help="a GPT-2 style merges.txt")
    add("--eod-token", help="the BPE token that ends a document (default: <|endoftext|> or its like)")
    add("--json-key", help="the key that holds the text in JSONL (default: text)")
    add("--append-eod", action=argparse.BooleanOptionalAction, help="mark each document's end")
    add("--drop-empty-sequences", action="store_true", help="skip records that hold nothing")
    add = parser.add_argument_group("for FASTA").add_argument
    add("--random-reverse-complement", type=float, metavar="P", help="flip a record with probability P")
    add("--embed-reverse-complement", action="store_true", help="write the other strand as a second document")
    add("--force-uppercase", action="store_true", help="forget which bases were lower case")
    add("--transcribe", choices=list(TRANSCRIBE), help="turn T into U, or U into T")
    add("--nnn-filter", action="store_true", help="skip records that hold NNN")
    add("--taxonomy-data", metavar="YAML", help="lineages by record id, written into the sequence as tags")
    add("--random-lineage-dropout", type=float, metavar="P", help="blank each rank with probability P")
    add("--prompt-spacer-length", type=int, metavar="N", help="tokens from tag to tag (131072)")
    add("--enforce-sample-length", type=int, metavar="N", help="pad each document to N tokens")
    add("--seed", type=int, help="of the two random options (1234)")
    options = parser.parse_intermixed_args(argv)

    for name in ("random_reverse_complement", "random_lineage_dropout"):
        value = getattr(options, name)
        require(value is None or 0 <= value <= 1, f"{flag(name)} {value} must be from 0 to 1")
    for name in ("prompt_spacer_length", "enforce_sample_length"):
        value = getattr(options, name)
        require(value is None or 0 < value < 2**31, f"{flag(name)} {value} must be from 1 to {2**31 - 1}")
    require(options.taxonomy_data or not options.random_lineage_dropout, "--random-lineage-dropout needs a taxonomy")
    require(
        os.path.basename(options.output) not in ("", ".", ".."),
        f"--output {options.output} names a folder; add a name for the files, as in out/genomes",
    )
    return options


def given(options: argparse.Namespace, kind: Any) -> dict[str, Any]:
    """The options that set fields of this dataclass, which holds the defaults."""
    names = {field.name for field in fields(kind)}
    return {name: value for name, value in vars(options).items() if name in names and value is not None}


def main(argv: list[str]) -> None:
    options = parse_options(argv)
    settings = DataSettings(**given(options, DataSettings))
    settings.check_data()
    paths = [require_file(name, "INPUT") for name in options.inputs]
    others = [path for path in paths if file_format(path) != "fasta"]
    for name in filter(vars(options).get, FASTA_OPTIONS):
        require(not settings.names_tokenizer, f"{flag(name)} works on letters; use --tokenizer bytes")
        if others:
            raise UserError(f"{flag(name)} is for FASTA, which {others[0]} is not; prepare that file apart")

    output = user_path(options.output).absolute()
    try:
        if options.split:
            refuse_stale_splits(output, options.split)
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.draft-", dir=output.parent) as draft:
            report = write_files(options, settings, paths, Path(draft), output)
            move_into(output.parent, Path(draft))
    except OSError as error:
        raise UserError(f"cannot write --output {options.output}: {error}") from None
    print("\n".join(report))


def refuse_stale_splits(output: Path, split: str) -> None:
    """A split that an earlier call made, and this one does not replace, would overlap the new training data."""
    blend = Path(f"{output}_blend.yaml")
    for name, share in zip(SPLITS, parse_split(split)):
        if not share and Path(f"{output}_{name}.idx").exists() and blend.exists():
            require(
                f"dataset_split: {name}".encode() not in blend.read_bytes(),
                f"--split {split} has no {name} share, so {output}_{name} from an earlier split would overlap the new "
                "files; delete its .bin and .idx, or choose another --output",
            )


def write_files(
    options: argparse.Namespace, settings: DataSettings, paths: list[Path], draft: Path, output: Path
) -> list[str]:
    """Fill the draft folder. Returns the lines of the summary."""
    tokenizer, recipe, scratch = load_tokenizer(settings), Recipe(**given(options, Recipe)), draft / "records"
    taxonomy = Taxonomy(options.taxonomy_data) if options.taxonomy_data else None
    on_record = (lambda header: recipe.lineages.append(taxonomy.find(header))) if taxonomy else None
    records = tokenize(paths, tokenizer, settings.json_key, scratch, on_record)
    kept, summary = filter_records(options, scratch, tokenizer.dtype, records)
    if taxonomy:
        require(any(recipe.lineages), f"no key of {options.taxonomy_data} occurs in an id, a header's first word")
        summary += f"; {recipe.lineages.count(None):,} without a lineage"

    if kept.all() and recipe.append_eod and not options.split and not any(map(vars(options).get, FASTA_OPTIONS)):
        lengths = records[:, 2] - records[:, 1] + 1  # the first pass's file is already the result
        scratch.rename(draft / f"{output.name}.bin")
        write_index(draft / f"{output.name}.idx", tokenizer.dtype, lengths)
        return [summary, describe(output, lengths)]

    report, pairs = [summary], {output: records[kept]}
    if options.split:
        shares = parse_split(options.split)
        divided = split_by_tokens(records[kept], shares)
        splits = {name: spans for name, share, spans in zip(SPLITS, shares, divided) if share}
        pairs = {Path(f"{output}_{name}"): spans for name, spans in splits.items()}
        blend = [{"dataset_prefix": f"{output}_{name}", "dataset_split": name, "dataset_weight": 1} for name in splits]
        (draft / f"{output.name}_blend.yaml").write_text(yaml.safe_dump(blend))
    for prefix, spans in pairs.items():
        require(len(spans), f"--split {options.split} leaves nothing for {prefix.name}; add data or change the shares")
        stretches = read_stretches(scratch, tokenizer.dtype, spans, f"writing {prefix.name}")
        lengths = write_pair(draft / prefix.name, tokenizer.dtype, recipe.documents(stretches, tokenizer.packed_eod))
        report.append(describe(prefix, lengths))
    scratch.unlink()
    if options.split:
        report.append(f"Train with --dataset-config {output}_blend.yaml")
    return report


def filter_records(
    options: argparse.Namespace, scratch: Path, dtype: np.dtype, records: np.ndarray
) -> tuple[np.ndarray, str]:
    """Whether each record stays, and a count of the others."""
    empty = records[:, 1] == records[:, 2]
    skip = empty & options.drop_empty_sequences
    summary = f"Read {plural(len(records), 'record')}"
    if empty.any():
        summary += f"; {empty.sum():,} empty " + ("skipped" if skip.any() else "kept (see --drop-empty-sequences)")
    if options.nnn_filter:
        unknown = np.fromiter(map(has_nnn, read_stretches(scratch, dtype, records, "filtering")), bool)
        skip |= unknown
        summary += f"; {unknown.sum():,} with NNN skipped"
    require(not (skip | empty).all(), f"{summary}, which leaves nothing; drop --nnn-filter")
    return ~skip, summary


def describe(prefix: Path, lengths: np.ndarray) -> str:
    return f"Wrote {prefix}.bin and .idx: {plural(len(lengths), 'document')}, {lengths.sum():,} tokens"


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def move_into(folder: Path, draft: Path) -> None:
    """An old index goes first and the new one comes last, so that none ever stands beside another's .bin."""
    flush_files(draft)
    for index in draft.glob("*.idx"):
        (folder / index.name).unlink(missing_ok=True)
    for path in sorted(draft.iterdir(), key=lambda path: path.suffix):  # .bin, .idx, .yaml
        path.replace(folder / path.name)
