# What brings an op into the set of the Ethos-U NPUs, or around an abort of Vela.
macros:
  ethos_identity(n):
    about: The identity matrix with n rows.
    emit: ONE_HOT(iota(n), n, 1.0, 0.0)
  _ethos_is_short(x, axis): is_float(x) and 0 < shape(x)[axis] <= 1024
  # Multiplies each line along an axis by a matrix. What a linear op makes of the identity is its matrix.
  _ethos_along(x, axis, matrix):
    let:
      outer, length, inner: three_axes(shape(x), axis)
      swapped(y): TRANSPOSE(y, [0, 2, 1]) if inner > 1 else RESHAPE(y, pick(shape(y), [0, 2, 1]))
      lines: FULLY_CONNECTED(swapped(RESHAPE(x, [outer, length, inner])), RESHAPE(matrix, [-1, length]))
    emit: RESHAPE(swapped(lines), replaced(shape(x), axis, shape(lines)[2]))

rewrites:
  # Vela refuses a padded convolution with a stride above 3, and may abort on one that follows a PAD.
  - name: ethos-shorter-steps
    targets: [ethos-u55]
    stage: finish
    match: CONV_2D(x, w, b, stride=stride, padding=padding, dilation=dilation, activation=activation)
    let:
      window: window_reach(shape(w)[1:3], dilation)
      totals: ethos_overhang(x, result, window, stride)
      padded: pad_evenly(x, totals)
      steps: "[max([step for step in range(1, ETHOS_LONGEST_STRIDE + 1) if s % step == 0]) for s in stride]"
      dense: CONV_2D(padded, w, b, stride=steps, dilation=dilation, activation=activation)
    when:
      - not ethos_short_steps(result, stride)
      - max(totals) > 0 or max(dilation) > 1 or made_by(x, 'PAD')
    emit: dense[:, ::stride[0] // steps[0], ::stride[1] // steps[1]]
    examples:
      - {x: "f32[1, 9, 9, 8]", w: "const f32[2, 3, 3, 4]", graph: "CONV_2D(x, w, stride=[4, 4], padding='SAME')"}
  - name: ethos-long-strides
    targets: [ethos-u55]
    stage: refused
    match: DEPTHWISE_CONV_2D(x, w, b, stride=stride, padding=padding, **options)
    let:
      window: window_reach(shape(w)[1:3], options['dilation'])
      totals: ethos_overhang(x, result, window, stride)
      padded: pad_evenly(x, totals)
    when: max(stride) > ETHOS_LONGEST_STRIDE
    emit: DEPTHWISE_CONV_2D(padded, w, b, **options)[:, ::stride[0], ::stride[1]]
    examples:
      - {x: "f32[1, 9, 9, 2]", w: "const f32[1, 3, 3, 2]", graph: "DEPTHWISE_CONV_2D(x, w, stride=[4, 4])"}
      - x: f32[1, 9, 9, 2]
        w: const f32[1, 3, 3, 2]
        graph: DEPTHWISE_CONV_2D(x, w, stride=[4, 5], padding='SAME')
  - name: ethos-phases-as-channels
    targets: [ethos-u55]
    stage: finish
    match: TRANSPOSE_CONV(target, w, x, b, stride=stride, padding=padding, activation=activation)
    let:
      blocks, offset: phase_blocks(x, w, b, stride, shape(result)[1:3], activation)
      batch, height, width, depth: shape(blocks)
      rows: RESHAPE(blocks, [batch * height, width, stride[0], depth // stride[0]])
      whole: "[batch, height * stride[0], width * stride[1], shape(w)[0]]"
    when: ["fixed([w, given(b, 0)])", "stride not in [[1, 1], [2, 2]]", blocks is not None]
    emit: |
      SLICE(RESHAPE(TRANSPOSE(rows, [0, 2, 1, 3]) if stride[0] > 1 else blocks, whole), [0, *offset, 0], shape(result))
    examples:
      - {x: "f32[1, 3, 2, 4]", w: "const f32[5, 4, 7, 4]",
         graph: "TRANSPOSE_CONV([1, 6, 8, 5], w, x, [1, 2, 3, 4, 5], stride=[2, 4], padding='SAME')"}

  - name: ethos-repeated-pixels
    targets: [ethos-u55]
    stage: refused
    match: RESIZE_NEAREST_NEIGHBOR(x, size, half_pixel_centers=_)
    let:
      batch, height, width, depth: shape(x)
      down, across: "[shape(result)[1] // height, shape(result)[2] // width]"
      wide: TILE(x, [1, 1, 1, across])
    when: shape(result)[1:3] == [height * down, width * across]
    emit: RESHAPE(TILE(RESHAPE(wide, [batch, height, 1, width * across * depth]), [1, 1, down, 1]), shape(result))
    examples: [{x: "f32[1, 2, 3, 2]", graph: "RESIZE_NEAREST_NEIGHBOR(x, [6, 6])"}]
  - name: ethos-resize-as-products
    targets: [ethos]
    stage: refused
    match: resizes(x, size, **options)
    let:
      matrix(n, m): resizes(RESHAPE(ethos_identity(n), [1, n, 1, n]), [m, 1], **options)
      resized(y, axis): |
        y if shape(x)[axis] == shape(result)[axis] else
        _ethos_along(y, axis, matrix(shape(x)[axis], shape(result)[axis]))
    when:
      - _ethos_is_short(x, 1) and _ethos_is_short(x, 2)
      - all([fixed(matrix(n, m)) for n, m in zip(shape(x)[1:3], shape(result)[1:3])])
    emit: fold(resized, x, [2, 1])
    examples:
      - {x: "f32[1, 3, 4, 2]", graph: "RESIZE_BILINEAR(x, [24, 13], half_pixel_centers=True)", target: ethos-u55}
      - {x: "f32[1, 7, 4, 1]", graph: "RESIZE_NEAREST_NEIGHBOR(x, [3, 4])", target: ethos-u55}
  - name: ethos-picks-as-product
    targets: [ethos]
    stage: refused
    match:
      - GATHER(x, indices, axis=axis)
      - REVERSE_V2(x, flip)
      - CUMSUM(x, along, **options)
    let:
      place: axis if indices is not None else scalar(given(flip, along)) % rank(x)
      same: ethos_identity(shape(x)[place])
      matrix: |
        GATHER(same, indices) if indices is not None else flipped(same, 0) if along is None else
        CUMSUM(same, 0, **options)
    when: ["fixed(given(indices, given(flip, along)))", "_ethos_is_short(x, place)", "count(result) > 0", fixed(matrix)]
    emit: RESHAPE(_ethos_along(x, place, matrix), shape(result))
    examples:
      - {x: "f32[2, 5, 3]", indices: [[4, 0], [0, 2]], axis: 1, target: ethos-u55}
      - {x: "f32[2, 5, 3]", graph: "flipped(x, 2)", target: ethos-u55}
      - {x: "f32[2, 5, 3]", graph: "CUMSUM(x, 1, reverse=True)", target: ethos-u55}
  - name: ethos-steps-as-product
    targets: [ethos]
    stage: refused
    match: STRIDED_SLICE(x, begin, end, strides)
    let:
      axis: "[i for i, step in enumerate(flat(strides)) if step != 1][-1]"
      length: shape(x)[axis]
      only(items, other): "[flat(items)[axis], other]"
      matrix: STRIDED_SLICE(ethos_identity(length), only(begin, 0), only(end, length), only(strides, 1))
      whole(items, value): replaced(flat(items), axis, value)
      rest: sliced(x, range(rank(x)), whole(begin, 0), whole(end, length), whole(strides, 1))
    when:
      - fixed([begin, end, strides]) and flat(strides) != [1] * rank(x) and count(result) > 0
      - _ethos_is_short(x, axis) and fixed(matrix)
    emit: _ethos_along(rest, axis, matrix)
    examples: [{x: "f32[4, 5, 7]", graph: "x[1:, ::-1, 1::2]", target: ethos-u55}]

  - name: ethos-mean-of-rows  # one run of neighbouring axes at a time
    targets: [ethos]
    stage: refused
    match: MEAN(x, axes, **options)
    let:
      gone: sorted([axis % rank(x) for axis in flat(axes)])
      run: "[axis for i, axis in enumerate(gone) if gone[i:] == range(axis, gone[-1] + 1)]"
      sizes: "[1, prod(shape(x)[:run[0]]), prod(pick(shape(x), run)), prod(shape(x)[run[-1] + 1:])]"
      means: RESHAPE(MEAN(RESHAPE(x, sizes), [2], keep_dims=True), without(shape(x), run) or [1])
    when: [fixed(axes), is_float(x), count(x) > 0, sizes != shape(x)]
    emit: RESHAPE(means if run == gone else MEAN(means, gone[:-len(run)], keep_dims=True), shape(result))
    examples:
      - {x: "f32[2, 3, 4, 5]", axes: [3], options: {}, target: ethos-u55}
      - {x: "f32[2, 3, 4, 5]", axes: [0, 2, 3], options: {}, target: ethos-u55}
  - name: ethos-choice-in-rows
    targets: [ethos-u55]
    stage: refused
    match: ARG_MAX(x, axis, **options)
    let:
      outer, length, inner: three_axes(shape(x), scalar(axis) % rank(x))
      rows: swapped_last(RESHAPE(x, [outer, length, inner])) if inner > 1 else RESHAPE(x, [1, outer, length])
    when:
      - is_float(x) and fixed(axis)
      - rank(x) > 3 or inner > 1
      - length <= ETHOS_MOST_CHOICES or prod(shape(x)[:-3]) > 1
    emit: RESHAPE(ARG_MAX(rows, 2, **options), shape(result))
    examples:
      - {x: "f32[2, 5, 3]", axis: 1, options: {}}
      - {x: "f32[2, 5, 3, 4]", axis: 3, options: {}}
  - name: ethos-slice-by-axes  # so that the other axes can be merged
    targets: [ethos]
    stage: refused
    match: SLICE(x, begin, size)
    let:
      cut: "[axis for axis in range(rank(x)) if shape(result)[axis] != shape(x)[axis]]"
    when: [rank(x) > 4, fixed(begin), len(cut) > 1, count(result) > 0]
    emit: "fold(lambda y, axis: part(y, axis, flat(begin)[axis], shape(result)[axis]), x, cut)"
    examples: [{x: "f32[3, 2, 3, 3, 2]", graph: "x[1:, :, :2, 1:]", target: ethos-u55}]
  - name: ethos-transpose-by-halves
    targets: [ethos-u55]
    stage: refused
    match: TRANSPOSE(x, perm)
    let:
      longest: max(shape(x))
      axis: index(shape(x), longest)
      halves: "[part(x, axis, 0, longest // 2), part(x, axis, longest // 2, longest - longest // 2)]"
    when: [is_float(x), fixed(perm), "not ethos_transposes(shape(x), flat(perm))"]
    emit: joined([TRANSPOSE(half, perm) for half in halves], index(flat(perm), axis))
    examples: [{x: "f32[65537, 2]", perm: [1, 0]}]
  - name: ethos-over-root  # before the root is spelled out, since each step on the way would round
    targets: [ethos]
    match: x / (SQRT(y) or MAXIMUM(SQRT(y), least))
    when: [integers, "least is None or (is_number(least) and scalar(least) > 0)"]
    emit: x * RSQRT(y if least is None else MAXIMUM(y, max(scalar(least) ** 2, 1e-37)))
    examples:
      - {x: "f32[2, 7]", y: "f32[2, 1] in 1..4", graph: x / SQRT(y), integers: i8, target: ethos-u55}
      - {x: "f32[2, 7]", y: "f32[2, 1] in 0..4", graph: "x / MAXIMUM(SQRT(y), 1.5)", integers: i8, target: ethos-u55}
  - name: ethos-root
    targets: [ethos]
    stage: refused
    match: SQRT(x)
    emit: x * RSQRT(MAXIMUM(x, 1e-12))
    examples: [{x: "f32[2, 7] in 0..4", target: ethos-u55}]
  - name: ethos-blocks
    targets: [ethos]
    stage: refused
    match: ["DEPTH_TO_SPACE(x, block_size=k)", "SPACE_TO_DEPTH(y, block_size=k)"]
    let:
      batch, height, width, channels: shape(given(x, y))
      split: |
        [batch * height, width, k, channels // k] if y is None else [batch * height // k, k, width // k, k * channels]
    emit: RESHAPE(TRANSPOSE(RESHAPE(given(x, y), split), [0, 2, 1, 3]), shape(result))
    examples:
      - {x: "f32[1, 2, 3, 8]", k: 2, target: ethos-u55}
      - {y: "f32[1, 2, 4, 3]", graph: "SPACE_TO_DEPTH(y, block_size=2)", target: ethos-u55}

  # Vela leaves scalars to the CPU, so they get an axis until the last step.
  - name: ethos-reduce-to-one
    targets: [ethos]
    stage: refused
    match: reduces(x, axes, keep_dims=False)
    when: rank(result) == 0 < rank(x)
    emit: RESHAPE(reduces(x, axes, keep_dims=True), [])
    examples: [{x: "f32[2, 3]", graph: "REDUCE_MAX(x, [0, 1])", target: ethos-u55}]
  - name: ethos-function-of-one
    targets: [ethos]
    stage: finish
    match: unary(x, **options)
    when: rank(x) == 0
    emit: RESHAPE(unary(RESHAPE(x, [1]), **options), [])
    examples: [{x: "f32[]", graph: TANH(x), target: ethos-u55}]
  - name: ethos-equal-ranks  # it also aborts on two broadcast operands of unlike rank above 4
    targets: [ethos]
    stage: finish
    match: broadcasts(x, y, **options)
    let:
      lifted(z): RESHAPE(z, [*[1] * (max(rank(result), 1) - rank(z)), *shape(z)])
      has_scalar: any([rank(z) == 0 and not fixed(z) for z in [x, y]])
      broadcasts_both: shape(result) not in [shape(x), shape(y)]
    when: has_scalar or (rank(result) > 4 and rank(x) != rank(y) and broadcasts_both)
    emit: RESHAPE(broadcasts(lifted(x), lifted(y), **options), shape(result))
    examples:
      - {x: "f32[2, 3]", y: "f32[]", graph: x - y, target: ethos-u55}
      - {x: "f32[3, 1]", y: "f32[2, 2, 2, 1, 3]", graph: x - y, target: ethos-u55}
  - name: ethos-narrow-indices  # Vela would narrow them on the CPU
    targets: [ethos-u85]
    stage: finish
    match: GATHER(x, indices, **options)
    when: fixed(indices) and dtype(indices) == 'i64'
    emit: GATHER(x, tensor(indices, 'i32'), **options)
    examples: [{x: "f32[4, 3]", graph: "GATHER(x, tensor([2, 0], 'i64'))"}]
  - name: ethos-flags-through-floats  # as in an attention mask. This keeps the 64-bit integers on the CPU
    targets: [ethos-u85]
    stage: finish
    match: CAST(x, to='bool')
    when: dtype(x) == 'i64'
    emit: NOT_EQUAL(CAST(x, to='f32'), 0)
    examples: [{x: "i64[2, 7] in -1..1"}]
  - name: ethos-float-hard-swish  # as in a loop or a branch, where Vela would not even read the file
    targets: [ethos]
    stage: finish
    match: HARD_SWISH(x)
    when: not integers
    emit: x * ADD(x, 3, activation='RELU6') * (1 / 6)
    examples: [{x: "f32[2, 7] in -5..5", target: ethos-u55}]

  # For widths at which Vela lacks the op.
  - name: ethos-wide-gelu
    targets: [ethos]
    stage: integer
    match: GELU(x, approximate=_)
    let:
      near: MINIMUM(MAXIMUM(x, -5), 5)
    emit: x * LOGISTIC(near * (near * near * (near * near * -0.000703 + 0.07401) + 1.595))
    examples: [{x: "f32[2, 7] in -6..6", integers: i16, graph: GELU(x), target: ethos-u55}]
  - name: ethos-wide-slopes
    targets: [ethos]
    stage: integer
    match: PRELU(x, slope)
    emit: RELU(x) + MINIMUM(x, 0) * slope
    examples: [{x: "f32[2, 7]", slope: "const f32[7]", integers: i16, target: ethos-u55}]
  - name: ethos-wide-choice  # Vela aborts on such an ARG_MAX, and passes over an ARG_MIN
    targets: [ethos]
    stage: integer
    match: ARG_MAX(x, axis, **options)
    when: dtype(x) in ['f32', 'i32']
    emit: ARG_MIN(SUB(like(0 if is_float(x) else -1, x), x), axis, **options)
    examples: [{x: "f32[2, 7]", axis: 1, options: {}, integers: i16, target: ethos-u55}]
