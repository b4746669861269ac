// What is drawn over the chart's layers: the starts of steps, failures, the picked moment, and the names of the peaks.

const FAILURE_COLOUR = "#e5484d";

function drawMarks(plot, { timeline, picked, markedSteps, ink, paper }) {
  const { ctx, bbox } = plot;
  const xOf = (sample) => plot.valToPos(plot.data[0][sample], "x", true);
  const isInView = (sample) => xOf(sample) >= bbox.left - 1 && xOf(sample) <= bbox.left + bbox.width + 1;
  const drawLine = (sample, colour, width) => {
    ctx.fillStyle = colour;
    if (isInView(sample)) ctx.fillRect(xOf(sample) - devicePixelRatio / 2, bbox.top, width * devicePixelRatio, bbox.height);
  };
  ctx.save();
  for (const step of markedSteps) drawLine(step.first, "#8887", 1);
  for (const sample of timeline.failures) drawLine(sample, FAILURE_COLOUR, 1.5);
  drawLine(picked, ink, 1.5);

  const [gap, lineHeight] = [6 * devicePixelRatio, 15 * devicePixelRatio];
  Object.assign(ctx, { textAlign: "left", textBaseline: "bottom" });
  let previous = null;
  const peaks = timeline.peaks.filter(({ sample }) => isInView(sample));
  for (const { name, sample } of peaks.sort((a, b) => timeline.live[a.sample] - timeline.live[b.sample])) {
    const text = `${name} ${formatSize(timeline.live[sample])}`;
    const [x, y] = [xOf(sample), plot.valToPos(timeline.live[sample], "y", true)];
    const { width } = ctx.measureText(text);
    const isLate = x > bbox.left + bbox.width / 2;
    const left = clamp(isLate ? x - gap - width : x + gap, bbox.left, bbox.left + bbox.width - width);
    // The higher peak's name goes above the other's, if they would touch.
    const isCrowded = previous && left < previous.right && previous.left < left + width;
    const bottom = Math.min(y - gap / 3, isCrowded ? previous.bottom - lineHeight : Infinity);
    previous = { left, right: left + width, bottom };
    ctx.fillStyle = paper;
    ctx.fillRect(left - gap / 3, bottom - lineHeight, width + gap / 1.5, lineHeight);
    ctx.fillStyle = ink;
    ctx.fillText(text, left, bottom);
    ctx.beginPath();
    ctx.arc(x, y, gap / 2, 0, 2 * Math.PI);
    ctx.fill();
  }
  ctx.restore();
}
