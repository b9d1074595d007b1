"""The files of a checkpoint, and the folder that holds them."""

import errno
import itertools
import json
import os
import random
import shutil
import threading
import time
import zlib
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ckpt.write
from ckpt import directory
from ckpt.boxes import box_at, shape_of, tiles, whole_box
from ckpt.index import Slice
from ckpt.read import Checkpoint
from ckpt.saver import Saver
from ckpt.write import RankFile
from errors import UserError
from parallel.collectives import Group
from run.state import Progress


def about(val_loss=None):
    settings = {"global_batch_size": 1, "ckpt_save_optimizer": True}
    return {"progress": asdict(Progress(val_loss=val_loss)), "settings": settings, "counters": {"adam_updates": 0}}


def save(folder, slices, step=1, keep=None, val_loss=None):
    saver = Saver(folder, slices, Group(), keep)
    saver.save(step, about(val_loss))
    saver.close()
    return folder / f"step-{step:08}"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def steps(folder):
    return [int(path.name[5:]) for path in directory.published(folder)]


def read_as_documented(folder):
    """A reader written from docs/checkpoints.md, on the safetensors library."""
    text = (folder / "index.json").read_bytes()
    index = json.loads(text)
    assert index["crc32"] == zlib.crc32(text.split(b"\n", 1)[1])
    files, tensors = {name: load_file(folder / name) for name in index["files"]}, {}
    for name, entry in index["tensors"].items():
        tensors[name] = torch.full(entry["shape"], torch.nan, dtype=torch.float64)
        for stored in entry["slices"]:
            values = files[stored["file"]][stored["key"]]
            assert zlib.crc32(values.view(torch.uint8).numpy()) == stored["crc32"]
            box = tuple(slice(start, start + size) for start, size in zip(stored["offset"], stored["shape"]))
            assert tensors[name][box].isnan().all(), "each value is written once"
            tensors[name][box] = values
        assert not tensors[name].isnan().any()
    return tensors


def random_boxes(rng, shape):
    cuts = [sorted({0, size, *(rng.randint(0, size) for _ in range(2))}) for size in shape]
    return list(itertools.product(*([slice(*pair) for pair in itertools.pairwise(axis)] for axis in cuts)))


def test_any_cut_reads_any_other(tmp_path, monkeypatch):
    monkeypatch.setattr(ckpt.write, "BLOCK", 4096)
    rng = random.Random(0)
    for step in range(25):
        dtypes = (torch.bfloat16, torch.float32, torch.float64)
        whole = {str(d): torch.randn([rng.randint(1, 70) for _ in range(rng.randint(1, 2))]).to(d) for d in dtypes}
        slices = [Slice(name, x.shape, box, x[box]) for name, x in whole.items() for box in random_boxes(rng, x.shape)]
        folder = save(tmp_path, slices, step)
        torch.testing.assert_close(read_as_documented(folder), whole, rtol=0, atol=0, check_dtype=False)
        got = {name: torch.zeros_like(x) for name, x in whole.items()}
        wanted = [Slice(name, x.shape, box, x[box]) for name, x in got.items() for box in random_boxes(rng, x.shape)]
        Checkpoint(folder).read(wanted)
        torch.testing.assert_close(got, whole, rtol=0, atol=0)


def test_tiles_agrees_with_counting_each_point():
    rng, verdicts = random.Random(0), []
    for _ in range(500):
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        boxes = random_boxes(rng, shape)
        for _ in range(rng.randrange(3)):  # a box that moves keeps its volume
            number = rng.randrange(len(boxes))
            boxes[number] = box_at([rng.randrange(size) for size in shape], shape_of(boxes[number]))
        counts = torch.zeros([2 * size for size in shape])
        for box in boxes:
            counts[box] += 1
        verdicts.append(bool((counts[whole_box(shape)] == 1).all()))
        assert tiles(boxes, whole_box(shape)) == verdicts[-1]
    assert 100 < sum(verdicts) < 400


