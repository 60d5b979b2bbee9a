"""Small decoders with random weights, spelled as exporters spell them, and an app's loop over their converted files."""

import json

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from support.models import model, noise
from tokenizers import Tokenizer, decoders, models, processors

VOCABULARY, WIDTH, HEADS, SHARED, SIZE, LAYERS, LONGEST = 288, 64, 4, 2, 16, 2, 1024
START, END = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m['role'] + ': ' + m['content'] + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_CACHE = f"float[batch, {SHARED}, %s, {SIZE}]"
_MASK = """
    total = Shape <start = 1> (attention_mask)
    count = Squeeze(total)
    keys = Range(zero, count, one)
    queries = Unsqueeze(position_ids, axes_1_3)
    is_earlier = LessOrEqual(keys, queries)
    oldest = Sub(queries, window)
    is_recent = Greater(keys, oldest)
    is_causal = And(is_earlier, is_recent)
    given = Cast <to = 9> (attention_mask)
    is_given = Unsqueeze(given, axes_1_2)
    is_seen = And(is_causal, is_given)
    mask = Where(is_seen, none, lowest)
"""
_PADDING_MASK = """
    given = Cast <to = 9> (attention_mask)
    is_seen = Unsqueeze(given, axes_1_2)
    mask = Where(is_seen, none, lowest)
"""
_BIAS = "far = Cast <to = 1> (keys) bias = Mul(far, slope) "
_LENGTHS = """
    sums = ReduceSum <keepdims = 0> (attention_mask, axes_1)
    lasts = Sub(sums, one)
    seqlens = Cast <to = 6> (lasts)
    total = Shape <start = 1> (attention_mask)
    count = Squeeze(total)
    longest = Cast <to = 6> (count)
"""
_CONCAT = """
    {q}_split = Reshape({q}, heads)
    {q}_heads = Transpose <perm = [0, 2, 1, 3]> ({q}_split)
    {k}_split = Reshape({k}, shared)
    {k}_heads = Transpose <perm = [0, 2, 1, 3]> ({k}_split)
    {v}_split = Reshape({v}, shared)
    {v}_heads = Transpose <perm = [0, 2, 1, 3]> ({v}_split)
    present_{i}_key = Concat <axis = -2> (past_{i}_key, {k}_heads)
    present_{i}_value = Concat <axis = -2> (past_{i}_value, {v}_heads)
    {k}_5 = Unsqueeze(present_{i}_key, axes_2)
    {k}_repeated = Expand({k}_5, repeats)
    {k}_all = Reshape({k}_repeated, merged)
    {v}_5 = Unsqueeze(present_{i}_value, axes_2)
    {v}_repeated = Expand({v}_5, repeats)
    {v}_all = Reshape({v}_repeated, merged)
    {k}_turned = Transpose <perm = [0, 1, 3, 2]> ({k}_all)
    {k}_scaled = Mul({k}_turned, scale)
    scores{i} = MatMul({q}_heads, {k}_scaled)
    masked{i} = Add(scores{i}, mask)
    weights{i} = Softmax <axis = -1> (masked{i})
    mixed{i} = MatMul(weights{i}, {v}_all)
    turned{i} = Transpose <perm = [0, 2, 1, 3]> (mixed{i})
    attended{i} = Reshape(turned{i}, joined)
"""
_FUSED = f"""
    attended{{i}}, present_{{i}}_key, present_{{i}}_value = com.microsoft.GroupQueryAttention
        <num_heads = {HEADS}, kv_num_heads = {SHARED}, local_window_size = {{window}}>
        ({{q}}, {{k}}, {{v}}, past_{{i}}_key, past_{{i}}_value, seqlens, longest)
"""
_LAYER = """
    normal{i} = LayerNormalization(x{i}, gain)
    q{i} = MatMul(normal{i}, wq{i})
    k{i} = MatMul(normal{i}, wk{i})
    v{i} = MatMul(normal{i}, wv{i})
    {attention}
    out{i} = MatMul(attended{i}, wo{i})
    x{next} = Add(x{i}, out{i})
"""


