// Shows a view, and turns clicks, keys and changes of the address into the next one.

let view = null;
let lastGesture = null; // a run of typing, or of steps through the list, is one entry in the history

function show(next) {
  const before = view;
  view = next;
  if (next.signature !== before?.signature) {
    for (const draw of [markSignature, drawCards, drawCharts, drawStrips]) draw(next.signature);
  }
  if (!before || next.op !== before.op) drawDetails(next.op);
  if ($("search").value !== next.filter) $("search").value = next.filter;
  markInStrips(next);
  list.show(next);
}

function navigate(next, gesture = null) {
  if (gesture && gesture === lastGesture) address.replace(next);
  else address.push(next);
  lastGesture = gesture;
  show(next);
}

function revealOps() {
  $("ops").scrollIntoView();
  $("list").focus({ preventScroll: true });
}

// The filter stays if the op passes it.
function pickOp(op, gesture) {
  navigate({ signature: signatures[op.signature], op, filter: list.places.has(op) ? view.filter : "" }, gesture);
}

function goToOp(op) {
  pickOp(op);
  revealOps();
}

function followAddress() {
  address.forget();
  lastGesture = null;
  show(viewOf(location.hash));
  if (view.op || view.filter) revealOps();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || hasModifier(event)) return;
  event.preventDefault();
  const asked = viewOf(link.hash);
  if (asked.op) return goToOp(asked.op);
  navigate(asked);
  if (asked.filter) revealOps();
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === $("search") || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  revealOps();
  $("search").focus();
  $("search").select();
});

$("list").addEventListener("keydown", (event) => {
  const op = !hasModifier(event) && list.opFor(event.key);
  if (!op) return;
  event.preventDefault();
  pickOp(op, ["ArrowLeft", "ArrowRight"].includes(event.key) ? null : "stepping");
});

$("search").addEventListener("keydown", (event) => {
  if (!["Enter", "ArrowDown"].includes(event.key) || event.isComposing || !list.shown.length) return;
  event.preventDefault();
  goToOp(list.places.has(view.op) ? view.op : list.shown[0]);
});

$("search").addEventListener("input", () => navigate({ ...view, filter: $("search").value }, "typing"));
$("list").addEventListener("scroll", () => list.draw());
$("to-ops").addEventListener("click", revealOps);
window.addEventListener("hashchange", followAddress);

drawHeader();
followAddress();

new ResizeObserver(() => list.show(view)).observe($("list"));
window.addEventListener("resize", () => charts.forEach((chart) => chart.draw()));
