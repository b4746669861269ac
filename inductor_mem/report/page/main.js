// Ties the controls to the views.

const byId = (id) => document.getElementById(id);
const sections = [...document.querySelectorAll("section.device")];
const buffers = new Buffers(byId("buffers"), byId("search"), byId("matches"));
const flame = new Flame(byId("flame"), (alive) => buffers.show(alive));
const chart = new Chart(byId("chart"), byId("legend"), pick);
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
let timeline = null;

function pick(sample) {
  const { peak, failures, live, seconds, steps, events } = timeline;
  const name = sample === peak ? "At the peak" : failures.includes(sample) ? "At the failure" : `After event ${events[sample]}`;
  const when = [seconds && `${seconds[sample].toFixed(3)} s`, steps?.[sample] != null && `step ${steps[sample]}`].filter(Boolean);
  byId("moment").textContent = `${name}: ${[formatSize(live[sample]), ...when].join(", ")}`;
  chart.pick(sample);
  flame.show(timeline.aliveAt(sample));
}

function draw() {
  if (timeline === null) return;
  byId("depth-label").hidden = byId("stack").value !== "module";
  chart.show(timeline, timeline.layers(byId("stack").value, Math.max(Number(byId("depth").value), 1)), byId("axis").value);
}

async function showDevice() {
  const index = byId("device").selectedIndex;
  sections.forEach((section, each) => (section.hidden = each !== index));
  const unpacked = await Timeline.unpack(sections[index].querySelector("script").textContent);
  if (index !== byId("device").selectedIndex) return;
  const isFirst = timeline === null;
  timeline = unpacked;
  chart.picked = timeline.peak ?? timeline.length - 1;
  if (isFirst && !timeline.kinds.some((kind) => kind.model !== null)) byId("stack").value = "module";
  byId("stack").options[1].label = timeline.treeName;
  byId("depth").value = timeline.usefulDepth();
  if ((byId("axis").disabled = timeline.seconds === null)) byId("axis").value = "events";
  byId("to-peak").hidden = timeline.peak === null;
  byId("to-failure").hidden = timeline.failures.length === 0;
  byId("explorer").hidden = false;
  draw();
  pick(chart.picked);
}

byId("device").onchange = showDevice;
for (const id of ["stack", "depth", "axis"]) byId(id).onchange = draw;
byId("unzoom").onclick = () => chart.unzoom();
byId("to-peak").onclick = () => pick(timeline.peak);
byId("to-failure").onclick = () => pick(timeline.failures.at(-1));
systemIsDark.onchange = draw;
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  style.colorScheme = (style.colorScheme ? style.colorScheme === "dark" : systemIsDark.matches) ? "light" : "dark";
  draw();
};
if (sections.length) showDevice();
