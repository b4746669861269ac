// The searchable table of what is alive.

class Buffers {
  static MOST_ROWS = 200;
  static COLUMNS = [
    ["Role", ({ kind }) => kind.role],
    ["Module", ({ kind }) => (kind.module === "" ? "(root)" : kind.module)],
    ["What", ({ kind }) => kind.tensor ?? kind.op ?? kind.stack?.at(-1)],
    ["Line", ({ kind }) => kind.user_source ? `${kind.source}, from ${kind.user_source}` : kind.source],
    ["Shape", ({ kind }) => kind.shape],
    ["Buffer", ({ kind }) => kind.buffer],
    ["Graph", ({ kind }) => kind.compile_context],
    ["Tag", ({ tag }) => tag],
  ];

  constructor(table, search, matches) {
    Object.assign(this, { table, search, matches, buffers: [] });
    search.addEventListener("input", () => this.show(this.buffers));
  }

  show(buffers) {
    this.buffers = buffers;
    const columns = Buffers.COLUMNS.filter(([, cell]) => buffers.some(cell));
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const textOf = (buffer) => [...columns.map(([, cell]) => cell(buffer)), ...buffer.kind.path].join(" ").toLowerCase();
    const found = words.length ? buffers.filter((buffer) => words.every((word) => textOf(buffer).includes(word))) : buffers;

    const row = (name, numbers, texts) => {
      const line = element("tr");
      line.append(...numbers.map((text) => element(name, text, { className: "number" })), ...texts.map((text) => element(name, text ?? "", { title: text ?? "" })));
      return line;
    };
    this.table.tHead.replaceChildren(row("th", ["Size", "Blocks"], columns.map(([heading]) => heading)));
    this.table.tBodies[0].replaceChildren(...found.slice(0, Buffers.MOST_ROWS).map((buffer) => {
      const line = row("td", [formatSize(buffer.size), buffer.blocks], columns.map(([, cell]) => cell(buffer)));
      line.cells[2].prepend(swatch(roleColour(buffer.kind.role)));
      line.cells[0].title = buffer.kind.stack?.join("\n") ?? "";
      return line;
    }));

    const sum = (field) => found.reduce((total, buffer) => total + buffer[field], 0);
    const cut = found.length > Buffers.MOST_ROWS ? `; the largest ${Buffers.MOST_ROWS} rows are shown` : "";
    this.matches.textContent = `${formatSize(sum("size"))} in ${sum("blocks")} blocks${cut}`;
    this.matches.dataset.bytes = sum("size");
  }
}
