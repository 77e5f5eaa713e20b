"""The copy speeds as a bar chart."""

from pathlib import Path

from copies import RIVALS, Speeds
from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = {"dlbridge": "#1f6fd0", "NumPy": "#e0a030", "torch": "#c8553d", "plain copy": "#b8bcc2"}


def write(speeds: Speeds, title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 0.5 * len(speeds) + 1), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(RIVALS)
    for place, rival in enumerate(RIVALS):
        positions = [row + (place + 0.5) * height - 0.4 for row in range(len(speeds))]
        widths = [speed[rival] for speed in speeds.values()]
        axes.barh(positions, widths, height, label=rival, color=COLOURS[rival])
    axes.set_yticks(range(len(speeds)), list(speeds))
    axes.set(title=title, xlabel="GB/s read and written", ylim=(len(speeds) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(RIVALS), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "dlbridge"}):
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
