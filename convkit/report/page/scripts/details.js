// All that is known of the picked op, with links to its producers and its readers.

const MOST_READERS_LISTED = 12;

function drawDetails(op) {
  const parts = op ? [factsOf(op), operandsOf(op), resultsOf(op), optionsOf(op), fusedOf(op), rulesOf(op)] : help();
  fill($("details"), op && html("h2", {}, op.op, dim(` #${op.number}`)), parts).scrollTop = 0;
}

function definitions(rows) {
  const present = rows.filter(([, value]) => value);
  return html("dl", {}, present.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

const bullets = (items) => html("ul", {}, items.map((item) => html("li", {}, item)));
const folded = (summary, content) => html("details", {}, html("summary", {}, summary), content);
const neighbour = (op) => [opLink(op), " ", dim(shortNode(op.layer))];

function help() {
  return [
    html("p", {}, "Pick an op to see what it reads, what reads it, and the rules that made it."),
    html("h3", {}, "Keys in the list"),
    definitions([["↑ ↓", "another row"], ["← →", "a producer or a reader"], ["/", "the filter"]]),
    html("h3", {}, "Filters"),
    definitions([
      [code("attn add"), "has both words"],
      [code("op:ADD"), "is this op"],
      [code("from:Gemm"), "came from this ONNX op"],
      [code("is:layer"), "has weights"],
      [code("cpu"), device && "is left to the CPU"],
    ]),
  ];
}

function factsOf(op) {
  const signature = signatures[op.signature], chain = op.tile && `${op.tile.chain + 1}`;
  const caller = op.subgraph && signature.ops.find((other) => Object.values(other.calls).includes(op.subgraph));
  const [cycles, dmaCycles, dmaBytes] = ["cycles", "dma_cycles", "dma_bytes"].map((figure) => useOf(op.layer, figure));
  return definitions([
    ["ONNX node", op.layer ? fullNode(op.layer) : "none: it converts an input or an output"],
    ["Runs on", placeOf(op) && placeText(op)],
    ["Inside", caller && neighbour(caller)],
    ["Precision", [op.precision, op.widened && ", widened to keep the quality that was asked for"]],
    ["Own SQNR", signature.sqnr.has(op.node) && decibels(signature.sqnr.get(op.node))],
    ["Tile", chain && [tileText(op.tile), linkToFilter(signature, term("chain", chain), `chain ${chain}`)]],
    ["Layer's cycles", cycles && [grouped(cycles), dmaCycles > 0 && dim(`, ${grouped(dmaCycles)} of them for DMA`)]],
    ["Layer's DMA", dmaBytes && bytes(dmaBytes)],
    ["Stays because", op.transpose_reason && prose(op.transpose_reason)],
  ]);
}

function placeText(op) {
  if (op.cpu_reason) return html("span", { class: "cpu" }, "the CPU: ", prose(op.cpu_reason));
  return `the ${device}, in partition ${op.partition + 1}`;
}

function tileText({ chain, number }) {
  const count = report.tiling.chains[chain].grid.reduce((a, b) => a * b);
  return number === null ? `joins the ${count} tiles of ` : `${number + 1} of ${count} in `;
}

function operandsOf(op) {
  const items = op.operand_details.map(({ name, op: producer, input, quantization }, i) => [
    [dim(name, ": "), op.operands[i], quantization && dim(", ", quantization)],
    producer !== null && bullets([["from ", neighbour(ops[producer])]]),
    input !== null && bullets([["from the input ", code(input)]]),
  ]);
  return [html("h3", { class: "producer" }, "Operands"), bullets(items)];
}

function resultsOf(op) {
  const items = op.result_details.map(({ tensor, outputs, quantization }, i) => {
    const isRead = (operand) => operand.op === op.number && operand.result === i;
    const readers = op.readers.map((number) => ops[number]).filter((reader) => reader.operand_details.some(isRead));
    const lines = [
      ...outputs.map((name) => ["to the output ", code(name)]),
      ...readers.map((reader) => ["to ", neighbour(reader)]),
    ];
    const rest = lines.splice(MOST_READERS_LISTED);
    return [
      [op.results[i], quantization && dim(", ", quantization), tensor && dim(", in ONNX ", code(tensor))],
      bullets(lines),
      rest.length > 0 && folded(counted(rest.length, "more reader"), bullets(rest)),
    ];
  });
  return [html("h3", { class: "reader" }, "Results"), bullets(items)];
}

function optionsOf(op) {
  const calls = Object.entries(op.calls).map(([name, subgraph]) => {
    const first = signatures[op.signature].subgraphs.get(subgraph)?.[0];
    return [name, [`subgraph ${subgraph}, `, first ? ["from ", opLink(first)] : "which has no ops"]];
  });
  const rows = [...Object.entries(op.options), ...calls];
  return rows.length > 0 && [html("h3", {}, "Options"), definitions(rows)];
}

function fusedOf(op) {
  return op.fused.length > 0 && [html("h3", {}, "Fused or rewritten with"), bullets(op.fused.map(fullNode))];
}

// What `convkit explain` says of each of its nodes.
function rulesOf(op) {
  const histories = op.nodes.map((node) => {
    const events = signatures[op.signature].events.get(node) ?? [];
    const rows = events.map(({ kind, text, rule }) => [kind, [prose(text), rule && [" ", dim(code(rule))]]]);
    return rows.length > 0 && folded(["What the rules did to ", fullNode(node)], definitions(rows));
  });
  const rules = [...new Set(op.rules)].map(code);
  return (rules.length > 0 || histories.some(Boolean)) && [html("h3", {}, "Rules"), bullets(rules), histories];
}
