# Ops work out only what is read. A classifier takes one token of its last layer, so that layer needs no others.
macros:
  # The one axis of which a slice keeps half at most, with start and stop as in Python; or None. Channels stay whole.
  _narrowing(sliced):
    let:
      x, begin, end, strides: "[operand(sliced, name) for name in ['x', 'begin', 'end', 'strides']]"
      axes: "[i for i in range(rank(x)) if not surely(shape(sliced)[i] == shape(x)[i])]"
      axis: axes[0]
      most: bounds(shape(sliced)[axis])[1]
      limit(numbers, mask, default): default if operand(sliced, mask) // 2 ** axis % 2 else flat(numbers)[axis]
      start, stop: "[limit(begin, 'begin_mask', 0), limit(end, 'end_mask', None)]"
    cases:
      - when:
          - is_float(x) and uses(x) == 1 and rank(x) == rank(sliced) and fixed(begin)
          - len(axes) == 1 and axis < rank(x) - 1 and 0 < 2 * most <= min(bounds(shape(x)[axis])[1], 2 ** 20)
        cases:
          - when: [end is None, "fixed([shape(x), shape(sliced)])"]
            emit: "[axis, flat(begin)[axis], flat(begin)[axis] + most]"
          - when:
              - end is not None and fixed(end) and all_equal(strides, 1)
              - start == 0 or stop is None and start < 0 or shape(sliced)[axis] > 0  # XNNPACK fails on empty products
            emit: "[axis, start, stop]"
      - emit: None
  _along_only(x, axis, start, stop):
    let:
      only(n): replaced([0] * rank(x), axis, n)
    cases:
      - {when: fixed(shape(x)), emit: "sliced(x, [axis], [start], [given(stop, 2 ** 31)], [1])"}
      - emit: |  # needs no arithmetic on sizes
          STRIDED_SLICE(x, only(start), only(stop or 0), [1] * rank(x),
                        end_mask=2 ** rank(x) - 1 - (0 if stop is None else 2 ** axis))
  # What an operand gives to such a slice of its op's result; None if that depends on sizes, or would copy a weight.
  _share_of(x, sliced):
    let:
      axis, start, stop: _narrowing(sliced)
      own: axis + rank(x) - rank(sliced)
    cases:
      - {when: "own < 0 or shape(x)[own] == 1", emit: x}
      - when:
          - shape(x)[own] == shape(operand(sliced, 'x'))[axis]
          - not fixed(x) or adjustable(x) or count(x) // shape(x)[own] * shape(sliced)[axis] <= 2 ** 12
        emit: _along_only(x, own, start, stop)
      - emit: None

rewrites:
  - name: slice-before-rows
    stage: narrow
    match:
      - slices(unary(x, **options), *limits, **masks)
      - slices(along_last_axis(x, **options), *limits, **masks)
      - slices(reduces(x, axes, keep_dims=True), *limits, **masks)
      - slices(FULLY_CONNECTED(x, w, b, activation=activation), *limits, **masks)
    let:
      some: _along_only(x, *_narrowing(result))
    when:
      - _narrowing(result) and is_float(x) and not made_by(operand(result, 'x'), 'random')
      - axes is None or (fixed(axes) and _narrowing(result)[0] not in [axis % rank(x) for axis in flat(axes)])
    cases:
      - {when: w is not None, emit: "FULLY_CONNECTED(some, w, b, activation=activation)"}
      - {when: axes is not None, emit: "reduces(some, axes, keep_dims=True)"}
      - emit: along_last_axis(some, **options) if unary is None else unary(some, **options)
    examples:
      - x: f32[n=2, 5, 3]
        w: const f32[4, 3]
        graph: part(SOFTMAX(GELU(FULLY_CONNECTED(x - MEAN(x, [2], keep_dims=True), w))), 1, 3, 2)
  - name: slice-before-pairs
    stage: narrow
    match: slices(broadcasts(x, y, **options), *limits, **masks)
    let:
      shares: "[_share_of(x, result), _share_of(y, result)]"
    when: ["_narrowing(result)", "not made_by(operand(result, 'x'), 'PRELU')", None not in shares]
    emit: broadcasts(*shares, **options)
    examples: [{x: "f32[2, 4, 3]", y: "f32[4, 1]", c: "const f32[3]", graph: "part(RELU(x * y - c), 1, 1, 1)"}]
  - name: slice-before-product
    stage: narrow
    match: slices(BATCH_MATMUL(x, y, adj_y=adj_y), *limits, **masks)
    when: [_narrowing(result), "_narrowing(result)[0] == rank(result) - 2", "_share_of(x, result) is not None"]
    emit: BATCH_MATMUL(_share_of(x, result), y, adj_y=adj_y)
    examples: [{x: "f32[5, 3]", y: "f32[2, 3, 4]", graph: "part(x @ y, 1, 2, 2)"}]
  - name: slice-before-transpose
    stage: narrow
    match: slices(TRANSPOSE(x, perm), *limits, **masks)
    let:
      axis, start, stop: _narrowing(result)
    when: [_narrowing(result), fixed(perm)]
    emit: TRANSPOSE(_along_only(x, flat(perm)[axis], start, stop), perm)
    examples: [{x: "f32[3, 4, 5]", y: "f32[4, 5, 2]", graph: "part(TRANSPOSE(x, [1, 0, 2]) @ y, 1, 1, 1)"}]
  - name: slice-before-reshape  # which leaves that axis as it is
    stage: narrow
    match: slices(RESHAPE(x, target), *limits, **masks)
    let:
      axis, start, stop: _narrowing(result)
      whole: shape(operand(result, 'x'))
      place(sizes, i): "[prod(sizes[:i]), sizes[i]]"
      same_axes: "[i for i in range(rank(x)) if surely(place(shape(x), i) == place(whole, axis))]"
      sizes: "[size if fixed(size) else -1 for size in shape(result)]"
    when: [_narrowing(result), same_axes, "len([size for size in sizes if size < 1]) <= 1 and 0 not in sizes"]
    emit: RESHAPE(_along_only(x, same_axes[0], start, stop), sizes)
    examples: [{x: "f32[n=2, 4, 2, 3]", graph: "part(RESHAPE(EXP(x), [-1, 4, 6]), 1, 3, 1)"}]
  - name: slice-before-concatenation
    stage: narrow
    match: slices(CONCATENATION(*parts, axis=axis), *limits, **masks)
    when: [_narrowing(result), "_narrowing(result)[0] != axis % rank(result)"]
    emit: CONCATENATION([_along_only(x, *_narrowing(result)) for x in parts], axis=axis)
    examples: [{x: "f32[2, 4, 3]", y: "f32[1, 4, 3]", graph: "part(joined([x, EXP(y)], 0), 1, 0, 2)"}]
