# What brings an op into the set of any device that reads a .tflite. Each is tried only where the op is refused.
targets:
  any-device:
    about: Stands for the portable rewrites. A target gets them with `rewrites_of`.
    abstract: true
  portable:
    about: Devices that take a .tflite with a part of LiteRT's ops.
    extends: accelerator
    abstract: true
    needs: {tensors that are not empty: "all([count(x) > 0 for x in operands + outputs if not fixed(x)])"}
    needs_quantized: {weights that are as wide as a byte: "all([code_bits(x) != 4 for x in operands])"}

macros:
  around_axis(x, axis):
    about: x reshaped to four axes, of which axis 2 is `axis`.
    emit: |
      RESHAPE(x, [shape(x)[0], *three_axes(shape(x)[1:], axis - 1)] if axis else [1, *three_axes(shape(x), 0)])
  axis_by_axis(step, x, wanted):
    about: Calls `step(y, axis)` for each axis whose size is another in `wanted`, with that axis as axis 2 of four.
    let:
      one(y, axis): RESHAPE(step(around_axis(y, axis), axis), replaced(shape(y), axis, shape(wanted)[axis]))
    emit: fold(one, x, [axis for axis in range(rank(x)) if shape(x)[axis] != shape(wanted)[axis]])
  # Transposes what follows the sizes `lead`, on at most `room` further axes. Neighbours that stay so move as one.
  # While there are too many of those, a rotation brings the next one into place.
  _transposed_in_steps(x, lead, sizes, order, room):
    let:
      heads: "[axis for i, axis in enumerate(order) if i == 0 or axis != order[i - 1] + 1]"
      moved(cuts, step):
        let:
          merged: "[prod(sizes[a:b]) for a, b in zip(cuts, [*cuts[1:], len(sizes)])]"
        emit: TRANSPOSE(RESHAPE(x, [*lead, *merged]), [*range(len(lead)), *[len(lead) + axis for axis in step]])
      start: "[i for i, axis in enumerate(order) if i != axis][0]"
      turn: "[*range(start), *range(order[start], len(order)), *range(start, order[start])]"
      rotated: moved([0, start, order[start]], [0, 2, 1])
    cases:
      - {when: len(heads) <= 1, emit: x}
      - {when: len(heads) <= room, emit: "moved(sorted(heads), [index(sorted(heads), axis) for axis in heads])"}
      - emit: _transposed_in_steps(rotated, lead, pick(sizes, turn), [index(turn, axis) for axis in order], room)

