// The report's data, and what follows from it: each op's readers, and each signature's ops and nodes.

const report = JSON.parse($("report").textContent);
const ops = report.ops;
const device = report.device_name;
const usage = report.usage;

const sum = (values) => values.reduce((a, b) => a + b, 0);
const clamped = (x, least, most) => Math.max(least, Math.min(x, most));
const highest = (items, score) => items.reduce((best, item) => (score(item) > score(best) ? item : best), items[0]);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

const largestFirst = (groups) => [...groups].sort((a, b) => b[1].length - a[1].length);

ops.forEach((op, number) => Object.assign(op, { number, readers: [], nodes: [op.layer, ...op.fused].filter(Boolean) }));
for (const op of ops) for (const producer of op.reads) ops[producer].readers.push(op.number);

const signatures = report.signatures.map((signature, number) => {
  const own = ops.filter((op) => op.signature === number);
  const nodes = report.nodes.filter((node) => node.signatures.includes(number));
  return {
    ...signature,
    number,
    ops: own,
    first: own[0]?.number ?? 0,
    subgraphs: groupBy(own, (op) => op.subgraph),
    events: new Map(nodes.map((node) => [node.node, node.events])),
    sqnr: new Map(Object.entries(signature.layer_sqnr)),
    isQuantized: own.some((op) => /int|weights/.test(op.precision)),
  };
});

// A layer's commands may stand under several nodes: its padding under the Conv, and its sums under the fused Relu.
const layerOfNode = new Map(ops.map((op) => [op.node, op.layer]));
const usesByLayer = groupBy(Object.entries(usage?.nodes ?? {}), ([node]) => layerOfNode.get(node));
const useOf = (layer, figure) => sum((usesByLayer.get(layer) ?? []).map(([, use]) => use[figure]));
const hasLocalMemory = usage?.memories.some(({ name }) => !["arena", "constants"].includes(name));

// Only the ops of a main graph are placed, and only for a target with a device.
const placeOf = (op) => (!device || op.subgraph ? null : op.cpu_reason ? "CPU" : device);
const colourOfPlace = (place) => (place === null ? "grey" : place === "CPU" ? "orange" : "teal");

const PRECISION_COLOURS = {
  int8: "blue", uint8: "blue", int16: "purple", float32: "orange", float16: "pink",
  "int8 weights": "teal", "uint8 weights": "teal", "int4 weights": "olive", "float16 weights": "pink",
};
const colourOfPrecision = (precision) => PRECISION_COLOURS[precision] ?? "grey";

// Of a node's ops, the one that does its work: not a conversion or a copy beside it.
const mainOp = (own) =>
  own.find((op) => op.has_weights) ?? own.findLast((op) => op.precision !== "conversion") ?? own[0];
