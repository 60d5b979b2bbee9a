# MediaTek's NPUs. The ops are those that LiteRT's MediaTek plugin or MNN's converter hand to MediaTek's compiler.
targets:
  neuropilot:
    about: MediaTek NPUs, through a .tflite for NeuroPilot's compiler.
    extends: accelerator
    writes: [tflite, commands]
    types: [f32, i32, bool, i8, u8, i16]
    max_rank: 4
    skips: [integer-deviation, true-infinities]  # the first would hide a norm
    quantize: {variants: {int4: neuropilot-int4}}
    quantization:
      CONV_2D: {bias: {i8: i32, i16: i32}}
      TRANSPOSE_CONV: {bias: {i8: i32, i16: i32}}
      FULLY_CONNECTED: {bias: {i8: i32, i16: i32}}
    needs:
      64-bit constants to fit in 32 bits: |
        all([-2 ** 31 <= bounds(x)[0] and bounds(x)[1] < 2 ** 31 for x in operands if dtype(x) == 'i64'])
    accepts:
      ADD, SUB, MUL, DIV, POW, FLOOR_DIV, MINIMUM, MAXIMUM, SQUARED_DIFFERENCE: {}
      ADD:  # the cache's mask is longer, and MNN's converter adds that one too
        needs:
          more than one score to mask, since one is reported to crash NeuroPilot: |
            not any([shape(z)[-2:] == [1, 1] and _mtk_is_scores(z) for z in [x, y]])
      EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL: {}
      ABS, NEG, ROUND, SQUARE, SQRT, RSQRT, EXP, LOG, SIN, COS: {}
      RELU, RELU6, LEAKY_RELU, PRELU, LOGISTIC, TANH, HARD_SWISH, SOFTMAX: {}
      GELU: {}  # the device computes the approximate form in either case
      CAST, QUANTIZE, DEQUANTIZE: {}
      MEAN, SUM, REDUCE_MAX: {needs: {constant axes: fixed(axes)}}
      RESHAPE, TRANSPOSE, CONCATENATION, SPLIT, SLICE, STRIDED_SLICE, PAD, PADV2, TILE, GATHER: {}
      MAX_POOL_2D, AVERAGE_POOL_2D, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR, BATCH_MATMUL: {}
      CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED:
        needs:
          constant weights: fixed(filter) and (bias is None or fixed(bias))
          weights that are quantized only if its input is: is_float(filter) == is_float(x)
      MTKEXT_RMS_NORMALIZATION: {}
      MTKEXT_FULLY_CONNECTED: {types: [i8, i16]}

  neuropilot-int4:
    about: The same with 4-bit weights in dense layers, and 16-bit activations unless int8 is asked for.
    extends: neuropilot
    quantize: {implied: int16x8}

ops:
  MTKEXT_RMS_NORMALIZATION:  # gamma and beta come together or not at all, and stay float
    custom: true
    operands: {x: T, axes: i32, gamma: f32, beta: f32}
    defaults: {gamma: None, beta: None}
    options: {epsilon: null}
    types: [f32]
    shape: shape(x)
    means: _mtk_scaled(x * RSQRT(mean_square(x, flat(axes)) + epsilon), gamma, beta)
  MTKEXT_FULLY_CONNECTED:  # x is [1, rows, in]
    custom: true
    traits: [weighted]
    operands: {x: T, filter: T, bias: T}
    options: {fused_activation_function: 0, keep_num_dims: true}
    types: [f32]
    requires: [rank(x) == 3, "shape(x)[0] == 1", fused_activation_function == 0, keep_num_dims]
    shape: "[*shape(x)[:2], shape(filter)[0]]"
    means: FULLY_CONNECTED(x, filter, bias)

quantization:
  MTKEXT_RMS_NORMALIZATION: {types: [i8, i16]}
  MTKEXT_FULLY_CONNECTED:
    types: [i8, i16]
    narrow: [filter]
    filter_bits: 4
    int4: [i8, i16]
    bias: {i8: i32, i16: i32}

macros:
  _mtk_scaled(x, gamma, beta): x if gamma is None else x * gamma + beta
  _mtk_per_feature(c, x): fixed(c) and count(c) == shape(x)[-1] and shape(c)[-1:] == shape(x)[-1:]
  _mtk_is_scores(x, depth=4):
    cases:
      - {when: "made_by(x, 'BATCH_MATMUL')", emit: true}
      - match:
          x: ["RESHAPE(source, _)", "QUANTIZE(source, **_)", "MUL(source, factor, **_)", "DIV(source, divisor, **_)"]
        when: depth > 0 and _mtk_is_scores(source, depth - 1)
        emit: true
      - emit: false

