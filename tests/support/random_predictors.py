"""Random small models as people train them, with offsets, mixed units, subgraphs and labels, and the truth about
the figures that a conversion prints for them. This shares nothing with convkit's own measurement."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from convkit import convert
from convkit.errors import ConvkitError
from support.models import model
from support.verdicts import source_of

MODES = ["float16", "dynamic", "int4", "int8", "int16x8"]
ACTIVATIONS = ["Relu", "Tanh", "Sigmoid", "LeakyRelu", "Softplus", "Elu", "HardSwish"]
MOST_TOO_HIGH = 3  # dB
FRESH_SAMPLES, MORE_SAMPLES = 256, 4096


class Predictor:
    def __init__(self, seed):
        self.random, self.constants, self.count = np.random.default_rng(seed), {}, 0
        self.features, self.width = self.pick(4, 8, 20, 48), self.pick(32, 48, 64)
        self.rows = self.pick((1,), (1,), (4,), (1, 6))
        self.means, self.spreads = self.units(self.features)
        self.tail = self.pick("normal", "normal", "uniform", "laplace")
        front, x = self.front()
        body, h = self.pick(self.layer, self.residual, self.branch, self.loop)(x)
        if seed % 7 == 6:  # by the seed, and not by a draw, so that the other models stay as they are
            gate, h = self.pick(self.gated_branch, self.gated_selection)(h)
            body = f"{body} {gate}"
        self.head = self.pick(self.regression, self.regression, self.classes, self.labels, self.bounded)
        head, kind = self.head(h)
        text = f"(float{[*self.rows, self.features]} x) => ({kind}[] y) {{ {front} {body} {head} }}"
        self.model = model(text.replace("[] y", f"[{', '.join('?' * (len(self.rows) + 1))}] y"), **self.constants)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def constant(self, value, dtype=np.float32):
        self.constants[name := self.name()] = np.asarray(value, dtype)
        return name

    def units(self, count):
        spreads = 10 ** self.pick(np.zeros(count), np.full(count, 2.0), self.random.uniform(-3, 4, count))
        return spreads * self.pick(0, 3, 100) * self.random.standard_normal(count), spreads

    def samples(self, count):
        shape = (count, *self.rows, self.features)
        noise = {"normal": self.random.standard_normal(shape), "uniform": self.random.uniform(-1.7, 1.7, shape)}
        noise = noise.get(self.tail, self.random.laplace(0, 0.7, shape))
        return [{"x": x} for x in (noise * self.spreads + self.means).astype(np.float32)]

    def dense(self, x, inputs, outputs, scale=1.0, offset=0.0, taken=1.0, centre=0.0):
        filter = self.random.standard_normal((inputs, outputs)) / np.sqrt(inputs) * scale / np.reshape(taken, (-1, 1))
        bias = 0.2 * self.random.standard_normal(outputs) * scale + offset - np.broadcast_to(centre, inputs) @ filter
        product, y = self.name(), self.name()
        return f"{product} = MatMul({x}, {self.constant(filter)}) {y} = Add({product}, {self.constant(bias)})", y

    def front(self):
        """A feature scaler, as ops of its own or folded into the first layer."""
        if self.pick(True, True, False):
            scaler = f"p = Sub(x, {self.constant(self.means)}) q = Div(p, {self.constant(self.spreads)})"
            text, y = self.dense("q", self.features, self.width)
            return f"{scaler} {text} h = Relu({y})", "h"
        text, y = self.dense("x", self.features, self.width, taken=self.spreads, centre=self.means)
        return f"{text} h = Relu({y})", "h"

    def layer(self, x):
        (text, product), y = self.dense(x, self.width, self.width, 1.4), self.name()
        return f"{text} {y} = {self.pick(*ACTIVATIONS)}({product})", y

    def residual(self, x):
        (text, change), y = self.layer(x), self.name()
        return f"{text} {y} = Add({x}, {change})", y

    def branch(self, x):
        """Each of the two is taken by some of the samples."""
        (first, a), (second, b), y = self.layer(x), self.residual(x), self.name()
        corner = np.zeros(len(self.rows) + 1)
        start, stop = self.constant(corner, np.int64), self.constant(corner + 1, np.int64)
        limit = self.constant(self.means[0] + self.spreads[0] * self.pick(0, 0.8))
        branches = f"then_branch = g1 () => ({a}) {{ {first} }}, else_branch = g2 () => ({b}) {{ {second} }}"
        return f"corner = Slice(x, {start}, {stop}) c = Greater(corner, {limit}) {y} = If <{branches}> (c)", y

    def gated_branch(self, x):
        """The condition comes from a layer, so quantization flips it for some inputs."""
        (first, a), (second, b), (gate, scores) = self.layer(x), self.residual(x), self.dense(x, self.width, 1)
        branches = f"then_branch = g3 () => ({a}) {{ {first} }}, else_branch = g4 () => ({b}) {{ {second} }}"
        condition = f"score = ReduceMean({scores}) open = Greater(score, {self.constant(0)})"
        return f"{gate} {condition} gated = If <{branches}> (open)", "gated"

    def gated_selection(self, x):
        (other, a), (gate, scores) = self.layer(x), self.dense(x, self.width, 1)
        return f"{other} {gate} open = Greater({scores}, {self.constant(0)}) gated = Where(open, {a}, {x})", "gated"

    def loop(self, x):
        (text, state), y, shape = self.pick(self.layer, self.residual)("state"), self.name(), [*self.rows, self.width]
        body = (
            f"(int64 i, bool go, float{shape} state) => (bool on, float{shape} {state}) {{ on = Identity(go) {text} }}"
        )
        return f"{y} = Loop({self.constant(self.pick(2, 5), np.int64)}, , {x}) <body = step {body}>", y

    def regression(self, x):
        """Its units are restored by ops of their own, or by the last layer."""
        means, spreads = self.units(count := self.pick(1, 3, 8))
        if self.pick(True, False):
            text, y = self.dense(x, self.width, count, spreads, means)
            return f"{text} y = Identity({y})", "float"
        text, y = self.dense(x, self.width, count)
        return f"{text} s = Mul({y}, {self.constant(spreads)}) y = Add(s, {self.constant(means)})", "float"

    def bounded(self, x):
        means, spreads = self.units(count := self.pick(2, 6))
        text, y = self.dense(x, self.width, count)
        return f"{text} b = Tanh({y}) s = Mul(b, {self.constant(spreads)}) y = Add(s, {self.constant(means)})", "float"

    def classes(self, x):
        text, y = self.dense(x, self.width, self.pick(2, 10, 40), 3)
        return f"{text} y = Softmax({y})", "float"

    def labels(self, x):
        text, y = self.dense(x, self.width, count := self.pick(2, 5, 12), 3)
        dtype, kind = self.pick((np.int64, "int64"), (np.float32, "float"))
        table = self.constant(self.random.permutation(1000)[:count], dtype)
        return f"{text} best = ArgMax <axis = -1> ({y}) y = Gather({table}, best)", kind


def truth(predictor, conversion, count=FRESH_SAMPLES):
    """What fresh samples keep in LiteRT: the share of the labels, or the SQNR of the worst column about its mean."""
    source, fresh = source_of(predictor.model), predictor.samples(count)
    runner = Interpreter(model_content=conversion.content).get_signature_runner()
    got, want = (
        np.concatenate([x.reshape(-1, x.shape[-1]) for x in results], dtype=np.float64)
        for results in (
            [runner(**x)["y"] for x in fresh],
            [source.run(None, x)[0] for x in fresh],
        )
    )
    if predictor.head == predictor.labels:
        return np.mean(got == want)
    # A saturated column is constant for all but a few inputs, and has no SQNR.
    varies = np.ptp(np.percentile(want, [2, 98], 0), 0) > 1e-5 * np.abs(want).max(0)
    if not varies.any():
        return None
    signal, noise = want.var(0), np.square(got - want).mean(0) + 1e-300
    ratio = signal.sum() / noise.sum() if predictor.head == predictor.classes else (signal / noise)[varies].min()
    return 10 * np.log10(ratio + 1e-300)


def figure_verdict(seed, mode, rules):
    """A verdict, its reason, and the printed figure beside the true one."""
    predictor = Predictor(seed)
    try:
        conversion = convert(predictor.model, rules=rules, quantize=mode, data=predictor.samples(64))
    except ConvkitError as error:
        return "refused", str(error), None
    if (kept := truth(predictor, conversion)) is None:
        return "no answer", "the source gives one result for every input", None
    if predictor.head == predictor.labels:
        share = conversion.decisions["y"].share
        is_fair = share < kept + 4 * np.sqrt(kept * (1 - kept) / 64) + 0.02
        return "right" if is_fair else "too high", f"it prints {share:.0%} and keeps {kept:.0%}", None
    printed = min(conversion.sqnr.values())
    if printed > kept + MOST_TOO_HIGH:  # one outlier can make most of the error of a few hundred samples
        kept = truth(predictor, conversion, MORE_SAMPLES) or kept
    is_fair = printed <= kept + MOST_TOO_HIGH
    return "right" if is_fair else "too high", f"it prints {printed:.1f} dB and keeps {kept:.1f}", (printed, kept)
