# LiteRT's GPU accelerator. It reads 1 to 4 axes as B, BC, BWC and BHWC, and with fewer than four it takes some ops
# and then computes them wrongly. Those are asked for four here, and get leading axes of size 1.
targets:
  gpu:
    about: LiteRT's GPU accelerator.
    extends: portable
    quantize: {widens_to: f32}
    types: [f32, i8, u8]
    max_rank: 4
    skips: [integer-deviation]
    needs:
      tensors that are not scalars: all([rank(x) > 0 for x in operands + outputs if not fixed(x)])
      8-bit tensors to be quantized: |
        all([scales(x) for x in operands + outputs if dtype(x) in ['i8', 'u8'] and not fixed(x)])
      constants that float16 can hold: not any([overflows_half(x) for x in operands])
    edges:
      a pad must not be merged into an op that pads otherwise:  # the accelerator ignores the value, and a pool's rules
        when: |
          producer.op in ['PAD', 'PADV2'] and consumer.op in ['MAX_POOL_2D', 'AVERAGE_POOL_2D'] or
          producer.op == 'PADV2' and consumer.op in ['CONV_2D', 'DEPTHWISE_CONV_2D', 'ADD']
        insert: MAXIMUM(x, -65504)
      an input reaches an output only through an op:
        when: [producer.op == 'input', consumer.op == 'output', is_float(x), 0 < rank(x) <= 4, count(x) > 0]
        insert: MUL(x, 1)
    accepts:
      ABS, NEG, SIGN, SQUARE, SQRT, RSQRT, EXP, LOG, SIN, COS, FLOOR, CEIL, ROUND: {}
      RELU, RELU6, RELU_N1_TO_1, LEAKY_RELU, ELU, HARD_SWISH, GELU, LOGISTIC, TANH: {}
      LEAKY_RELU:
        needs: {a slope between 0 and 1: 0 <= alpha <= 1}
      QUANTIZE, DEQUANTIZE, MAX_POOL_2D, AVERAGE_POOL_2D, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR: {}
      DEPTH_TO_SPACE, SPACE_TO_DEPTH, TILE, SPLIT: {}
      RESHAPE, TRANSPOSE, SLICE, CONCATENATION: {types: [f32, i8, u8, i32, bool]}
      ADD, SUB, MUL, DIV, POW, MAXIMUM, MINIMUM, SQUARED_DIFFERENCE, FLOOR_DIV, FLOOR_MOD:
        needs: &broadcast
          operands whose axes line up: gpu_lines_up(x, y)
          two different operands: x is not y or op in ['ADD', 'MUL']
          numbers as operands: dtype(x) != 'bool'
      EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL: {types: [f32, bool], needs: *broadcast}
      LOGICAL_AND, LOGICAL_OR, LOGICAL_NOT:
        types: [bool]
        needs: {computed operands of one shape: "all([not fixed(x) and shape(x) == shape(result) for x in operands])"}
      SELECT_V2:
        types: [f32, bool]
        needs:
          floats to choose from: is_float(x)
          a computed condition: not fixed(condition)
          four axes: rank(condition) == 4
          choices that are numbers or of the result's shape: |
            all([shape(z) == shape(result) or (fixed(z) and rank(z) == 0) for z in [x, y]])
      CAST:
        types: [f32, i32, bool]
        needs: {a change of type: T != to}
      PRELU:
        needs: {a constant slope for each channel: "fixed(y) and rank(x) == 4 and shape(y) == shape(x)[3:]"}

      CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED:
        needs: {constant weights: gpu_stored(filter) and (bias is None or gpu_stored(bias))}
      TRANSPOSE_CONV:
        needs: {no fused activation: activation == 'NONE'}
      FULLY_CONNECTED:
        needs: {rows as its input: "rank(x) > 1 and shape(x)[-1] == shape(filter)[1]"}
      BATCH_MATMUL:
        needs:
          operands with the same leading axes: shape(x)[:-2] == shape(y)[:-2]
          a computed first operand: not fixed(x)
          three axes or four: rank(x) > 2
      SOFTMAX:
        needs: {a beta of 1: beta == 1, more than one axis: rank(x) > 1}
      SUM, MEAN, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD:
        needs: {constant axes: fixed(axes)}
      ARG_MAX:
        types: [f32, i32]
        needs: {floats: is_float(x), a constant axis: fixed(axis)}
      CUMSUM:
        needs:
          a plain sum: not exclusive and not reverse
          one of the last two of four axes: rank(x) == 4 and fixed(axis) and scalar(axis) in [2, 3]

      SLICE:
        needs: {constant bounds: "fixed([begin, size])"}
      STRIDED_SLICE:
        needs:
          positive steps between constant bounds within its input: |
            fixed([begin, end, strides]) and min(flat(strides)) > 0 and begin_mask == end_mask == 0 and
            all([0 <= first <= stop <= size for first, stop, size in zip(flat(begin), flat(end), shape(x))])
      PAD, PADV2, MIRROR_PAD:
        needs: {four axes: rank(x) == 4, constant amounts: "fixed(operands[1:])"}
      MIRROR_PAD:
        needs: {reflection: mode == 'REFLECT'}
      REVERSE_V2:
        needs: {a constant axis: fixed(axes)}
      GATHER:
        types: [f32, i8, u8, i32]
        needs:
          values to pick from: dtype(x) != 'i32'
          a list of 32-bit indices: dtype(indices) == 'i32' and rank(indices) == 1 and batch_dims == 0

