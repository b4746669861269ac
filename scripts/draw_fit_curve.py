"""Draws docs/fit-curve.svg from the table of plans in docs/measurements.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
SERIES = {
    "Plan": ("Plans of fit", "o-"),
    "Ratio": ("activation_memory_budget, from 0.9 to 0.0", "s:"),
    "First blocks": ("The first 1 to 8 blocks", "^--"),
    "Every MLP": ("Every MLP", "D"),
}


def main() -> None:
    page = (DOCS / "measurements.md").read_text()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fit"})  # the same table gives the same file
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for choice, (label, style) in SERIES.items():
        rows = re.findall(rf"^\| {choice} \|[^|]*\| ([\d,]+) \| ([\d.]+)x \|$", page, re.M)
        peaks, times = [int(peak.replace(",", "")) for peak, _ in rows], [float(time) for _, time in rows]
        axes.plot(peaks, times, style, label=label)
    axes.set(xlabel="Peak, MiB", ylabel="Step time, as a ratio to no recomputation")
    axes.legend(frameon=False)
    figure.savefig(DOCS / "fit-curve.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
