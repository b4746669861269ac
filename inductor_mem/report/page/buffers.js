// The searchable table of what is alive.

class Buffers {
  static MOST_ROWS = 200;
  static NUMBER_COLUMNS = new Map([
    ["Total", ({ size }) => size],
    ["Blocks", ({ blocks }) => blocks],
    ["Each", ({ size, blocks }) => size / blocks],
  ]);
  static TEXT_COLUMNS = new Map([
    ["Role", ({ kind }) => kind.role],
    ["Module", ({ kind }) => (kind.module === "" ? "(root)" : kind.module)],
    ["What", ({ kind }) => kind.tensor ?? kind.op ?? kind.stack?.at(-1)],
    ["Line", ({ kind }) => kind.user_source ? `${kind.source}, from ${kind.user_source}` : kind.source],
    ["Shape", ({ kind }) => kind.shape],
    ["Buffer", ({ kind }) => kind.buffer],
    ["Graph", ({ kind }) => kind.compile_context],
    ["Tag", ({ tag }) => tag],
  ]);
  // Findings name an owner as in "gradient of layers.*.mlp at model.py:12", and that may be pasted whole.
  static JOINING_WORDS = new Set(["of", "module", "at", "from", "in", "tag"]);

  constructor({ table, search, matches, widen }) {
    Object.assign(this, { table, search, matches, widen });
    this.sorter = new Sorter(table.tHead, () => this.showRows(), { heading: "Total", isDescending: true });
    search.addEventListener("input", () => this.showRows());
  }

  // A buffer must match all of the patterns. As in --max-module, * stands for anything within one level of a name.
  static patternsOf(query) {
    const words = query.split(/,?\s+/).filter(Boolean);
    const telling = words.filter((word, index) => index === words.length - 1 || !Buffers.JOINING_WORDS.has(word));
    return telling.map((word) => new RegExp(word.replace(/[^\w*]/g, "\\$&").replace(/\*+/g, "[^.\\s]*"), "i"));
  }

  static textOf(buffer) {
    const { path, op } = buffer.kind;
    return [...[...Buffers.TEXT_COLUMNS.values()].map((valueOf) => valueOf(buffer)), op, path.join(".")].join(" ");
  }

  show({ all, inBox, boxName }, hasMixedSizes) {
    Object.assign(this, { all, inBox, boxName, hasMixedSizes });
    this.textColumns = [...Buffers.TEXT_COLUMNS].filter(([, valueOf]) => inBox.some(valueOf));
    const headings = element("tr");
    for (const heading of Buffers.NUMBER_COLUMNS.keys()) headings.append(element("th", heading, { className: "number" }));
    for (const [heading] of this.textColumns) headings.append(element("th", heading));
    this.table.tHead.replaceChildren(headings);
    this.sorter.attach();
    this.showRows();
  }

  showRows() {
    const patterns = Buffers.patternsOf(this.search.value);
    const matching = (buffers) => patterns.length === 0 ? buffers : buffers.filter((buffer) => {
      buffer.text ??= Buffers.textOf(buffer);
      return patterns.every((pattern) => pattern.test(buffer.text));
    });
    const found = matching(this.inBox);
    const valueOf = Buffers.NUMBER_COLUMNS.get(this.sorter.heading) ?? Buffers.TEXT_COLUMNS.get(this.sorter.heading);
    const shown = this.sorter.sorted(found, valueOf).slice(0, Buffers.MOST_ROWS);
    this.table.tBodies[0].replaceChildren(...shown.map((buffer) => this.rowOf(buffer)));

    const sum = (buffers, field) => buffers.reduce((total, buffer) => total + buffer[field], 0);
    const bytes = sum(found, "size");
    const within = this.boxName ? `, only within ${this.boxName}` : "";
    const cut = found.length > shown.length ? `; the first ${shown.length} of ${counted(found.length, "row")} are shown` : "";
    this.matches.textContent = `${formatSize(bytes)} in ${counted(sum(found, "blocks"), "block")}${within}${cut}`;
    this.matches.dataset.bytes = bytes;
    const elsewhere = this.boxName ? sum(matching(this.all), "size") - bytes : 0;
    Object.assign(this.widen, { hidden: elsewhere === 0, textContent: `Show the ${formatSize(elsewhere)} outside it too` });
  }

  rowOf(buffer) {
    const { size, blocks, kind } = buffer;
    const each = `${this.hasMixedSizes && blocks > 1 ? "mean " : ""}${formatSize(size / blocks)}`;
    const numbers = [formatSize(size), blocks, each].map((text) => element("td", text, { className: "number" }));
    const texts = this.textColumns.map(([, valueOf]) => valueOf(buffer) ?? "").map((text) => element("td", text, { title: text }));
    numbers[0].title = kind.stack?.join("\n") ?? "";
    texts[0].prepend(swatch(roleColour(kind.role)));
    const row = element("tr");
    row.append(...numbers, ...texts);
    return row;
  }
}
