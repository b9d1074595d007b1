"""Token files, sample order and blends, against Megatron's own output and against plain loops."""

import hashlib
import json
import struct
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest

from data import blend
from data.blend import blended_windows, build_blend
from data.indexed import Sequences, read_pair, write_index
from data.order import Windows, shuffled_windows
from data.sources import parse_data_path, parse_split
from errors import UserError

GOLDEN = Path(__file__).parent / "golden" / "dataset"
FILES = json.loads((GOLDEN / "files.json").read_text())["files"]
CASES = json.loads((GOLDEN / "samples.json").read_text())["cases"]


def in_memory(documents):
    lengths = np.array([len(document) for document in documents])
    return Sequences("memory", np.concatenate(documents), 8 * (np.cumsum(lengths) - lengths), lengths)


@pytest.mark.parametrize("want", FILES, ids=lambda file: file["name"])
def test_reads_megatrons_files(want):
    file = read_pair(GOLDEN / want["name"])
    assert file.tokens.dtype == want["dtype"]
    assert file.lengths.tolist() == want["sequence_lengths"]
    assert [file[index].tolist() for index in range(3)] == want["first_sequences"]
    assert file[len(file) - 1].tolist() == want["last_sequence"]
    assert sum(int(file[index].sum()) for index in range(len(file))) == want["token_sum"]


@pytest.mark.parametrize("name", ["u8", "u16"])
def test_writes_megatrons_index_byte_for_byte(name, tmp_path):
    file = next(file for file in FILES if file["name"] == name)
    write_index(tmp_path / "out.idx", np.dtype(file["dtype"]), np.array(file["sequence_lengths"]))
    assert (tmp_path / "out.idx").read_bytes() == (GOLDEN / f"{name}.idx").read_bytes()


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_sample_order_is_megatrons(case, cached, tmp_path, monkeypatch):
    if cached:
        monkeypatch.setattr("data.cache.WORTH_CACHING", 0)
    monkeypatch.chdir(GOLDEN)
    for split, (want, requested) in enumerate(zip(case["splits"].values(), case["requested"])):
        if want is None or (split == 1 and "drop_last_partial_validation_sequence" in case["options"]):
            continue  # a padded last sample is not offered
        sources = parse_data_path(case["blend"] if "blend" in case else case["blend_per_split"][split])
        files = [read_pair(source.paths[0]) for source in sources]
        if "blend" in case:
            files = [file.split(parse_split(case["split"]))[split] for file in files]
        weights = [source.weight for source in sources if source.weight] or None
        if requested is None and len(files) > 1:
            requested = 10**6  # files without weights stop after one epoch
        windows = blended_windows(files, weights, case["seq_length"], requested, case["seed"], tmp_path)
        items = [windows.read(index)[0].astype("<i8") for index in range(len(windows))]
        assert len(items) == want["length"]
        assert hashlib.sha256(b"".join(w[:-1].tobytes() + w[1:].tobytes() for w in items)).hexdigest() == want["sha256"]
    assert any(tmp_path.iterdir()) == cached


