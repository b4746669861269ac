// One device's sampled timeline, and the sums that the views draw.

const ROLE_COLOURS = new Map(Object.entries({
  parameter: "#5b9bd5", buffer: "#9cc3e6", optimizer_state: "#b48ad6", gradient: "#e5736f", input: "#6cc5c0",
  saved_activation: "#f0a04b", output: "#e8cf5a", temporary: "#7dbd74", workspace: "#c09a7c", compile: "#ee9fc4",
  gathered_parameter: "#8088e8", communication: "#4fb0a0", user_tensor: "#c9b8a0", graph_pool: "#8fa3ad",
}));
const NEUTRAL = "#aab1bc";
const MOST_LAYERS = 10;

const roleColour = (role) => ROLE_COLOURS.get(role) ?? NEUTRAL;

class Timeline {
  static async unpack(text) {
    const binary = atob(text);
    const bytes = new Uint8Array(binary.length);
    for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
    return new Timeline(await new Response(stream).json());
  }

  constructor(fields) {
    Object.assign(this, fields);
    for (const kind of this.kinds) {
      kind.path = kind.model === null ? kind.stack ?? [] : [kind.model, ...(kind.module ? kind.module.split(".") : [])];
    }
    this.peak = this.peaks[0]?.sample ?? null; // the one while running, if there is one
    this.steps = this.findSteps();
    // With too many blocks alive, samples.py sums those of one label whatever their sizes, and gives them this tag.
    this.hasMixedSizes = this.tags[0] === "(too many to keep apart)";
    this.treeName = this.kinds.some((kind) => kind.stack) ? "call stack" : "module";
    this.hasSeveralModels = new Set(this.kinds.map((kind) => kind.model).filter((model) => model !== null)).size > 1;
  }

  get length() {
    return this.events.length;
  }

  // The first, last and highest sample of each step that has any.
  findSteps() {
    const steps = [];
    this.stepNumbers?.forEach((number, sample) => {
      if (number === null) return;
      if (steps.at(-1)?.number !== number) steps.push({ number, first: sample, highest: sample });
      const step = steps.at(-1);
      step.last = sample;
      if (this.live[sample] >= this.live[step.highest]) step.highest = sample;
    });
    return steps;
  }

  // What follows the last finished step has a number too, but it may be no more than the job's exit.
  stepName(number) {
    return number < this.finishedSteps ? `step ${number}` : `after step ${number - 1}`;
  }

  hasEveryMomentOf({ first, last }) {
    const [before, after] = [Math.max(first - 1, 0), Math.min(last + 1, this.length - 1)];
    return this.events[after] - this.events[before] === after - before;
  }

  describe(sample) {
    const { peaks, failures, events, live, seconds, stepNumbers } = this;
    const peak = peaks.find((each) => each.sample === sample);
    let name = `After event ${events[sample]}`;
    if (peak) name = `At the ${peak.name}`;
    else if (failures.includes(sample)) name = "At the failure";
    else if (sample === this.length - 1) name = "At the end";
    const time = this.hasHistory && seconds && `${seconds[sample].toFixed(3)} s`;
    const step = stepNumbers?.[sample] != null && this.stepName(stepNumbers[sample]);
    return `${name}: ${[formatSize(live[sample]), time, step].filter(Boolean).join(", ")}`;
  }

  aliveAt(sample) {
    const { first, end, size, blocks, kind, tag } = this.rows;
    const merged = new Map();
    for (let row = 0; row < first.length; row++) {
      if (first[row] > sample || end[row] <= sample) continue;
      const key = `${kind[row]} ${tag[row]} ${size[row] / blocks[row]}`;
      if (!merged.has(key)) merged.set(key, { kind: this.kinds[kind[row]], tag: this.tags[tag[row]], size: 0, blocks: 0 });
      merged.get(key).size += size[row];
      merged.get(key).blocks += blocks[row];
    }
    return [...merged.values()].sort((a, b) => b.size - a.size);
  }

  moduleName(kind, depth) {
    if (kind.model === null) return kind.stack ? kind.stack[Math.min(depth, kind.stack.length - 1)] : `(no ${this.treeName})`;
    return kind.path.slice(this.hasSeveralModels ? 0 : 1, depth + 1).join(".") || "(root)";
  }

  // The shallowest at which no one layer is most of the picture.
  usefulDepth() {
    const alive = this.aliveAt(this.peak ?? this.length - 1).filter(({ kind }) => kind.path.length);
    const total = alive.reduce((sum, { size }) => sum + size, 0);
    for (let depth = 1; depth < 4; depth++) {
      const sizes = new Map();
      for (const { kind, size } of alive) {
        const name = this.moduleName(kind, depth);
        sizes.set(name, (sizes.get(name) ?? 0) + size);
      }
      if ([...sizes.values()].every((size) => size <= total / 2)) return depth;
    }
    return 3;
  }

  // The layers of the stack, lowest first. They add up to `live` at every sample.
  layers(grouping, depth) {
    const { first, end, size } = this.rows;
    const column = grouping === "tag" ? this.rows.tag : this.rows.kind;
    const nameOf = { role: (kind) => kind.role, line: (kind) => kind.source ?? "(no line)", module: (kind) => this.moduleName(kind, depth) };
    const names = grouping === "tag" ? this.tags.map((tag) => tag ?? "(no tag)") : this.kinds.map(nameOf[grouping]);

    // What holds much for long, or much at the peak, gets a layer of its own.
    const weightOf = new Float64Array(names.length);
    for (let row = 0; row < first.length; row++) {
      const atPeak = this.peak !== null && first[row] <= this.peak && this.peak < end[row];
      weightOf[column[row]] += size[row] * ((end[row] - first[row]) / this.length + atPeak);
    }
    const weights = new Map();
    names.forEach((name, index) => weights.set(name, (weights.get(name) ?? 0) + weightOf[index]));
    const ranked = [...weights.keys()].sort((a, b) => weights.get(b) - weights.get(a));
    const roles = [...ROLE_COLOURS.keys(), "unknown"];
    const shown = grouping === "role"
      ? ranked.slice(0, 2 * MOST_LAYERS).sort((a, b) => roles.indexOf(a) - roles.indexOf(b))
      : ranked.slice(0, MOST_LAYERS).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));

    const palette = [...ROLE_COLOURS.values()];
    const layers = shown.map((name, index) => ({ name, colour: grouping === "role" ? roleColour(name) : palette[index] }));
    if (ranked.length > shown.length) layers.push({ name: `(${ranked.length - shown.length} more)`, colour: NEUTRAL });
    for (const layer of layers) layer.sizes = new Float64Array(this.length + 1);
    const sizesOf = names.map((name) => layers.at(shown.indexOf(name)).sizes);
    for (let row = 0; row < first.length; row++) {
      sizesOf[column[row]][first[row]] += size[row];
      sizesOf[column[row]][end[row]] -= size[row];
    }
    for (const { sizes } of layers) for (let i = 1; i < sizes.length; i++) sizes[i] += sizes[i - 1];
    return layers;
  }
}
