# What brings an op into the forms that the GPU takes. The batch is first by now where it can be, and stays so.
macros:
  # Unit axes go after the first, once `x` has as many axes as the tensor `other` that it broadcasts to.
  _with_four_axes(x, other):
    let:
      sizes: "[*[1] * (max(rank(other), 1) - rank(x)), *shape(x)]"
    emit: RESHAPE(x, [sizes[0], *[1] * (4 - len(sizes)), *sizes[1:]])
  _one_row_a_sample(x, other): |
    RESHAPE(x, []) if is_number(x) else RESHAPE(BROADCAST_TO(x, shape(other)), [shape(other)[0], 1, 1, -1])
  # A constant with one sample left of it, if all are alike. Folding may have rounded each differently.
  _once_for_all_samples(w):
    let:
      rounding: 2e-6 * bounds(MEAN(ABS(w), range(rank(w))))[1]
    cases:
      - {when: "all_equal(tensor(w == w[:1], 'i32'), 1)", emit: "w[:1]"}
      - {when: "is_float(w) and bounds(ABS(w - w[:1]))[1] < rounding < inf", emit: "w[:1]"}
      - emit: w

rewrites:
  - name: gpu-broadcast
    targets: [gpu]
    stage: refused
    match: broadcasts(x, y, **options)
    when: not made_by(result, 'PRELU', 'LOGICAL_AND', 'LOGICAL_OR')
    let:  # only a constant may be the one that is broadcast against a constant
      lifted(z, other):
        cases:
          - {when: fixed(z), emit: "_once_for_all_samples(_with_four_axes(z, result))"}
          - {when: gpu_stored(other), emit: "_with_four_axes(BROADCAST_TO(z, shape(result)), result)"}
          - emit: _with_four_axes(z, result)
      flattened(z): _one_row_a_sample(z, result)
    cases:
      - when: rank(result) > 4
        emit: RESHAPE(broadcasts(flattened(x), flattened(y), **options), shape(result))
      - when:
          - rank(result) <= 4
          - not gpu_lines_up(x, y) or rank(result) == 0 or gpu_per_sample(x) or gpu_per_sample(y)
        emit: RESHAPE(broadcasts(lifted(x, y), lifted(y, x), **options), shape(result))
    examples:
      - {x: "f32[2, 3]", y: "const f32[2, 1]", graph: x - y}
      - {x: "f32[1]", y: [1.0, 2], graph: x * y}
      - {x: "f32[1, 2, 3, 2, 3]", y: "f32[1, 2, 1, 2, 1]", graph: x - y}
  - name: gpu-select
    targets: [gpu]
    stage: refused
    match: SELECT_V2(condition, x, y)
    let:
      whole(z): _with_four_axes(BROADCAST_TO(z, shape(result)), result)
      lifted(z): |
        whole(z) if not is_number(z) else RESHAPE(z, []) if shape(result)[:1] in [[], [1]] else
        whole(like(condition, z) * 0 + z)
      flattened(z): _one_row_a_sample(z, result)
      anything: tensor((y if fixed(x) else x) > 0, 'f32')  # 0 or 1, also for NaN
    when: dtype(x) in ['f32', 'i32']
    cases:
      - when: fixed(condition)
        emit: SELECT_V2(anything + SELECT_V2(condition, 2.0, -2.0) > 0, x, y)
      - when: rank(result) > 4
        emit: RESHAPE(SELECT_V2(flattened(condition), flattened(x), flattened(y)), shape(result))
      - when: rank(condition) < 4 or any([shape(z) != shape(lifted(z)) for z in [x, y]])
        emit: RESHAPE(SELECT_V2(_with_four_axes(condition, result), lifted(x), lifted(y)), shape(result))
    examples:
      - {condition: "bool[2, 1]", x: "f32[2, 3]", y: "const f32[3]"}
      - {condition: "const bool[3]", x: "f32[2, 3] = [nan, 1, inf, 2, nan, -inf]", y: 7.0}
      - {condition: "bool[1, 2, 1, 2, 1]", x: "f32[1, 2, 3, 2, 3]", y: 7.0}
  - name: gpu-logic-in-float  # which can be broadcast, and be constant
    targets: [gpu]
    stage: refused
    match: [x & y, x | y]
    when: fixed(x) or fixed(y) or shape(x) != shape(y)
    emit: tensor(x, 'f32') + tensor(y, 'f32') > (1.5 if made_by(result, 'LOGICAL_AND') else 0.5)
    examples: [{x: "bool[1, 4, 1]", y: "bool[1, 1, 3]", z: "const bool[3]", graph: x & y | z}]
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
      padded(y, amounts): |
        MIRROR_PAD(y, amounts, mode=mode) if mode else PAD(y, amounts) if value is None else PADV2(y, amounts, value)
      step(y, axis): padded(y, replaced([[0, 0]] * 4, 2, values(pads)[axis]))
      border(y, size): FILL(replaced(shape(y), 2, size), RESHAPE(given(value, like(0, x)), []))
      framed(y, axis): joined([border(y, values(pads)[axis][0]), y, border(y, values(pads)[axis][1])], 2)
    when: fixed(pads)
    cases:
      - when: (dtype(x) == 'i32' and not mode) or (value is not None and overflows_half(value))  # wrong as pads
        emit: axis_by_axis(framed, x, result)
      - {when: "rank(x) != 4 or shape(result)[0] != shape(x)[0]", emit: "axis_by_axis(step, x, result)"}
    examples: [{x: "f32[2, 3, 4]", pads: [[0, 0], [1, 2], [1, 1]]}, {x: "i32[1, 3] in 1..9", pads: [[0, 1], [1, 2]]}]
  - name: gpu-reversal  # the accelerator's own is wrong along the channels, and the classic delegate has none
    targets: [gpu]
    stage: refused
    match: REVERSE_V2(x, axes)
    when: fixed(axes)
    emit: GATHER(x, reversed(range(shape(x)[scalar(axes)])), axis=scalar(axes) % rank(x))
    examples: [{x: "f32[2, 3, 5]", axes: [-1]}]
  - name: gpu-ranking  # among equals the lower index is first, so the added ones are never picked
    targets: [gpu]
    stage: refused
    match: TOPK_V2(x, k)
    when: [is_float(x), "shape(x)[-1] % 4 != 0"]
    emit: TOPK_V2(joined([x, *[REDUCE_MIN(x, [-1], keep_dims=True)] * (-shape(x)[-1] % 4)], -1), k)
    examples: [{x: "f32[2, 5] = [1, 1, 3, 1, 2, 0, 0, 0, 0, 0]", k: 5}]
  - name: gpu-second-operand  # it must be another tensor than the first
    targets: [gpu]
    stage: refused
    match: broadcasts(x, x, **options)
    when: ["not made_by(result, 'ADD', 'MUL')", "dtype(x) in ['f32', 'i32']"]
    emit: broadcasts(x, MUL(x, 1), **options)
    examples: [{x: "f32[1, 3] = [1, nan, 0]", graph: x != x}]
  - name: gpu-least
    targets: [gpu]
    stage: refused
    match: ARG_MIN(x, axis, output_type=type)
    when: is_float(x)
    emit: ARG_MAX(-x, axis, output_type=type)
    examples: [{x: "f32[1, 5]", axis: 1, type: i32}]
  - name: gpu-slice
    targets: [gpu]
    stage: refused
    match: SLICE(x, begin, size)
    when: fixed(begin) and rank(x) not in [3, 4]
    emit: "axis_by_axis(lambda y, axis: part(y, 2, flat(begin)[axis], shape(result)[axis]), x, result)"
    examples: [{x: "f32[3, 3, 3, 3, 3]", begin: [1, 0, 1, 0, 1], size: [2, 2, 1, 2, 2]}]
  - name: gpu-joined-constant
    targets: [gpu]
    stage: refused
    match: CONCATENATION(*parts, axis=axis)
    when: rank(result) < 4 and any([fixed(x) for x in parts])
    let:
      place: 0 if axis % rank(result) == 0 else axis % rank(result) + 4 - rank(result)
    emit: RESHAPE(CONCATENATION([_with_four_axes(x, result) for x in parts], axis=place), shape(result))
    examples: [{x: "f32[2, 4, 3]", c: "const f32[2, 1, 3]", graph: "CONCATENATION([c, x], axis=-2)"}]
  - name: gpu-tile
    targets: [gpu]
    stage: refused
    match: TILE(x, times)
    when: [rank(x) > 4, fixed(times)]
    emit: "axis_by_axis(lambda y, axis: TILE(y, [1, 1, flat(times)[axis], 1]), x, result)"
    examples: [{x: "f32[1, 2, 1, 3, 1]", times: [1, 2, 3, 1, 2]}]
  - name: gpu-running-sum
    targets: [gpu]
    stage: refused
    match: CUMSUM(x, axis, exclusive=exclusive, reverse=reverse)
    when: fixed(axis)
    let:
      turned(y): flipped(y, 2) if reverse else y
      rows: turned(around_axis(x, scalar(axis) % rank(x)))
      shifted: PAD(rows, [[0, 0], [0, 0], [1, 0], [0, 0]])[:, :, :-1] if exclusive else rows
    emit: RESHAPE(turned(CUMSUM(shifted, 2)), shape(result))
    examples:
      - {x: "f32[2, 3]", axis: 0, exclusive: false, reverse: false}
      - {x: "f32[1, 4, 3]", axis: 1, exclusive: true, reverse: true}

  - name: gpu-rows
    targets: [gpu]
    stage: refused
    match: SOFTMAX(x, beta=beta)
    when: rank(x) == 1 or beta != 1
    emit: SOFTMAX(x * beta) if beta != 1 else SOFTMAX(x[None])[0]
    examples: [{x: "f32[7]", beta: 2.0}]
  - name: gpu-computed-weights
    targets: [gpu]
    stage: refused
    match: FULLY_CONNECTED(x, w, b)
    let:
      product: BATCH_MATMUL(RESHAPE(x, [1, -1, shape(w)[1]]), unsqueezed(w, 0), adj_y=True)
    when: not gpu_stored(w)
    emit: RESHAPE(product if b is None else product + b, shape(result))
    examples: [{x: "f32[2, 3, 4]", w: "f32[5, 4]", graph: "FULLY_CONNECTED(x, w)"}]
  - name: gpu-product
    targets: [gpu]
    stage: refused
    match: BATCH_MATMUL(x, y, adj_x=adj_x, adj_y=adj_y)
    let:
      first, others: "[shape(result)[0] if rank(result) > 2 else 1, shape(result)[1:-2]]"
      groups, rows, depth: "[prod(others), *shape(x)[-2:]]"
      listed(m, samples): RESHAPE(BROADCAST_TO(m, [samples, *others, *shape(m)[-2:]]), [samples, -1, *shape(m)[-2:]])
      shared: _once_for_all_samples(y) if rank(y) == rank(result) > 2 else y
      filter: RESHAPE(swapped_last(listed(shared, 1)), [-1, 1, 1, depth])
      grouped: CONV_2D(RESHAPE(TRANSPOSE(listed(x, first), [0, 2, 1, 3]), [first, 1, rows, -1]), filter)
    cases:
      - when: adj_x or adj_y
        emit: BATCH_MATMUL(swapped_last(x) if adj_x else x, swapped_last(y) if adj_y else y)
      - when: [fixed(x), not fixed(y)]
        emit: swapped_last(BATCH_MATMUL(y, x, adj_x=True, adj_y=True))
      - when: [fixed(y), "count(shared) == prod(shape(y)[-2:])"]
        emit: RESHAPE(FULLY_CONNECTED(x, swapped_last(RESHAPE(shared, shape(y)[-2:]))), shape(result))
      - when: [fixed(y), "rank(shared) < rank(result) or shape(shared)[0] == 1"]
        emit: RESHAPE(TRANSPOSE(RESHAPE(grouped, [first, rows, groups, -1]), [0, 2, 1, 3]), shape(result))
      - when: shape(x)[:-2] != shape(y)[:-2] or rank(x) not in [3, 4]
        emit: RESHAPE(BATCH_MATMUL(listed(x, first), listed(y, first)), shape(result))
    examples:
      - {x: "f32[2, 2, 3, 4]", y: "f32[2, 1, 4, 5]", adj_x: false, adj_y: false}
      - {x: "const f32[2, 3, 4]", y: "f32[1, 2, 5, 4]", adj_x: false, adj_y: true}
      - {x: "const f32[3, 4]", y: "f32[1, 2, 4, 5]", adj_x: false, adj_y: false}
  - name: gpu-repeated-channels
    targets: [gpu]
    stage: refused
    match: DEPTHWISE_CONV_2D(x, w, b, depth_multiplier=times, **options)
    when: times > 1 and shape(w)[1:3] == [1, 1]
    emit: DEPTHWISE_CONV_2D(GATHER(x, [i // times for i in range(shape(w)[3])], axis=3), w, b, **options)
    examples: [{x: "f32[1, 2, 2, 3]", w: "const f32[1, 1, 1, 6]", graph: "DEPTHWISE_CONV_2D(x, w, depth_multiplier=2)"}]
  - name: gpu-cropped-apart
    targets: [gpu]
    stage: refused
    match: TRANSPOSE_CONV(target, w, x, b, padding='SAME', stride=stride)
    let:
      wanted: shape(result)[1:3]
      full: "[max((n - 1) * s + k, size) for n, s, k, size in zip(shape(x)[1:3], stride, shape(w)[1:3], wanted)]"
      whole: TRANSPOSE_CONV([shape(x)[0], *full, shape(w)[0]], w, x, b, stride=stride)
    when: shape(w)[1:3] != stride
    emit: SLICE(whole, [0, *[(a - b) // 2 for a, b in zip(full, wanted)], 0], shape(result))
    examples:
      - {target: [1, 6, 8, 2], w: "const f32[2, 3, 5, 3]", x: "f32[1, 3, 3, 3]", b: "const f32[2]", stride: [2, 3]}
      - {target: [1, 9, 6, 2], w: "const f32[2, 2, 4, 3]", x: "f32[1, 3, 3, 3]", b: "const f32[2]", stride: [3, 2]}
  - name: gpu-update  # the accelerator takes it, though the classic delegate does not, and is wrong on fewer axes
    targets: [gpu]
    stage: refused
    match: DYNAMIC_UPDATE_SLICE(x, update, starts)
    let:
      lifted(y): RESHAPE(y, [*[1] * (4 - rank(y)), *shape(y)])
      places: joined([zeros([4 - rank(x)], 'i32'), starts], 0)
    when: 0 < rank(x) < 4 and not fixed(starts)
    emit: RESHAPE(DYNAMIC_UPDATE_SLICE(lifted(x), lifted(update), places), shape(result))
    examples: [{x: "f32[8, 2]", update: "f32[2, 2]", starts: "i32[2] = [3, 0]"}]
  - name: gpu-scalar  # the accelerator takes such a reshape, and then fails to load the model at all
    targets: [gpu]
    stage: finish
    match: RESHAPE(x, _)
    when: rank(result) == 0
    emit: SQUEEZE(x, squeeze_dims=range(rank(x)))
    examples: [{x: "f32[1, 1]", graph: "RESHAPE(x, [])"}]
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
  - name: gpu-pointwise-groups  # with 8-bit weights, the accelerator gets a grouped 1 by 1 convolution wrong
    targets: [gpu]
    stage: finish
    match: CONV_2D(x, w, b, padding=padding, dilation=dilation, **options)
    when: [integers, "shape(w)[1:3] == [1, 1]", "shape(x)[3] != shape(w)[3]", fixed(w)]
    emit: CONV_2D(x, zeros_after(w, 2, 1), b, padding='SAME', **options)
    examples: [{x: "f32[1, 3, 3, 8]", w: "const f32[4, 1, 1, 4]", graph: "CONV_2D(x, w, stride=[2, 2])", integers: i8}]
  - name: gpu-unit-length
    targets: [gpu]
    stage: refused
    match: L2_NORMALIZATION(x)
    emit: x / MAXIMUM(SQRT(SUM(x * x, [rank(x) - 1], keep_dims=True)), 1e-6)
    examples: [{x: "f32[2, 7]"}]
