"""Turn FASTA, text or JSONL files into Megatron token files, a document per record.

    plait prepare genomes/*.fa.gz --output out/genomes --split 90,5,5 --embed-reverse-complement
    plait prepare articles.jsonl --output out/articles --tokenizer tokenizer.json

Everything is written to a hidden folder beside the output, and moved into place only when all of it is there.
"""

import argparse
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import yaml

from data.cache import flush_files
from data.genome import TRANSCRIBE, Lineage, Recipe, Taxonomy, has_nnn
from data.indexed import write_index
from data.prepare import Records, split_by_tokens, tokenize, write_pair
from data.records import file_format
from data.settings import DataSettings
from data.sources import SPLITS, parse_split, require_file
from data.tokenizer import Tokenizer, load_tokenizer
from errors import Parser, UserError, require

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
    add("--tokenizer", default="bytes", help="`bytes` (the default), or the path of a tokenizer.json")
    add("--vocab-path", help="a GPT-2 style vocab.json")
    add("--merges-path", help="a GPT-2 style merges.txt")
    add("--eod-token", help="the BPE token that ends a document (default: <|endoftext|> or its like)")
    add("--json-key", default="text", help="the key that holds the text in JSONL (default: text)")
    add("--append-eod", action=argparse.BooleanOptionalAction, default=True, help="mark each document's end")
    add("--drop-empty-sequences", action="store_true", help="skip records that hold nothing")
    add = parser.add_argument_group("for FASTA").add_argument
    add("--random-reverse-complement", type=float, default=0.0, metavar="P", help="flip a record with probability P")
    add("--embed-reverse-complement", action="store_true", help="write the other strand as a second document")
    add("--force-uppercase", action="store_true", help="forget which bases were lower case")
    add("--transcribe", choices=list(TRANSCRIBE), help="turn T into U, or U into T")
    add("--nnn-filter", action="store_true", help="skip records that hold NNN")
    add("--taxonomy-data", metavar="YAML", help="lineages by record id, written into the sequence as tags")
    add("--random-lineage-dropout", type=float, default=0.0, metavar="P", help="blank each rank with probability P")
    add("--prompt-spacer-length", type=int, default=131072, metavar="N", help="tokens from tag to tag (131072)")
    add("--enforce-sample-length", type=int, metavar="N", help="pad each document to N tokens")
    add("--seed", type=int, default=1234, help="of the two random options (1234)")
    options = parser.parse_intermixed_args(argv)

    for name in ("random_reverse_complement", "random_lineage_dropout"):
        require(0 <= getattr(options, name) <= 1, f"{flag(name)} {getattr(options, name)} must be from 0 to 1")
    for name in ("prompt_spacer_length", "enforce_sample_length"):
        value = getattr(options, name)
        require(value is None or 0 < value < 2**31, f"{flag(name)} {value} must be from 1 to {2**31 - 1}")
    require(options.taxonomy_data or not options.random_lineage_dropout, "--random-lineage-dropout needs a taxonomy")
    require(
        os.path.basename(options.output) not in ("", ".", ".."),
        f"--output {options.output} names a folder; add a name for the files, as in out/genomes",
    )
    return options


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def main(argv: list[str]) -> None:
    options = parse_options(argv)
    settings = DataSettings(
        tokenizer=options.tokenizer,
        vocab_path=options.vocab_path,
        merges_path=options.merges_path,
        eod_token=options.eod_token,
    )
    settings.check_data()
    paths = [require_file(name, "INPUT") for name in options.inputs]
    others = [path for path in paths if file_format(path) != "fasta"]
    for name in filter(vars(options).get, FASTA_OPTIONS):
        require(settings.uses_bytes, f"{flag(name)} works on letters; use --tokenizer bytes")
        if others:
            raise UserError(f"{flag(name)} is for FASTA, which {others[0]} is not; prepare that file apart")
    tokenizer = load_tokenizer(settings)

    output = Path(options.output).expanduser().absolute()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.draft-", dir=output.parent) as draft:
            report = write_files(options, paths, tokenizer, Path(draft), output)
            move_into(output.parent, Path(draft))
    except OSError as error:
        raise UserError(f"cannot write --output {options.output}: {error}") from None
    print("\n".join(report))


