// The edges at the left of the list. Each op has a dot, and an edge that skips rows runs in a lane beside the dots.
// Only the shortest edges get a lane, since dozens of lanes say nothing. The picked op's edges are always drawn.

const MOST_LANES = 5, LANE_WIDTH = 7;

// Gives an op a `lane`, counted from the dots, which it keeps until its last reader. Returns the number of lanes.
function assignLanes(signature) {
  const span = (op) => (op.readers.at(-1) ?? op.number) - op.number;
  const lanes = [];
  for (const op of signature.ops.filter((op) => span(op) > 1).sort((a, b) => span(a) - span(b))) {
    const start = op.number - signature.first, end = start + span(op);
    let lane = lanes.findIndex((isTaken) => !isTaken.subarray(start, end).includes(1));
    if (lane < 0 && lanes.length < MOST_LANES) lane = lanes.push(new Uint8Array(signature.ops.length)) - 1;
    if (lane < 0) continue;
    lanes[lane].fill(1, start, end);
    op.lane = lane;
  }
  return lanes.length;
}

// One more lane, the outermost, is for those edges of the picked op that have none.
const dotsAt = (signature) => 16 + ((signature.lanes ??= assignLanes(signature)) + 1) * LANE_WIDTH;
const gutterWidth = (signature) => dotsAt(signature) + 10;

// For the rows from `first` to before `end`. `places` has the row of each op that passes the filter.
function drawEdges({ signature, op: picked }, shown, places, first, end, rowHeight) {
  const x = dotsAt(signature), y = (place) => (clamped(place, first - 1, end) - first + 0.5) * rowHeight;
  const edge = (producer, reader) => {
    const from = places.get(producer), to = places.get(reader);
    if (from === undefined || to === undefined || to < first || from >= end) return "";
    if (to === from + 1) return `M${x} ${y(from)}V${y(to)}`;
    const lane = x - 4 - ((producer.lane ?? signature.lanes) + 1) * LANE_WIDTH;
    return `M${x} ${y(from)}H${lane + 5}q-5 0-5 5V${y(to) - 5}q0 5 5 5H${x}`;
  };
  const isDrawn = (op, reader) => op.lane !== undefined || reader === op.number + 1;
  const usual = (op) => op.readers.filter((reader) => isDrawn(op, reader)).map((reader) => edge(op, ops[reader]));
  const isWhole = shown.length === signature.ops.length;
  const path = (kind, parts) => svg("path", { class: kind, d: parts.join("") });
  const dot = (op, i) => svg("circle", { cx: x, cy: y(first + i), r: 4, fill: `var(--${colourOfPlace(placeOf(op))})` });
  const size = { width: x + 6, height: (end - first) * rowHeight, style: `top: ${first * rowHeight}px` };
  return svg(
    "svg",
    { id: "edges", "aria-hidden": "true", ...size },
    isWhole && path("other", shown.slice(0, end).flatMap(usual)),
    picked && path("producer", picked.reads.map((producer) => edge(ops[producer], picked))),
    picked && path("reader", picked.readers.map((reader) => edge(picked, ops[reader]))),
    shown.slice(first, end).map(dot),
  );
}
