"""Time Plait and its peers one after the other on one GPU, and write the figures as JSON.

    python benchmarks/compare.py [WORKLOAD ...] [--precision bf16 fp8] [--peers nemo titan] [--output FILE.json]

Plait is timed through train.py at its default settings, with its loader and its log, on random tokens. As for the
peers (see peer_step.py, which lists what to install), the figure is the median of steps 4 to 8. The next contenders
import their libraries meanwhile, but only one at a time computes. chart.py draws the result.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
AHEAD = 2  # contenders that wait with their imports done


class Workload(NamedTuple):
    ours: str  # train.py's flags
    theirs: str  # peer_step.py's
    peers: tuple[str, ...] = ("nemo",)
    precisions: tuple[str, ...] = ("bf16", "fp8")


SMALL = """--model-size test --hidden-size 256 --ffn-hidden-size 688 --num-attention-heads 4 --seq-length 1024
    --num-groups-hyena-short 16 --num-groups-hyena-medium 16"""
LONG = "evo2-1b --seq 65536 --recompute --every 1 --mbs 1 --gbs 1"
WORKLOADS = {
    "evo2-1b": Workload("--model-size 1b --micro-batch-size 4", "evo2-1b"),
    "evo2-test": Workload("--model-size test --micro-batch-size 8", "evo2-test"),
    "evo2-1b-65k": Workload("--model-size 1b-65k", LONG, precisions=("bf16",)),
    "evo2-small": Workload(SMALL, "evo2-small", precisions=("bf16",)),
    "gpt-124m": Workload("--model-size gpt-124m", "gpt-124m"),
    "llama-1b": Workload("--model-size llama-1b --micro-batch-size 4", "llama-1b --mbs 2", ("nemo", "titan")),
    "llama-8b-8l": Workload("--model-size llama-8b-8l --micro-batch-size 2", "llama-8b-8l", ("nemo", "titan")),
}
TRAIN = "import sys, train; {imports} input(); train.command_line(sys.argv[1:])"


def start(workload: str, precision: str, contender: str, folder: Path) -> subprocess.Popen:
    """It imports, and then waits for a line."""
    fp8 = precision == "fp8"
    if contender == "plait":
        command = ["-c", TRAIN.format(imports="import transformer_engine.pytorch;" if fp8 else "")]
        command += [*WORKLOADS[workload].ours.split(), "--experiment-dir", str(folder)]
        command += ["--mock-data", "--max-steps", "8", "--limit-val-batches", "0", "--disable-checkpointing"]
        command += ["--fp8", "--fp8-wgrad"] if fp8 else []
    else:
        name, *flags = WORKLOADS[workload].theirs.split()
        command = ["benchmarks/peer_step.py", name, contender, *flags, "--when-told", *(["--fp8"] if fp8 else [])]
    return subprocess.Popen([sys.executable, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT)


def finish(process: subprocess.Popen, contender: str, folder: Path) -> dict:
    output = process.communicate(b"\n")[0].decode()
    if process.returncode:
        return {"failed": process.returncode}
    if contender != "plait":
        figures = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        return {key: figures[key] for key in ("tokens_per_s", "peak_gib")}
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rate = statistics.median(step["tokens_per_s"] for step in steps[3:])
    return {"tokens_per_s": round(rate), "peak_gib": round(steps[-1]["peak_gib"], 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--precision", nargs="+", choices=["bf16", "fp8"], default=["bf16", "fp8"])
    parser.add_argument("--peers", nargs="*", choices=["nemo", "titan"], default=["nemo", "titan"])
    parser.add_argument("--output", type=Path, default=Path("comparison.json"))
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(WORKLOADS)}")
    turns = [
        (workload, precision, contender)
        for workload in args.workloads
        for precision in WORKLOADS[workload].precisions
        for contender in ("plait", *WORKLOADS[workload].peers)
        if precision in args.precision and contender in ("plait", *args.peers)
    ]

    query = ["nvidia-smi", "--query-gpu=name,power.limit", "--format=csv,noheader", "--id=0"]
    results = {"gpu": subprocess.check_output(query, text=True).strip(), "torch": version("torch"), "rows": {}}
    with tempfile.TemporaryDirectory() as temporary:
        processes: list[subprocess.Popen] = []
        for index, (workload, precision, contender) in enumerate(turns):
            for ahead in range(len(processes), min(index + AHEAD + 1, len(turns))):
                processes.append(start(*turns[ahead], Path(temporary, str(ahead))))
            row = results["rows"].setdefault(f"{workload} {precision}", {})
            row[contender] = finish(processes[index], contender, Path(temporary, str(index)))
            args.output.write_text(json.dumps(results, indent=1) + "\n")
            print(workload, precision, contender, json.dumps(row[contender]), flush=True)
    if any("failed" in figures for row in results["rows"].values() for figures in row.values()):
        sys.exit("some contenders failed")


if __name__ == "__main__":
    main()
