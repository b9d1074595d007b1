"""Draw compare.py's figures, and print them as a table.

python benchmarks/chart.py benchmarks/h100.json docs/images/speed.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

NAMES = {"plait": "Plait", "nemo": "NeMo", "titan": "torchtitan"}
COLOURS = {"plait": "#1f6fb5", "nemo": "#8c8c8c", "titan": "#cfcfcf"}
UNDRAWN = {"evo2-small"}  # it times the host, not the GPU


def ratio(row: dict) -> float:
    """To the best peer."""
    return row["plait"]["tokens_per_s"] / max(x["tokens_per_s"] for name, x in row.items() if name != "plait")


def table(rows: dict) -> list[str]:
    lines = ["| Workload | Precision | Plait | NeMo | torchtitan | Ratio |", "|---|---|---|---|---|---|"]
    for title, row in rows.items():
        cells = [f"{row[x]['tokens_per_s']:,} ({row[x]['peak_gib']})" if x in row else "" for x in NAMES]
        lines.append("| `{}` | {} | {} | {} | {} | {:.3f} |".format(*title.split(), *cells, ratio(row)))
    return lines


def draw(results: dict) -> Figure:
    workloads = [x for x in dict.fromkeys(title.split()[0] for title in results["rows"]) if x not in UNDRAWN]
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, (precision, title) in zip(panels, {"bf16": "bf16", "fp8": "FP8"}.items()):
        for place, workload in enumerate(workloads):
            row = results["rows"].get(f"{workload} {precision}", {})
            for index, (name, figures) in enumerate(row.items()):
                rate = figures["tokens_per_s"]
                y, speed = place + 0.28 * (index - (len(row) - 1) / 2), rate / row["nemo"]["tokens_per_s"]
                bar = axes.barh(y, speed, 0.27, color=COLOURS[name], label=NAMES[name])
                label = f"{speed:.2f}×   {rate:,} tokens/s" if name == "plait" else f"{rate:,}"
                axes.bar_label(bar, [label], padding=4, fontsize=8, fontweight="bold" if name == "plait" else None)
        axes.set(title=title, xlabel="training speed, NeMo = 1", xlim=(0, 4.1), xticks=[0, 1, 2, 3])
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(yticks=range(len(workloads)), yticklabels=workloads, ylim=(len(workloads) - 0.45, -0.45))
    handles, labels = panels[0].get_legend_handles_labels()
    legend = dict(zip(labels, handles))
    panels[1].legend(legend.values(), legend.keys(), loc="lower right", frameon=False, fontsize=9)
    return figure


if __name__ == "__main__":
    source, picture = sys.argv[1:]
    results = json.loads(Path(source).read_text())
    print("\n".join(table(results["rows"])))
    draw(results).savefig(picture, dpi=110)