def write_files(
    options: argparse.Namespace, paths: list[Path], tokenizer: Tokenizer, draft: Path, output: Path
) -> list[str]:
    """Fill the draft folder. Returns the lines of the summary."""
    shares = parse_split(options.split) if options.split is not None else None
    taxonomy = Taxonomy(options.taxonomy_data) if options.taxonomy_data else None
    lineages: list[Lineage | None] = []
    on_record = (lambda header: lineages.append(taxonomy.find(header))) if taxonomy else None
    records = tokenize(paths, tokenizer, options.json_key, draft / "records", on_record)
    spans, summary = filter_records(options, records)
    if taxonomy:
        require(any(lineages), f"no key of {options.taxonomy_data} occurs in a record's id, its header's first word")
        summary += f"; {lineages.count(None):,} without a lineage"

    unchanged = options.append_eod and len(spans) == len(records.lengths)
    if unchanged and not shares and not any(map(vars(options).get, FASTA_OPTIONS)):  # no need for a second pass
        records.path.rename(draft / f"{output.name}.bin")
        write_index(draft / f"{output.name}.idx", records.dtype, records.lengths + 1)
        return [summary, describe(output, records.lengths + 1)]

    recipe = Recipe(
        eod=records.eod if options.append_eod else b"",
        rng=random.Random(options.seed),
        random_reverse_complement=options.random_reverse_complement,
        embed_reverse_complement=options.embed_reverse_complement,
        force_uppercase=options.force_uppercase,
        transcribe=options.transcribe,
        random_lineage_dropout=options.random_lineage_dropout,
        prompt_spacer_length=options.prompt_spacer_length,
        enforce_sample_length=options.enforce_sample_length,
        lineages=lineages,
    )
    report, pairs = [summary], {output: spans}
    if shares:
        splits = {name: part for name, share, part in zip(SPLITS, shares, split_by_tokens(spans, shares)) if share}
        pairs = {Path(f"{output}_{name}"): part for name, part in splits.items()}
        blend = [{"dataset_prefix": f"{output}_{name}", "dataset_split": name, "dataset_weight": 1} for name in splits]
        (draft / f"{output.name}_blend.yaml").write_text(yaml.safe_dump(blend))
    for prefix, part in pairs.items():
        require(len(part), f"--split {options.split} leaves nothing for {prefix.name}; add data or change the shares")
        report.append(describe(prefix, write_pair(draft / prefix.name, records, part, recipe.documents)))
    records.path.unlink()
    return report + [f"Train with --dataset-config {output}_blend.yaml"] * bool(shares)


def filter_records(options: argparse.Namespace, records: Records) -> tuple[np.ndarray, str]:
    """The spans of the records that stay, and a count of the others."""
    spans, empty = records.whole(), records.lengths == 0
    skip = empty & options.drop_empty_sequences
    summary = f"Read {plural(len(spans), 'record')}"
    if empty.any():
        summary += f"; {empty.sum():,} empty " + ("skipped" if skip.any() else "kept (see --drop-empty-sequences)")
    if options.nnn_filter:
        unknown = np.fromiter(map(has_nnn, records.stretches(spans)), bool)
        skip |= unknown
        summary += f"; {unknown.sum():,} with NNN skipped"
    require(records.lengths[~skip].any(), f"{summary}, which leaves nothing; drop --nnn-filter")
    return spans[~skip], summary


def describe(prefix: Path, lengths: np.ndarray) -> str:
    return f"Wrote {prefix}.bin and .idx: {plural(len(lengths), 'document')}, {lengths.sum():,} tokens"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def move_into(folder: Path, draft: Path) -> None:
    """An old index goes first and the new one comes last, so that none ever stands beside another's .bin."""
    flush_files(draft)
    for index in draft.glob("*.idx"):
        (folder / index.name).unlink(missing_ok=True)
    for path in sorted(draft.iterdir(), key=lambda path: path.suffix):  # .bin, .idx, .yaml
        path.replace(folder / path.name)
