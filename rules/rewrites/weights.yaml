# Constant scales, shifts and shuffles move into the weights beside them. Batch norm is a scale and a shift.
macros:
  by_channel(c):
    about: Whether a constant is the same everywhere but along the last axis.
    emit: fixed(c) and count(c) == [1, *shape(c)][-1] and magnitude_limit(c) < 1e30
  # Whether a factor can move without overflow or underflow.
  _is_moderate(factor): by_channel(factor) and 1e-12 < magnitude_limit(factor) < 1e12
  # An exact x may cancel it exactly, as a constant feature does its mean. One that a layer has rounded has errors of
  # that size already.
  shift_may_move(x, shift, gain):
    about: Whether a shift of x may be rounded, and moved past a factor of up to `gain`.
    emit: inexact(x) and magnitude_limit(shift) * gain < 100
  channel_vector(c, channels):
    about: A constant as a vector with one element for each channel.
    emit: BROADCAST_TO(RESHAPE(c, [count(c)]), [channels])
  _scaled_filter(w, c, axis): w * on_axis(c, axis, rank(w))
  _factor_of(c, divisor): 1 / divisor if c is None else c
  # Groups share theirs.
  reads_channels(x, w, in_axis):
    about: Whether each input channel has its own place along `in_axis` of the filter.
    emit: shape(x)[-1] == shape(w)[in_axis]

  _is_shuffle(x, groups, whole): |
    known(groups) and known(whole) and flat(whole) == shape(x) and flat(groups)[:3] == shape(x)[:3]
    and min(flat(groups)[3:]) > 0
  _shuffled(w, axis, groups):
    let:
      split: RESHAPE(w, [prod(shape(w)[:axis]), *groups, prod(shape(w)[axis + 1:])])
    emit: RESHAPE(TRANSPOSE(split, [0, 2, 1, 3]), shape(w))

  # Whether scaling x by a number would end up in constants, and so cost nothing.
  _takes_scale(x, depth=6):
    let:
      inner(name): _takes_scale(operand(x, name), depth - 1)
    cases:
      - {when: depth == 0 or uses(x) != 1 or not is_float(x), emit: false}
      - when: made_by(x, 'weighted')
        emit: adjustable(operand(x, 'filter')) and adjustable(operand(x, 'bias'))
      - when: made_by(x, 'RESHAPE', 'TRANSPOSE', 'BROADCAST_TO')
        emit: inner('x')
      - when: made_by(x, 'MUL')
        emit: any([adjustable(operand(x, name)) for name in ['x', 'y']])
      - when: made_by(x, 'ADD')
        emit: inner('x') and inner('y')
      - emit: false

