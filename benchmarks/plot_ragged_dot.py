"""Draws the README's plot from what ragged_dot.py printed."""

import argparse
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

ROUTING = "skewed"
PASSES = {"forward": "Forward", "dx": "Gradient of the rows", "dw": "Gradient of the weights"}
COLOURS = {"jax_ext": "#0b66c3", "PyTorch": "#e8863a", "Pallas": "#8c8c8c"}

type Times = dict[tuple[str, str], dict[str, float]]


def read_times(output: str) -> Times:
    """Each library's microseconds, by shape and pass."""
    lines = re.findall(rf"^(\S+) (\w+) {ROUTING} +ours +(\d+) us.*?\|.*?\|(.*?)\|", output, re.M)
    return {
        (shape, which): {"jax_ext": float(ours)}
        | {name: float(us) for name, us in re.findall(r"(\w+) (\d+)", peers)}
        for shape, which, ours, peers in lines
    }


def draw(times: Times, machine: str, path: Path) -> None:
    shapes = list(dict.fromkeys(shape for shape, _ in times))
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": ""})
    figure, panels = plt.subplots(1, 3, sharex=True, sharey=True, figsize=(9, 3.6), layout="tight")
    for panel, (which, title) in zip(panels, PASSES.items(), strict=True):
        for at, (name, colour) in enumerate(COLOURS.items()):
            speeds = {
                row + 0.27 * (at - 1): times[shape, which]["PyTorch"] / us
                for row, shape in enumerate(shapes)
                if (us := times[shape, which].get(name))
            }
            bars = panel.barh(list(speeds), list(speeds.values()), 0.27, color=colour, label=name)
            if name == "jax_ext":
                panel.bar_label(bars, fmt="%.2f", padding=2, color=colour, fontsize=8)
        panel.set(title=title, xlabel="Speed over PyTorch's")
        panel.margins(x=0.14, y=0.02)
        panel.spines[["top", "right"]].set_visible(False)
    labels = [", ".join(shape.rsplit("x", 1)) for shape in shapes]
    panels[0].set_yticks(range(len(shapes)), labels)
    panels[0].set_ylabel("M x N x K, groups")
    panels[0].invert_yaxis()
    figure.suptitle(f"ragged_dot, bf16, {ROUTING} groups: {machine}", x=0.02, ha="left")
    figure.legend(*panels[0].get_legend_handles_labels(), ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="what ragged_dot.py printed")
    parser.add_argument("plot", type=Path, help="the picture to write, such as docs/ragged_dot.svg")
    options = parser.parse_args()
    output = options.output.read_text()
    if not (times := read_times(output)):
        sys.exit(
            f"{options.output} has no times for {ROUTING} groups; give ragged_dot.py's output."
        )
    draw(times, output.partition("\n")[0], options.plot)


if __name__ == "__main__":
    main()
