// The list of ops. Only the rows in view exist, so the number of ops does not matter.

const SPARE_ROWS = 6, MOST_NODES_LISTED = 100;
const NARROWEST_FOR_ONE_LINE = 860; // px

const list = {
  view: null,
  shown: [], // the ops that pass the filter
  places: new Map(), // the row of each
  rowHeight: 0,

  show(view) {
    const isNew = view.signature !== this.view?.signature || view.filter !== this.view.filter;
    this.view = view;
    if (isNew) this.filter();
    this.measure();
    if (this.places.has(view.op)) this.scrollTo(view.op, isNew);
    else if (isNew) $("list").scrollTop = 0;
    this.draw();
  },

  filter() {
    const { signature, filter } = this.view, all = counted(signature.ops.length, "op");
    this.shown = matchingOps(signature, filter);
    this.places = new Map(this.shown.map((op, place) => [op, place]));
    fill($("count"), filter.trim() ? `${grouped(this.shown.length)} of ${all}` : all);
    drawNodesWithoutOps(signature, matchingNodesWithoutOps(signature, filter), !this.shown.length);
    const digits = `${signature.first + signature.ops.length}`.length;
    $("table").style.cssText = `--gutter: ${gutterWidth(signature)}px; --digits: ${digits + 0.5}ch`;
    $("table").dataset.remarks = remarksKind(signature);
  },

  // A row takes two lines in a narrow list, and in a list of reasons. The top row stays when that changes.
  measure() {
    const top = this.rowHeight && $("list").scrollTop / this.rowHeight, before = this.rowHeight;
    const isNarrow = $("table").clientWidth < NARROWEST_FOR_ONE_LINE;
    $("table").classList.toggle("two-lines", isNarrow || this.shown.every((op) => op.cpu_reason));
    this.rowHeight = parseFloat(getComputedStyle($("list")).getPropertyValue("--row"));
    $("rows").style.height = `${this.shown.length * this.rowHeight}px`;
    if (before !== this.rowHeight) $("list").scrollTop = top * this.rowHeight;
  },

  // A row next to the view comes just into it, and a farther one goes to the middle.
  scrollTo(op, isCentred) {
    const box = $("list"), height = this.rowHeight, top = this.places.get(op) * height;
    const nearest = clamped(box.scrollTop, top + height - box.clientHeight, top);
    const isFar = Math.abs(nearest - box.scrollTop) > 2 * height;
    box.scrollTop = isCentred || isFar ? top + (height - box.clientHeight) / 2 : nearest;
  },

  draw() {
    const box = $("list"), { shown, places, rowHeight, view } = this;
    const first = Math.max(0, Math.floor(box.scrollTop / rowHeight) - SPARE_ROWS);
    const end = Math.min(shown.length, first + Math.ceil(box.clientHeight / rowHeight) + 2 * SPARE_ROWS);
    const rows = shown.slice(first, end).map((op) => this.row(op));
    const none = html("p", {}, view.filter ? "No op matches the filter." : "There are no ops.");
    fill($("rows"), shown.length ? [rows, drawEdges(view, shown, places, first, end, rowHeight)] : none);
    box.setAttribute("aria-activedescendant", view.op && $(`op-${view.op.number}`) ? `op-${view.op.number}` : "");
  },

  row(op) {
    const picked = this.view.op, place = this.places.get(op);
    const classes = [
      "row",
      op.cpu_reason && "on-cpu",
      picked?.reads.includes(op.number) && "producer",
      picked && op.reads.includes(picked.number) && "reader",
      op.subgraph && ops[op.number - 1].subgraph !== op.subgraph && "starts-subgraph",
    ];
    const attributes = {
      id: `op-${op.number}`, class: classes.filter(Boolean).join(" "), style: `top: ${place * this.rowHeight}px`,
      role: "option", "aria-selected": `${op === picked}`,
      "aria-posinset": place + 1, "aria-setsize": this.shown.length,
    };
    const others = op.fused.length === 1 ? nodeParts(op.fused[0]).type : counted(op.fused.length, "node");
    const fused = op.fused.length > 0 && dim(`+ ${others}`), result = op.results.join(", ");
    const row = html(
      "div",
      attributes,
      html("span", { class: "number" }, `${op.number}`),
      html("span", { class: "kind", title: op.op }, op.op),
      shortNode(op.layer, fused),
      html("span", { class: "result", title: result }, result),
      html("span", { class: "remarks", title: op.cpu_reason && plain(op.cpu_reason) }, remarksOn(op)),
    );
    row.onclick = () => pickOp(op);
    return row;
  },

  // The op that a key leads to, or undefined.
  opFor(key) {
    const { shown, view: { op } } = this, page = Math.floor($("list").clientHeight / this.rowHeight) - 1;
    if (key === "ArrowLeft") return ops[op?.reads.at(-1)];
    if (key === "ArrowRight") return ops[op?.readers[0]];
    const step = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity }[key];
    if (step === undefined) return undefined;
    const isPlaced = this.places.has(op) || !Number.isFinite(step);
    const place = isPlaced ? (this.places.get(op) ?? 0) + step : Math.ceil($("list").scrollTop / this.rowHeight);
    return shown[clamped(place, 0, shown.length - 1)];
  },
};

// The last column gets the room that it needs.
function remarksKind({ ops: own, isQuantized }) {
  if (own.some((op) => op.cpu_reason || op.tile || op.widened)) return "long";
  return isQuantized || own.some((op) => op.subgraph) ? "short" : "none";
}

function remarksOn(op) {
  const tag = (text, kind = "") => html("span", { class: `tag ${kind}` }, text);
  return [
    op.cpu_reason && html("span", { class: "cpu" }, tag("CPU"), " ", prose(op.cpu_reason)),
    op.widened && tag("widened"),
    signatures[op.signature].isQuantized && dim(op.precision),
    op.tile && dim(op.tile.number === null ? "joins tiles" : `tile ${op.tile.number + 1}`),
    op.subgraph > 0 && dim(`subgraph ${op.subgraph}`),
  ];
}

function drawNodesWithoutOps(signature, nodes, isOpen) {
  const items = nodes.slice(0, MOST_NODES_LISTED).map((node) => {
    return html("li", {}, fullNode(node), dim(": ", prose(whyNoOp(signature.events.get(node)))));
  });
  const more = nodes.length > items.length && html("li", {}, `and ${grouped(nodes.length - items.length)} more`);
  const summary = html("summary", {}, `${counted(nodes.length, "matching ONNX node")} left no op`);
  Object.assign(fill($("without-ops"), summary, html("ul", {}, items, more)), { hidden: !nodes.length, open: isOpen });
}

function whyNoOp(events) {
  const last = events.findLast((event) => ["emitted", "layout", "rewritten"].includes(event.kind));
  if (!last) return "its result is a constant, a size or a tensor that exists already";
  if (last.kind === "emitted") return "its ops turned out not to be needed";
  return last.kind === "layout" ? last.text : `the rewrite ${last.text}`;
}
