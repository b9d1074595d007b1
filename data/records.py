"""Read FASTA, text and JSONL as a stream of pieces, so that no record has to fit in memory.

A piece is (name, text). One with a name starts a record; one with None continues the last. A record is a FASTA
entry, a line of JSONL or a whole text file. Cost: a few blocks of memory, and about three passes over each byte.
"""

import bz2
import gzip
import io
import json
import lzma
import re
import string
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from errors import UserError, require

Piece = tuple[str | None, bytes]

BLOCK = 2**18  # characters read at a time
BATCH = 2**21  # bytes handed on at a time
LONGEST_LINE = 2**28  # characters in a JSONL line, which has to be parsed whole
DECOMPRESS: dict[str, Callable] = {".gz": gzip.open, ".bgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FASTA_SUFFIXES = {".fa", ".fasta", ".fna", ".fas", ".ffn", ".frn", ".faa", ".fsa", ".mfa"}
JSONL_SUFFIXES = {".jsonl", ".ndjson", ".json"}
OTHER_FORMATS = {".fastq", ".fq", ".gb", ".gbk", ".gbff", ".fai", ".bin", ".idx", ".parquet", ".zip", ".zst", ".tar"}
FASTA_LETTERS = (string.ascii_letters + "-*.@#").encode()
LETTER_OR_ZERO = bytes(byte if byte in FASTA_LETTERS else 0 for byte in range(256))


def file_format(path: Path) -> str:
    """`fasta`, `jsonl` or `text`, by the file's name; but FASTA is often saved as .txt, so look inside the rest."""
    suffix = (path.with_suffix("") if path.suffix.lower() in DECOMPRESS else path).suffix.lower()
    require(suffix not in OTHER_FORMATS, f"{path} is a {suffix} file; convert it to FASTA, text or JSONL")
    if suffix in FASTA_SUFFIXES | JSONL_SUFFIXES:
        return "fasta" if suffix in FASTA_SUFFIXES else "jsonl"
    with open_text(path, errors="replace") as (file, _):
        head = file.read(4096).strip()
    lines = [line.strip() for line in head.split("\n") if line.strip() and not line.startswith(">")]
    is_fasta = head.startswith(">") and lines and not "".join(lines).encode().translate(None, FASTA_LETTERS)
    return "fasta" if is_fasta else "text"


@contextmanager
def open_text(path: Path, errors: str) -> Iterator[tuple[TextIO, BinaryIO]]:
    """The text, with every kind of line ending as a newline, and the file beneath it."""
    try:
        with open(path, "rb") as raw:
            decompress = DECOMPRESS.get(path.suffix.lower())
            with io.TextIOWrapper(decompress(raw) if decompress else raw, "utf-8-sig", errors) as file:
                yield file, raw
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def read_batches(paths: Sequence[Path], json_key: str, progress: Callable[[int], object]) -> Iterator[list[Piece]]:
    """The pieces of all files. `progress` is told how many more bytes of them have been read."""
    for path in paths:
        kind = file_format(path)
        with open_text(path, errors="replace" if kind == "fasta" else "strict") as (file, raw):  # headers go unused
            if kind == "jsonl":
                pieces = jsonl_pieces(file, path, json_key)
            else:
                pieces = fasta_pieces(file, path) if kind == "fasta" else text_pieces(file, path)
            batch, size, done, has_text = [], 0, 0, False
            for piece in pieces:
                batch.append(piece)
                size += len(piece[1]) + 64  # so that empty records also fill a batch
                has_text = has_text or bool(piece[1].strip())
                if size >= BATCH:
                    yield batch
                    progress(raw.tell() - done)
                    batch, size, done = [], 0, raw.tell()
            require(has_text, f"{path} holds no {'sequence' if kind == 'fasta' else 'text'}; leave it out")
            yield batch
            progress(raw.tell() - done)


def read_records(path: Path, json_key: str) -> Iterator[tuple[str, bytes]]:
    """Each record's name and text, whole."""
    name, parts = None, list[bytes]()
    for batch in read_batches([path], json_key, lambda _: None):
        for starts, text in batch:
            if starts is not None and name is not None:
                yield name, b"".join(parts)
            if starts is not None:
                name, parts = starts, []
            parts.append(text)
    if name is not None:
        yield name, b"".join(parts)


def fasta_pieces(file: TextIO, path: Path) -> Iterator[Piece]:
    header = None
    while block := file.read(BLOCK):
        if block.rfind(">") > block.rfind("\n"):  # finish the header that the block ends in
            rest = file.readline(2**20)
            require(len(rest) < 2**20, f"{path} has a header of over a million characters; is it FASTA?")
            block += rest
        block = block.replace("\ufeff", "")  # files joined end to end keep their byte-order marks
        fields = re.split(">(.*)", block) if ">" in block else [block]  # lines, header, lines, header, ...
        for name, lines in zip([None, *fields[1::2]], fields[::2]):
            header = header if name is None else name
            if header is None:
                require(not lines.strip(), f"{path} does not start with a '>' header; it must be FASTA, in UTF-8")
                continue
            bases = lines.encode().translate(LETTER_OR_ZERO, b" \t\n")
            if 0 in bases:
                stranger = next(letter for letter in lines if letter not in FASTA_LETTERS.decode() + " \t\n")
                raise UserError(f"{path}: record {header[:80]!r} holds {stranger!r}, which is not a base; remove it")
            yield name, bases


def text_pieces(file: TextIO, path: Path) -> Iterator[Piece]:
    name: str | None = path.name
    text = ""
    while block := file.read(BLOCK):
        require("\0" not in block, f"{path} holds zero bytes, so it is binary or UTF-16; save it as UTF-8 text")
        if text:
            word_end = re.match(r"(?s).*\w(?= )", text)  # cut between a word and a space, where BPE cuts too
            cut = word_end.end() if word_end else len(text)
            yield name, text[:cut].encode()
            name, text = None, text[cut:]
        text += block
    yield name, text.encode()


def jsonl_pieces(file: TextIO, path: Path, key: str) -> Iterator[Piece]:
    for count, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
        if len(line) == LONGEST_LINE:
            raise UserError(f"{path}, line {count} has over {LONGEST_LINE:,} characters; cut it into several records")
        if line.isspace():
            continue
        try:
            record = json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {count} is not JSON ({error}); JSONL has one object a line") from None
        if not isinstance(record, dict) or not isinstance(record.get(key), str):
            raise UserError(f"{path}, line {count} has no text under {key!r}: {line.strip()[:80]}; see --json-key")
        try:
            text = record[key].encode()
        except UnicodeError:
            raise UserError(f"{path}, line {count} escapes half of a surrogate pair; remove that \\u escape") from None
        yield f"line {count}", text
