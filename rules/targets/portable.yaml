# What brings an op into the set of any device that reads a .tflite. Each is tried only where the op is refused.
targets:
  portable:
    about: Devices that take a .tflite with a part of LiteRT's ops.
    extends: accelerator
    abstract: true
    needs: {tensors that are not empty: "all([count(x) > 0 for x in operands + outputs if not fixed(x)])"}
    needs_quantized: {weights that are as wide as a byte: "all([code_bits(x) != 4 for x in operands])"}

macros:
  around_axis(x, axis): RESHAPE(x, [1, *three_axes(shape(x), axis)])  # `axis` becomes axis 2 of four
  with_four_axes(x): RESHAPE(x, [*[1] * (4 - rank(x)), *shape(x)])
  # Brings the axes into place one by one, each with a transpose of four axes.
  transposed_in_steps(x, sizes, order):
    let:
      start: "[i for i, axis in enumerate(order) if i != axis][0]"
      first: order[start]
      length: len([i for i in range(len(order) - start) if order[start:start + i + 1] == range(first, first + i + 1)])
      cuts: "[0, start, first, first + length, len(order)]"
      step: "[*range(start), *range(first, first + length), *range(start, first), *range(first + length, len(order))]"
      moved: TRANSPOSE(RESHAPE(x, [prod(sizes[a:b]) for a, b in zip(cuts[:-1], cuts[1:])]), [0, 2, 1, 3])
    cases:
      - {when: order == sorted(order), emit: x}
      - emit: transposed_in_steps(moved, pick(sizes, step), [index(step, axis) for axis in order])

rewrites:
  - name: fitted-reshapes  # as are left between ops whose axes were merged
    targets: [micro, gpu, ethos]
    stage: finish
    match: RESHAPE(RESHAPE(x, _), target)
    shared: true
    emit: RESHAPE(x, target)
    examples: [{x: "f32[2, 3, 2, 3, 2, 3]", graph: "EXP(ABS(x))", target: gpu}]
  - name: transpose-in-steps
    targets: [gpu, micro]
    stage: refused
    match: TRANSPOSE(x, perm)
    let:
      moving: "[axis for axis in flat(perm) if shape(x)[axis] != 1]"
      order: "[index(sorted(moving), axis) for axis in moving]"
    when: [rank(x) > 4, fixed(shape(x))]
    emit: RESHAPE(transposed_in_steps(x, pick(shape(x), sorted(moving)), order), shape(result))
    examples: [{x: "f32[2, 3, 1, 4, 2, 5]", perm: [3, 0, 2, 5, 4, 1]}]
  - name: gather-of-a-run
    targets: [ethos]
    stage: refused
    match: GATHER(x, indices, axis=axis)
    when:
      - fixed(indices) and fixed(shape(x)) and 0 < count(indices) <= 4096
      - flat(indices) == range(scalar(indices), scalar(indices) + count(indices))
      - 0 <= scalar(indices) <= shape(x)[axis] - count(indices)
    emit: RESHAPE(part(x, axis, scalar(indices), count(indices)), shape(result))
    examples: [{x: "f32[3, 2, 4]", indices: 1, axis: 0, target: ethos-u55}]
  - name: narrow-indices
    targets: [micro, gpu]
    stage: refused
    match: GATHER(x, indices, **options)
    when: dtype(indices) == 'i64' and made_by(indices, 'CAST') and dtype(operand(indices, 'x')) == 'i32'
    emit: GATHER(x, operand(indices, 'x'), **options)
    examples: [{x: "f32[4, 3]", i: "i32[5] in 0..3", graph: "GATHER(x, CAST(i, to='i64'))"}]
  - name: narrow-moves  # 64-bit integers that were widened from 32 bits are widened as late as possible
    targets: [micro, gpu]
    stage: [simplify, refused]
    match:
      - moves_data(CAST(x, to='i64'), *rest, **options)
      - CAST(x, to='i64') % y
      - CAST(CAST(x, to='i64'), to=to)
    shared: true
    when: dtype(x) == 'i32'
    cases:
      - {when: to, emit: "tensor(x, to)"}
      - when: [y is not None, fixed(y), "0 < bounds(y)[0] <= bounds(y)[1] < 2 ** 31"]
        let: {n: "tensor(y, 'i32')", remainder: "x - DIV(x, n) * n"}
        emit: CAST(remainder + tensor(remainder < 0, 'i32') * n, to='i64')
      - when: made_by(result, 'RESHAPE', 'SLICE', 'STRIDED_SLICE')
        emit: CAST(moves_data(x, *rest, **options), to='i64')
      - when: made_by(result, 'GATHER') and fixed(rest[0]) and count(rest[0]) == 1 and scalar(rest[0]) >= 0
        emit: CAST(RESHAPE(part(x, options['axis'], scalar(rest[0]), 1), shape(result)), to='i64')
    examples:
      - {x: "i32[4, 3] in -9..9", graph: "CAST(CAST(x, to='i64')[1:] % 4, to='f32')"}
      - {x: "i32[4, 3] in -9..9", graph: "GATHER(CAST(x, to='i64'), 2, axis=1)"}
  - name: unit-clamps
    targets: [gpu, micro]
    stage: refused
    match: [RELU_0_TO_1(x), RELU_N1_TO_1(y)]
    emit: RELU6(x * 6) * (1 / 6) if y is None else ADD(y, 0, activation='RELU_N1_TO_1')
    examples: [{x: "f32[2, 7] in -2..2"}, {y: "f32[2, 7] in -2..2", graph: RELU_N1_TO_1(y), target: micro}]
  - name: tile-as-copies
    targets: [micro]
    stage: refused
    match: TILE(x, times)
    when: fixed(times) and min(flat(times)) > 0
    emit: |
      fold(lambda y, axis: RESHAPE(
        BROADCAST_TO(RESHAPE(y, [prod(shape(y)[:axis]), 1, prod(shape(y)[axis:])]),
                     [prod(shape(y)[:axis]), flat(times)[axis], prod(shape(y)[axis:])]),
        replaced(shape(y), axis, shape(result)[axis])), x, range(rank(x)))
    examples: [{x: "f32[2, 3, 2]", times: [2, 1, 3]}]
  - name: broadcast-as-tile
    targets: [gpu, ethos]
    stage: refused
    match: BROADCAST_TO(x, target)
    let:
      sizes: "[*[1] * (rank(result) - rank(x)), *shape(x)]"
    when: fixed(shape(result)) and count(result) > 0
    emit: TILE(RESHAPE(x, sizes), [wanted // size for size, wanted in zip(sizes, shape(result))])
    examples: [{x: "f32[3, 1]", target: [2, 3, 4]}]
  - name: slope-in-steps
    targets: [gpu, micro]
    stage: refused
    match: PRELU(x, slope)
    emit: RELU(x) + MINIMUM(x, 0) * slope
    examples: [{x: "f32[2, 3, 5]", slope: "const f32[3, 1]"}]
