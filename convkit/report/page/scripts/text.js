// Builds elements and formats figures. Names come from the model, so they only ever become text nodes.

const $ = (id) => document.getElementById(id);
const SVG = "http://www.w3.org/2000/svg";

const isPresent = (x) => x !== null && x !== undefined && x !== false;
const hasModifier = (event) => event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;

function fill(parent, ...children) {
  parent.replaceChildren();
  for (const child of children.flat(Infinity).filter(isPresent)) parent.append(child);
  return parent;
}

function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) if (isPresent(value)) element.setAttribute(name, value);
  return element;
}

const html = (tag, attributes, ...children) => fill(withAttributes(document.createElement(tag), attributes), children);
const svg = (tag, attributes, ...children) =>
  fill(withAttributes(document.createElementNS(SVG, tag), attributes), children);
const dim = (...children) => html("span", { class: "dim" }, children);
const swatch = (colour) => html("i", { class: "swatch", style: `background: var(--${colour})` });
const joined = (items, between) => items.flatMap((item, i) => (i ? [between, item] : [item]));

// A long name wraps after a slash where it can.
const code = (text) => html("code", {}, text.split(/(?<=\/)/).map((part, i) => [i > 0 && html("wbr", {}), part]));

// A message, with what it has in backticks set as code.
const prose = (text) => text.split(/`([^`]*)`/).map((part, i) => (i % 2 ? code(part) : part));
const plain = (text) => text.replace(/`([^`]*)`/g, "$1");

// A node is labelled "Conv `name`", followed by " in Loop `name`" for each node that it is nested in.
function nodeParts(node) {
  const found = /^([^`]*) `(.*?)`(?: in \S+ `.*`)?$/s.exec(node);
  return found ? { type: found[1], name: found[2] } : { type: "", name: node };
}

// On one line, cut at its start if need be. Many exporters end a name with its type, which is then not repeated.
function shortNode(node, ...after) {
  const { type, name } = nodeParts(node);
  const text = html("span", { class: "name" }, html("bdi", { dir: "ltr" }, name));
  const showsType = type !== "" && !name.replace(/_\d+$/, "").endsWith(`/${type}`);
  return html("span", { class: "node", title: plain(node) }, showsType && dim(type), text, after);
}

function fullNode(node) {
  const { type, name } = nodeParts(node);
  return type ? [`${type} `, code(name), prose(node.slice(type.length + name.length + 3))] : node;
}

const grouped = (n) => n.toLocaleString("en-US");
const counted = (n, noun) => `${grouped(n)} ${noun}${n === 1 ? "" : "s"}`;
const decibels = (x) => (x === null ? "exact" : `${x.toFixed(1)} dB`);
const significant = (x, digits) =>
  (x && Math.abs(x) < 1e-3 ? x.toExponential(digits - 1) : `${+x.toPrecision(digits)}`);

function bytes(n) {
  const [size, unit] = [[1e9, "GB"], [1e6, "MB"], [1e3, "kB"]].find(([size]) => n >= size) ?? [1, "B"];
  return `${+(n / size).toPrecision(3)}\u00a0${unit}`;
}