rewrites:
  - name: mtk-rms-norm  # a layer norm gets here too, with its mean already taken off
    targets: [neuropilot]
    match: x * RSQRT(MEAN(x * x or SQUARE(x), axes, keep_dims=True) + epsilon)
    let:
      places: sorted([axis % rank(x) for axis in flat(axes)])
    when: [is_number(epsilon), fixed(axes), rank(x) <= 4, "places == range(rank(x) - len(places), rank(x))"]
    emit: MTKEXT_RMS_NORMALIZATION(x, places, epsilon=scalar(epsilon))
    examples: [{x: "f32[2, 3, 8]", graph: "x * RSQRT(mean_square(x, [-1]) + 0.1)"}]
  - name: mtk-norm-scale
    targets: [neuropilot]
    match: MTKEXT_RMS_NORMALIZATION(x, axes, None, None, epsilon=epsilon) * gamma
    when: [count(axes) == 1, "_mtk_per_feature(gamma, x)"]
    emit: MTKEXT_RMS_NORMALIZATION(x, axes, RESHAPE(gamma, [-1]), zeros([count(gamma)]), epsilon=epsilon)
    examples: [{x: "f32[2, 8]", gamma: "const f32[8]", graph: "standardized(x, [1], 0.1) * gamma"}]
  - name: mtk-norm-shift
    targets: [neuropilot]
    match: MTKEXT_RMS_NORMALIZATION(x, axes, gamma, beta, epsilon=epsilon) + shift
    when: [gamma is not None, "_mtk_per_feature(shift, x)"]
    emit: MTKEXT_RMS_NORMALIZATION(x, axes, gamma, beta + RESHAPE(shift, [-1]), epsilon=epsilon)
    examples: [{x: "f32[2, 8]", c: "const f32[8]", graph: "standardized(x, [1], 0.1) * c + c"}]
  - name: mtk-four-bit-layer  # its options have no room for an activation, which stays an op of its own
    targets: [neuropilot-int4]
    stage: finish
    match:
      - FULLY_CONNECTED(x, w, b, keep_num_dims=keeps)
      - CONV_2D(x, w, b, padding=padding)
    when: [fixed(w), b is None or fixed(b), "count(w) == shape(w)[0] * shape(x)[-1]"]
    let:
      matrix: RESHAPE(w, [shape(w)[0], -1])
      rows: RESHAPE(operand(x, 'x') if made_by(x, 'RESHAPE') else x, [1, -1, shape(x)[-1]])
    emit: RESHAPE(MTKEXT_FULLY_CONNECTED(rows, matrix, given(b, zeros(shape(w)[:1]))), shape(result))
    examples:
      - {x: "f32[3, 4]", w: "const f32[5, 4]", graph: "FULLY_CONNECTED(x, w)"}
      - {x: "f32[1, 2, 3, 4]", w: "const f32[5, 1, 1, 4]", graph: "RELU(CONV_2D(x, w))"}

  - name: mtk-remainder
    targets: [neuropilot]
    stage: refused
    match: x % y
    when: dtype(x) == 'i32'
    emit: x - x // y * y
    examples: [{x: "i32[9] in -9..9", y: 4}]
  - name: mtk-narrow-indices  # one that does not fit in 32 bits is out of range in the source too
    targets: [neuropilot]
    stage: refused
    match: GATHER(x, (indices % length) or indices, **options)
    when: [dtype(indices) == 'i64', length is None or is_number(length)]
    let:
      narrow: CAST(indices, to='i32')
    emit: GATHER(x, narrow if length is None else narrow % scalar(length), **options)
    examples: [{x: "f32[5, 2]", i: "i64[4] in -5..4", graph: "onnx.Gather(x, i)"}]
  - name: mtk-cast-first  # so that only the cast is left to the CPU
    targets: [neuropilot]
    stage: refused
    match: CAST(RESHAPE(x, sizes), to=to)
    when: [dtype(x) == 'i64', rank(x) <= 4]  # more axes would only be merged again
    emit: RESHAPE(CAST(x, to=to), shape(result))
    examples: [{x: "i64[2, 3]", sizes: [6], to: f32}]
  - name: mtk-choice-of-constants  # as in a mask; an infinite one would give NaN
    targets: [neuropilot]
    stage: refused
    match: SELECT_V2(is_first, a, b)
    let:
      first: CAST(is_first, to='f32')
    when: [is_float(a), "fixed([a, b])", "all([abs(end) < inf for end in bounds(a) + bounds(b)])"]
    emit: (1 - first) * b if all_equal(a, 0) and count(a) == 1 else first * a + (1 - first) * b
    examples: [{x: "f32[2, 7]", graph: "SELECT_V2(x > 0, 0.5, -32700.0)"}]
  - name: mtk-least
    targets: [neuropilot]
    stage: refused
    match: REDUCE_MIN(x, axes, **options)
    when: is_float(x)
    emit: -REDUCE_MAX(-x, axes, **options)
    examples: [{x: "f32[2, 7]", axes: [1], options: {}}]
  - name: mtk-elu
    targets: [neuropilot]
    stage: refused
    match: ELU(x)
    emit: RELU(x) + (EXP(MINIMUM(x, 0)) - 1)
    examples: [{x: "f32[2, 7]"}]
