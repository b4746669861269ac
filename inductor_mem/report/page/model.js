// One device's sampled timeline, and the sums that the views draw. Users' text only ever goes into textContent.
"use strict";

const ROLE_COLOURS = new Map(Object.entries({
  parameter: "#5b9bd5", buffer: "#9cc3e6", optimizer_state: "#b48ad6", gradient: "#e5736f", input: "#6cc5c0",
  saved_activation: "#f0a04b", output: "#e8cf5a", temporary: "#7dbd74", workspace: "#c09a7c", compile: "#ee9fc4",
  gathered_parameter: "#8088e8", communication: "#4fb0a0", user_tensor: "#c9b8a0", graph_pool: "#8fa3ad",
}));
const NEUTRAL = "#aab1bc";
const MOST_LAYERS = 10;

const roleColour = (role) => ROLE_COLOURS.get(role) ?? NEUTRAL;

function formatSize(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${" KMGT"[power]}iB` : `${Math.round(bytes)} B`;
}

function element(name, text = "", properties = {}) {
  return Object.assign(document.createElement(name), { textContent: text }, properties);
}

function swatch(colour) {
  const mark = element("i");
  mark.style.background = colour;
  return mark;
}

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
    this.treeName = this.kinds.some((kind) => kind.stack) ? "call stack" : "module";
    this.hasSeveralModels = new Set(this.kinds.map((kind) => kind.model).filter((model) => model !== null)).size > 1;
  }

  get length() {
    return this.events.length;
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