rewrites:
  - name: subtract-constant  # from here on, a shift is always an ADD
    match: x - c
    when: [is_float(x), adjustable(c)]
    emit: x + -c
    examples: [{x: "f32[2, 3]", c: "const f32[3]"}]
  - name: scale-of-scale
    regroups: true
    match: [(x * a) * c, (x * a) / divisor]
    let:
      product: a * _factor_of(c, divisor)
    when:
      - is_float(x) and adjustable(a) and adjustable(given(c, divisor))
      - count(product) <= max(count(a), count(given(c, divisor)))
      - all([1e-12 < magnitude_limit(factor) < 1e12 for factor in [a, given(c, divisor), product]])
    emit: x * product
    examples: [{x: "f32[2, 3]", a: "const f32[3]", c: 2.5}]
  - name: shift-of-shift
    regroups: true
    match: (x + a) + b
    when:
      - is_float(x) and by_channel(a) and by_channel(b) and shift_may_move(x, a, 1) and magnitude_limit(b) < 100
      - bounds(ABS(b) * 64 - ABS(a))[0] >= 0  # or their sum would absorb b, like the epsilon in elu(x) + 1 + 1e-8
    emit: x + (a + b)
    examples:
      - {x: "f32[2, 3]", w: "const f32[3, 3]", a: "const f32[3]", graph: "TANH(FULLY_CONNECTED(x, w)) + a + 2.5"}
  - name: scale-of-affine
    regroups: true
    match: (x * a + b) * c
    when: [is_float(x), _is_moderate(a), by_channel(b), _is_moderate(c), "shift_may_move(x, b, magnitude_limit(c))"]
    emit: x * (a * c) + b * c
    examples:
      - x: f32[2, 3]
        w: const f32[3, 3]
        a: const f32[3]
        b: const f32[3]
        c: const f32[3]
        graph: (TANH(FULLY_CONNECTED(x, w)) * a + b) * c

  - name: shift-into-bias
    regroups: true
    match: weighted(bias=b, activation='NONE', **others) + c
    when:
      - by_channel(c) and adjustable(b) and count(c) in [1, shape(result)[-1]]
      - magnitude_limit(c) < 1e3  # a larger number may be there to round, and would swamp the first terms of the sum
      - magnitude_limit(b) == 0 or inexact(result)  # or else the bias may cancel the sum exactly, and leave only c
    emit: weighted(bias=channel_vector(c, shape(result)[-1]) + given(b, 0), **others)
    examples:
      - {x: "f32[2, 3]", w: "const f32[4, 3]", c: "const f32[4]", graph: "FULLY_CONNECTED(x, w) + c"}
      - x: f32[1, 2, 2, 3]
        w: const f32[2, 2, 2, 3]
        graph: TRANSPOSE_CONV([1, 4, 4, 2], w, x, [1, 2], stride=[2, 2]) + 1.5
  - name: scale-into-weight-scales  # the source's codes stay, so its layer and a batch norm are one integer op
    regroups: true
    match: weighted(filter=w, bias=b, activation='NONE', **others) * c
    let:
      codes, scale, zero_point: packing(w)
      factor: RESHAPE(c, [-1])
      signed: tensor(_scaled_filter(tensor(codes, 'f32'), SIGN(factor), out_axis), 'i8')
      filter: dequantized_codes(signed, _scaled_filter(scale, ABS(factor), out_axis), zero_point)
    when:
      - integers and packing(w) and uses(w) == 1 and adjustable(b)
      - dtype(codes) == 'i8' and all_equal(zero_point, 0) and bounds(codes)[0] > -128
      - by_channel(c) and _is_moderate(factor) and count(factor) in [1, shape(w)[out_axis]]
      - inexact(result) or magnitude_limit(b) * magnitude_limit(factor) < 100  # an exact sum may cancel its bias
    emit: weighted(filter=filter, bias=None if b is None else b * factor, **others)
    examples:
      - {x: "f32[2, 3]", codes: "const i8[4, 3]", c: "const f32[4]", integers: i8,
         graph: "FULLY_CONNECTED(x, dequantized_codes(codes, tensor(0.13), tensor(0, 'i8'))) * c"}
  - name: scale-into-weights
    regroups: true
    match:
      - weighted(filter=w, bias=b, activation='NONE', **others) * c
      - weighted(filter=w, bias=b, activation='NONE', **others) / divisor
    let:
      factor: RESHAPE(_factor_of(c, divisor), [-1])
    when:
      - by_channel(given(c, divisor)) and _is_moderate(factor)
      - adjustable(w) and adjustable(b)
      - inexact(result) or magnitude_limit(b) * magnitude_limit(factor) < 100  # an exact sum may cancel its bias
      - count(factor) in [1, shape(w)[out_axis]]
    emit: weighted(filter=_scaled_filter(w, factor, out_axis), bias=None if b is None else b * factor, **others)
    examples:
      - x: f32[1, 4, 4, 3]
        w: const f32[1, 3, 3, 3]
        c: const f32[3]
        graph: DEPTHWISE_CONV_2D(x, w, [1, 2, 3]) * c
      - {x: "f32[2, 3]", w: "const f32[4, 3]", graph: "FULLY_CONNECTED(x, w) / 3"}
      - x: f32[1, 2, 2, 2, 3]
        w: const f32[2, 2, 2, 2, 3]
        graph: CONV_3D_TRANSPOSE([1, 3, 3, 3, 2], w, x) * [2, 5]
  - name: affine-before-reshape  # as after a 1-D convolution
    match: ["RESHAPE(x, target) * c", "RESHAPE(x, target) + b"]
    let:
      vector: RESHAPE(given(c, b), [-1])
    when:
      - made_by(x, 'weighted') and by_channel(given(c, b)) and uses(x) == 1
      - all([fixed(y) or uses(y) == 1 for y in [operand(result, 'x'), operand(result, 'y')]])
      - shape(x)[-1] == shape(result)[-1] and count(x) == count(result)
    emit: RESHAPE(x + vector if c is None else x * vector, shape(result))
    examples:
      - x: f32[2, 1, 3]
        w: const f32[4, 3]
        graph: RESHAPE(FULLY_CONNECTED(x, w), [2, 4]) * [1, 2, 3, 4]

  - name: input-scale-into-weights  # zero padding is unmoved by a scale
    regroups: true
    match:
      - weighted(x=x * c or x / divisor, filter=w, **others)
      - weighted(x=PAD(x * c or x / divisor, pads), filter=w, **others)
    shared: true  # each of the projections after a norm takes its own copy of the scale
    let:
      factor: RESHAPE(_factor_of(c, divisor), [-1])
    when:
      - by_channel(given(c, divisor)) and _is_moderate(factor) and adjustable(w)
      - rank(given(c, divisor)) <= rank(x) and count(factor) in [1, shape(x)[-1]]
      - reads_channels(x, w, in_axis) and (pads is None or values(pads)[-1] == [0, 0])
    emit: weighted(x=x if pads is None else PAD(x, pads), filter=_scaled_filter(w, factor, in_axis), **others)
    examples:
      - {x: "f32[2, 3]", w: "const f32[4, 3]", c: "const f32[3]", graph: "FULLY_CONNECTED(x * c, w)"}
      - x: f32[1, 4, 4, 3]
        w: const f32[1, 3, 3, 3]
        graph: DEPTHWISE_CONV_2D(PAD(x / 3, [[0, 0], [1, 0], [1, 0], [0, 0]]), w)
  - name: input-shift-into-bias  # only where no window reaches into padding
    regroups: true
    match: weighted(x=x + c, filter=w, bias=b, activation='NONE', **others)
    shared: true
    let:
      window: shape(w)[1:3] if rank(w) == 4 else []
      shifts: BROADCAST_TO(channel_vector(c, shape(x)[-1]), [1, *window, shape(x)[-1]])
      response:
        cases:
          - {when: rank(w) == 2, emit: "FULLY_CONNECTED(shifts, w, b)"}
          - {when: "made_by(result, 'CONV_2D')", emit: "CONV_2D(shifts, w, b)"}
          - emit: DEPTHWISE_CONV_2D(shifts, w, b)
    when:
      - made_by(result, 'FULLY_CONNECTED', 'CONV_2D', 'DEPTHWISE_CONV_2D')
      - by_channel(c) and fixed(w) and adjustable(b) and rank(c) <= rank(x) and count(c) in [1, shape(x)[-1]]
      - reads_channels(x, w, in_axis) and (prod(window) == 1 or others['padding'] == 'VALID')
      - shift_may_move(x, c, max(magnitude_limit(w), 3))
    emit: weighted(x=x, filter=w, bias=RESHAPE(response, [-1]), **others)
    examples:
      - x: f32[2, 3]
        v: const f32[3, 3]
        w: const f32[4, 3]
        c: const f32[3]
        graph: FULLY_CONNECTED(TANH(FULLY_CONNECTED(x, v)) + c, w)
      - x: f32[1, 4, 4, 3]
        v: const f32[3, 1, 1, 3]
        w: const f32[2, 2, 2, 3]
        graph: CONV_2D(TANH(CONV_2D(x, v)) + 2, w, [1, 2], stride=[2, 2])
      - x: f32[1, 4, 4, 3]
        v: const f32[3, 1, 1, 3]
        w: const f32[1, 2, 2, 3]
        graph: DEPTHWISE_CONV_2D(TANH(CONV_2D(x, v)) + 2, w)
  - name: input-affine-before-padding  # the shift must stay, and goes first so that the scale can fold
    regroups: true
    match:
      - weighted(x=x * a + b, filter=w, **others)
      - weighted(x=PAD(x * a + b, pads), filter=w, **others)
    let:
      shifted: (x + b / a) * a
    when:
      - by_channel(a) and by_channel(b) and adjustable(w) and reads_channels(x, w, in_axis)
      - magnitude_limit(b / a) < 1e3 and bounds(ABS(a))[0] > 1e-6 and _is_moderate(a) and shift_may_move(x, b, 1)
      - pads is None or values(pads)[-1] == [0, 0]
    emit: weighted(x=shifted if pads is None else PAD(shifted, pads), filter=w, **others)
    examples:
      - x: f32[1, 4, 4, 3]
        v: const f32[3, 1, 1, 3]
        w: const f32[1, 3, 3, 3]
        graph: DEPTHWISE_CONV_2D(TANH(CONV_2D(x, v)) * 2 + 3, w, padding='SAME')

  - name: scale-toward-weights
    regroups: true
    match: ["moves_data(x, layout) * c", "moves_data(x, layout) / divisor"]
    when:
      - is_number(given(c, divisor)) and _is_moderate(_factor_of(c, divisor))
      - any([_takes_scale(operand(result, side)) for side in ['x', 'y']])
    emit: moves_data(x * scalar(_factor_of(c, divisor)), layout)
    examples:
      - x: f32[2, 3]
        w: const f32[4, 3]
        graph: TRANSPOSE(RESHAPE(FULLY_CONNECTED(x, w), [2, 2, 2]), [1, 0, 2]) * 3
  - name: scale-into-both-terms  # as in a rotary embedding
    regroups: true
    match: (x + y) * c
    when: [is_number(c), _is_moderate(c), _takes_scale(x), _takes_scale(y), inexact(x), inexact(y)]
    emit: x * c + y * c
    examples:
      - {x: "f32[2, 3]", y: "f32[2, 3]", w: "const f32[4, 3]", graph: "(linear(x, w) + linear(y, w)) * 0.3"}
  - name: scale-before-product  # attention scores are larger than the queries
    regroups: true
    match: ["BATCH_MATMUL(x, y, **options) * c", "BATCH_MATMUL(x, y, **options) / divisor"]
    let:
      factor: scalar(_factor_of(c, divisor))
    when: [is_number(given(c, divisor)), 1e-6 < abs(factor) < 1e6]
    cases:
      - when: _takes_scale(x) or (not _takes_scale(y) and surely(count(x) < count(result)))
        emit: BATCH_MATMUL(x * factor, y, **options)
      - when: _takes_scale(y)
        emit: BATCH_MATMUL(x, y * factor, **options)
    examples:
      - {x: "f32[2, 5, 3]", y: "f32[2, 3, 5]", graph: x @ y / 3}
      - {x: "f32[2, 2, 3]", y: "f32[2, 3, 5]", w: "const f32[2, 5]", graph: "x @ FULLY_CONNECTED(y, w) * 3"}

  - name: flatten-into-weights  # features are flattened in the order in which they lie
    match: FULLY_CONNECTED(RESHAPE(TRANSPOSE(x, perm), target), w, b, **options)
    let:
      order: flat(perm)
      seen: pick(shape(x), order)
      first: min([i for i in range(rank(x)) if order[i] != i])
      kept: "[i for i in range(first + 1) if surely(prod(seen[i:]) == shape(w)[1])][-1:]"
      reordered: |
        TRANSPOSE(RESHAPE(w, [shape(w)[0], *seen[kept[0]:]]), [0, *[i - kept[0] + 1 for i in inverse(order)[kept[0]:]]])
      # A channels-first device stores what it computes in that order already, so the transpose is free there.
      is_free: device_is_channels_first() and order == [0, 3, 1, 2] and not is_input(x)
    when: [adjustable(w), "uses(operand(result, 'x')) == 1", kept, not is_free]
    emit: FULLY_CONNECTED(RESHAPE(x, shape(operand(result, 'x'))), RESHAPE(reordered, shape(w)), b, **options)
    examples:
      - x: f32[n=2, 3, 4, 5]
        w: const f32[6, 60]
        graph: FULLY_CONNECTED(RESHAPE(TRANSPOSE(x, [0, 3, 1, 2]), [-1, 60]), w)
  - name: split-into-weights  # as of attention's joint projection. Nothing is copied, and each part can take a scale
    match: SPLIT(at, RESHAPE(FULLY_CONNECTED(x, w, b), target) or FULLY_CONNECTED(x, w, b), num_splits=n)
    let:
      axis: scalar(at) % rank(result)
      each: shape(w)[0] // n
    when:
      - fixed([at, *shape(result)[axis:]]) and n * prod(shape(result)[axis:]) == shape(w)[0] and each % 32 == 0
      - adjustable(w) and adjustable(b) and uses(operand(result, 'x')) == 1
    emit: |
      [RESHAPE(FULLY_CONNECTED(x, part(w, 0, first, each), some_biases(b, first, each)), shape(result))
       for first in range(0, n * each, each)]
    examples:
      - {x: "f32[n=2, 3]", w: "const f32[64, 3]", graph: "pieces(FULLY_CONNECTED(x, w), 1, [32, 32])"}
      - x: f32[2, 5, 3]
        w: const f32[96, 3]
        b: const f32[96]
        graph: pieces(RESHAPE(FULLY_CONNECTED(x, w, b), [2, 5, 3, 4, 8]), 2, [1, 1, 1])
  - name: shuffle-into-next-weights
    match: CONV_2D(RESHAPE(TRANSPOSE(RESHAPE(x, groups), [0, 1, 2, 4, 3]), whole), w, b, **options)
    when:
      - adjustable(w)
      - _is_shuffle(x, groups, whole)
      - reads_channels(x, w, -1)
      - uses(operand(result, 'x')) == 1
    emit: CONV_2D(x, _shuffled(w, 3, reversed(flat(groups)[3:])), b, **options)
    examples:
      - x: f32[1, 2, 2, 6]
        w: const f32[4, 1, 1, 6]
        graph: CONV_2D(RESHAPE(TRANSPOSE(RESHAPE(x, [1, 2, 2, 2, 3]), [0, 1, 2, 4, 3]), [1, 2, 2, 6]), w)
  - name: shuffle-into-last-weights
    match:
      - RESHAPE(TRANSPOSE(RESHAPE(CONV_2D(x, w, b, **options), groups), [0, 1, 2, 4, 3]), whole)
      - RESHAPE(TRANSPOSE(RESHAPE(unary(CONV_2D(x, w, b, **options), **settings), groups), [0, 1, 2, 4, 3]), whole)
    let:
      convolved: CONV_2D(x, _shuffled(w, 0, flat(groups)[3:]), _shuffled(b, 0, flat(groups)[3:]), **options)
    when:
      - adjustable(w) and adjustable(b) and reads_channels(x, w, -1) and sole_path(result, 2)
      - _is_shuffle(operand(operand(operand(result, 'x'), 'x'), 'x'), groups, whole)
    emit: convolved if unary is None else unary(convolved, **settings)
    examples:
      - x: f32[1, 2, 2, 3]
        w: const f32[6, 1, 1, 3]
        graph: RESHAPE(TRANSPOSE(RESHAPE(RELU(CONV_2D(x, w)), [1, 2, 2, 2, 3]), [0, 1, 2, 4, 3]), [1, 2, 2, 6])

  - name: layer-of-layer  # where one filter is smaller than the two
    regroups: true
    match:
      - CONV_2D(CONV_2D(x, first, shift, **options), second, b, **last)
      - FULLY_CONNECTED(FULLY_CONNECTED(x, first, shift, **options), second, b, **last)
    let:
      outputs, between: "[shape(second)[0], shape(first)[0]]"
      mixing: RESHAPE(second, [outputs, between])
      merged: RESHAPE(BATCH_MATMUL(mixing, RESHAPE(first, [between, -1])), [outputs, *shape(first)[1:]])
      bias: b if shift is None else RESHAPE(FULLY_CONNECTED(RESHAPE(shift, [1, between]), mixing, b), [outputs])
    when:
      - all([adjustable(c) for c in [first, shift, second, b]]) and reads_channels(x, first, -1)
      - count(second) == outputs * between and shape(second)[-1] == between
      - options['activation'] == 'NONE' and last['activation'] == 'NONE'
      - outputs * prod(shape(first)[1:]) < count(first) + count(second)
      - shift_may_move(operand(result, 'x'), shift, magnitude_limit(second))
      - 1e-24 < magnitude_limit(first) * magnitude_limit(second) < 1e24
    cases:
      - {when: [rank(first) == 4, "is_pointwise(second, last)"], emit: "CONV_2D(x, merged, bias, **options)"}
      - {when: [rank(first) == 2, "last['keep_num_dims']"], emit: "FULLY_CONNECTED(x, merged, bias, **options)"}
    examples:
      - x: f32[1, 5, 5, 2]
        v: const f32[6, 3, 3, 2]
        w: const f32[4, 1, 1, 6]
        graph: CONV_2D(CONV_2D(x, v, [1, 2, 3, 4, 5, 6], stride=[2, 2], padding='SAME'), w, [1, 2, 3, 4])
      - {x: "f32[2, 3]", v: "const f32[6, 3]", w: "const f32[4, 6]", graph: "FULLY_CONNECTED(FULLY_CONNECTED(x, v), w)"}
  - name: gate-plus-one  # as in a residual squeeze and excitation
    regroups: true
    match: x + x * gate
    when: [is_float(x), count(gate) < count(x)]
    emit: x * (gate + 1)
    examples: [{x: "f32[2, 3]", gate: "f32[3]"}]
