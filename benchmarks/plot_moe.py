"""Draws the README's plot from what moe.py printed."""

import argparse
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

ROUTING = "uniform"  # What SonicMoE is tuned under.
PASSES = {"forward": "Forward", "step": "Forward and backward"}
# By the names in the output.
LAYERS = {
    "ours": ("jax_ext.moe", "#0b66c3"),
    "SonicMoE": ("SonicMoE, tuned", "#e8863a"),
    "unfused": ("jax_ext.ragged_dot with XLA", "#8c8c8c"),
}

type Rates = dict[tuple[str, str], dict[str, float]]


def read_rates(output: str) -> Rates:
    """Each layer's TFLOP/s, by shape and pass."""
    lines = re.findall(rf"^(\S+) (\w+) {ROUTING}: (ours ([\d.]+) us (\d+) TFLOP/s.*)", output, re.M)
    return {
        (shape, which): {
            name: float(rate) * float(ours) / float(us)
            for name, us in re.findall(r"(\w+) ([\d.]+) us", times)
        }
        for shape, which, times, ours, rate in lines
    }


def draw(rates: Rates, machine: str, path: Path) -> None:
    shapes = list(dict.fromkeys(shape for shape, _ in rates))
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": ""})
    figure, panels = plt.subplots(
        1, 2, sharex=True, sharey=True, figsize=(9, 3.8), layout="constrained"
    )
    for panel, (which, title) in zip(panels, PASSES.items(), strict=True):
        for at, (name, (label, colour)) in enumerate(LAYERS.items()):
            own = {
                row + 0.28 * (at - 1): rate
                for row, shape in enumerate(shapes)
                if (rate := rates[shape, which].get(name))
            }
            bars = panel.barh(list(own), list(own.values()), 0.28, color=colour, label=label)
            panel.bar_label(bars, fmt="%.0f", padding=2, color=colour, fontsize=7)
        panel.set(title=title, xlabel="TFLOP/s of the whole layer")
        panel.margins(x=0.08, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(shapes)), shapes)
    panels[0].invert_yaxis()
    figure.suptitle(f"Expert layers, bf16, {ROUTING} routing: {machine}", x=0.02, ha="left")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="what moe.py printed")
    parser.add_argument("plot", type=Path, help="the picture to write, such as docs/moe.svg")
    options = parser.parse_args()
    output = options.output.read_text()
    if not (rates := read_rates(output)):
        sys.exit(f"{options.output} has no times for {ROUTING} routing; give moe.py's output.")
    draw(rates, output.partition("\n")[0], options.plot)


if __name__ == "__main__":
    main()