def test_a_load_reads_only_the_slices_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(ckpt.write, "BLOCK", 4096)
    whole, sizes = torch.randn(64, 256), []
    checkpoint = Checkpoint(save(tmp_path, [Slice.whole("x", whole)]))
    monkeypatch.setattr(
        checkpoint, "_fill", lambda buffer, *a, real=checkpoint._fill: (sizes.append(len(buffer)), real(buffer, *a))
    )
    part = Slice("x", (64, 256), (slice(8, 16), slice(0, 256)), torch.empty(8, 256))
    checkpoint.read([part])
    assert torch.equal(part.values, whole[8:16]) and sum(sizes) <= part.values.nbytes + 2 * 4096  # and the header


def test_any_flipped_bit_is_reported_by_file(tmp_path):
    folder, rng = save(tmp_path, [Slice.whole("x", torch.randn(40, 30))]), random.Random(1)
    for path in folder.iterdir():
        good = path.read_bytes()
        for place in [*range(24), len(good) - 1, *rng.sample(range(len(good)), 100)]:
            path.write_bytes(good[:place] + bytes([good[place] ^ 1 << rng.randrange(8)]) + good[place + 1 :])
            with pytest.raises(UserError, match=f"{path} is damaged"):
                Checkpoint(folder).tensor("x")
        for size in (0, 10, len(good) - 1):
            path.write_bytes(good[:size])
            with pytest.raises(UserError, match=str(path)):
                Checkpoint(folder)
        path.unlink()
        with pytest.raises(UserError, match=str(path)):
            Checkpoint(folder)
        path.write_bytes(good)


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ckpt.index.VERSION", 2)
        folder = save(tmp_path, [Slice.whole("x", torch.ones(2))])
    with pytest.raises(UserError, match="version 2"):
        Checkpoint(folder)


def test_stored_values_are_those_of_the_call(tmp_path, monkeypatch):
    def slowly(real):
        return lambda *arguments: (time.sleep(0.1), real(*arguments))[1]

    monkeypatch.setattr(RankFile, "copy", slowly(RankFile.copy))
    monkeypatch.setattr(RankFile, "write", slowly(RankFile.write))
    state = torch.zeros(5)
    saver = Saver(tmp_path, [Slice.whole("x", state)], Group(), None)
    for step in range(3):
        saver.save(step, about())
        saver.wait_for_copy()
        assert step not in steps(tmp_path), "training goes on before the file is written"
        state += 1
    saver.close()
    assert [Checkpoint(path).tensor("x").tolist() for path in directory.published(tmp_path)] == [
        [n] * 5 for n in range(3)
    ]


def test_the_best_and_the_newest_are_kept_and_nothing_else_is_touched(tmp_path):
    state = [Slice.whole("x", torch.ones(2))]
    for stranger in ("notes", "step-00000000", "step-7", "step-00000001.bak"):
        (tmp_path / stranger).mkdir()
    history = []
    for step, loss in enumerate([3.0, 1.0, None, 2.0, 2.0, 9.0], start=1):
        save(tmp_path, state, step, keep=2, val_loss=loss)
        history.append(steps(tmp_path)[1:])
    assert history == [[1], [1, 2], [1, 2, 3], [2, 4], [2, 4, 5], [2, 4, 6]]
    directory.sweep(tmp_path)
    assert {"notes", "step-00000000", "step-7", "step-00000001.bak"} <= set(names(tmp_path))


