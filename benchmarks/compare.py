"""Time Plait and its peers one after the other on one GPU, and write the figures as JSON.

    python benchmarks/compare.py [WORKLOAD ...] [--fp8] [--no-peers] [--output FILE.json]

Plait is timed through train.py at its default settings, with its loader and its log, on random tokens. As for the
peers (see peer_step.py, which lists what to install), the figure is the median of steps 4 to 8.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each workload is a file of configs/. With it: peer_step.py's arguments, and the peers that can run it.
WORKLOADS = {
    "evo2-1b": ("evo2-1b", ["nemo"]),
    "evo2-test": ("evo2-test", ["nemo"]),
    "evo2-1b-65k": ("evo2-1b --seq 65536 --recompute --every 1 --mbs 1 --gbs 1", ["nemo"]),
    "gpt-124m": ("gpt-124m", ["nemo"]),
    "llama-1b": ("llama-1b --mbs 2", ["nemo", "titan"]),
    "llama-8b-8l": ("llama-8b-8l", ["nemo", "titan"]),
}


def python(*arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def time_plait(workload: str, fp8: bool) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--mock-data --max-steps 8 --limit-val-batches 0 --disable-checkpointing" + " --fp8 --fp8-wgrad" * fp8
        python(ROOT / "train.py", "--model-size", workload, "--experiment-dir", folder, *flags.split())
        steps = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    rate = statistics.median(step["tokens_per_s"] for step in steps[3:])
    return {"tokens_per_s": round(rate), "peak_gib": round(steps[-1]["peak_gib"], 1)}


def time_peer(workload: str, peer: str, fp8: bool) -> dict:
    name, *flags = WORKLOADS[workload][0].split()
    output = python(ROOT / "benchmarks" / "peer_step.py", name, peer, *flags, *["--fp8"] * fp8)
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--output", type=Path, default=Path("comparison.json"))
    args = parser.parse_args()

    results = {}
    for workload in args.workloads:
        ours = time_plait(workload, args.fp8)
        peers = {} if args.no_peers else {peer: time_peer(workload, peer, args.fp8) for peer in WORKLOADS[workload][1]}
        ratios = {peer: round(ours["tokens_per_s"] / theirs["tokens_per_s"], 3) for peer, theirs in peers.items()}
        results[workload] = {"fp8": args.fp8, "plait": ours, **peers, "ratios": ratios}
        args.output.write_text(json.dumps(results, indent=1))
        print(workload, json.dumps(results[workload]), flush=True)


if __name__ == "__main__":
    main()