rewrites:
  - name: fitted-reshapes  # as are left between ops whose axes were merged
    targets: [micro, gpu, ethos, neuropilot, any-device]
    stage: finish
    match: ["RESHAPE(RESHAPE(x, _), target)", "RESHAPE(SQUEEZE(x, **_), target)"]
    shared: true
    emit: RESHAPE(x, target)
    examples: [{x: "f32[2, 3, 2, 3, 2, 3]", graph: "EXP(ABS(x))", target: gpu}]
  - name: transpose-in-steps
    targets: [gpu, micro, any-device]
    stage: refused
    match: TRANSPOSE(x, perm)
    let:
      lead: shape(x)[:1] if flat(perm)[0] == 0 else []
      moving: "[axis for axis in flat(perm)[len(lead):] if shape(x)[axis] != 1]"
      order: "[index(sorted(moving), axis) for axis in moving]"
    when: [rank(x) > 4, fixed(shape(x))]
    emit: RESHAPE(_transposed_in_steps(x, lead, pick(shape(x), sorted(moving)), order, 4 - len(lead)), shape(result))
    examples:
      - {x: "f32[2, 3, 1, 4, 2, 5]", perm: [3, 0, 2, 5, 4, 1], target: micro}
      - {x: "f32[2, 3, 1, 4, 2, 5]", perm: [0, 3, 2, 5, 4, 1]}
  - name: gather-of-a-run
    targets: [ethos, micro, any-device]
    stage: refused
    match: GATHER(x, indices, axis=axis)
    when:
      - fixed(indices) and fixed(shape(x)) and 0 < count(indices) <= 4096
      - flat(indices) == range(scalar(indices), scalar(indices) + count(indices))
      - 0 <= scalar(indices) <= shape(x)[axis] - count(indices)
    emit: RESHAPE(part(x, axis, scalar(indices), count(indices)), shape(result))
    examples: [{x: "i32[3, 2, 4] in 0..9", indices: 1, axis: 0, target: micro}]
  - name: plain-strides
    targets: [gpu, micro, any-device]
    stage: refused
    match: STRIDED_SLICE(x, begin, end, strides, begin_mask=mask, end_mask=_)
    let:
      steps: flat(strides)
      starts: strided_starts(x, begin, mask)
      stops: "[first + (size - 1) * step + 1 for first, size, step in zip(starts, shape(result), steps)]"
      step(y, axis): sliced(y, [2], [starts[axis]], [stops[axis]], [steps[axis]])
      backwards: "[axis for axis in range(rank(x)) if steps[axis] < 0]"
      mirrored: "[max(size - 1 - first, 0) if s < 0 else first for size, first, s in zip(shape(x), starts, steps)]"
      ends: "[first + (size - 1) * abs(s) + 1 for first, size, s in zip(mirrored, shape(result), steps)]"
    when: fixed([begin, end, strides, *shape(x)]) and count(result) > 0
    cases:
      - when: [backwards, mask == 0]
        emit: sliced(fold(flipped, x, backwards), range(rank(x)), mirrored, ends, [abs(s) for s in steps])
      - when: [not backwards, rank(x) != 4]
        emit: axis_by_axis(step, x, result)
      - when: [not backwards, "[starts, stops] != [flat(begin), flat(end)]"]
        emit: STRIDED_SLICE(x, starts, stops, steps)
    examples:
      - {x: "f32[4, 6]", graph: "STRIDED_SLICE(x, [0, -5], [-1, 99], [2, 3])"}
      - {x: "f32[1, 1, 4, 6]", graph: "STRIDED_SLICE(x, [0, 0, 0, -5], [1, 1, -1, 99], [1, 1, 2, 3])"}
      - {x: "f32[1, 4, 6]", graph: "STRIDED_SLICE(x, [0, 9, -2], [1, -9, 0], [1, -1, -3])"}
  - name: plain-reduction
    targets: [gpu, micro, any-device]
    stage: refused
    match: reduces(x, axes, keep_dims=keeps)
    when: fixed(axes)
    cases:
      - {when: not keeps, emit: "RESHAPE(reduces(x, axes, keep_dims=True), shape(result))"}
      - when: rank(x) > 4
        emit: "axis_by_axis(lambda y, axis: reduces(y, [2], keep_dims=True), x, result)"
    examples: [{x: "f32[1, 2, 3, 2, 3]", graph: "MEAN(x, [1, 3, 4])"}]
  - name: plain-index-of-extreme
    targets: [gpu, micro, any-device]
    stage: refused
    match: finds_index(x, axis, output_type='i32')
    when: fixed(axis) and (rank(x) > 4 or scalar(axis) % rank(x) == rank(x) - 1)
    emit: RESHAPE(finds_index(around_axis(x, scalar(axis) % rank(x)), 2, output_type='i32'), shape(result))
    examples: [{x: "f32[1, 2, 3, 2, 3]", graph: "ARG_MAX(x, -2)"}]
  - name: one-hot-as-comparison
    targets: [gpu, micro, any-device]
    stage: refused
    match: ONE_HOT(indices, depth, hot, cold, axis=axis)
    when: fixed(depth)
    let:
      places: on_axis(iota(scalar(depth), dtype(indices)), axis, rank(result))
    emit: SELECT_V2(unsqueezed(indices, axis) == places, hot, cold)
    examples: [{indices: "i32[2, 3] in -1..4", depth: 4, hot: 2.0, cold: 0.5, axis: 1}]
  - name: volumes-as-images  # the planes that a window spans become channels, and the result's planes become images
    targets: [gpu, micro, any-device]
    stage: refused
    match: CONV_3D(x, w, b, stride=stride, dilation=dilation, padding=padding)
    let:
      span, height, width, depth, units: shape(w)
      planes: shape(result)[1]
      spare: window_overhang(shape(x)[1], planes, (span - 1) * dilation[0] + 1, stride[0])
      padded: PAD(x, replaced([[0, 0]] * 5, 1, [spare // 2, spare - spare // 2]))
      tap(first): sliced(padded, [1], [first], [first + (planes - 1) * stride[0] + 1], stride[:1])
      images: RESHAPE(joined([tap(i * dilation[0]) for i in range(span)], 4), [-1, *shape(x)[2:4], span * depth])
      filter: RESHAPE(TRANSPOSE(w, [4, 1, 2, 0, 3]), [units, height, width, -1])
    when: fixed(w)
    emit: RESHAPE(CONV_2D(images, filter, b, stride=stride[1:], dilation=dilation[1:], padding=padding), shape(result))
    examples:
      - {x: "f32[2, 6, 4, 4, 2]", w: "const f32[3, 2, 2, 2, 3]", b: "const f32[3]", stride: [2, 1, 2],
         dilation: [1, 1, 1], padding: SAME, target: micro}
      - {x: "f32[1, 6, 4, 4, 2]", w: "const f32[2, 2, 2, 2, 3]", graph: "CONV_3D(x, w, dilation=[2, 1, 1])"}
  - name: plain-gather
    targets: [gpu, micro, any-device]
    stage: refused
    match: GATHER(x, indices, axis=axis)
    when: dtype(indices) == 'i32'
    cases:
      - when: rank(indices) != 1
        emit: RESHAPE(GATHER(x, RESHAPE(indices, [-1]), axis=axis), shape(result))
      - when: rank(x) > 4
        emit: RESHAPE(GATHER(around_axis(x, axis), indices, axis=2), shape(result))
    examples:
      - {x: "f32[4, 3]", indices: "i32[2, 5] in 0..3", axis: 0}
      - {x: "f32[2, 2, 2, 4, 3, 2]", indices: "i32[5] in 0..3", axis: 3, target: micro}
  - name: unit-clamps
    targets: [gpu, micro, any-device]
    stage: refused
    match: [RELU_0_TO_1(x), RELU_N1_TO_1(y)]
    emit: RELU6(x * 6) * (1 / 6) if y is None else ADD(y, 0, activation='RELU_N1_TO_1')
    examples: [{x: "f32[2, 7] in -2..2"}, {y: "f32[2, 7] in -2..2", graph: RELU_N1_TO_1(y), target: micro}]
  - name: tile-as-copies
    targets: [micro]
    stage: refused
    match: TILE(x, times)
    let:
      tiled(y, axis):
        let:
          outer, inner: "[prod(shape(y)[:axis]), prod(shape(y)[axis:])]"
          copies: BROADCAST_TO(RESHAPE(y, [outer, 1, inner]), [outer, flat(times)[axis], inner])
        emit: RESHAPE(copies, replaced(shape(y), axis, shape(result)[axis]))
    when: fixed(times) and min(flat(times)) > 0
    emit: fold(tiled, x, range(rank(x)))
    examples: [{x: "f32[2, 3, 2]", times: [2, 1, 3]}]
  - name: broadcast-as-tile
    targets: [gpu, ethos, neuropilot, any-device]
    stage: refused
    match: BROADCAST_TO(x, target)
    let:
      sizes: "[*[1] * (rank(result) - rank(x)), *shape(x)]"
    when: fixed(shape(result)) and count(result) > 0
    emit: TILE(RESHAPE(x, sizes), [wanted // size for size, wanted in zip(sizes, shape(result))])
    examples: [{x: "f32[3, 1]", target: [2, 3, 4]}]
  - name: slope-in-steps
    targets: [gpu, micro, timvx, any-device]
    stage: refused
    match: PRELU(x, slope)
    emit: RELU(x) + MINIMUM(x, 0) * slope
    examples: [{x: "f32[2, 3, 5]", slope: "const f32[3, 1]"}]
  - name: clamps-in-steps
    targets: [timvx, neuropilot, any-device]
    stage: refused
    match: [RELU_0_TO_1(x), RELU_N1_TO_1(y)]
    emit: MINIMUM(RELU(x) if y is None else MAXIMUM(y, -1), 1)
    examples: [{x: "f32[2, 7] in -2..2"}, {y: "f32[2, 7] in -2..2", graph: RELU_N1_TO_1(y), target: neuropilot}]
  - name: computed-weights
    targets: [timvx, neuropilot, any-device]
    stage: refused
    match: FULLY_CONNECTED(x, w, b)
    when: not fixed(w)
    let:
      product: BATCH_MATMUL(RESHAPE(x, [-1, shape(w)[1]]), w, adj_y=True)
    emit: RESHAPE(product if b is None else product + b, shape(result))
    examples: [{x: "f32[2, 3, 4]", w: "f32[5, 4]", graph: "FULLY_CONNECTED(x, w)"}]
  - name: refused-log-softmax
    targets: [timvx, neuropilot, gpu, any-device]
    stage: refused
    match: LOG_SOFTMAX(x)
    emit: log_softmax_in_steps(x)
    examples: [{x: "f32[2, 7]"}]
