# Forms for models that will run on integers.
rewrites:
  - name: quantize-pair
    match: DECODE(ENCODE(x, scale=scale, zero_point=zero_point, to=to), scale=scale, zero_point=zero_point)
    shared: true
    emit: ON_GRID(x, scale=scale, zero_point=zero_point, to=to)
    examples: [{x: "f32[2, 7]", scale: 0.02, zero_point: 3, to: i8}]
  - name: decode-before-moving  # brings the two halves of a pair together
    match: ["DECODE(moves_data(x, layout), **grid)", "DECODE(PADV2(x, layout, value), **grid)"]
    shared: true
    let:
      real: DECODE(x, **grid)
    when: not fixed(x) and not made_by(operand(result, 'x'), 'PAD', 'FILL', 'SPLIT', 'CONCATENATION')
    emit: moves_data(real, layout) if value is None else PADV2(real, layout, DECODE(value, **grid))
    examples: [{x: "u8[2, 3]", graph: "DECODE(RESHAPE(x, [3, 2]), scale=0.5, zero_point=3)"}]

  # Codes cannot be NaN, and a comparison would need floats.
  - name: integer-empty-rows
    match: SELECT_V2(SOFTMAX(scores + mask) != SOFTMAX(scores + mask), 0, SOFTMAX(scores + mask))
    let:
      is_kept, kept, hidden: "[operand(mask, name) for name in ['condition', 'x', 'y']]"
      is_open: REDUCE_ANY(is_kept, [rank(is_kept) - 1], keep_dims=True)
    when: [integers, "made_by(mask, 'SELECT_V2')", "is_number(kept) and all_equal(hidden, -inf)", rank(is_kept) > 0]
    emit: SOFTMAX(scores + SELECT_V2(is_kept | LOGICAL_NOT(is_open), kept, hidden)) * CAST(is_open, to='f32')
    examples:
      - x: f32[3, 2, 2]
        c: bool[2, 2] = [0, 0, 1, 0]
        graph: SELECT_V2(onnx.IsNaN(SOFTMAX(x + SELECT_V2(c, 0.0, -inf))), 0, SOFTMAX(x + SELECT_V2(c, 0.0, -inf)))
        integers: i8
  - name: integer-never-nan
    match: SELECT_V2(x != x, other, y)
    when: [integers, is_float(x)]
    emit: BROADCAST_TO(y, shape(result))
    examples: [{x: "f32[2, 7]", other: 0.0, y: "f32[2, 7]", integers: i8}]

  - &many_classes
    name: integer-many-classes  # the 16-bit kernel counts every class as at least exp(-10) of the best, which adds up
    stage: finish
    match: SOFTMAX(x)
    let:
      powers: EXP(MAXIMUM(x - REDUCE_MAX(x, [-1], keep_dims=True), -20))
      root: RSQRT(SUM(powers, [-1], keep_dims=True))
    when: [integers, rank(x) < 4, "surely(shape(x)[-1] >= 2048)"]
    emit: powers * (root * root)
    examples: [{x: "f32[2, 2048]", integers: i8}]

  # One scale serves a table of embeddings badly, and 16 bits would double the file. So each row gets its own factor.
  - name: integer-rows-of-table
    stage: finish
    match: GATHER(table, indices, axis=0, batch_dims=0)
    let:
      peaks: REDUCE_MAX(ABS(table), [1], keep_dims=True)
    when:
      - integers == 'i8' and is_float(table) and fixed(table) and rank(table) == 2 and not fixed(indices)
      - count(table) >= 2 ** 16 and shape(table)[1] >= 16 and magnitude_limit(table) < 1e30
      - not all_equal(FLOOR(table) - table, 0) and not all_equal((peaks - 1) * peaks, 0)  # labels, or done already
    emit: GATHER(table / MAXIMUM(peaks, 1e-30), indices) * GATHER(peaks, indices)
    examples: [{table: "const f32[1024, 64]", indices: "i32[2, 3] in 0..1023", integers: i8}]

  # The float forms pass through exp(20), beside which a grid has no step left for small values.
  - name: integer-softplus
    shared: true  # a Sigmoid of x is one op with the LOGISTIC in here
    stage: finish
    match: MAXIMUM(MINIMUM(MAXIMUM(LOG(1 + EXP(MINIMUM(x, 20))), LOGISTIC(x)), EXP(MINIMUM(x, 20))), x)
    when: integers
    emit: RELU(x) - LOG(LOGISTIC(ABS(x)))
    examples: [{x: "f32[2, 7] in -3..9", graph: onnx.Softplus(x), integers: i8}]
  - name: integer-mish
    stage: finish
    match: |
      x * (EXP(MINIMUM(x, 20)) * (EXP(MINIMUM(x, 20)) + 2) / (EXP(MINIMUM(x, 20)) * (EXP(MINIMUM(x, 20)) + 2) + 2))
    when: integers
    emit: x * TANH(RELU(x) - LOG(LOGISTIC(ABS(x))))
    examples: [{x: "f32[2, 7] in -3..9", graph: onnx.Mish(x), integers: i8}]

  # Squares span too wide a range for any grid, so they are summed inside a product. RSQRT is a coarse table in
  # 16 bits, so it gets the deviation, whose range is far narrower than that of the variance.
  - name: integer-deviation
    match: RSQRT(MEAN(x * x, axes, keep_dims=True) + epsilon)
    let:
      length: shape(x)[-1]
      rows: RESHAPE(x, [prod(shape(x)[:-1]), 1, length])
      root: RSQRT(SQRT(BATCH_MATMUL(rows, rows, adj_y=True) + epsilon * length))
    when: [integers, is_number(epsilon), fixed(length), "[axis % rank(x) for axis in flat(axes)] == [rank(x) - 1]"]
    emit: RESHAPE(root * sqrt(length) * root, shape(result))
    examples: [{x: "f32[n=2, 7]", axes: [-1], epsilon: 0.1, integers: i8}]

  # For ops that have no kernel at the width that they are to run in, or one that the target calls slow.
  - name: integer-hard-swish
    stage: integer
    match: HARD_SWISH(x)
    let:
      half: x * 0.5  # which goes into the weights before it
    emit: half * (MUL(half, 2 / 3, activation='RELU_N1_TO_1') + 1)
    examples: [{x: "f32[2, 7] in -5..5", integers: i16}]
  - name: integer-clamp
    stage: integer
    match: [RELU_0_TO_1(x), RELU_N1_TO_1(y)]
    emit: RELU6(x * 6) * (1 / 6) if y is None else RELU6(y * 3 + 3) * (1 / 3) - 1
    examples: [{x: "f32[2, 7]", integers: i16}, {y: "f32[2, 7]", integers: i16, graph: RELU_N1_TO_1(y)}]
  - name: integer-elu
    stage: integer
    match: ELU(x)
    emit: RELU(x) + EXP(MINIMUM(x, 0)) - 1
    examples: [{x: "f32[2, 7]", integers: i16}]
  - name: integer-square
    stage: integer
    match: [SQUARE(x), "SQUARED_DIFFERENCE(x, y)"]
    let:
      base: x if y is None else x - y
    emit: base * base
    examples:
      - {x: "f32[2, 7]", integers: i8}
      - {x: "f32[7]", y: "f32[7]", integers: i16, graph: "SQUARED_DIFFERENCE(x, y)"}
  - name: integer-negation
    stage: integer
    match: -x
    when: is_float(x)
    emit: x * -1
    examples: [{x: "f32[2, 7]", integers: i8}]
  - name: integer-division
    stage: integer
    match: DIV(x, y, **options)
    regroups: true
    when: is_float(x)
    cases:
      - {when: fixed(y), emit: "MUL(x, 1 / y, **options)"}
      - {match: {y: SQRT(square)}, emit: "MUL(x, RSQRT(square), **options)"}
      - let: {root: RSQRT(ABS(y))}  # 1 / y is y / |y|^2, in steps that stay within range
        emit: MUL(x * root, y * root * root * root, **options)
    examples:
      - {x: "f32[2, 7]", y: "const f32[7] in 1..2", options: {}, integers: i8}
      - {x: "f32[2, 7]", y: "f32[7] in 1..2", graph: x / SQRT(y), integers: i8}
      - {x: "f32[2]", y: "f32[2] = [-2, 3]", options: {}, integers: i8}
  - name: integer-l2-normalization
    stage: integer
    match: L2_NORMALIZATION(x)
    emit: x * RSQRT(SUM(x * x, [-1], keep_dims=True) + 1e-12)
    examples: [{x: "f32[2, 7]", integers: i16}]
  - name: integer-log-softmax
    stage: integer
    match: LOG_SOFTMAX(x)
    emit: log_softmax_in_steps(x)
    examples: [{x: "f32[2, 7]", integers: i16}]
  - name: integer-sum
    stage: integer
    match: SUM(x, axes, **options)
    let:
      terms: prod(pick(shape(x), flat(axes)))
    when: [is_float(x), fixed(axes), fixed(terms), terms > 0]
    emit: MEAN(x, axes, **options) * terms
    examples: [{x: "f32[2, 7]", axes: [1], options: {}, integers: i16}]
  - name: integer-mean-by-axes
    stage: integer
    match: MEAN(x, axes, **options)
    let:
      places: summed_axes(x, axes)
    when: [is_float(x), fixed(axes), rank(x) > 1, len(places) > 1, "sum_may_wrap(most_terms(x, axes), 'i16')"]
    emit: MEAN(MEAN(x, [places[-2]], keep_dims=True), axes, **options)
    examples: [{x: "f32[2, h=3, w=4, 2]", axes: [1, 2], options: {}, integers: i16}]
  - name: integer-mean-in-blocks  # each block has less than one zero of padding, which costs less than a 16-bit step
    stage: integer
    match: MEAN(x, axes, **options)
    let:
      axis: summed_axes(x, axes)[0]
      length: shape(x)[axis]
      blocks: clamp(ceil_div(length, 2 ** 16), 1, 2 ** 15)
      block: min(ceil_div(length, blocks), 2 ** 16)
      filled: PAD(x, replaced([[0, 0]] * rank(x), axis, [0, max(blocks * block - length, 0)]))
      split: RESHAPE(filled, [*shape(x)[:axis], blocks, block, *shape(x)[axis + 1:]])
    when:
      - is_float(x) and fixed(axes) and 0 < rank(x) < 6
      - len(summed_axes(x, axes)) == 1 and sum_may_wrap(most_terms(x, axes), 'i16')
    emit: MEAN(MEAN(split, [axis + 1]), axes, **options)
    examples:
      - {x: "f32[n=2, t=5, 3]", axes: [1], options: {}, integers: i16}
      - {x: "f32[2, 70000]", axes: [-1], options: {}, integers: i16}
  - <<: *many_classes
    name: integer-long-softmax
    stage: integer
    when: ["fixed(shape(x)[-1])", "shape(x)[-1] > 2 ** 16"]
    examples: [{x: "f32[1, 1, 1, 70000]", integers: i16}]
  - name: integer-bilinear-by-axes
    stage: integer
    match: RESIZE_BILINEAR(x, size, align_corners=corners, half_pixel_centers=centres)
    let:
      transform: "'align_corners' if corners else 'half_pixel' if centres else 'asymmetric'"
      positions(old, new): resize_positions(transform, old, new, new / old, 0, 1)
      blended(z, axis): |
        z if shape(z)[axis] == shape(result)[axis] else
        resampled(z, axis, positions(shape(z)[axis], shape(result)[axis]), 1, lambda d: 1 - ABS(d), False, False)
    when: [is_float(x), "fixed(shape(x)[1:3])", fixed(size)]
    emit: fold(blended, x, [2, 1])
    examples:
      - {x: "f32[n=2, 3, 4, 2]", size: [7, 1200], corners: false, centres: true, integers: i8}
      - {x: "f32[1, 3, 4, 2]", size: [3, 1250], corners: true, centres: false, integers: i8}
      - {x: "f32[1, 5, 2, 2]", size: [3, 300], corners: false, centres: false, integers: i16}
  - name: integer-nearest  # with a flag, the kernel finds its positions in float
    stage: integer
    match: RESIZE_NEAREST_NEIGHBOR(x, size)
    let:
      picks(axis): tensor(builtin_nearest_picks(shape(x)[axis], shape(result)[axis], False, False), 'i32')
    when: is_float(x)
    cases:
      - when: all([shape(result)[axis] % shape(x)[axis] == 0 for axis in [1, 2]])
        emit: RESIZE_NEAREST_NEIGHBOR(x, size, half_pixel_centers=True)
      - when: ["fixed(shape(x)[1:3])", fixed(size)]
        emit: GATHER(GATHER(x, picks(2), axis=2), picks(1), axis=1)
    examples:
      - {x: "f32[1, h=3, w=4, 2]", graph: "RESIZE_NEAREST_NEIGHBOR(x, [2 * n for n in shape(x)[1:3]])", integers: i8}
      - {x: "f32[1, 3, 7, 2]", size: [4, 300], integers: i8}
  - name: integer-prelu
    stage: integer
    match: PRELU(x, slope)
    when: fixed(slope)
    emit: RELU(x) - RELU(x * -1) * slope
    examples: [{x: "f32[2, 7]", slope: "const f32[7]", integers: i16}]
  - name: integer-block-moves
    stage: integer
    match: ["DEPTH_TO_SPACE(x, block_size=k)", "SPACE_TO_DEPTH(y, block_size=k)"]
    let:
      batch, height, width, channels: shape(given(x, y))
      split: |
        [batch, height, width, k, k, channels // k ** 2] if y is None else
        [batch, height // k, k, width // k, k, channels]
    emit: RESHAPE(TRANSPOSE(RESHAPE(given(x, y), split), [0, 1, 3, 2, 4, 5]), shape(result))
    examples:
      - {x: "f32[1, 2, 3, 8]", k: 2, integers: i16}
      - {y: "f32[1, 2, 4, 3]", graph: "SPACE_TO_DEPTH(y, block_size=2)", integers: i16}