def decoder(attention="concat", window=0, outlier=1):
    """`attention` is concat, fused (GroupQueryAttention), acausal (no causal mask) or biased (as ALiBi is)."""
    preamble = {"fused": _LENGTHS, "acausal": _PADDING_MASK}.get(attention, _MASK)
    if attention == "biased":
        preamble = preamble.replace(
            "mask = Where(is_seen, none,",
            _BIAS + "mask = Where(is_seen, bias,",
        )
    caches = [f"{i}_{kind}" for i in range(LAYERS) for kind in ("key", "value")]
    pasts, presents = (
        ", ".join(f"{_CACHE % n} {side}_{x}" for x in caches) for side, n in [("past", "past"), ("present", "all")]
    )
    form = _FUSED if attention == "fused" else _CONCAT
    layers = "".join(
        _LAYER.format(i=i, next=i + 1, attention=form.format(i=i, q=f"q{i}", k=f"k{i}", v=f"v{i}", window=window or -1))
        for i in range(LAYERS)
    )
    text = f"""(int64[batch, n] input_ids, int64[batch, all] attention_mask, int64[batch, n] position_ids, {pasts})
        => (float[batch, n, {VOCABULARY}] logits, {presents}) {{
        words = Gather(table, input_ids)
        places = Gather(by_position, position_ids)
        x0 = Add(words, places)
        {preamble} {layers}
        last = LayerNormalization(x{LAYERS}, last_gain)
        logits = MatMul(last, unembedding)
    }}"""
    table, gain = noise(VOCABULARY, WIDTH) / 4, np.ones(WIDTH, np.float32)
    gain[3] = outlier
    widths = {"q": WIDTH, "k": SHARED * SIZE, "v": SHARED * SIZE, "o": WIDTH}
    weights = {
        f"w{name}{i}": noise(WIDTH, n, seed=10 * i + j + 2) / 8 / (1 if name == "o" else gain[:, None])
        for i in range(LAYERS)
        for j, (name, n) in enumerate(widths.items())
    }
    floats = {"none": 0, "lowest": np.finfo(np.float32).min, "scale": SIZE**-0.5, "slope": 0.05}
    known = {
        **weights,
        **{name: np.float32(x) for name, x in floats.items()},
        "table": table,
        "unembedding": table.T.copy(),
        "by_position": noise(LONGEST, WIDTH, seed=1) / 4,
        "gain": gain,
        "last_gain": np.full(WIDTH, 0.5, np.float32),
        "zero": 0,
        "one": 1,
        "window": window or 10**6,
        "axes_1": [1],
        "axes_2": [2],
        "axes_1_2": [1, 2],
        "axes_1_3": [1, 3],
        "heads": [0, 0, HEADS, SIZE],
        "shared": [0, 0, SHARED, SIZE],
        "repeats": [1, 1, HEADS // SHARED, 1, 1],
        "merged": [0, HEADS, -1, SIZE],
        "joined": [0, 0, WIDTH],
    }
    return model(text, **{name: x for name, x in known.items() if name in text})


def encoder_and_decoder():
    """As optimum merges a speech model's two decoders: an If on `use_cache_branch`, with one head."""
    encoder = model(
        """(float[batch_size, 5, 8] input_features) => (float[batch_size, 5, 64] last_hidden_state)
        { last_hidden_state = MatMul(input_features, w) }""",
        w=(8, WIDTH),
    )
    step = """
        x{s} = Gather(table, input_ids)
        new_k{s} = MatMul(x{s}, wk)
        new_v{s} = MatMul(x{s}, wv)
        {caches}
        kt{s} = Transpose <perm = [0, 2, 1]> (k{s})
        scores{s} = MatMul(x{s}, kt{s})
        weights{s} = Softmax <axis = -1> (scores{s})
        own{s} = MatMul(weights{s}, v{s})
        ekt{s} = Transpose <perm = [0, 2, 1]> ({ek})
        cross{s} = MatMul(x{s}, ekt{s})
        shares{s} = Softmax <axis = -1> (cross{s})
        heard{s} = MatMul(shares{s}, {ev})
        sum{s} = Add(own{s}, heard{s})
        logits{s} = MatMul(sum{s}, wo)
    """
    first = """
        k0 = Identity(new_k0) v0 = Identity(new_v0)
        ek0 = MatMul(encoder_hidden_states, wk) ev0 = MatMul(encoder_hidden_states, wv)
    """
    later = """
        k1 = Concat <axis = 1> (past_decoder_key, new_k1) v1 = Concat <axis = 1> (past_decoder_value, new_v1)
        ek1 = Identity(empty) ev1 = Identity(empty)
    """
    arms = [
        f"arm{s} () => ({', '.join(f'float[?, ?, ?] {x}{s}' for x in ('logits', 'k', 'v', 'ek', 'ev'))}) "
        f"{{ {step.format(s=s, caches=caches, ek=ek, ev=ev)} }}"
        for s, caches, ek, ev in [(0, first, "ek0", "ev0"), (1, later, "past_encoder_key", "past_encoder_value")]
    ]
    caches = [(f"{side}_{kind}", side) for side in ("decoder", "encoder") for kind in ("key", "value")]
    pasts = ", ".join(f"float[batch_size, {side}_length, {WIDTH}] past_{x}" for x, side in caches)
    presents = ", ".join(f"float[batch_size, ?, {WIDTH}] present_{x}" for x, _ in caches)
    text = f"""(int64[batch_size, n] input_ids, float[batch_size, frames, {WIDTH}] encoder_hidden_states, {pasts},
        bool[1] use_cache_branch) => (float[batch_size, n, {VOCABULARY}] logits, {presents}) {{
        logits, {", ".join(f"present_{x}" for x, _ in caches)} =
            If <else_branch = {arms[0]}, then_branch = {arms[1]}> (use_cache_branch)
    }}"""
    weights = {
        name: noise(WIDTH, n, seed=n + len(name) + ord(name[1])) / (2 if name == "wo" else 16)
        for name, n in [("wk", WIDTH), ("wv", WIDTH), ("wo", VOCABULARY)]
    }
    return encoder, model(text, table=(VOCABULARY, WIDTH), empty=np.zeros((0, 1, WIDTH), np.float32), **weights)


def exported(folder, proto, template=TEMPLATE):
    """Saves the model with a tokenizer of single letters, and returns its path."""
    letters = {chr(i if 32 <= i < 127 else 0x400 + i): i for i in range(START)}
    unused = {f"<unused{i}>": i for i in range(END + 1, VOCABULARY)}
    tokenizer = Tokenizer(models.BPE(letters | {"<s>": START, "</s>": END} | unused, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config": {"bos_token_id": START, "eos_token_id": END, "max_position_embeddings": LONGEST},
        "tokenizer_config": {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def tokens(count):
    return np.random.default_rng(count).integers(0, START, count)


def source_logits(proto, tokens, chunk=None):
    """Of every token, by ONNX Runtime."""
    session, rows = onnxruntime.InferenceSession(proto.SerializeToString()), []
    names = [x.name for x in proto.graph.input if x.name.startswith("past")]
    past = [np.zeros((1, SHARED, 0, SIZE), np.float32)] * len(names)
    for start in range(0, len(tokens), chunk or len(tokens)):
        positions = np.arange(len(tokens))[start:][:chunk]
        mask = np.ones((1, positions[-1] + 1), np.int64)
        feeds = {"input_ids": tokens[None, positions], "attention_mask": mask, "position_ids": positions[None]}
        logits, *past = session.run(None, feeds | dict(zip(names, past, strict=True)))
        rows += list(logits[0])
    return np.array(rows)


def merged_logits(merged, hidden, tokens):
    """Of every token, by ONNX Runtime."""
    session, rows = onnxruntime.InferenceSession(merged.SerializeToString()), []
    past = {x.name: np.zeros((1, 0, WIDTH), np.float32) for x in merged.graph.input if x.name.startswith("past")}
    for i, token in enumerate(tokens):
        feeds = {"input_ids": [[token]], "encoder_hidden_states": hidden, "use_cache_branch": [i > 0]}
        logits, *present = session.run(None, feeds | past)
        past |= dict(zip(past, present[: 2 if i else 4], strict=False))
        rows.append(logits.ravel())
    return np.array(rows)


class App:
    """Runs a converted decoder in LiteRT."""

    def __init__(self, content):
        self.interpreter = Interpreter(model_content=content)
        self.runners = {
            key: self.interpreter.get_signature_runner(key) for key in self.interpreter.get_signature_list()
        }
        inputs = self.runners["decode"].get_input_details()
        self.state = {name: np.full(x["shape"], np.nan, "f") for name, x in inputs.items() if name.startswith("kv_")}

    def call(self, key, tokens, position):
        positions = np.arange(len(tokens), dtype=np.int32) + position
        outputs = self.runners[key](tokens=np.array([tokens], np.int32), input_pos=positions, **self.state)
        logits = outputs.pop("logits", None)
        self.state |= outputs
        return logits

    def decoded(self, tokens, start=0):
        return np.array([self.call("decode", [tokens[i]], i).ravel() for i in range(start, len(tokens))])


def divergence(got, want):
    ours, theirs = (x - np.log(np.exp(x).sum(1, keepdims=True)) for x in (got.astype(float), want.astype(float)))
    return (np.exp(theirs) * (theirs - ours)).sum(1).mean()
