"""Draw the loss, validation loss, gradient norm and speed of one or more runs.

    plait plot runs/before runs/after --output curves.png

A run that is still training can be drawn too.
"""

import math
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from errors import Parser, UserError, require, user_path
from run.metrics import read_metrics

PANELS = {
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_s": "Tokens per second",
}


def main(argv: list[str]) -> None:
    parser = Parser("plait plot", __doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="an experiment directory, or a metrics.jsonl")
    parser.add_argument(
        "--output", default="curves.png", metavar="FILE", help=".png, .svg or .pdf (default: curves.png)"
    )
    options = parser.parse_intermixed_args(argv)
    output = user_path(options.output)
    require(output.suffix.lower() in (".png", ".svg", ".pdf"), f"--output {output} must end in .png, .svg or .pdf")
    require(find_spec("matplotlib"), "plot needs matplotlib; run `pip install matplotlib`")

    runs = {}
    for name in options.runs:
        path = user_path(name)
        records = read_metrics(path / "metrics.jsonl" if path.is_dir() else path)
        require(records, f"{name} holds no steps; give a run's --experiment-dir once it has logged one")
        runs[Path(os.path.abspath(path.parent if path.name == "metrics.jsonl" else path))] = records
    shared = os.path.commonpath([path.parent for path in runs])
    figure = draw({str(path.relative_to(shared)): records for path, records in runs.items()})
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=150, bbox_inches="tight")
    except OSError as error:
        raise UserError(f"cannot write --output {output}: {error.strerror}") from None
    print(f"wrote {output}")


def draw(runs: dict[str, list[dict[str, Any]]]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(2, 2, sharex=True).flat))
    for key, axes in panels.items():
        for number, records in enumerate(runs.values()):
            steps, values = curve(records, key)
            style = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":")[number // 10 % 3], "linewidth": 1.2}
            axes.plot(steps, values, marker="o" if len(steps) < 30 else "", markersize=3.5, **style)
        axes.set_title(PANELS[key], loc="left")
        axes.set_xlabel("step" if axes.get_subplotspec().is_last_row() else "")
        axes.locator_params("x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        drawn = [y for line in axes.lines for y in line.get_ydata() if math.isfinite(y)]
        if not drawn:
            axes.text(0.5, 0.5, "none logged", color="gray", ha="center", transform=axes.transAxes)
            axes.set_yticks([])
        elif key == "tokens_per_s":
            axes.set_ylim(0, 1.1 * max(drawn))
            axes.yaxis.set_major_formatter("{x:,.0f}")
        elif max(drawn) > 30 * min(drawn) > 0:  # a spike would flatten all the rest
            axes.set_yscale("log")

    columns = max(1, 90 // (8 + max(map(len, runs))))
    legend = figure.legend(panels["loss"].lines, ["x"] * len(runs), loc="outside lower center", ncols=columns)
    legend.set_frame_on(False)
    for text, name in zip(legend.get_texts(), runs):  # matplotlib would read $...$ as a formula, and drop _names
        text.set(text=name, parse_math=False)
    return figure


def curve(records: list[dict[str, Any]], key: str) -> tuple[list[int], list[float]]:
    """A value that is null, as after an overflow, leaves a gap."""
    logged = [record for record in records if key in record]
    values = [record[key] if isinstance(record[key], int | float) else math.nan for record in logged]
    return [record["step"] for record in logged], values
