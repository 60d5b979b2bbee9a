// The strips above the list: all of a signature's ops side by side, coloured by device, precision or chain of tiles.

const THINNEST_RUN = 1 / 400; // of a strip's width, so that a lone op stays visible

function drawStrips(signature) {
  const chainOf = (op) => (op.tile ? `${op.tile.chain + 1}` : null);
  const colourOfChain = (chain) => ["olive", "blue", "pink", "teal", "purple"][chain % 5];
  fill(
    $("strips"),
    device && strip(signature, "Runs on", "device", placeOf, colourOfPlace),
    signature.isQuantized && strip(signature, "Precision", "precision", (op) => op.precision, colourOfPrecision),
    report.tiling?.chains.length > 0 && strip(signature, "Tiles", "chain", chainOf, colourOfChain, "chain "),
  );
}

function strip(signature, title, field, valueOf, colourOf, prefix = "") {
  const count = signature.ops.length, groups = groupBy(signature.ops.filter(valueOf), valueOf);
  if (groups.size < 2 && sum([...groups.values()].map((own) => own.length)) === count) return null; // all alike
  // The rarest is painted last, and so lies on top. What is grey matters least.
  const layers = largestFirst(groups).sort(([a], [b]) => (colourOf(b) === "grey") - (colourOf(a) === "grey"));
  const paths = layers.map(([value, own]) => {
    const boxes = runsOf(own).map(([first, length]) => {
      const width = Math.max(length, count * THINNEST_RUN);
      return `M${first - signature.first} 0h${width}v1h${-width}z`;
    });
    return svg("path", { d: boxes.join(""), fill: `var(--${colourOf(value)})` });
  });
  const box = { viewBox: `0 0 ${count} 1`, preserveAspectRatio: "none", "aria-hidden": "true" };
  const tip = svg("title", {}), plot = svg("svg", box, tip, paths, svg("path", { class: "cursor" }));
  const opAt = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    return signature.ops[clamped(Math.floor(((event.clientX - left) / width) * count), 0, count - 1)];
  };
  plot.onpointermove = (event) => fill(tip, `${opAt(event).op} #${opAt(event).number}, ${plain(opAt(event).layer)}`);
  plot.onclick = (event) => goToOp(opAt(event));
  const legend = [...groups].map(([value, own]) => {
    const link = linkToFilter(signature, term(field, value), prefix + value);
    return html("span", {}, swatch(colourOf(value)), link, " ", dim(grouped(own.length)));
  });
  return [dim(title), plot, html("div", { class: "legend" }, legend)];
}

// The first number and the length of each run of neighbours.
function runsOf(own) {
  const runs = [];
  for (const { number } of own) {
    const last = runs.at(-1);
    if (last && last[0] + last[1] === number) last[1] += 1;
    else runs.push([number, 1]);
  }
  return runs;
}

function markInStrips({ signature, op }) {
  for (const cursor of $("strips").querySelectorAll(".cursor")) {
    cursor.setAttribute("d", op ? `M${op.number - signature.first + 0.5} 0v1` : "");
  }
}
