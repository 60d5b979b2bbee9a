// Says what each chart shows. In each, a taller bar is worse.

let charts = [];

function drawCharts(signature) {
  charts = [errorChart(signature), memoryChart(signature), cyclesChart(signature)].filter(Boolean);
  const isOpen = signature.live_bytes === null;
  const advice = prose("Some sizes are open. Pin them with `--dim` or `--shape` to see the memory in use.");
  const note = isOpen && card("memory", "Memory over time", true, html("p", { class: "dim" }, advice));
  fill($("charts"), charts.map((chart) => chart.element), note);
  charts.forEach((chart) => chart.draw());
}

function errorChart(signature) {
  const byNode = groupBy(signature.ops, (op) => op.node);
  const measured = [...signature.sqnr].filter(([node, figure]) => figure !== null && byNode.has(node));
  if (!measured.length) return null;
  const inEachTile = (own) => [...groupBy(own, (op) => op.tile?.number ?? 0).values()].map(mainOp);
  const points = measured.flatMap(([node, value]) => inEachTile(byNode.get(node)).map((op) => ({ op, value })));
  const values = points.map((point) => point.value);
  // The axis runs backwards. Layers far better than the worst add nothing, and must not flatten the others.
  const top = Math.floor(highest(values, (x) => -x) / 10) * 10;
  const bottom = Math.min(Math.floor(highest(values, (x) => x) / 10) * 10 + 10, top + 60);
  return new Chart(signature, {
    id: "error",
    title: "Error by layer",
    about: "The SQNR of each layer against its float op on the same operands. Taller bars have more error.",
    worst: "Most error",
    points,
    scale: { bottom, top, step: -10 },
    format: decibels,
    formatTick: (x) => `${x} dB`,
  });
}

function memoryChart(signature) {
  if (!signature.live_bytes?.length) return null;
  // Tensors that stay in a local memory never reach the arena, so its size says nothing about them.
  const arena = hasLocalMemory ? null : report.arena.bytes ?? report.tiling?.arena;
  const peak = highest(signature.live_bytes, (x) => x);
  const reuse = arena < peak ? ", in which some ops reuse their operand's memory" : "";
  const line = arena ? ` The dashed line is the arena, ${bytes(arena)}${reuse}.` : "";
  return new Chart(signature, {
    id: "memory",
    title: "Memory over time",
    about: `The tensors that are live at each op, without constants.${line}`,
    worst: "Peak",
    points: signature.live_bytes.map((value, i) => ({ op: signature.ops[i], value })),
    scale: scaleUpTo(Math.max(arena ?? 0, peak)),
    limit: arena,
    format: bytes,
  });
}

function cyclesChart(signature) {
  if (!usage?.cycles) return null;
  const layers = [...groupBy(signature.ops, (op) => op.layer)].filter(([layer]) => useOf(layer, "cycles"));
  const points = layers.map(([layer, own]) => {
    return { op: mainOp(own), value: useOf(layer, "cycles"), part: useOf(layer, "dma_cycles") };
  });
  const tiles = report.tiling?.chains.length > 0 && " A tiled layer has one bar for all its tiles.";
  const share = `${Math.round((100 * usage.dma_cycles) / usage.cycles)}%`;
  const dma = usage.dma_cycles > 0 && [" ", swatch("olive"), `DMA takes ${share} of all.`];
  const lacking = usage.without_cycles.length > 0 && ` The target has no estimate for ${usage.without_cycles.join(", ")}.`;
  return points.length > 0 && new Chart(signature, {
    id: "cycles",
    title: "Cycles by layer",
    about: ["The target's estimate for each layer's commands.", tiles, dma, lacking],
    worst: "Slowest",
    points,
    scale: scaleUpTo(highest(points, (point) => point.value).value),
    format: (x) => counted(x, "cycle"),
    formatTick: (x) => x.toLocaleString("en-US", { notation: "compact" }),
  });
}
