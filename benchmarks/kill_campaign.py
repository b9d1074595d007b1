"""Kill a multi-rank run at random moments, start it again each time, and compare its end with an unbroken run's.

    python benchmarks/kill_campaign.py --kills 200

The run is bf16 with dropout at TP 2 x DP 2, crosses epochs, and saves after every step. SIGKILL goes to the whole
job, to one rank, or to the launcher alone. When a run reaches its last step, it is compared and a new one begins.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FLAGS = """--devices 4 --tensor-parallel-size 2 --accelerator cpu --precision bf16 --hybrid-override-pattern SDH*
    --hidden-size 32 --seq-length 32 --global-batch-size 4 --micro-batch-size 1 --hidden-dropout 0.1
    --attention-dropout 0.1 --save-interval 1 --save-top-k 1 --val-check-interval 5 --limit-val-batches 1
    --no-tensorboard"""


def start(folder: Path, name: str, steps: int) -> subprocess.Popen:
    places = ["--data-path", folder / "genome.fa", "--index-mapping-dir", folder, "--experiment-dir", folder / name]
    command = [sys.executable, ROOT / "train.py", *FLAGS.split(), *places, "--max-steps", str(steps)]
    return subprocess.Popen(
        command,
        env=os.environ | {"TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    )


def outcome(run: Path, steps: int) -> tuple[list, dict]:
    """Every step's numbers, and the checksum of every slice of the final weights and moments."""
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    index = json.loads((run / "checkpoints" / f"step-{steps:08}" / "index.json").read_text())
    return [[record.get(key) for key in ("step", "loss", "grad_norm", "val_loss")] for record in records], index[
        "tensors"
    ]


def is_saving(run: Path) -> bool:
    return any(run.glob("checkpoints/step-*.*"))


def wait_a_while(job: subprocess.Popen, run: Path, seconds_per_step: float, rng: random.Random) -> None:
    """A tenth of the kills come as the job starts, and half are aimed at a save, which is over in milliseconds."""
    draw = rng.random()
    if draw < 0.1:
        time.sleep(rng.uniform(0, 5))
        return
    next((line for line in job.stdout or () if "| loss" in line), None)
    time.sleep(rng.uniform(0, 3 * seconds_per_step))
    if draw > 0.5:
        while job.poll() is None and not is_saving(run):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.02))


def kill(job: subprocess.Popen, victim: str, rng: random.Random) -> None:
    with contextlib.suppress(ProcessLookupError, IndexError):  # it may have ended just now
        if victim == "job":
            os.killpg(job.pid, signal.SIGKILL)
        elif victim == "launcher":
            job.kill()
        else:
            ranks = subprocess.run(["pgrep", "-P", str(job.pid)], capture_output=True, text=True).stdout.split()
            os.kill(int(rng.choice(ranks)), signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--steps", type=int, default=60, help="per run")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, tally = random.Random(args.seed), Counter[str]()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "genome.fa").write_text(">random\n" + "".join(rng.choices("ACGTacgt", k=1500)))
        unbroken = start(folder, "unbroken", args.steps)
        times = [time.monotonic() for line in unbroken.stdout or () if "| loss" in line]
        assert unbroken.wait() == 0
        want, seconds_per_step = outcome(folder / "unbroken", args.steps), (times[-1] - times[0]) / len(times)

        while tally["kills"] < args.kills:
            run, finished = f"run-{tally['runs']}", False
            while not finished:
                job = start(folder, run, args.steps)
                victim = rng.choice(["job", "job", "launcher", "rank"]) if tally["kills"] < args.kills else None
                if victim:
                    wait_a_while(job, folder / run, seconds_per_step, rng)
                    kill(job, victim, rng)
                output = job.communicate(timeout=300)[0]  # the pipe closes when the last rank has gone
                finished = job.returncode == 0
                if not finished:
                    killed = job.returncode == -signal.SIGKILL or (job.returncode == 1 and victim == "rank")
                    assert victim and killed, f"{run} failed to resume:\n{output}"
                    mid_save = is_saving(folder / run)
                    tally.update({"kills": 1, f"of the {victim}": 1, "during a save": mid_save})
            assert outcome(folder / run, args.steps) == want, f"{run} differs from the unbroken run"
            tally["runs"] += 1
    print(f"every run resumed and ended bit-identical: {dict(tally)}")


if __name__ == "__main__":
    main()
