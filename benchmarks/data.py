"""Time the data side on synthetic input: python -m benchmarks.data [prepare] [index] [growth] [loader]

It writes up to 4 GB under TMPDIR and needs about 5 GB of memory. On a busy machine, go by the CPU time.
"""

import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from data.corpus import Corpus, open_corpus
from data.indexed import write_index
from data.order import build_order
from data.settings import DataSettings
from data.tokenizer import ByteTokenizer

RANDOM = np.random.default_rng(0)
PREPARE = """import os, resource, sys, time
from tools.prepare import main
wall, cpu = time.perf_counter(), time.process_time()
main(sys.argv[1:])
wall, cpu, size = time.perf_counter() - wall, time.process_time() - cpu, os.path.getsize(sys.argv[1]) / 1e6
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
print(f"{wall:6.2f} s wall {cpu:6.2f} s CPU {size / cpu:8.0f} MB per CPU second, peak memory {peak:.0f} MB")
"""


@contextmanager
def timed(label: str, tokens: int = 0) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    rate = f"{tokens / cpu / 1e6:8.1f} M tokens per CPU second" if tokens else ""
    print(f"{label:64}{wall:6.2f} s wall {cpu:6.2f} s CPU {rate}", flush=True)


def write_fasta(path: Path, records: int, bases: int) -> None:
    lines = np.full((min(bases // 50, 20_000), 51), ord("\n"), np.uint8)
    lines[:, :50] = RANDOM.choice(list(b"ACGTacgt"), (len(lines), 50))
    with open(path, "wb") as file:
        for record in range(records):
            file.write(b">record%d a description\n" % record)
            file.writelines([lines.tobytes()] * (bases // 50 // len(lines)))


def corpus(folder: Path, data_path: list[str], seq_length: int, samples: int) -> Corpus:
    settings = DataSettings(data_path=data_path, split="1", index_mapping_dir=str(folder / "cache"))
    sizes = {"seq_length": seq_length, "vocab_size": 512, "validation_samples": 0}
    return open_corpus(settings, ByteTokenizer(), seed=1234, hyena=False, train_samples=[samples], **sizes)


def time_prepare(folder: Path) -> None:
    both_strands = ["--split", "90,5,5", "--embed-reverse-complement"]
    cases = [(1, 250_000_000, []), (250_000, 1000, []), (1_000_000, 150, []), (1, 250_000_000, both_strands)]
    for records, bases, options in cases:
        write_fasta(folder / "input.fa", records, bases)
        command = [sys.executable, "-c", PREPARE, str(folder / "input.fa"), "--output", str(folder / "out"), *options]
        result = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1]
        print(f"prepare {records:,} x {bases:,}{', split, both strands' if options else ''}".ljust(64) + result)


def time_index(folder: Path) -> None:
    """10 million documents, and 100 million samples of 2,048 tokens. The .bin files are sparse."""
    for files, mean_length in [(1, 20_500), (1, 2050), (4, 20_500), (100, 20_500), (4, 2050)]:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            data_path = []
            for file in range(files):
                prefix = Path(scratch, str(file))
                lengths = RANDOM.integers(1, 2 * mean_length, 10_000_000 // files)
                write_index(Path(f"{prefix}.idx"), np.dtype("u1"), lengths)
                with open(f"{prefix}.bin", "wb") as tokens:
                    tokens.truncate(lengths.sum())
                data_path += [str(RANDOM.uniform(0.1, 1)), str(prefix)]
            for state in ("built", "cached"):
                with timed(f"index of {files} files, documents of {mean_length:,} tokens, {state}"):
                    corpus(Path(scratch), data_path, 2048, 100_000_000)


def time_growth(folder: Path) -> None:
    """The sample order at tenfold sizes, with ten samples to a document. The best of three runs."""
    for samples in (10**5, 10**6, 10**7, 10**8):
        lengths = RANDOM.integers(1, 41_000, samples // 10, np.int32)
        build = partial(build_order, lengths, 1, samples, None, 1234)
        seconds = min(timeit.repeat(build, timer=time.process_time, number=1, repeat=3))
        print(f"order of {samples:,} samples".ljust(64) + f"{seconds / samples * 1e9:6.0f} ns of CPU per sample")


def time_loader(folder: Path) -> None:
    from data.loader import batches  # torch would count towards the peak memory of `prepare`

    for bases, seq_length, rows in [(50_000_000, 8192, 1), (150, 8192, 1), (1000, 1024, 8)]:
        write_fasta(folder / "input.fa", 50_000_000 // bases, bases)
        steps = 2**25 // (32 * seq_length)
        train = corpus(folder, [str(folder / "input.fa")], seq_length, 32 * steps).train
        layout = {"global_batch_size": 32, "micro_batch_size": rows, "dp_rank": 0, "dp_size": 1}
        with timed(f"loader, DNA records of {bases:,}, micro-batches of {rows} x {seq_length}", 2**25):
            for _ in batches(train, first_sample=0, steps=steps, pin_memory=False, **layout):
                pass


if __name__ == "__main__":
    benchmarks = {"prepare": time_prepare, "index": time_index, "growth": time_growth, "loader": time_loader}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            benchmarks[name](Path(folder))
