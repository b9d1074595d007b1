"""What checkpoints cost on one rank: a background save during training, and blocking saves and loads beside
torch.distributed.checkpoint (DCP) and beside the disk's own rate.

    python benchmarks/checkpoint.py FOLDER --model-size 1b

Every save ends in fsync, and every load starts with the files dropped from the page cache (Linux only).
"""

import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import train
from ckpt.read import Checkpoint
from ckpt.saver import Saver
from parallel.collectives import Group
from run.checkpoints import Checkpoints
from run.flags import read_flags
from run.state import Progress

SAVE_AT, STEPS = 8, 26


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return round(time.perf_counter() - start, 2)


def uncache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def during_training(folder: Path, flags: list[str]) -> tuple[dict, Checkpoints]:
    """Train with one save. Its cost is the time that all steps in its shadow took beyond the usual."""
    ends, saving, seen = [], [], []
    save, log_step = Checkpoints.save, train.Log.step

    def save_once(checkpoints: Checkpoints, progress: Progress) -> None:
        if not seen:
            seen.append(checkpoints)
            save(checkpoints, progress)

    def note(*arguments: object) -> None:
        ends.append(time.perf_counter())
        saving.append(bool(seen and seen[0].saver.thread.is_alive()))
        log_step(*arguments)

    settings = {"mock_data": True, "max_steps": STEPS, "save_interval": SAVE_AT, "limit_val_batches": 0}
    with mock.patch.object(Checkpoints, "save", save_once), mock.patch.object(train.Log, "step", note):
        train.main(read_flags(flags) | settings | {"experiment_dir": folder})
    steps = [after - before for before, after in zip(ends, ends[1:])]
    shadow = range(SAVE_AT - 1, SAVE_AT + sum(saving))
    usual = statistics.mean(x for n, x in enumerate(steps) if n >= 3 and n not in shadow)
    return {
        "state_gb": round(seen[0].saver.file.size / 1e9, 2),
        "usual_step_s": round(usual, 4),
        "steps_during_the_save_s": [round(x, 3) for x in steps[shadow.start : shadow.stop]],
        "background_save_cost_s": round(sum(x - usual for x in steps[shadow.start : shadow.stop]), 3),
        "peak_host_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 1),
    }, seen[0]


def main() -> None:
    folder = Path(sys.argv[1]) / "checkpoint-benchmark"
    folder.mkdir(parents=True)
    results, checkpoints = during_training(folder / "run", sys.argv[2:])
    print(json.dumps(results), flush=True)
    shutil.rmtree(folder / "run")
    slices, checkpoints.saver = checkpoints.state.slices(moments=True, once=True), None

    saver, ours = Saver(folder, slices, Group(), None), folder / "step-00000001"
    saver.wait()
    results["save_s"] = seconds(lambda: (saver.save(1, {}), saver.wait()))
    saver.close()
    uncache(ours)
    results["load_s"] = seconds(lambda: Checkpoint(ours).read(slices))
    uncache(ours)
    dd = ["dd", "bs=64M", "status=none"]
    source = f"if={ours / 'rank-00000.safetensors'}"
    results["disk_read_s"] = seconds(lambda: subprocess.run([*dd, source, "of=/dev/null", "iflag=direct"], check=True))
    shutil.rmtree(ours)
    zeros = ["if=/dev/zero", f"count={saver.file.size}", "iflag=count_bytes", f"of={folder / 'zeros'}"]
    results["disk_write_s"] = seconds(lambda: subprocess.run([*dd, *zeros, "oflag=direct", "conv=fsync"], check=True))
    (folder / "zeros").unlink()
    print(json.dumps(results), flush=True)

    state = {piece.name: piece.values for piece in slices}
    results["dcp_save_s"] = seconds(lambda: dcp.save(state, checkpoint_id=folder / "dcp", no_dist=True))
    uncache(folder / "dcp")
    results["dcp_load_s"] = seconds(lambda: dcp.load(state, checkpoint_id=folder / "dcp", no_dist=True))
    shutil.rmtree(folder)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
