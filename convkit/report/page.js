// Names come from the model, so they reach the page only as textContent.
"use strict";
const $ = (id) => document.getElementById(id);
const report = JSON.parse($("report").textContent), ops = report.ops;
const events = new Map(report.nodes.map((node) => [node.node, node.events]));
const sqnr = new Map(Object.entries(report.layer_sqnr));
const ROW = 24, LANE = 12, WIDEST = 200;
let shown = ops.map((_, i) => i), picked = -1;

function add(parent, tag, text = "", attributes = {}) {
  const space = tag === "svg" ? $("strip").namespaceURI : parent.namespaceURI;
  const element = parent.appendChild(document.createElementNS(space, tag));
  element.textContent = text;
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

const bytes = (n) => (n >= 1e6 ? `${(n / 1e6).toFixed(1)} MB` : `${(n / 1e3).toFixed(1)} kB`);
const decibels = (x) => (x === null ? "exact" : `${x.toFixed(1)} dB`);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

// Each result keeps a lane until its last reader, as branches do in a commit graph.
const lastReader = ops.map((_, i) => i), lanes = [], busyUntil = [];
ops.forEach((op, i) => op.reads.forEach((source) => (lastReader[source] = i)));
ops.forEach((_, i) => {
  const free = busyUntil.findIndex((end) => end <= i);
  lanes[i] = free < 0 ? busyUntil.length : free;
  busyUntil[lanes[i]] = lastReader[i];
});
const laneWidth = Math.min(LANE, WIDEST / busyUntil.length), x = (i) => 10 + lanes[i] * laneWidth;

// Only the rows in view exist, so the number of ops does not matter.
function draw() {
  const rows = $("rows"), margin = 20 + busyUntil.length * laneWidth;
  const first = Math.max(0, Math.floor($("graph").scrollTop / ROW) - 5);
  const end = Math.min(shown.length, first + Math.ceil($("graph").clientHeight / ROW) + 10);
  const y = (place) => (place - first + 0.5) * ROW;
  rows.replaceChildren();
  rows.style.height = `${shown.length * ROW}px`;
  const svg = add(rows, "svg", "", { width: margin, height: (end - first) * ROW, style: `top: ${first * ROW}px` });
  let edges = "";
  for (let i = first; i < ops.length && shown.length === ops.length; i++) {
    for (const source of ops[i].reads.filter((source) => source < end)) {
      edges += `M${x(source)} ${y(Math.max(source, first - 1))}V${y(i) - ROW * 0.6}L${x(i)} ${y(i)}`;
    }
  }
  add(svg, "path", "", { d: edges });
  for (let place = first; place < end; place++) {
    const i = shown[place], op = ops[i], style = `top: ${place * ROW}px; padding-left: ${margin}px`;
    const row = add(rows, "div", "", { class: i === picked ? "row picked" : "row", style });
    add(svg, "circle", "", { cx: x(i), cy: y(place), r: 4, class: op.device });
    add(row, "b", op.op, { class: op.device });
    const rule = (op.rules.at(-1) ?? "").split(/[\\/]/).at(-1);
    for (const text of [op.results.join(", "), op.node, rule]) add(row, "span", text, { title: text });
    row.onclick = () => pick(i);
  }
}

function pick(i, scrolls = false) {
  const op = ops[i];
  if (!op) return;
  picked = i;
  history.replaceState(null, "", `#op=${i}`);
  if (!shown.includes(i)) filter("");
  if (scrolls) $("graph").scrollTop = shown.indexOf(i) * ROW - $("graph").clientHeight / 2;
  $("details").replaceChildren();
  add($("details"), "h2", `${op.op}, op ${i}`, { class: op.device });
  const table = add($("details"), "table");
  const facts = [
    ["node", op.node], ["subgraph", op.subgraph], ["operands", op.operands.join(", ")], ["results", op.results.join(", ")],
    ["runs on", `the ${op.device.toUpperCase()}${op.cpu_reason ? `: ${op.cpu_reason}` : ""}`],
    ["stays since", op.transpose_reason], ["SQNR", sqnr.has(op.node) && decibels(sqnr.get(op.node))],
    ...op.rules.map((rule) => ["rule", rule]),
    ...(events.get(op.node) ?? []).map((event) => [event.kind, `${event.text} ${event.rule}`]),
  ];
  for (const [heading, text] of facts.filter(([, text]) => text)) {
    const row = add(table, "tr");
    add(row, "th", heading);
    add(row, "td", text);
  }
  draw();
}

function filter(text) {
  const words = text.toLowerCase().split(" ");
  const has = (op, word) => [op.op, op.node, op.device, ...op.rules].some((part) => part.toLowerCase().includes(word));
  shown = ops.flatMap((op, i) => (words.every((word) => has(op, word)) ? [i] : []));
  $("search").value = text;
  $("shown").textContent = `${shown.length} of ${ops.length} ops`;
  $("graph").scrollTop = 0;
  draw();
}

// A bar for each value. Pointing at one describes it, and a click goes to its op.
function chart(id, series, describe, opAt) {
  const svg = $(id), count = series[0].values.length, top = largest(series.flatMap((x) => x.values)) || 1;
  svg.setAttribute("viewBox", `0 0 ${count} 100`);
  svg.setAttribute("preserveAspectRatio", "none");
  for (const { values, kind = "" } of series) {
    const least = values.filter(Boolean).length < count / 2 ? count / 600 : 0; // a rare one must stay visible
    const bar = (value, i) => `M${i} 100v${(-100 * value) / top}h${Math.max(1, least)}V100z`;
    add(svg, "path", "", { class: kind, d: values.map((value, i) => (value > 0 ? bar(value, i) : "")).join("") });
  }
  const tip = add(svg, "title");
  const at = (event) => Math.min(count - 1, Math.floor((event.offsetX / svg.clientWidth) * count));
  svg.onmousemove = (event) => (tip.textContent = describe(at(event)));
  svg.onclick = (event) => {
    pick(opAt(at(event)), true);
    $("graph").scrollIntoView({ block: "nearest" });
  };
}

const named = (i) => `${ops[i].op} of ${ops[i].node}`;
const placed = (kind) => ({ kind, values: ops.map((op) => +(op.device === kind)) });
chart("strip", [placed("npu"), placed("cpu")], named, (i) => i);

const layers = [...sqnr].filter(([, value]) => value !== null);
$("error-note").textContent = "It is measured only when a model is quantized. The signature has each output's error.";
if (layers.length) {
  const describe = (i) => `${decibels(layers[i][1])} in ${layers[i][0]}`, values = layers.map(([, value]) => value);
  const worst = values.reduce((best, value, i) => (value < values[best] ? i : best), 0);
  $("error-note").textContent = `Each node's own SQNR in running order, from 0 to ${decibels(largest(values))}. Lowest: ${describe(worst)}.`;
  chart("error", [{ values }], describe, (i) => ops.findLastIndex((op) => op.node === layers[i][0]));
}

const live = report.arena.live_bytes;
$("arena-note").textContent = "Some sizes are open. Pin them with --dim or --shape to see the memory in use.";
if (live?.length) {
  const planned = report.arena.bytes === null ? "" : ` The device's arena has ${bytes(report.arena.bytes)}.`;
  const describe = (i) => `${bytes(live[i])} at ${named(i)}`;
  $("arena-note").textContent = `Live tensors at each op. Peak: ${describe(live.indexOf(largest(live)))}.${planned}`;
  chart("arena", [{ values: live }], describe, (i) => i);
}

$("graph").onscroll = window.onresize = draw;
$("search").oninput = () => filter($("search").value);
$("graph").onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) {
    event.preventDefault();
    pick(shown[shown.indexOf(picked) + step], true);
  }
};
const asked = new URLSearchParams(location.hash.slice(1));
filter(asked.get("filter") ?? "");
if (asked.has("op")) pick(+asked.get("op"), true);