macros:
  overflows_half(x): fixed(x) and is_float(x) and count(x) > 0 and max(-bounds(x)[0], bounds(x)[1]) > 65504
  gpu_stored(w): fixed(w) or (made_by(w, 'DEQUANTIZE') and fixed(operand(w, 'x')))
  gpu_lines_up(x, y):
    let:
      constant, other: "[x, y] if gpu_stored(x) else [y, x]"
    cases:
      - {when: not gpu_stored(constant), emit: rank(x) == rank(y)}
      - {when: "shape(other) != broadcast(shape(x), shape(y))", emit: false}
      - emit: rank(constant) == 0 or (rank(constant) == 1 and rank(other) > 1) or rank(x) == rank(y) == 4

  # A sum of scores and masks, with each huge negative constant in it cut to -30000. None if there is no such constant.
  halved_masks(x, depth=8):
    let:
      a, b: "[operand(x, 'x'), operand(x, 'y')]"
      inner(y): halved_masks(y, depth - 1)
      first, second: "[inner(a), inner(b)]"
    cases:
      - {when: fixed(x), emit: "MAXIMUM(x, -30000) if count(x) > 0 and bounds(x)[0] < -65504 else None"}
      - {when: depth == 0, emit: None}
      - when: made_by(x, 'RESHAPE')
        let: {y: "inner(operand(x, 'x'))"}
        emit: None if y is None else RESHAPE(y, shape(x))
      - {when: "not made_by(x, 'ADD', 'MUL', 'SELECT_V2')", emit: None}
      - {when: "made_by(x, 'MUL') and not (is_number(a) or is_number(b))", emit: None}
      - {when: first is None and second is None, emit: None}
      - {when: "made_by(x, 'SELECT_V2')", emit: "SELECT_V2(operand(x, 'condition'), given(first, a), given(second, b))"}
      - {when: "made_by(x, 'ADD')", emit: "given(first, a) + given(second, b)"}
      # A factor may be cut if it is the huge one. A huge term that is scaled afterwards might not mask any more.
      - {when: "(is_number(a) and first is not None) or (is_number(b) and second is not None)",
         emit: "given(first, a) * given(second, b)"}
      - emit: None

