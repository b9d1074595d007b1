"""Damaged and hostile files end in what a plain reader finds in them, or in a `UserError`, within time and memory.

To fuzz for longer, set PLAIT_FUZZ_ROUNDS.
"""

import bz2
import gzip
import json
import lzma
import os
import random
import re
import signal
import struct
import tracemalloc
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import yaml

from data import records
from data.corpus import open_corpus
from data.indexed import read_pair
from data.records import read_records
from data.settings import DataSettings
from data.sources import SPLITS, read_blend
from data.tokenizer import ByteTokenizer
from errors import UserError

ROUNDS = int(os.environ.get("PLAIT_FUZZ_ROUNDS", 400))
GOLDEN = Path(__file__).parent / "golden" / "dataset"
FASTA = ">one a>b é\nACGTacgtNN\nGGCC\n>empty\n>two\nTTGA-*\n".encode()
JSONL = '{"id": 1, "text": "one é"}\n\n{"text": "two\\nlines \\ud83d\\ude00"}\n'.encode()
BLEND = b"""- {dataset_prefix: u8, dataset_split: train, dataset_weight: &w 0.3}
- dataset_prefix: "u16"
  dataset_split: train
  dataset_weight: 7e-1
- {dataset_prefix: lm, dataset_split: validation, dataset_weight: *w}
"""
SPLICES = [bytes([byte]) for byte in b'\n\r\t\0\x0c\xff >"\\{}[]:,#&*!~-.09eA']
SPLICES += [word.encode() for word in ("\ufeff", "\u2028", "\xa0", "\\ud800", "\\UFFFFFFFF", "e999", "nan", "x" * 300)]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def capped(seconds=5, megabytes=32):
    """The time is CPU time, so a busy machine does not count."""
    previous = signal.signal(signal.SIGPROF, lambda *_: pytest.fail(f"over {seconds} s"))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    tracemalloc.start()
    try:
        yield
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
        assert peak < megabytes * 1e6


def outcome(read, *arguments):
    """None stands for a refusal."""
    with capped(), suppress(UserError):
        return read(*arguments)


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randint(0, len(content)), rng.randint(0, len(content))
        new = rng.choice([b"", rng.randbytes(1), rng.choice(SPLICES), rng.choice(SPLICES), content[other : other + 20]])
        content[at : at + rng.choice([0, 0, 0, 1, 1, 8, len(content)])] = new
    return bytes(content)


def texts(name):
    return [text for _, text in read_records(Path(name), "text")]


def plain_fasta(content):
    found = []
    for line in re.split("\r\n|\r|\n", content.decode(errors="replace").replace("\ufeff", "").lstrip()):
        bases, starts_record, _ = re.sub("[ \t]", "", line).partition(">")
        if bases and not (found and re.fullmatch("[A-Za-z*.@#-]+", bases)):
            return None
        if re.search("#([ \t]+[^ \t]|.{0,79}[EFIJLOPQXZefijlopqxz*.])", line.partition(">")[0]):  # a comment
            return None
        if bases:
            found[-1] += bases.encode()
        if starts_record:
            found.append(b"")
    return found if any(found) else None


def plain_jsonl(content):
    try:
        lines = [line.decode().lstrip("\ufeff").strip() for line in content.splitlines()]
        found = [json.loads(line)["text"].encode() for line in lines if line]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return found if b"".join(found).strip() else None


def plain_pair(index, tokens):
    """The bytes of each sequence."""
    try:
        magic, version, code, count, documents = struct.unpack_from("<9sQBQQ", index)
        width = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 8, 7: 4, 8: 2}[code]
    except (struct.error, KeyError):
        return None
    if (magic, version) != (b"MMIDIDX\0\0", 1) or len(index) < 34 + 12 * count + 8 * documents:
        return None
    numbers = struct.unpack_from(f"<{count}i{count}q", index, 34)
    spans = [(start, start + width * length) for length, start in zip(numbers[:count], numbers[count:])]
    inside = all(0 <= start <= stop <= len(tokens) and start % width == 0 for start, stop in spans)
    is_float = code in (6, 7)  # the sample's integers, read as floats, are not whole numbers
    return [tokens[start:stop] for start, stop in spans] if inside and not is_float else None


