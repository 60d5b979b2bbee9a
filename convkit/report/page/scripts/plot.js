// Draws one bar chart over a signature's ops, and lets the mouse and the keyboard point at its bars.
// A point is an op, its value, and optionally a `part` of that in another colour.

// 1, 2 or 5 times a power of ten, of which at most `count` span the range.
function roundStep(range, count) {
  const power = 10 ** Math.floor(Math.log10(Math.max(range / count, 1)));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step * count >= range);
}

function scaleUpTo(most) {
  const step = roundStep(most, 5);
  return { bottom: 0, top: Math.max(Math.ceil(most / step), 1) * step, step };
}

class Chart {
  static MARGIN = { left: 58, right: 14, top: 10, bottom: 32 };

  constructor(signature, spec) {
    Object.assign(this, { signature, spec, points: spec.points.sort((a, b) => a.op.number - b.op.number) });
    this.worst = highest(this.points, (point) => this.share(point.value));
    this.plot = svg("svg", {
      class: "chart", tabindex: 0, role: "slider", "aria-valuemin": 0, "aria-valuemax": this.points.length - 1,
      "aria-label": `${spec.title}. The arrow keys move, and Enter goes to the op.`,
    });
    this.cursor = svg("path", { class: "cursor" });
    this.readout = html("p", { class: "readout dim" });
    const worst = [swatch("orange"), html("b", {}, `${spec.worst}:`), this.described(this.worst, opLink)];
    const link = html("p", { class: "readout" }, worst);
    const parts = [html("h2", {}, spec.title), html("p", { class: "dim" }, spec.about), link, this.plot, this.readout];
    this.element = html("section", { id: spec.id, class: "wide" }, parts);
    this.plot.onpointermove = (event) => this.point(this.nearest(event));
    this.plot.onpointerleave = this.plot.onblur = () => this.point(this.current, false);
    this.plot.onfocus = () => this.point(this.current);
    this.plot.onclick = (event) => goToOp(this.nearest(event).op);
    this.plot.onkeydown = (event) => this.onKey(event);
    this.current = this.worst;
  }

  share(value) {
    const { bottom, top } = this.spec.scale;
    return (value - bottom) / (top - bottom);
  }

  x(number) {
    const { left, right } = Chart.MARGIN;
    return left + ((number - this.signature.first + 0.5) / this.signature.ops.length) * (this.width - left - right);
  }

  y(value) {
    return this.base - Math.max(this.share(value), 0) * (this.base - Chart.MARGIN.top);
  }

  draw() {
    this.width = this.plot.clientWidth;
    this.base = this.plot.clientHeight - Chart.MARGIN.bottom;
    const { limit } = this.spec, { left, right } = Chart.MARGIN, pitch = this.x(1) - this.x(0);
    const thickness = Math.max(pitch > 4 ? Math.min(pitch - 1, 24) : pitch, 1);
    const bar = ({ op, value }) => {
      const top = Math.min(this.y(value), this.base - 1);
      return `M${this.x(op.number) - thickness / 2} ${this.base}V${top}h${thickness}V${this.base}z`;
    };
    const parts = this.points.filter((point) => point.part).map(({ op, part }) => ({ op, value: part }));
    fill(
      this.plot,
      this.axes(),
      svg("path", { class: "bars", d: this.points.map(bar).join("") }),
      svg("path", { class: "parts", d: parts.map(bar).join("") }),
      limit ? svg("path", { class: "limit", d: `M${left} ${this.y(limit)}H${this.width - right}` }) : null,
      this.cursor,
      svg("circle", { class: "worst", cx: this.x(this.worst.op.number), cy: this.y(this.worst.value), r: 5 }),
    );
    this.point(this.current, document.activeElement === this.plot);
  }

  axes() {
    const { left, right, top } = Chart.MARGIN, end = this.width - right, parts = [];
    const { scale, format, formatTick = format } = this.spec, { first, ops: own } = this.signature;
    for (let value = scale.bottom; this.share(value) <= 1; value += scale.step) {
      parts.push(svg("path", { class: "grid", d: `M${left} ${this.y(value)}H${end}` }));
      parts.push(svg("text", { x: left - 6, y: this.y(value) + 4, "text-anchor": "end" }, formatTick(value)));
    }
    const step = roundStep(own.length, Math.max((end - left) / 60, 2));
    for (let number = Math.ceil(first / step) * step; number < first + own.length; number += step) {
      parts.push(svg("path", { class: "axis", d: `M${this.x(number)} ${this.base}v4` }));
      parts.push(svg("text", { x: this.x(number), y: this.base + 15, "text-anchor": "middle" }, `${number}`));
    }
    parts.push(svg("text", { x: (left + end) / 2, y: this.base + 29, "text-anchor": "middle" }, "op number"));
    return [parts, svg("path", { class: "axis", d: `M${left} ${top}V${this.base}H${end}` })];
  }

  described({ op, value }, named = (own) => `${own.op} #${own.number}`) {
    return [html("span", {}, `${this.spec.format(value)} at `, named(op)), shortNode(op.layer)];
  }

  // Where several bars share a pixel, it is the tallest that shows.
  nearest(event) {
    const x = event.clientX - this.plot.getBoundingClientRect().left;
    const distance = (point) => Math.max(Math.abs(this.x(point.op.number) - x), 1);
    return highest(this.points, (point) => this.share(point.value) / 1000 - distance(point));
  }

  point(point, isShown = true) {
    this.current = point;
    const { op, value } = point, text = `${this.spec.format(value)} at ${op.op} #${op.number}, ${plain(op.layer)}`;
    withAttributes(this.plot, { "aria-valuenow": this.points.indexOf(point), "aria-valuetext": text });
    this.cursor.setAttribute("d", isShown ? `M${this.x(op.number)} ${Chart.MARGIN.top}V${this.base}` : "");
    fill(this.readout, isShown ? this.described(point) : "Click a bar to see its op, or use the arrow keys and Enter.");
  }

  onKey(event) {
    const count = this.points.length, page = Math.ceil(count / 10);
    const step = { ArrowLeft: -1, ArrowRight: 1, PageUp: -page, PageDown: page, Home: -count, End: count }[event.key];
    if (hasModifier(event) || !(step || event.key === "Enter")) return;
    event.preventDefault();
    if (step) this.point(this.points[clamped(this.points.indexOf(this.current) + step, 0, count - 1)]);
    else goToOp(this.current.op);
  }
}