def test_windows_tile_the_shuffled_documents(tmp_path):
    random = np.random.default_rng(0)
    for seed in range(200):
        lengths = [*random.integers(0, random.choice([3, 40]), random.integers(1, 12)), 2]
        documents = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
        length, requested = int(random.integers(1, 20)), int(random.integers(1, 60))
        windows = shuffled_windows(in_memory(documents), length, requested, seed, tmp_path)
        stream = np.concatenate([documents[index] for index in windows.stream])
        assert len(set(np.bincount(stream))) == 1  # whole epochs
        assert requested <= len(windows) and len(stream) - sum(lengths) < requested * length + 1
        assert sorted(windows.shuffle) == list(range((len(stream) - 1) // length))
        for index, place in enumerate(windows.shuffle):
            assert windows.read(index)[0].tolist() == stream[place * length : (place + 1) * length + 1].tolist()


def sequential_blend(shares, length):
    counts, items = [0] * len(shares), []
    for item in range(length):
        errors = [share * max(item, 1) - count for share, count in zip(shares, counts)]
        choice = errors.index(max(errors))
        items.append((choice, counts[choice]))
        counts[choice] += 1
    return items


class Named:
    def __init__(self, name):
        self.name = name

    def read(self, index):
        return self.name, index


@pytest.mark.parametrize("seed", range(30))
def test_blend_in_blocks_equals_the_sequential_rule(seed, monkeypatch):
    monkeypatch.setattr(blend, "BLOCK", 32)
    monkeypatch.setattr(blend, "RUN_UP", seed % 4)  # short enough that many guesses stay wrong
    random = np.random.default_rng(seed)
    files, length = random.integers(2, 30), int(random.integers(1, 3000))
    weights = [random.random(files), random.integers(1, 4, files), 10 ** random.uniform(-4, 0, files)][seed % 3]
    shares = weights / weights.sum()
    got = blend.Blend([Named(file) for file in range(files)], length, *build_blend(shares, length))
    assert [got.read(item) for item in range(length)] == sequential_blend(shares.tolist(), length)


def test_tokens_beyond_4_gib_are_read_back_from_a_blend_of_sparse_files(tmp_path):
    lengths = np.array([2**30 + 4, 2**30, 2**31 + 9])  # uint16; the last is too long for one sequence
    files = []
    for file in range(2):
        write_index(tmp_path / f"{file}.idx", np.dtype("<u2"), lengths)
        with open(tmp_path / f"{file}.bin", "wb") as tokens:
            tokens.truncate(2 * lengths.sum())
            for marker, place in enumerate([2**30 + 4, 2**31 + 4, lengths.sum() - 1], 1):
                tokens.seek(2 * place)
                tokens.write(struct.pack("<H", 10 * file + marker))
        files.append(read_pair(tmp_path / str(file)))
        assert files[-1].lengths.tolist() == [2**30 + 4, 2**30, 2**31 - 1, 10]
        assert [files[-1][1][0], files[-1][2][0], files[-1][3][-1]] == [10 * file + marker for marker in (1, 2, 3)]
    assert np.fromfile(tmp_path / "0.idx", "<i8", offset=34 + 12 * 4).tolist() == [0, 1, 2, 4]  # the document table

    windows = blended_windows(files, [1, 1], 2**16, 2**18, 0, tmp_path)
    assert all(len(windows.read(index)[0]) == 2**16 + 1 for index in range(50))
    second = windows.components[1]
    place = next(place for place, sequence in enumerate(second.stream) if sequence == 2 and place > 3)
    window, offset = divmod(int(second.ends[place - 1]), 2**16)
    assert second.read(int(np.flatnonzero(second.shuffle == window)[0]))[0][offset] == 12


def test_an_order_is_built_over_more_than_2_to_the_32_tokens(tmp_path):
    lengths, length = [2**31 - 1, 7, 2**30], 2**20
    tokens = np.broadcast_to(np.uint8(1), sum(lengths))  # they take no memory
    file = Sequences("long", tokens, np.cumsum([0, *lengths[:-1]]), np.array(lengths, np.int32))  # as in an .idx
    windows = shuffled_windows(file, length, 10_000, 0, tmp_path)
    assert windows.ends.tolist() == list(accumulate(lengths[index] for index in windows.stream))
    assert sorted(windows.shuffle) == list(range((4 * sum(lengths) - 1) // length))
    for end in windows.ends[:-2].tolist():  # the windows in which one sequence gives way to the next
        (index,) = np.flatnonzero(windows.shuffle == (end - 1) // length)
        assert len(windows.read(index)[0]) == length + 1


def test_a_window_is_found_past_2_to_the_31_documents_times_epochs(tmp_path):
    places = 2**31 + 2  # sparse files, in which all but the last two places hold an empty sequence
    stream, ends = (np.memmap(tmp_path / name, np.int64, "w+", shape=places) for name in ("stream", "ends"))
    stream[-2:], ends[-2:] = [2, 1], [2, 5]
    file = in_memory([np.arange(0), np.array([7, 8, 9]), np.array([5, 6])])
    assert Windows(file, 4, stream, ends, np.array([0])).read(0)[0].tolist() == [5, 6, 7, 8, 9]


def test_an_order_too_big_for_memory_is_refused(tmp_path):
    with pytest.raises(UserError, match="GiB.*--max-steps"):
        shuffled_windows(read_pair(GOLDEN / "u8"), 16, 10**15, 0, tmp_path)


def test_a_pair_that_is_cut_short_is_refused_by_name(tmp_path):
    index, tokens = (GOLDEN / "u16.idx").read_bytes(), (GOLDEN / "u16.bin").read_bytes()
    for cut_index, cut_tokens in [(index[:-1], tokens), (b"", tokens), (index, tokens[:-1]), (index, b"")]:
        (tmp_path / "cut.idx").write_bytes(cut_index)
        (tmp_path / "cut.bin").write_bytes(cut_tokens)
        with pytest.raises(UserError, match="cut.idx"):
            read_pair(tmp_path / "cut")
