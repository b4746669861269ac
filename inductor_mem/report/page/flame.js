// What is alive at one moment, as a flame graph of modules or call stacks that ends in roles.

class Flame {
  static ROW_HEIGHT = 24;
  static NARROWEST = 0.002;

  constructor(container, onFocus) {
    Object.assign(this, { container, onFocus });
  }

  // Paler than any role's colour, and the same for all of one file.
  static tint(name) {
    const hash = [...name.split(":")[0]].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 360, 7);
    return `hsl(${hash} 28% 76%)`;
  }

  show(alive) {
    const node = (name, parent) => ({ name, parent, size: 0, children: new Map(), roles: new Map(), buffers: [] });
    const root = node("all", null);
    for (const buffer of alive) {
      const { path, role } = buffer.kind;
      let box = root;
      for (const name of [null, ...path, ...(role === "unknown" && path.length ? [] : [role])]) {
        if (name !== null) box = box.children.get(name) ?? box.children.set(name, node(name, box)).get(name);
        box.size += buffer.size;
        box.roles.set(role, (box.roles.get(role) ?? 0) + buffer.size);
        box.buffers.push(buffer);
      }
    }
    this.focus(root);
  }

  focus(chosen) {
    const boxes = [];
    let deepest = 0;
    const add = (box, depth, left, width) => {
      const name = /^\d+$/.test(box.name) && box.parent.parent?.parent ? `${box.parent.name}.${box.name}` : box.name;
      const text = `${name} · ${formatSize(box.size)}`;
      const button = element("button", text, { title: text, onclick: () => this.focus(box) });
      const [role] = [...box.roles].reduce((a, b) => (b[1] > a[1] ? b : a), ["unknown", -1]);
      const place = { top: `${depth * Flame.ROW_HEIGHT}px`, left: `${100 * left}%`, width: `${100 * width}%` };
      Object.assign(button.style, place, { background: role === "unknown" && depth ? Flame.tint(name) : roleColour(role) });
      boxes.push(button);
      deepest = Math.max(deepest, depth);
    };
    const ancestors = [];
    for (let box = chosen.parent; box; box = box.parent) ancestors.unshift(box);
    ancestors.forEach((box, depth) => add(box, depth, 0, 1));
    for (const waiting = [[chosen, ancestors.length, 0]]; waiting.length; ) {
      let [box, depth, left] = waiting.pop();
      add(box, depth, left, chosen.size ? box.size / chosen.size : 1);
      for (const child of [...box.children.values()].sort((a, b) => b.size - a.size)) {
        if (child.size >= Flame.NARROWEST * chosen.size) waiting.push([child, depth + 1, left]);
        left += child.size / chosen.size;
      }
    }
    this.container.style.height = `${(deepest + 1) * Flame.ROW_HEIGHT}px`;
    this.container.replaceChildren(...boxes);
    this.onFocus(chosen.buffers);
  }
}