def test_keeping_one_behind_a_slow_writer_counts_and_removes_only_finished_saves(tmp_path, monkeypatch):
    state, whole = torch.zeros(1), []
    slices = [Slice.whole("x", state)]
    unfinished = save(tmp_path, slices, 9, val_loss=0.0).rename(tmp_path / "step-00000009.ab.partial")

    def write(file, path, real=RankFile.write):
        time.sleep(0.05)  # the next save is asked for meanwhile
        whole.append([Checkpoint(folder).tensor("x").item() for folder in directory.published(tmp_path)])
        return real(file, path)

    monkeypatch.setattr(RankFile, "write", write)
    saver = Saver(tmp_path, slices, Group(), keep=1)
    for step, loss in enumerate([3.0, 2.0, None, 9.0], start=1):
        state += 1
        saver.save(step, about(loss))
        saver.wait_for_copy()
    saver.close()
    assert whole == [[], [1], [2], [2, 3]]
    assert names(tmp_path) == ["step-00000002", "step-00000004", unfinished.name]


def test_pruning_reads_each_index_once(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(directory, "read_index", lambda x, real=directory.read_index: (read.append(x), real(x))[1])
    saver = Saver(tmp_path, [Slice.whole("x", torch.ones(2))], Group(), keep=4)
    for step in range(6):
        saver.save(step, about(val_loss=step))
    saver.close()
    assert steps(tmp_path) == [0, 1, 2, 3, 5] and len(read) == 6


def test_every_instant_of_a_save_can_be_resumed_from(tmp_path, monkeypatch):
    """Copy the folder before each call that changes the disk: that is what a kill at that moment leaves."""
    live, state, snapshots, calls = tmp_path / "live", torch.ones(3), [], []
    save(live, [Slice.whole("x", state)], 1)
    busy = threading.Lock()

    def watched(name, real):
        def call(*arguments, **options):
            if busy.acquire(blocking=False):
                calls.append(name)
                snapshots.append(shutil.copytree(live, tmp_path / str(len(snapshots))))
                busy.release()
            return real(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("pwrite", "fsync", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, watched(name, getattr(os, name)))
        save(live, [Slice.whole("x", 2 * state)], 2, keep=0)
    order = " ".join(calls)
    assert order.startswith("pwrite fsync fsync fsync rename fsync") and order.endswith(
        "fsync rename unlink unlink rmdir"
    )

    for folder in snapshots:
        latest = directory.newest(folder)
        assert Checkpoint(latest).tensor("x").tolist() == [int(latest.name[5:])] * 3
        directory.sweep(folder)
        save(folder, [Slice.whole("x", state)], int(latest.name[5:]) + 1, keep=0)
        assert len(names(folder)) == 1


def test_a_full_disk_publishes_nothing(tmp_path, monkeypatch):
    state = [Slice.whole("x", torch.ones(3))]
    save(tmp_path, state, 1)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(UserError, match="rank-00000.safetensors: No space left"):
        save(tmp_path, state, 2, keep=0)
    assert names(tmp_path) == ["step-00000001"]


def test_an_unfinished_save_with_nothing_before_it(tmp_path, monkeypatch):
    state = [Slice.whole("x", torch.ones(3))]
    first = save(tmp_path / "later", state, 1)
    monkeypatch.setattr(directory, "publish", lambda partial: None)
    save(tmp_path / "first", state, 1)
    assert directory.debris(tmp_path / "first") and directory.newest(tmp_path / "first") is None

    save(tmp_path / "later", state, 2)
    shutil.rmtree(first)
    with pytest.raises(UserError, match="step-00000002.*partial is unfinished"):
        directory.newest(tmp_path / "later")


def test_a_requeue_waits_for_the_killed_runs_last_save(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "LOCK_PATIENCE", 0.3)
    partial = Path(tmp_path, "checkpoints", "step-00000001.ab.partial")
    partial.mkdir(parents=True)
    old = directory.claim(tmp_path)
    old.__enter__()
    threading.Timer(1, lambda: (directory.publish(partial), old.__exit__(None, None, None))).start()
    with directory.claim(tmp_path):
        assert steps(tmp_path / "checkpoints") == [1]
        with pytest.raises(UserError, match="another run is using"), directory.claim(tmp_path):
            pass