@pytest.mark.parametrize(
    ("name", "clean", "plain"), [("a.fa", FASTA, plain_fasta), ("a.jsonl", JSONL, plain_jsonl)], ids=["fasta", "jsonl"]
)
def test_mutated_records_are_read_or_refused_as_by_a_plain_reader(name, clean, plain, monkeypatch):
    rng, accepted = random.Random(0), 0
    for _ in range(ROUNDS):
        monkeypatch.setattr(records, "BLOCK", rng.randint(1, 80))
        content = mutated(clean, rng)
        Path(name).write_bytes(content)
        got = outcome(texts, name)
        assert got == plain(content), content
        accepted += got is not None
    assert 0.05 * ROUNDS < accepted < 0.95 * ROUNDS


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)], ids=["gz", "bz2", "xz"])
def test_a_damaged_archive_gives_all_its_records_or_a_refusal(suffix, module):
    rng, name = random.Random(0), f"a.fa.{suffix}"
    clean = gzip.compress(FASTA, mtime=0) if module is gzip else module.compress(FASTA)
    for _ in range(ROUNDS // 4):
        Path(name).write_bytes(mutated(clean, rng))
        assert outcome(texts, name) in (None, plain_fasta(FASTA))
    Path(name).write_bytes(clean + rng.randbytes(2**18))  # a second stream, damaged from its start
    assert outcome(texts, name) is None


def test_a_mutated_index_is_read_or_refused_as_by_a_plain_reader():
    def sequences():
        file = read_pair(Path("a"))
        return [file[index].tobytes() for index in range(len(file))]

    def samples():
        settings = DataSettings(data_path=["a"], eod_mask_loss=True)
        sizes = {"seq_length": 8, "vocab_size": 2**18, "train_samples": [8], "validation_samples": 0}
        return np.stack(list(open_corpus(settings, ByteTokenizer(), seed=0, hyena=False, **sizes).train))

    rng, accepted = random.Random(0), 0
    clean, tokens = (GOLDEN / "i32.idx").read_bytes(), (GOLDEN / "i32.bin").read_bytes()
    count = len(read_pair(GOLDEN / "i32"))
    Path("a.bin").write_bytes(tokens)
    for _ in range(ROUNDS):
        sequence = rng.randrange(count)
        at, size = rng.choice(
            [(9, 8), (17, 1), (18, 8), (26, 8), (34 + 4 * sequence, 4), (34 + 4 * count + 8 * sequence, 8)]
        )
        number = rng.choice([0, 4, 8, count, len(tokens), 2**31, 2**60, 2**63, 2**64 // 12]) + rng.randint(-4, 4)
        index = clean[:at] + (number % 256**size).to_bytes(size, "little") + clean[at + size :]
        index = mutated(index, rng) if rng.random() < 0.2 else index
        Path("a.idx").write_bytes(index)
        assert outcome(sequences) == plain_pair(index, tokens), (at, number)
        if (windows := outcome(samples)) is not None:
            assert windows.shape == (8, 9) and np.isin(windows, read_pair(Path("a")).tokens).all()
            accepted += 1
    assert 0.05 * ROUNDS < accepted < 0.95 * ROUNDS


def test_a_mutated_blend_gives_the_weights_that_it_states_or_a_refusal():
    rng, accepted = random.Random(0), 0
    for _ in range(ROUNDS):
        content = mutated(BLEND, rng)
        Path("a.yaml").write_bytes(content)
        if blend := outcome(read_blend, "a.yaml", str(GOLDEN)):
            accepted += 1
            entries = [
                [value for _, value in sorted((key.lower().replace("-", "_"), value) for key, value in entry.items())]
                for entry in yaml.load(content, yaml.BaseLoader)
            ]
            for split, sources in zip(SPLITS, blend):
                want = [(GOLDEN / p, float(w)) for p, s, w in entries if s.strip().lower() == split and float(w)]
                total = sum(weight for _, weight in want)
                assert [(s.paths[0], s.weight) for s in sources] == [(p, pytest.approx(w / total)) for p, w in want]
    assert accepted > 0.02 * ROUNDS


def bomb(start, repeated, times):
    """Gzip members follow one another, so a large file is quick to make."""
    return gzip.compress(start) + gzip.compress(repeated) * times


@pytest.mark.parametrize(
    ("name", "start", "repeated", "message"),
    [
        ("a.fa.gz", b">", b"x", "a header of over"),
        ("a.fa.gz", b">a\nAC\n", b">", "a header of over"),
        ("a.fa.gz", b">a\n", b"\0", "no base"),
        ("a.jsonl.gz", b'{"text": "', b"x", "line 1 has over 4,194,304 characters"),
        ("a.txt.gz", b"words", b"\0", "zero bytes"),
    ],
)
def test_an_endless_line_is_refused_early(name, start, repeated, message, monkeypatch):
    monkeypatch.setattr(records, "LONGEST_LINE", 2**22)
    Path(name).write_bytes(bomb(start, repeated * 2**20, 4096))
    with capped(seconds=1), pytest.raises(UserError, match=message):
        texts(name)


def test_long_headers_do_not_pile_up_in_memory():
    Path("a.fa.gz").write_bytes(bomb(b"", b">" + b"x" * 10**6 + b"\nA\n", 50))
    with capped():
        assert texts("a.fa.gz") == [b"A"] * 50


ALIASES = "".join(f"&a{level} [{f'*a{level - 1}, ' * 9}], " for level in range(1, 12))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "[" * 10**6, "line 1 is not JSON"),
        ("a.jsonl", '{"text": ' + "9" * 10**6 + "}", "line 1 is not JSON"),
        ("a.yaml", f"[[&a0 x, {ALIASES}]]", "expected a single value"),
        ("a.yaml", "&self [*self]", "expected a single value"),
        ("a.yaml", "- " * 10**4, "not valid YAML"),
        ("a.yaml", '"\\UFFFFFFFF"', "not valid YAML"),
        ("a.yaml", BLEND.decode().replace("u8", "x" * 5000), "there is no file"),
        ("a.yaml", BLEND.decode().replace("u8", "~nobody-here/u8"), "there is no file"),
        ("a.yaml", BLEND.decode().replace("0.3", "1e308").replace("7e-1", "1e308"), "1e308 is outside"),
    ],
    ids=lambda value: value[:20],
)
def test_hostile_nesting_numbers_and_names_are_refused(name, content, message):
    Path(name).write_text(content)
    with capped(), pytest.raises(UserError, match=message):
        if name == "a.jsonl":
            texts(name)
        else:
            read_blend(name, str(GOLDEN))


def test_a_huge_yaml_file_is_refused_unread():
    with open("a.yaml", "wb") as file:
        file.truncate(2**27 + 1)
    with pytest.raises(UserError, match="over 128 MiB"):
        read_blend("a.yaml", None)
