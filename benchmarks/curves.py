"""Train a small Evo2 and a small GPT for 300 steps in each precision, and draw their validation losses.

    python benchmarks/curves.py FOLDER --genome NC_008253.fna.gz --text docs.jsonl --tokenizer tokenizer.json

Evo2 also runs on the plain reference operators, uncompiled. Runs that FOLDER already holds are not repeated.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

TRAIN = Path(__file__).resolve().parent.parent / "train.py"
COMMON = """--max-steps 300 --warmup-steps 30 --global-batch-size 8 --val-check-interval 50 --limit-val-batches 10
    --disable-checkpointing"""
EVO2 = """--model-size 1b --hybrid-override-pattern SDH*SDH* --hidden-size 480 --ffn-hidden-size 1280 --seq-length 2048
    --num-attention-heads 5 --num-groups-hyena-short 32 --num-groups-hyena-medium 32"""
GPT = "--model-size gpt-124m --num-layers 6 --seq-length 1024"
MODES = {"bf16": "", "fp16": "--precision fp16 --init-loss-scale 65536", "fp8": "--fp8 --fp8-wgrad"}
REFERENCE = {"reference": "--kernels reference"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    for name in ("--genome", "--text", "--tokenizer"):
        parser.add_argument(name, required=True)
    args = parser.parse_args()
    models = {
        "evo2": ([*EVO2.split(), "--data-path", args.genome], MODES | REFERENCE),
        "gpt": ([*GPT.split(), "--data-path", args.text, "--tokenizer", args.tokenizer], MODES),
    }

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, (model, (flags, modes)) in zip(figure.subplots(1, 2), models.items()):
        losses = {}
        for (mode, more), marker in zip(modes.items(), "osx+"):
            run = args.folder / f"{model}-{mode}"
            if not run.exists():
                command = [sys.executable, TRAIN, *COMMON.split(), *flags, *more.split(), "--experiment-dir", run]
                subprocess.run(command, check=True)
            records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            steps, values = zip(*((x["step"], x["val_loss"]) for x in records if "val_loss" in x))
            axes.plot(steps, values, marker=marker, fillstyle="none", linewidth=1, label=f"{mode}: {values[-1]:.4f}")
            losses[mode] = [record["loss"] for record in records]
            gaps = sorted(abs(a / b - 1) for a, b in zip(losses[mode], losses["bf16"]))
            print(f"{run.name}: training loss off bf16's by {gaps[len(gaps) // 2]:.1e} (median), {gaps[-1]:.1e} (most)")
        axes.set(title={"evo2": "Evo2", "gpt": "GPT"}[model], xlabel="step", ylabel="validation loss")
        axes.legend()
    figure.savefig(args.folder / "curves.png", dpi=100)


if __name__ == "__main__":
    main()
