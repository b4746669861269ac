// What is alive at one moment, as a flame graph of modules or call stacks that ends in roles.

class Flame {
  static ROW_HEIGHT = 24;
  static NARROWEST = 0.002;

  constructor(container, onNarrow) {
    Object.assign(this, { container, onNarrow, boxOf: new Map() });
    const moveTo = (findNeighbour) => (event) => moveFocus(container, findNeighbour(this.boxOf.get(event.target))?.button);
    onKeys(container, {
      ArrowLeft: moveTo((box) => this.beside(box, -1)),
      ArrowRight: moveTo((box) => this.beside(box, 1)),
      ArrowUp: moveTo((box) => box.parent),
      ArrowDown: moveTo((box) => this.drawnBoxes().find((each) => each.parent === box)),
      Escape: () => this.narrowTo(this.root),
    });
  }

  // From left to right.
  drawnBoxes() {
    return [...this.boxOf.values()].sort((a, b) => a.left - b.left);
  }

  beside(box, direction) {
    const row = this.drawnBoxes().filter((each) => each.depth === box.depth);
    return row[row.indexOf(box) + direction];
  }

  // Paler than any role's colour, and the same for all of one file.
  static tint(name) {
    const hash = [...name.split(":")[0]].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 360, 7);
    return `hsl(${hash} 28% 76%)`;
  }

  show(alive) {
    const node = (name, parent) => ({ name, parent, depth: parent ? parent.depth + 1 : 0, size: 0, children: new Map(), roles: new Map(), buffers: [] });
    this.root = node("all", null);
    for (const buffer of alive) {
      const { path, role } = buffer.kind;
      let box = this.root;
      for (const name of [null, ...path, ...(role === "unknown" && path.length ? [] : [role])]) {
        if (name !== null) box = box.children.get(name) ?? box.children.set(name, node(name, box)).get(name);
        box.size += buffer.size;
        box.roles.set(role, (box.roles.get(role) ?? 0) + buffer.size);
        box.buffers.push(buffer);
      }
    }
    this.narrowTo(this.root);
  }

  // A numbered module is named with its list: blocks.1.
  static nameOf({ name, parent, depth }) {
    return /^\d+$/.test(name) && depth > 2 ? `${parent.name}.${name}` : name;
  }

  narrowTo(chosen) {
    const hadFocus = this.container.contains(document.activeElement);
    this.boxOf.clear();
    for (let box = chosen.parent; box; box = box.parent) this.place(box, 0, 1);
    let deepest = 0;
    for (const waiting = [[chosen, 0]]; waiting.length; ) {
      let [box, left] = waiting.pop();
      this.place(box, left, chosen.size ? box.size / chosen.size : 1);
      deepest = Math.max(deepest, box.depth);
      for (const child of [...box.children.values()].sort((a, b) => b.size - a.size)) {
        if (child.size >= Flame.NARROWEST * chosen.size) waiting.push([child, left]);
        left += child.size / chosen.size;
      }
    }
    this.container.style.height = `${(deepest + 1) * Flame.ROW_HEIGHT}px`;
    this.container.replaceChildren(...this.boxOf.keys());
    chosen.button.setAttribute("aria-current", "true");
    setTabStop(this.container, chosen.button);
    if (hadFocus) chosen.button.focus();
    this.onNarrow({ all: this.root.buffers, inBox: chosen.buffers, boxName: chosen.parent && Flame.nameOf(chosen) });
  }

  place(box, left, width) {
    const name = Flame.nameOf(box);
    const text = `${name} · ${formatSize(box.size)}`;
    const button = element("button", text, { title: text, onclick: () => this.narrowTo(box) });
    const [role] = [...box.roles].reduce((a, b) => (b[1] > a[1] ? b : a), ["unknown", -1]);
    Object.assign(button.style, {
      top: `${box.depth * Flame.ROW_HEIGHT}px`,
      left: `${100 * left}%`,
      width: `${100 * width}%`,
      background: role === "unknown" && box.depth ? Flame.tint(name) : roleColour(role),
    });
    this.boxOf.set(button, Object.assign(box, { button, left }));
  }
}
