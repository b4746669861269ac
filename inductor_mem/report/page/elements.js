// What all views use to build their elements. Users' text only ever goes into textContent and title.
"use strict";

const byId = (id) => document.getElementById(id);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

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

// Runs the action that `actions` has for a key. The browser keeps its own shortcuts, such as Alt+← and Ctrl+0.
function onKeys(target, actions) {
  target.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

// A group of buttons is one stop for the Tab key, and the arrow keys move within it.
function setTabStop(group, button) {
  for (const each of group.querySelectorAll("button")) each.tabIndex = each === button ? 0 : -1;
}

function moveFocus(group, button) {
  if (!button) return;
  setTabStop(group, button);
  button.focus();
}
