# What the runtime lacks, and neither a wider type nor fewer axes can supply.
macros:
  # Each round estimates the rest of the quotient in float32, which gains 21 bits.
  long_quotient(x, y):
    about: Divides i64 toward zero.
    let:
      multiple: x - truncated_remainder(x, y)
      estimate(rest): tensor(ROUND(tensor(rest, 'f32') / tensor(y, 'f32')), 'i64')
      refined(quotient, _): quotient + estimate(multiple - quotient * y)
      largest: max(-bounds(x)[0], bounds(x)[1])
    emit: fold(refined, estimate(multiple), [width for width in [21, 42] if largest >= 2 ** width])

  # Half of x fits an i64, and twice its quotient falls short by at most 1.
  _unsigned_quotient(x, y):
    let:
      a, b: "[tensor(x, 'i64'), tensor(y, 'i64')]"
      half: long_quotient(a - a % 2, like(2, a)) + SELECT_V2(a < 0, like(-2 ** 63, a), 0)
      nearly: like(SELECT_V2(b < 0, 0, long_quotient(half, b) * 2), x)
    emit: nearly + like(x - nearly * y >= y, x)

  # The engine calls this for ops that only compare: x in a type of its width and the other sign, in the same order.
  order_kept(x, to):
    cases:
      - {when: dtype(x) == to, emit: x}
      - {when: is_unsigned(x), emit: "tensor(x, to) + type_limits(to)[0]"}
      - emit: tensor(x + type_limits(dtype(x))[0], to)

  three_axes(sizes, axis):
    about: A shape merged into the sizes before, at and after `axis`.
    emit: "[prod(sizes[:axis]), sizes[axis], prod(sizes[axis + 1:])]"
  # The op on rows of elements, each operand broadcast in full.
  _on_flattened(function, operands, sizes): |
    RESHAPE(function(*[RESHAPE(BROADCAST_TO(x, sizes), [prod(sizes)]) for x in operands]), sizes)

