"""Draws the README's chart from the `--json` files of `cpu.py` and `cpu_quality.py`.

pip install matplotlib
python benchmarks/chart.py SPEED.json QUALITY.json docs/speed.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

ENGINES = {"whimbrel": "#1f6f8b", "ik_llama.cpp": "#9aa5ad", "llama.cpp": "#cfd5d9"}
FORMATS = {"int4": "#1f6f8b", "IQ4_XS": "#c2a878", "Q4_K_M": "#e3d5b8"}
MODELS = {"360m": "SmolLM2-360M", "1.7b": "SmolLM2-1.7B", "granite": "Granite MoE"}
WORKS = ["prefill of 512", "decode, 1 stream", "decode, 16 streams"]


def draw(panel: Axes, title: str, figures: dict, colours: dict[str, str], form: str) -> None:
    """`figures` are keyed by a model and a key of `colours`."""
    for index, (name, colour) in enumerate(colours.items()):
        places = [model + (index - 1) * 0.28 for model in range(len(MODELS))]
        values = [figures[model, name] for model in MODELS]
        bars = panel.barh(places, values, 0.26, color=colour, label=name)
        panel.bar_label(bars, fmt=form, padding=3)
    panel.set(title=title, xticks=[], xmargin=0.25)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.tick_params(left=False)


def main(speed_file: str, quality_file: str, target: str) -> None:
    speed, quality = (json.loads(Path(file).read_text()) for file in (speed_file, quality_file))
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    figure, panels = pyplot.subplots(1, 4, figsize=(10, 3), sharey=True, layout="constrained")
    for panel, work in zip(panels, WORKS, strict=False):
        rows = {row["case"]: row for row in speed if row["work"] == work}
        rates = {(model, it): rows[f"{model}:int4"][it] for model in MODELS for it in ENGINES}
        draw(panel, f"{work.capitalize()}\n(tokens/s)", rates, ENGINES, "%.0f")
    losses = {(row["model"], row["format"]): row["kl"] for row in quality}
    draw(panels[3], "KL divergence\n(less is better)", losses, FORMATS, "%.3f")
    panels[0].set_yticks(range(len(MODELS)), MODELS.values())
    panels[0].invert_yaxis()
    for panel, side in (panels[0], "center"), (panels[3], "right"):
        labels = panel.get_legend_handles_labels()
        figure.legend(*labels, loc=f"outside lower {side}", ncols=3, frameon=False)
    figure.savefig(target, metadata={"Date": None, "Creator": None} if "svg" in target else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
