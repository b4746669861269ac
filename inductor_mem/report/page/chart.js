// The stacked timeline, with its legend.

class Chart {
  constructor(container, legend, onPick) {
    Object.assign(this, { container, legend, onPick, plot: null, picked: 0 });
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(container);
    container.addEventListener("keydown", (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (step) onPick(Math.min(Math.max(this.picked + step, 0), this.timeline.length - 1));
    });
  }

  size() {
    return { width: this.container.clientWidth, height: 290 };
  }

  show(timeline, layers, axis) {
    const zoom = this.timeline === timeline && this.axis === axis ? { ...this.plot.scales.x } : null;
    Object.assign(this, { timeline, layers, axis });
    let below = new Array(timeline.length).fill(0);
    const tops = layers.map(({ sizes }) => (below = below.map((size, i) => size + sizes[i])));
    const ink = getComputedStyle(document.querySelector("footer")).color;
    const lines = { stroke: ink, grid: { stroke: "#8882", width: 1 }, ticks: { show: false } };
    const steps = { paths: uPlot.paths.stepped({ align: 1 }), points: { show: false } };

    this.plot?.destroy();
    this.plot = new uPlot({
      ...this.size(),
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { dist: 4 } },
      scales: { x: { time: false }, y: { range: (_, low, high) => [0, (high || 1) * 1.08] } },
      axes: [{ ...lines, size: 30, space: 100 }, { ...lines, size: 78, incrs: Array.from({ length: 60 }, (_, i) => 2 ** i), values: (_, ticks) => ticks.map(formatSize) }],
      // Each layer is filled down to zero, so the highest is drawn first. The outline keeps a narrow spike in sight.
      series: [
        {},
        { ...steps, stroke: ink, dash: [4, 4] },
        ...layers.map(({ colour }) => ({ ...steps, fill: colour, stroke: colour, width: 1 })).reverse(),
      ],
      hooks: {
        draw: [(plot) => this.drawMarks(plot, ink)],
        setCursor: [(plot) => this.showLegend(plot.cursor.idx ?? this.picked)],
      },
    }, [timeline[axis], timeline.reserved, ...tops.reverse()], this.container);
    if (zoom?.min != null) this.plot.setScale("x", { min: zoom.min, max: zoom.max });

    let pressedAt = null;
    this.plot.over.addEventListener("mousedown", (event) => (pressedAt = event.clientX));
    this.plot.over.addEventListener("mouseup", (event) => {
      if (Math.abs(event.clientX - pressedAt) < 4) this.onPick(this.highestNear(event.clientX));
    });
    this.showLegend(this.picked);
  }

  // A pixel may cover hundreds of samples, and the one that is drawn on top is the one that was meant.
  highestNear(clientX) {
    const left = clientX - this.plot.over.getBoundingClientRect().left;
    const [from, to] = [left - 1, left + 1].map((position) => this.plot.posToVal(position, "x"));
    const positions = this.timeline[this.axis];
    let best = Math.max(positions.findLastIndex((position) => position <= from), 0);
    for (let i = best; i < positions.length && positions[i] <= to; i++) {
      if (this.timeline.live[i] >= this.timeline.live[best]) best = i;
    }
    return best;
  }

  pick(sample) {
    this.picked = sample;
    if (this.plot.scales.x.min != null) this.plot.redraw(false);
    this.showLegend(sample);
  }

  unzoom() {
    this.plot.setData(this.plot.data);
  }

  drawMarks(plot, ink) {
    const { ctx, bbox } = plot;
    const xOf = (sample) => plot.valToPos(this.timeline[this.axis][sample], "x", true);
    const isInView = (x) => x >= bbox.left - 1 && x <= bbox.left + bbox.width + 1;
    ctx.save();
    for (const [sample, colour] of [...this.timeline.failures.map((each) => [each, "#e5484d"]), [this.picked, ink]]) {
      ctx.fillStyle = colour;
      if (isInView(xOf(sample))) ctx.fillRect(xOf(sample) - devicePixelRatio / 2, bbox.top, devicePixelRatio * 1.5, bbox.height);
    }
    const { peak, live } = this.timeline;
    if (peak !== null && isInView(xOf(peak))) {
      const isLate = xOf(peak) > bbox.left + bbox.width / 2;
      Object.assign(ctx, { fillStyle: ink, textAlign: isLate ? "right" : "left", textBaseline: "bottom" });
      ctx.fillText(`peak ${formatSize(live[peak])}`, xOf(peak) + (isLate ? -6 : 6), plot.valToPos(live[peak], "y", true) - 2);
    }
    ctx.restore();
  }

  showLegend(sample) {
    const entries = this.layers.map(({ name, colour, sizes }) => {
      const entry = element("span", `${name} ${formatSize(sizes[sample])}`);
      entry.prepend(swatch(colour));
      return entry;
    });
    this.legend.replaceChildren(...entries, element("span", `╌ reserved ${formatSize(this.timeline.reserved[sample])}`, { className: "quiet" }));
  }
}
