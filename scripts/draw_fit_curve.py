"""Draws docs/fit-curve.svg from the Llama's table in docs/measurements.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
STYLES = ("o-", "s--", "D--", "^:", "v:")


def main() -> None:
    section = (DOCS / "measurements.md").read_text().partition("### A Llama")[2].partition("###")[0]
    curves: dict[str, list[tuple[float, float]]] = {}
    for choice, peak, time in re.findall(r"^\|([^|]*)\|[^|]*\| ([\d,]+) \| ([\d.]+) \|", section, re.M):
        name = choice.strip(" `") or list(curves)[-1]
        curves.setdefault(name, []).append((int(peak.replace(",", "")) / 1024, float(time)))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fit"})  # the same table gives the same file
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for (name, points), style in zip(curves.items(), STYLES, strict=True):
        axes.plot(*zip(*points, strict=True), style, label=name)
    axes.set(xlabel="Peak, GiB", ylabel="Step time, ms")
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(DOCS / "fit-curve.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
