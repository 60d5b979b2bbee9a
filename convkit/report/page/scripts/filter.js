// Turns the text of the filter into a test of an op. Every term must hold: a word, a "phrase" or a field:value.

const FIELDS = new Map(Object.entries({
  op: (op) => [op.op],
  from: (op) => op.nodes.map((node) => nodeParts(node).type),
  node: (op) => op.nodes.map((node) => nodeParts(node).name),
  device: (op) => (placeOf(op) ? [placeOf(op), op.device] : []),
  reason: (op) => (op.cpu_reason ? [plain(op.cpu_reason)] : []),
  precision: (op) => [op.precision],
  chain: (op) => (op.tile ? [`${op.tile.chain + 1}`] : []),
  is: (op) => [op.widened && "widened", op.has_weights && "layer", op.transpose_reason && "transpose"].filter(Boolean),
}));

const term = (field, value) => `${field}:${/^[^\s"]+$/.test(value) ? value : `"${value.replace(/["\\]/g, "\\$&")}"`}`;

function termsOf(text) {
  const pattern = /(?:(\w+):)?"((?:\\.|[^"\\])*)"?|(?:(\w+):)?(\S+)/gs;
  return [...text.toLowerCase().matchAll(pattern)].map(([, quotedField, phrase, wordField, word]) => {
    const field = quotedField ?? wordField, value = word ?? phrase.replace(/\\(.)/gs, "$1");
    if (FIELDS.has(field)) return { field, value };
    // Names have colons too, like onnx::Conv_12. And "npu" is not meant to find "input".
    if (field) return { value: `${field}:${value}` };
    return device && ["cpu", "npu", device.toLowerCase()].includes(word) ? { field: "device", value } : { value };
  });
}

function searchedText(op) {
  const tensors = op.result_details.flatMap((result) => [result.tensor, ...result.outputs]);
  const inputs = op.operand_details.map((operand) => operand.input);
  const parts = [op.op, ...op.nodes.map(plain), ...op.nodes, ...op.results, ...tensors, ...inputs, op.precision];
  return [...parts, plain(op.cpu_reason ?? ""), op.widened ? "widened" : ""].join("\n").toLowerCase();
}

function holds({ field, value }, op) {
  if (field) return FIELDS.get(field)(op).some((own) => own.toLowerCase() === value);
  if (/\.ya?ml/.test(value) && op.rules.some((rule) => rule.toLowerCase().includes(value))) return true;
  return (op.searched ??= searchedText(op)).includes(value);
}

function matchingOps(signature, text) {
  const terms = termsOf(text);
  return signature.ops.filter((op) => terms.every((each) => holds(each, op)));
}

// The nodes that match, and that no op stands for.
function matchingNodesWithoutOps(signature, text) {
  const terms = termsOf(text);
  if (!terms.length) return [];
  signature.nodesInOps ??= new Set(signature.ops.flatMap((op) => op.nodes));
  const fits = ({ field, value }, node) => {
    if (!field) return plain(node).toLowerCase().includes(value);
    return ["from", "node"].includes(field) && holds({ field, value }, { nodes: [node] });
  };
  const gone = [...signature.events.keys()].filter((node) => !signature.nodesInOps.has(node));
  return gone.filter((node) => terms.every((each) => fits(each, node)));
}
