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
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np

from data.dna import SEQUENCE_BYTES, looks_like_dna
from errors import UserError, require

Piece = tuple[str | None, bytes]

BLOCK = 2**18  # characters read at a time
BATCH = 2**21  # bytes handed on at a time
LONGEST_HEADER = 2**20  # characters
LONGEST_LINE = 2**28  # characters in a JSONL line, which has to be parsed whole
DECOMPRESS: dict[str, Callable] = {".gz": gzip.open, ".bgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FASTA_SUFFIXES = {".fa", ".fasta", ".fna", ".fas", ".ffn", ".frn", ".faa", ".fsa", ".mfa"}
JSONL_SUFFIXES = {".jsonl", ".ndjson", ".json"}
OTHER_FORMATS = {".fastq", ".fq", ".gb", ".gbk", ".gbff", ".fai", ".bin", ".idx", ".parquet", ".zip", ".zst", ".tar"}
FASTA_LETTERS = (string.ascii_letters + "-*.@#").encode()
STRANGERS_TO_ZERO = bytes(byte if byte in FASTA_LETTERS + b">" else 0 for byte in range(256))
# Evo2's data has # between contigs, but there only bases follow it.
COMMENT_REACH = 80  # characters after a # in which anything else marks a comment
NO_BASE = rf"[^\s>{re.escape(SEQUENCE_BYTES.decode())}]"
COMMENT = re.compile(rf"#([ \t]+[^\s>]|[^\n>]{{0,{COMMENT_REACH - 1}}}?{NO_BASE})[^\n>]{{0,40}}")
SAVE_AS = "save it as UTF-8 (if it is compressed, end its name in .gz, .bz2 or .xz)"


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
        raise UserError(f"{path} is not UTF-8 text ({error.reason}); {SAVE_AS}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def read_batches(path: Path, json_key: str) -> Iterator[tuple[list[Piece], int]]:
    """A file's pieces, each batch with the number of the file's bytes that it took."""
    kind = file_format(path)
    with open_text(path, errors="replace" if kind == "fasta" else "strict") as (file, raw):  # a header may be Latin-1
        if kind == "jsonl":
            pieces = jsonl_pieces(file, path, json_key)
        else:
            pieces = fasta_pieces(file, path) if kind == "fasta" else text_pieces(file, path)
        batch, size, done, has_text = [], 0, 0, False
        for piece in pieces:
            batch.append(piece)
            name, text = piece
            size += len(text) + len(name or "") + 1024  # short records are fastest a few thousand at a time
            has_text = has_text or bool(text.strip())
            if size >= BATCH:
                yield batch, raw.tell() - done
                batch, size, done = [], 0, raw.tell()
        require(not raw.read(1), f"{path} is damaged after one of its streams; copy it again")  # bz2 and xz just stop
        require(has_text, f"{path} holds no {'sequence' if kind == 'fasta' else 'text'}; leave it out")
        yield batch, raw.tell() - done


def read_records(path: Path, json_key: str) -> Iterator[tuple[str, bytes]]:
    """Each record's name and text, whole."""
    record, texts = "", list[bytes]()
    for name, text in (piece for batch, _ in read_batches(path, json_key) for piece in batch):
        if name is not None:
            if texts:
                yield record, b"".join(texts)
            record, texts = name, []
        texts.append(text)
    yield record, b"".join(texts)


def fasta_pieces(file: TextIO, path: Path) -> Iterator[Piece]:
    """All records of a block are cleaned in one call: a call for each would cost more than its bases."""
    header = None  # of the record that the last block ended in
    while block := file.read(BLOCK):
        if "#" in block[-COMMENT_REACH:]:  # it may start a comment
            block += file.readline(COMMENT_REACH)
        if block.rfind(">") > block.rfind("\n"):  # finish the header that the block ends in
            rest = file.readline(LONGEST_HEADER)
            require(len(rest) < LONGEST_HEADER, f"{path} has a header of over a million characters; is it FASTA?")
            block += rest
        block = block.replace("\ufeff", "")  # files joined end to end keep their byte-order marks
        if header is None:
            block = block.lstrip()
            cause = f"{path} does not start with a '>' header but with {block[:20]!r}"
            require(not block or block[0] == ">", f"{cause}; put a header first, or {SAVE_AS}")
        fields = re.split(">(.*)", block) if ">" in block else [block]  # lines, header, lines, header, ...
        headers, lines = [header, *fields[1::2]], fields[::2]
        bases = ">".join(lines).encode().translate(STRANGERS_TO_ZERO, b" \t\n")
        if 0 in bases:
            record = bases.count(b">", 0, bases.index(0))
            stranger = lines[record].lstrip(FASTA_LETTERS.decode() + " \t\n")[0]
            raise UserError(f"{path}: record {headers[record]!r:.80} holds {stranger!r}, which is no base; remove it")
        if b"#" in bases and (comment := COMMENT.search(">".join(lines))):
            raise UserError(f"{path} has {comment[0]!r} among its bases, which looks like a comment; remove it")
        continued, *started = bases.split(b">", len(lines) - 1)
        if continued:
            yield None, continued
        yield from zip(headers[1:], started)
        header = headers[-1]


def text_pieces(file: TextIO, path: Path) -> Iterator[Piece]:
    name: str | None = path.name
    text = ""
    while block := file.read(BLOCK):
        require("\0" not in block, f"{path} holds zero bytes, so it is binary or UTF-16; {SAVE_AS}")
        if not text and looks_like_dna(np.frombuffer(block.encode(), np.uint8)):
            print(f"note: {path} looks like DNA but is read as text; if it is FASTA, name it .fa", file=sys.stderr)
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
        line = line.lstrip("\ufeff").strip()  # files joined end to end keep their byte-order marks
        if not line:
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = str(error).replace("line 1 ", "")
            raise UserError(f"{path}, line {count} is not JSON ({cause}): {line[:80]}; put one object a line") from None
        if not isinstance(record, dict) or not isinstance(record.get(key), str):
            raise UserError(f"{path}, line {count} has no text under {key!r}: {line[:80]}; see --json-key")
        try:
            text = record[key].encode()
        except UnicodeError:
            raise UserError(f"{path}, line {count} escapes half of a surrogate pair; remove that \\u escape") from None
        yield f"line {count}", text
