"""Train a small Evo2, GPT and Llama for 200 steps, tuned and plain and in each precision, and draw their losses.

    python benchmarks/curves.py FOLDER --genome NC_008253.fna.gz --text docs.jsonl --tokenizer tokenizer.json

The runs share the GPU. Those that FOLDER already holds are not repeated.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

TRAIN = Path(__file__).resolve().parent.parent / "train.py"
COMMON = """--max-steps 200 --warmup-steps 30 --global-batch-size 8 --val-check-interval 40 --limit-val-batches 5
    --disable-checkpointing"""
EVO2 = """--model-size 1b --hybrid-override-pattern SDH*SDH* --hidden-size 480 --ffn-hidden-size 1280 --seq-length 2048
    --num-attention-heads 5 --num-groups-hyena-short 32 --num-groups-hyena-medium 32"""
GPT = "--model-size gpt-124m --num-layers 6 --seq-length 1024"
LLAMA = """--model-size llama-1b --num-layers 4 --hidden-size 512 --ffn-hidden-size 2048 --num-attention-heads 8
    --num-query-groups 2 --seq-length 1024 --vocab-size 50257"""
MODES = {
    "bf16": "",
    "reference": "--kernels reference",
    "fp16": "--precision fp16 --init-loss-scale 65536",
    "fp8": "--fp8 --fp8-wgrad",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    for name in ("--genome", "--text", "--tokenizer"):
        parser.add_argument(name, required=True)
    args = parser.parse_args()
    text = ["--data-path", args.text, "--tokenizer", args.tokenizer]
    models = {
        "Evo2": [*EVO2.split(), "--data-path", args.genome],
        "GPT": GPT.split() + text,
        "Llama": LLAMA.split() + text,
    }

    runs = []
    for model, flags in models.items():
        for mode, more in MODES.items():
            if not (folder := args.folder / f"{model}-{mode}").exists():
                command = [sys.executable, TRAIN, *COMMON.split(), *flags, *more.split(), "--experiment-dir", folder]
                runs.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
    if sum(run.wait() != 0 for run in runs):
        sys.exit("some runs failed")

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models)), models):
        losses = {}
        for mode, marker in zip(MODES, "o+sx"):
            lines = (args.folder / f"{model}-{mode}" / "metrics.jsonl").read_text().splitlines()
            records = [json.loads(line) for line in lines]
            steps, values = zip(*((x["step"], x["val_loss"]) for x in records if "val_loss" in x))
            axes.plot(steps, values, marker=marker, fillstyle="none", linewidth=1, label=f"{mode}: {values[-1]:.4f}")
            losses[mode] = [record["loss"] for record in records]
            gaps = [abs(a / b - 1) for a, b in zip(losses[mode], losses["bf16"])]
            print(
                f"{model} {mode}: training loss off bf16's by {statistics.median(gaps):.1e} (median), {max(gaps):.1e}"
            )
        axes.set(title=model, xlabel="step", ylabel="validation loss")
        axes.legend()
    figure.savefig(args.folder / "curves.png", dpi=100)


if __name__ == "__main__":
    main()
