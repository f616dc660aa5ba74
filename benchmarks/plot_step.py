"""Draws the README's plot from what train_step.py wrote with --json."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

PLAIN = "plain JAX"
COLOURS = {
    PLAIN: "#8c8c8c",
    "torch.compile": "#e8863a",
    "jax_ext": "#0b66c3",
    "jax_ext, fp8": "#063a70",
}


def draw(results: dict[str, Any], path: Path) -> None:
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": ""})
    figure, panels = plt.subplots(
        1, len(results), sharey=True, squeeze=False, figsize=(9, 2), layout="constrained"
    )
    for panel, (title, found) in zip(panels[0], results.items(), strict=True):
        times = {name: found[name]["ms"] for name in COLOURS if name in found}
        speeds = [times[PLAIN] / ms for ms in times.values()]
        bars = panel.barh([*times], speeds, color=[COLOURS[name] for name in times])
        labels = map("{:.2f}, {:.0f} ms".format, speeds, times.values())
        panel.bar_label(bars, [*labels], padding=3)
        panel.set(title=title, xlabel="Speed of a whole step, over plain JAX's")
        panel.margins(x=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what train_step.py wrote")
    parser.add_argument("plot", type=Path, help="the picture to write, such as docs/step.svg")
    options = parser.parse_args()
    draw(json.loads(options.results.read_bytes()), options.plot)
