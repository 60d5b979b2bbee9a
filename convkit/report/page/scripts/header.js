// What holds for the whole file: its source, its main figures, its notes and the links to its signatures.

const opsInFile = sum(Object.values(report.ops_in_file));

function drawHeader() {
  const models = [...new Set(signatures.map((signature) => signature.model ?? "ONNX model"))].join(", ");
  fill($("title"), models, dim(" → "), report.file?.split(/[\\/]/).at(-1) ?? "converted model");
  const shown = figures().filter(([, value]) => value);
  fill($("figures"), shown.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));
  const notes = [countNote(), ...report.notes.map(prose)].filter(Boolean);
  fill($("notes"), notes.map((note) => html("li", {}, note)));
  if (signatures.length > 1) fill($("signatures"), html("h2", {}, "Signatures"), signatures.map(signatureLink));
}

function figures() {
  const cameQuantized = signatures.some((signature) => signature.isQuantized);
  const stage = report.quantization ? " before quantization" : "";
  const sqnr = Object.values(report.sqnr).filter(isPresent);
  return [
    ["Target", report.target],
    ["Quantization", report.quantization ?? (cameQuantized ? "as in the source" : "none")],
    [report.file?.endsWith(".json") ? "Size without constants" : "Size", bytes(report.bytes)],
    ["Runtime", report.min_runtime_version && `TensorFlow Lite ${report.min_runtime_version} or later`],
    ["Ops", `${grouped(sum(Object.values(report.ops_before)))} in, ${grouped(opsInFile)} out`],
    ["Placement", report.placement && placementFigure(report.placement)],
    ["Cycles", usage?.cycles && `about ${grouped(usage.cycles)}`],
    ["Vela's estimate", report.vela && velaFigure(report.vela)],
    [sqnr.length > 1 ? "Lowest SQNR" : "SQNR", sqnr.length && decibels(highest(sqnr, (x) => -x))],
    ["KL divergence", report.kl_divergence !== null && `${significant(report.kl_divergence, 3)} nats`],
    ["Validated", report.validated_samples ? `on ${counted(report.validated_samples, "sample")}${stage}` : "no"],
  ];
}

function placementFigure({ npu_ops, cpu_ops, npu_partitions }) {
  const onDevice = `${grouped(npu_ops)} on the ${device} in ${counted(npu_partitions, "partition")}`;
  return [onDevice, cpu_ops > 0 && [", ", html("span", { class: "cpu" }, `${grouped(cpu_ops)} on the CPU`)]];
}

function velaFigure({ accelerator, cycles, sram, cpu_ops }) {
  const onCpu = cpu_ops ? `, without its ${counted(cpu_ops, "op")} on the CPU` : "";
  return `${grouped(cycles)} cycles and ${bytes(sram)} of SRAM on ${accelerator}${onCpu}`;
}

// The terminal counts the .tflite's ops, and a device may get others.
function countNote() {
  if (opsInFile === ops.length) return null;
  const kinds = new Set([...Object.keys(report.ops_after), ...Object.keys(report.ops_in_file)]);
  const differences = [...kinds].flatMap((kind) => {
    const more = (report.ops_after[kind] ?? 0) - (report.ops_in_file[kind] ?? 0);
    return more ? [`${Math.abs(more)} ${more > 0 ? "more" : "fewer"} ${kind}`] : [];
  });
  const listed = `this page lists the ${grouped(ops.length)} that the ${device ?? "runtime"} is given`;
  return `the terminal counts the ${grouped(opsInFile)} ops of the .tflite, and ${listed}: ${differences.join(", ")}`;
}

function signatureLink(signature) {
  return html("a", { href: hashOf({ signature }) }, signature.key, " ", dim(counted(signature.ops.length, "op")));
}

function markSignature(signature) {
  $("signatures").querySelectorAll("a").forEach((link, number) => {
    if (number === signature.number) link.setAttribute("aria-current", "page");
    else link.removeAttribute("aria-current");
  });
}