rewrites:
  - name: wide-division
    stage: legalize
    match: x / y
    when: dtype(x) not in ['f32', 'i32']
    emit: _unsigned_quotient(x, y) if dtype(x) == 'u64' else like(long_quotient(tensor(x, 'i64'), tensor(y, 'i64')), x)
    examples:
      - {x: "i64[99] in -9223372036854775808..9223372036854775807",
         y: "i64[4, 1] = [-1, 3, -1000003, 4611686018427387905]"}
      - {x: "u64[99] in 0..18446744073709551615", y: "u64[3, 1] = [1, 1000003, 9223372036854775809]"}
  - name: wide-floor-division
    stage: legalize
    match: x // y
    when: dtype(x) not in ['f32', 'i32']
    cases:
      - {when: [never_negative(x), never_negative(y)], emit: x / y}
      - emit: x / y - like((x % y != 0) & ((x < 0) != (y < 0)), x)
    examples:
      - {x: "i64[4] = [-9223372036854775808, 9223372036854775807, -7, 6]", y: "i64[3, 1] = [3, -2, 4294967297]"}
      - {x: "u32[2] = [4294967295, 7]", y: "u32[] = [2]"}
  - name: unsigned-remainder
    stage: legalize
    match: x % y
    when: dtype(x) == 'u64'
    emit: x - x / y * y
    examples: [{x: "u64[9] in 0..18446744073709551615", y: "u64[2, 1] = [10, 9223372036854775809]"}]
  - name: wide-power
    stage: legalize
    match: x ** y
    when: dtype(x) not in ['f32', 'i32']
    emit: integer_power(x, y)
    examples: [{x: "i64[2] = [3, -7]", y: "i64[2] = [39, 21]", graph: "POW(x, y)"}]
  - name: wide-shift
    stage: legalize
    match: RIGHT_SHIFT(x, y)
    when: bits(dtype(x)) == 64
    emit: onnx.BitShift(x, MINIMUM(MAXIMUM(y, 0), 63), direction='RIGHT')
    examples: [{x: "i64[2] = [-9007199254740993, 9007199254740993]", y: "i64[3, 1] = [0, 5, 70]"}]
  - name: wide-absolute
    stage: legalize
    match: ABS(x)
    emit: x if is_unsigned(x) else MAXIMUM(x, -x)
    examples: [{x: "i64[2] = [-9007199254740993, 5]"}, {x: "u32[1] = [4294967295]"}]
  - name: wide-sign
    stage: legalize
    match: SIGN(x)
    emit: like(x != 0, x) if is_unsigned(x) else MINIMUM(MAXIMUM(x, -1), 1)
    examples: [{x: "i64[3] = [-4294967296, 0, 5]"}, {x: "u64[2] = [18446744073709551615, 0]"}]
  - name: wide-index-of-extreme
    stage: legalize
    match: finds_index(x, axis, output_type=type)
    let:
      extreme: REDUCE_MAX if made_by(result, 'ARG_MAX') else REDUCE_MIN
    emit: ARG_MAX(tensor(x == extreme(x, axis, keep_dims=True), 'i32'), axis, output_type=type)
    examples:
      - {x: "i64[3] = [9007199254740993, 9007199254740992, 9007199254740992]", graph: "ARG_MIN(x, 0)"}
      - {x: "u64[n=3, 9] in 0..18446744073709551615", graph: "ARG_MAX(x, 1)"}

  - name: wide-segment-sum  # byte by byte, which 32 bits hold for 2 ** 23 rows in one segment
    stage: legalize
    match: UNSORTED_SEGMENT_SUM(x, indices, total)
    let:
      sums: UNSORTED_SEGMENT_SUM(tensor(BITCAST(tensor(x, 'i64'), to='u8'), 'i32'), indices, total)
    emit: like(SUM(tensor(sums, 'i64') * [256 ** i for i in range(8)], [rank(result)]), x)
    examples: [{x: "i64[9, 2] in -99999999999999999..99999999999999999", indices: "i32[9] in -1..3", total: 5}]
  - name: wide-segment-product  # each segment looks at all rows
    stage: legalize
    match: UNSORTED_SEGMENT_PROD(x, indices, total)
    let:
      belongs: from_axis_0(iota(scalar(total)), rank(x) + 1) == from_axis_0(indices, rank(x))
      from_axis_0(y, axes): RESHAPE(y, [*shape(y), *[1] * (axes - rank(y))])
    emit: REDUCE_PROD(SELECT_V2(belongs, x, 1), range(1, rank(indices) + 1))
    examples: [{x: "i64[6, 2] in -999..999", indices: "i32[6] in -1..2", total: 4}]
  - name: wide-segment-extreme  # the high word decides, and the low word among the rows that tie on it
    stage: legalize
    match: segments(x, indices, total)
    when:
      - made_by(result, 'UNSORTED_SEGMENT_MAX') or made_by(result, 'UNSORTED_SEGMENT_MIN')
      - dtype(x) in ['i64', 'u64']
    let:
      words: BITCAST(order_kept(x, 'i64'), to='i32')
      low, high: "[squeezed(word, -1) for word in pieces(words, -1, [1, 1])]"
      best_high: segments(high, indices, total)
      loser: type_limits('i32')[0 if made_by(result, 'UNSORTED_SEGMENT_MAX') else 1]
      ties: high == GATHER(best_high, MAXIMUM(indices, 0))
      contenders: SELECT_V2(ties, order_kept(tensor(low, 'u32'), 'i32'), loser)
      best_low: tensor(order_kept(segments(contenders, indices, total), 'u32'), 'i32')
    emit: order_kept(BITCAST(stacked([best_low, best_high], -1), to='i64'), dtype(x))
    examples:
      - {x: "i64[40, 2] in -9999999999..9999999999", i: "i32[40] in -1..3", graph: "UNSORTED_SEGMENT_MAX(x, i, 5)"}
      - {x: "u64[40] in 0..18446744073709551615", i: "i32[40] in -1..3", graph: "UNSORTED_SEGMENT_MIN(x, i, 5)"}
  - name: unsigned-mean
    stage: legalize
    match: MEAN(x, axes, **options)
    when: [dtype(x) == 'u64', fixed(axes)]
    emit: SUM(x, axes, **options) / like(max(prod(pick(shape(x), flat(axes))), 1), x)
    examples: [{x: "u64[2] = [9223372036854775809, 77]", graph: "MEAN(x, [0])"}]

  - name: many-axes-transposed
    stage: legalize
    match: TRANSPOSE(x, perm)
    let:
      moving: "[axis for axis in flat(perm) if not surely(shape(x)[axis] == 1)]"
      places: "[index(sorted(moving), axis) for axis in moving]"
      # Neighbours that stay neighbours move as one. These are the first of each run, in the result's order.
      heads: "[axis for i, axis in enumerate(moving) if i == 0 or places[i] != places[i - 1] + 1]"
      merged: "[prod(shape(x)[a:b]) for a, b in zip(sorted(heads), [*sorted(heads)[1:], rank(x)])]"
      order: "[index(sorted(heads), axis) for axis in heads]"
      first: "[*order[:2], *without(range(len(order)), order[:2])]"  # at most five runs, and it joins two
    when: rank(x) > 6
    cases:
      - {when: len(heads) <= 6, emit: "RESHAPE(TRANSPOSE(RESHAPE(x, merged), order), shape(result))"}
      - emit: RESHAPE(TRANSPOSE(TRANSPOSE(RESHAPE(x, merged), first), [index(first, i) for i in order]), shape(result))
    examples:
      - {x: "f32[n=2, 1, 2, 3, 2, 1, 2, 3]", perm: [0, 5, 3, 4, 2, 7, 1, 6]}
      - {x: "f32[n=2, 3, 2, 3, 2, 3, 2, 3, 2]", perm: [8, 1, 6, 3, 0, 5, 2, 7, 4]}
      - {x: "u16[2, 1, 2, 1, 2, 3, 2]", perm: [0, 1, 2, 5, 3, 4, 6]}
  - name: many-axes-reduced
    stage: legalize
    match: reduces(x, axes, **options)
    let:
      gone: distinct_axes(x, axes)
      # Gathered where the first of them is, which moves nothing if they are neighbours.
      others: without(range(rank(x)), gone)
      parts: "[others[:gone[0]], gone, others[gone[0]:]]"
      rows: RESHAPE(TRANSPOSE(x, [a for axes in parts for a in axes]), [prod(pick(shape(x), axes)) for axes in parts])
    when: [rank(x) > 6 or count(axes) > 4, fixed(axes)]
    emit: RESHAPE(reduces(rows, [1], keep_dims=True), shape(result))
    examples: [{x: "f32[n=2, 3, 2, 3, 2, 3, 2]", graph: "MEAN(x, [1, 3, -1])"}]
  - name: many-axes-broadcast
    stage: legalize
    match: broadcasts(x, y, **options)
    when: rank(result) > 4
    emit: "_on_flattened(lambda a, b: broadcasts(a, b, **options), [x, y], shape(result))"
    examples: [{x: "f32[n=2, 1, 2, 1, 2, 1, 2]", y: "f32[3, 1, 3, 1, 3, 1]", graph: "x - y"}]
  - name: many-axes-selected
    stage: legalize
    match: SELECT_V2(condition, x, y)
    when: rank(result) > 5
    emit: _on_flattened(SELECT_V2, [condition, x, y], shape(result))
    examples: [{condition: "bool[n=2, 1, 2, 1, 2, 1]", x: "f32[3, 1, 3, 1, 3]", y: "f32[]"}]
  - name: many-axes-multiplied
    stage: legalize
    match: BATCH_MATMUL(x, y, **options)
    let:
      batch: shape(result)[:-2]
      listed(m): RESHAPE(BROADCAST_TO(m, [*batch, *shape(m)[-2:]]), [prod(batch), *shape(m)[-2:]])
    when: rank(result) > 5
    emit: RESHAPE(BATCH_MATMUL(listed(x), listed(y), **options), shape(result))
    examples: [{x: "f32[n=2, 1, 2, 1, 3, 4]", y: "f32[3, 1, 3, 4, 2]", options: {}}]

  # One axis at a time, so that all the others can merge.
  - name: many-axes-sliced
    stage: legalize
    match: SLICE(x, begin, size)
    let:
      step(y, axis):
        let:
          rows: RESHAPE(y, three_axes(shape(y), axis))
          cut: part(rows, 1, flat(begin)[axis], shape(result)[axis])
        emit: RESHAPE(cut, replaced(shape(y), axis, shape(result)[axis]))
    when: rank(x) > 5
    emit: fold(step, x, range(rank(x)))
    examples: [{x: "f32[n=3, 3, 3, 3, 3, 3]", begin: [0, 1, 1, 0, 1, 1], size: [2, 2, 1, 2, 2, 2]}]
  - name: many-axes-strided
    stage: legalize
    match: STRIDED_SLICE(x, begin, end, strides)
    let:
      step(y, axis):
        let:
          rows: RESHAPE(y, three_axes(shape(y), axis))
          cut: sliced(rows, [1], [flat(begin)[axis]], [flat(end)[axis]], [flat(strides)[axis]])
        emit: RESHAPE(cut, replaced(shape(y), axis, shape(result)[axis]))
    when: rank(x) > 5
    emit: fold(step, x, range(rank(x)))
    examples:
      - {x: "f32[3, 3, 3, 3, 3, 3]", begin: [0, 2, 0, 0, 1, 0], end: [3, -4, 3, 3, 3, 3], strides: [2, -1, 2, 2, 1, 2]}
  - name: many-axes-padded
    stage: legalize
    match: ["PAD(x, pads)", "PADV2(x, pads, value)"]
    let:
      step(y, axis):
        let:
          rows, widths: "[RESHAPE(y, three_axes(shape(y), axis)), [[0, 0], values(pads)[axis], [0, 0]]]"
          padded: PAD(rows, widths) if value is None else PADV2(rows, widths, value)
        emit: RESHAPE(padded, replaced(shape(y), axis, shape(result)[axis]))
    when: rank(x) > 5
    emit: fold(step, x, range(rank(x)))
    examples:
      - {x: "f32[n=2, 1, 2, 1, 2, 2]", graph: "PAD(x, [[1, 0]] * 6)"}
      - {x: "i32[2, 1, 2, 1, 2, 2]", graph: "PADV2(x, [[0, 1]] * 6, 7)"}
