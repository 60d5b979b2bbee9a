// The tables that sum up a signature. Their entries link to the ops that they count.

function drawCards(signature) {
  fill($("cards"), portsCard(signature), qualityCard(), cpuCard(signature), memoriesCard(), tilesCard(signature));
  fill($("counts"), nodeCountsCard(signature), opCountsCard(signature), precisionCard(signature));
}

function card(id, title, isWide, ...content) {
  const body = html("div", { class: "scroll" }, content);
  return html("section", { id, class: isWide && "wide" }, html("h2", {}, title), body);
}

// A column is a heading and the class of its cells.
function table(columns, rows) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell, i) => html(tag, { class: columns[i][1] }, cell)));
  const headings = columns.map(([heading]) => heading);
  return html("table", {}, headings.some(Boolean) && line("th", headings), rows.map((cells) => line("td", cells)));
}

// What is both an input and an output, like a decoder's many caches, comes once and last.
function portsCard({ inputs, outputs }) {
  const isIn = (side) => (port) => side.some(({ name, type }) => name === port.name && type === port.type);
  const row = (side) => ({ name, type, quantization, max_error }) => {
    const error = isPresent(max_error) && dim(`, largest error ${significant(max_error, 2)}`);
    return [dim(side), code(name), [type, quantization && dim(", ", quantization), error]];
  };
  const rows = [
    ...inputs.filter((port) => !isIn(outputs)(port)).map(row("input")),
    ...outputs.filter((port) => !isIn(inputs)(port)).map(row("output")),
    ...outputs.filter(isIn(inputs)).map(row("both")),
  ];
  return card("ports", "Inputs and outputs", true, table([[""], ["", "long"], [""]], rows));
}

// These figures are the whole file's, as in the terminal.
function qualityCard() {
  const sqnr = Object.entries(report.sqnr).map(([name, figure]) => [name, `SQNR ${decibels(figure)}`]);
  const decisions = Object.entries(report.decisions).map(([name, { text }]) => [name, prose(text)]);
  const lines = [...sqnr, ...decisions].map(([name, text]) => html("p", {}, code(plain(name)), ": ", text));
  return lines.length > 0 && card("quality", "Against the source", false, lines);
}

function cpuCard(signature) {
  const reasons = largestFirst(groupBy(signature.ops.filter((op) => op.cpu_reason), (op) => op.cpu_reason));
  const rows = reasons.map(([reason, own]) => {
    const kinds = largestFirst(groupBy(own, (op) => op.op)).map(([kind, same]) => `${same.length} ${kind}`);
    const link = linkToFilter(signature, term("reason", plain(reason)), prose(reason));
    return [grouped(own.length), link, kinds.join(", ")];
  });
  const columns = [["Ops", "numeric"], [`Why the ${device} does not take them`], ["Which"]];
  return rows.length > 0 && card("on-cpu", "Ops on the CPU", true, table(columns, rows));
}

function precisionCard(signature) {
  if (!signature.isQuantized) return null;
  const rows = largestFirst(groupBy(signature.ops, (op) => op.precision)).map(([precision, own]) => [
    [swatch(colourOfPrecision(precision)), linkToFilter(signature, term("precision", precision), precision)],
    grouped(own.filter((op) => op.has_weights).length),
    grouped(own.length),
  ]);
  const widened = new Set(signature.ops.filter((op) => op.widened).map((op) => op.layer)).size;
  const link = linkToFilter(signature, term("is", "widened"), counted(widened, "widened node"));
  const counts = table([[""], ["With weights", "numeric"], ["All ops", "numeric"]], rows);
  return card("precision", "Precision", false, widened > 0 && html("p", {}, link, " got more bits."), counts);
}

function memoriesCard() {
  if (!usage) return null;
  const rows = usage.memories.map(({ name, used, capacity, traffic }) => {
    const share = capacity && dim(` of ${bytes(capacity)} (${Math.round((100 * used) / capacity)}%)`);
    return [code(name), [bytes(used), share], bytes(traffic)];
  });
  const dma = `DMA moves ${bytes(usage.dma_bytes)} in ${counted(usage.dma_commands, "command")}.`;
  const columns = [["", "unbroken"], ["Used", "unbroken"], ["Traffic in a run", "numeric"]];
  return card("memories", "Memories", true, table(columns, rows), usage.dma_commands > 0 && html("p", {}, dma));
}

function tilesCard(signature) {
  if (!report.tiling) return null;
  const { chains, memory, arena, untiled_arena, multiplications, untiled_multiplications } = report.tiling;
  if (!chains.length) return card("tiles", "Tiles", false, `None are needed: the ${memory} takes ${bytes(arena)}.`);
  const more = (100 * (multiplications - untiled_multiplications)) / Math.max(untiled_multiplications, 1);
  const effect = `They take the ${memory} from ${bytes(untiled_arena)} to ${bytes(arena)}, ` +
    `with ${Math.abs(more).toFixed(1)}% ${more < 0 ? "fewer" : "more"} multiplications.`;
  const rows = chains.map(({ nodes, grid }, i) => {
    const axes = grid.flatMap((count, axis) => (count > 1 ? [axis] : []));
    const along = ` along ${axes.length > 1 ? "axes" : "axis"} ${axes.join(" and ")}`;
    return [
      linkToFilter(signature, term("chain", `${i + 1}`), `chain ${i + 1}`),
      joined([...new Set([nodes[0], nodes.at(-1)])].filter(Boolean).map(fullNode), " to "),
      [axes.map((axis) => grid[axis]).join(" × "), dim(along)],
    ];
  });
  const columns = [["", "unbroken"], ["Nodes", "long"], ["Tiles", "unbroken"]];
  return card("tiles", "Tiles", true, html("p", {}, effect), table(columns, rows));
}

function countsCard(id, title, signature, field, counts, remark = null) {
  const most = counts[0]?.[1];
  const rows = counts.map(([kind, count]) => [
    linkToFilter(signature, term(field, kind.split(".").at(-1)), kind),
    grouped(count),
    html("i", { style: `width: ${(100 * count) / most}%` }),
  ]);
  const heading = [title, " ", dim(grouped(sum(counts.map(([, count]) => count))))];
  return card(id, heading, false, remark, table([[""], ["", "numeric"], ["", "bar"]], rows));
}

function nodeCountsCard(signature) {
  return countsCard("node-counts", "ONNX nodes", signature, "from", Object.entries(signature.ops_before));
}

function opCountsCard(signature) {
  const counts = largestFirst(groupBy(signature.ops, (op) => op.op)).map(([kind, own]) => [kind, own.length]);
  const transposes = signature.ops.filter((op) => op.transpose_reason).length;
  const link = linkToFilter(signature, term("is", "transpose"), counted(transposes, "transpose"));
  const remark = html("p", {}, transposes ? [link, " left, each with its reason."] : "No transposes are left.");
  return countsCard("op-counts", "Converted ops", signature, "op", counts, remark);
}