rewrites:
  # A huge mask swallows the scores, so that a row which is hidden whole comes out even. The floor keeps that.
  - name: gpu-masks
    targets: [gpu]
    match: SOFTMAX(x)
    let:
      masked: halved_masks(x)
    when: [uses(result) == 1, masked is not None]  # a second reader may be looking for the NaN of a row of -inf
    emit: SOFTMAX(MAXIMUM(masked, -15000))
    examples:
      - {x: "f32[1, 2, 3, 3]", mask: "const f32[3] = [0, -inf, 0]", graph: SOFTMAX(x + mask)}
      - {x: "f32[2, 3]", hidden: "f32[2, 3] = [0, 1, 0, 1, 1, 1]", graph: "SOFTMAX(x + hidden * -3e38)"}
      - {x: "f32[2, 3]", y: "f32[3]", graph: "SOFTMAX(SELECT_V2(y > 0, x, -1e9))"}
  - name: gpu-border-of-maximum  # no value that float16 holds lies below this border
    targets: [gpu]
    match: MAX_POOL_2D(PADV2(x, pads, lowest), **options)
    when: [overflows_half(lowest), scalar(lowest) < 0]
    emit: MAX_POOL_2D(PADV2(x, pads, -65504), **options)
    examples:
      - {x: "f32[1, 6, 6, 2]", graph: "MAX_POOL_2D(PADV2(x, [[0, 0], [1, 1], [1, 1], [0, 0]], -inf), window=[3, 3])"}

  - name: gpu-broadcast
    targets: [gpu]
    stage: refused
    match: broadcasts(x, y, **options)
    when: [rank(result) <= 4, "not gpu_lines_up(x, y) or rank(result) == 0", "not made_by(result, 'PRELU')"]
    let:  # only a constant may be the one that is broadcast
      lifted(z, other): with_four_axes(BROADCAST_TO(z, shape(result)) if gpu_stored(other) else z)
    emit: RESHAPE(broadcasts(lifted(x, y), lifted(y, x), **options), shape(result))
    examples: [{x: "f32[2, 3]", y: "const f32[2, 1]", graph: x - y}, {x: "f32[1]", y: [1.0, 2], graph: x * y}]
  - name: gpu-select
    targets: [gpu]
    stage: refused
    match: SELECT_V2(condition, x, y)
    let:
      lifted(z): RESHAPE(z, []) if is_number(z) else with_four_axes(BROADCAST_TO(z, shape(result)))
    when:
      - is_float(x) and not fixed(condition) and rank(result) <= 4
      - rank(condition) < 4 or any([shape(z) != shape(lifted(z)) for z in [x, y]])
    emit: RESHAPE(SELECT_V2(with_four_axes(condition), lifted(x), lifted(y)), shape(result))
    examples: [{condition: "bool[2, 1]", x: "f32[2, 3]", y: "const f32[3]"}]
  - name: gpu-any-slope
    targets: [gpu]
    stage: refused
    match: LEAKY_RELU(x, alpha=alpha)
    when: not 0 <= alpha <= 1
    emit: RELU(x) + MINIMUM(x, 0) * alpha
    examples: [{x: "f32[2, 7]", alpha: 1.5}]
  - name: gpu-pad
    targets: [gpu]
    stage: refused
    match: ["PAD(x, pads)", "PADV2(x, pads, value)", "MIRROR_PAD(x, pads, mode=mode)"]
    let:
      y, amounts: "[with_four_axes(x), [*[[0, 0]] * (4 - rank(x)), *values(pads)]]"
      padded: |
        MIRROR_PAD(y, amounts, mode=mode) if mode else PAD(y, amounts) if value is None else PADV2(y, amounts, value)
    when: [rank(x) < 4, fixed(pads)]
    emit: RESHAPE(padded, shape(result))
    examples: [{x: "f32[2, 3, 4]", pads: [[0, 0], [1, 2], [1, 1]]}]
  - name: gpu-slice
    targets: [gpu]
    stage: refused
    match: SLICE(x, begin, size)
    let:
      step(y, axis):
        let:
          cut: part(around_axis(y, axis), 2, flat(begin)[axis], shape(result)[axis])
        emit: RESHAPE(cut, replaced(shape(y), axis, shape(result)[axis]))
    when: [rank(x) > 4, fixed(begin)]
    emit: fold(step, x, [axis for axis in range(rank(x)) if shape(x)[axis] != shape(result)[axis]])
    examples: [{x: "f32[3, 3, 3, 3, 3]", begin: [1, 0, 1, 0, 1], size: [2, 2, 1, 2, 2]}]
  - name: gpu-plain-bounds
    targets: [gpu]
    stage: refused
    match: STRIDED_SLICE(x, begin, end, steps, begin_mask=mask, end_mask=_)
    let:
      starts: strided_starts(x, begin, mask)
      stops: "[first + (size - 1) * step + 1 for first, size, step in zip(starts, shape(result), flat(steps))]"
    when:
      - fixed([begin, end, steps, *shape(x)]) and min(flat(steps)) > 0 and count(result) > 0
      - "[starts, stops] != [flat(begin), flat(end)]"
    emit: STRIDED_SLICE(x, starts, stops, steps)
    examples: [{x: "f32[4, 6]", graph: "STRIDED_SLICE(x, [0, -5], [-1, 99], [2, 3])"}]
  - name: gpu-running-sum
    targets: [gpu]
    stage: refused
    match: CUMSUM(x, axis)
    when: fixed(axis)
    emit: RESHAPE(CUMSUM(around_axis(x, scalar(axis) % rank(x)), 2), shape(result))
    examples: [{x: "f32[2, 3]", axis: 0}]
  - name: gpu-gather
    targets: [gpu]
    stage: refused
    match: GATHER(x, indices, axis=axis)
    let:
      listed: RESHAPE(tensor(indices, 'i32'), [count(indices)])
    when:
      - dtype(indices) == 'i32' or fixed(indices)
      - rank(indices) != 1 or rank(x) > 4 or dtype(indices) != 'i32'
    emit: RESHAPE(GATHER(around_axis(x, axis), listed, axis=2), shape(result))
    examples: [{x: "f32[4, 3]", indices: "i32[2, 5] in 0..3", axis: 0}]
  - name: gpu-rows
    targets: [gpu]
    stage: refused
    match: ["SOFTMAX(x, beta=beta)", "FULLY_CONNECTED(x, w, b, **options)"]
    let:
      rows: RESHAPE(x, [1, -1, shape(given(w, x))[-1]])
    when: rank(x) == 1 or given(beta, 1) != 1
    emit: RESHAPE(SOFTMAX(rows * beta) if w is None else FULLY_CONNECTED(rows, w, b, **options), shape(result))
    examples: [{x: "f32[7]", beta: 2.0}, {x: "f32[7]", w: "const f32[3, 7]", graph: "FULLY_CONNECTED(x, w)"}]
  - name: gpu-computed-weights
    targets: [gpu]
    stage: refused
    match: FULLY_CONNECTED(x, w, b)
    let:
      product: BATCH_MATMUL(RESHAPE(x, [1, -1, shape(w)[1]]), unsqueezed(w, 0), adj_y=True)
    when: not fixed(w)
    emit: RESHAPE(product if b is None else product + b, shape(result))
    examples: [{x: "f32[2, 3, 4]", w: "f32[5, 4]", graph: "FULLY_CONNECTED(x, w)"}]
  - name: gpu-product
    targets: [gpu]
    stage: refused
    match: BATCH_MATMUL(x, y, adj_x=adj_x, adj_y=adj_y)
    let:
      batch: shape(result)[:-2]
      listed(m): RESHAPE(BROADCAST_TO(m, [*batch, *shape(m)[-2:]]), [1, prod(batch), *shape(m)[-2:]])
    cases:
      - when: fixed(x)
        emit: swapped_last(BATCH_MATMUL(y, x, adj_x=not adj_y, adj_y=not adj_x))
      - when: shape(x)[:-2] != shape(y)[:-2] or rank(x) not in [3, 4]
        emit: RESHAPE(BATCH_MATMUL(listed(x), listed(y), adj_x=adj_x, adj_y=adj_y), shape(result))
    examples:
      - {x: "f32[2, 2, 3, 4]", y: "f32[2, 1, 4, 5]", adj_x: false, adj_y: false}
      - {x: "const f32[2, 3, 4]", y: "f32[2, 4, 5]", adj_x: false, adj_y: false}
  - name: gpu-activation-apart
    targets: [gpu]
    stage: finish
    match: TRANSPOSE_CONV(target, w, x, b, activation=activation, **options)
    when: activation != 'NONE'
    let:  # as bounds, which are not fused again
      floored: MAXIMUM(TRANSPOSE_CONV(target, w, x, b, **options), -1 if activation == 'RELU_N1_TO_1' else 0)
    emit: floored if activation == 'RELU' else MINIMUM(floored, 6 if activation == 'RELU6' else 1)
    examples:
      - {x: "f32[1, 3, 3, 2]", w: "const f32[3, 2, 2, 2]", graph: "RELU(TRANSPOSE_CONV([1, 4, 4, 3], w, x))"}
  - name: gpu-log-softmax
    targets: [gpu]
    stage: refused
    match: LOG_SOFTMAX(x)
    emit: log_softmax_in_steps(x)
    examples: [{x: "f32[2, 7]"}]
  - name: gpu-unit-length
    targets: [gpu]
    stage: refused
    match: L2_NORMALIZATION(x)
    emit: x / MAXIMUM(SQRT(SUM(x * x, [rank(x) - 1], keep_dims=True)), 1e-6)
    examples: [{x: "f32[2, 7]"}]
