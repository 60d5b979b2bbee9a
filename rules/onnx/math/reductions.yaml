# Reductions over whole axes.
macros:
  # `function(data, axes, keep_dims=True)` with ONNX's attributes. Kept axes let the op run in any layout.
  _reduced(function, data, axes, keepdims, noop_with_empty_axes=0):
    let:
      listed: flat(given(axes, [])) or ([] if noop_with_empty_axes else range(rank(data)))
      places: sorted([axis % rank(data) for axis in listed]) if fixed(listed) else axes
      result: function(data, places, keep_dims=True)
    cases:
      - when: axes is not None and not fixed(count(axes))
        emit: _over_open_axes(function, data, axes, keepdims, noop_with_empty_axes)
      - {when: keepdims, emit: result}
      - {when: fixed(listed), emit: "RESHAPE(result, without(shape(data), places))"}
      - emit: SUM(result, places)  # drops the axes of size 1 that only the run can tell

  # Only the run can tell how many axes there are. None at all means every one, unless that is to change nothing.
  _over_open_axes(function, data, axes, keepdims, noop_with_empty_axes):
    let:
      reason: "'the rank of its result depends on how many `axes` there are; pin their number with --shape'"
      every: iota(0 if noop_with_empty_axes or count(axes) > 0 else rank(data), dtype(axes))
    when: keepdims or refuse(reason)
    emit: function(data, joined([axes, every], 0), keep_dims=True)

  # A size to broadcast against x. As a scalar it would keep the runtime from knowing shapes before the invoke.
  _size_beside(size, x): tensor([size] if rank(x) else size, 'i32')
  averaged(sums, terms):
    about: Sums divided by their number of terms, which may be an open size.
    emit: sums / (as_real(terms) if fixed(terms) else tensor(_size_beside(terms, sums), 'f32'))

  # `result`, or `neutral` if the run finds that x has nothing along `axes`.
  _unless_empty(x, axes, result, neutral):
    let:
      least: min(shape(x) if is_tensor(axes) else pick(shape(x), axes) or [1])
    emit: result if surely(least > 0) else SELECT_V2(_size_beside(least, result) > 0, result, like(neutral, x))

  # Runs a reducing op. A vector of sizes gives a size, and an empty tensor gives `neutral`.
  _combined(op, of_sizes, neutral, x, axes):
    let:
      result: op(x, axes, keep_dims=True)
    cases:
      - when: [known(x), not fixed(x), rank(x) == 1, not is_tensor(axes), "axes == [0]"]
        emit: like([fold(of_sizes, neutral if neutral in [0, 1] else flat(x)[0], flat(x))], x)
      - match: {x: "FILL(_, value)"}  # a mask of ones sums to a size
        when: [neutral == 0, dtype(x) == 'i64', "all_equal(value, 1)", fixed(axes), "shape(result) == [1] * rank(x)"]
        emit: RESHAPE(like([count(x)], x), shape(result))
      - {when: count(x) == 0, emit: "FILL(shape(result), like(neutral, x))"}
      # The runtime starts from the largest finite float, and narrow integers are widened to another range.
      - when: neutral not in [0, 1] and dtype(x) not in ['i32', 'i64']
        emit: _unless_empty(x, axes, result, neutral)
      - emit: result
  _sum_over(x, axes, keep_dims): "_combined(SUM, lambda a, b: a + b, 0, x, axes)"
  _mean_over(x, axes, keep_dims): |  # of nothing it is undefined, and 0 in ONNX Runtime
    _sum_over(x, axes, True) if surely(count(x) == 0) else _unless_empty(x, axes, MEAN(x, axes, keep_dims=True), 0)
  _product_over(x, axes, keep_dims): "_combined(REDUCE_PROD, lambda a, b: a * b, 1, x, axes)"
  _greatest_over(x, axes, keep_dims): |
    _combined(REDUCE_ANY if dtype(x) == 'bool' else REDUCE_MAX, lambda a, b: max(a, b), type_limits(dtype(x))[0],
             x, axes)
  _least_over(x, axes, keep_dims): |
    _combined(REDUCE_ALL if dtype(x) == 'bool' else REDUCE_MIN, lambda a, b: min(a, b), type_limits(dtype(x))[1],
             x, axes)
  _log_sum_exp_over(x, axes, keep_dims):
    let:  # the peak is taken out so that EXP cannot overflow, but an infinite one would leave inf - inf
      peak: _greatest_over(x, axes, True)
      finite: MINIMUM(MAXIMUM(peak, -3.4028234e38), 3.4028234e38)
    emit: SELECT_V2(ABS(peak) == inf, peak, LOG(_sum_over(EXP(x - finite), axes, True)) + finite)

converters:
  - op: ReduceSum
    emit: _reduced(_sum_over, data, axes, keepdims, noop_with_empty_axes)
    examples:
      - {data: "f32[n=2, 3, 4]", axes: [-1, 0], keepdims: 0}
      - {data: "f32[2, 3, 4]", axes: "i64[1] = [-2]", keepdims: 0}
      - {data: "f32[2, 3]", axes: [1], opset: 11}
      - {data: "f32[2, 3, 4]", axes: "i64[k=2] = [-1, 0]"}
      - {data: "f32[2, 3]", axes: "i64[k=0]"}
      - {data: "f32[2, 3]", noop_with_empty_axes: 1}
      - {data: "f32[2, 0]", axes: [1]}
      - {data: "f32[]"}
      - {data: "i64[2] = [4294967297, 2]"}
      - {data: "f32[2, 1, 2, 3, 2, 2, 2]", axes: [1, 3, 5]}
      - {data: "f32[2, 2, 2, 2, 2, 2, 2]", axes: [0, 2, 4, 6]}
  - op: ReduceMean
    emit: _reduced(_mean_over, data, axes, keepdims, noop_with_empty_axes)
    examples:
      - {data: "f32[n=2, 3, h=4, 5]", axes: [2, 3]}
      - {data: "i32[4, 3]", axes: [-1], keepdims: 0}
      - {data: "f32[2, n=0]", axes: [1]}
      - {data: "f32[2, 0]", axes: [1]}
  - op: ReduceProd
    emit: _reduced(_product_over, data, axes, keepdims, noop_with_empty_axes)
    examples:
      - {data: "f32[n=2, 3]", axes: [0]}
      - {data: "i64[2] = [3000001, -3000001]", keepdims: 0}
      - {data: "f32[2, 0]", axes: [1]}
      - {x: "f32[n=2, 3]", graph: "sizes = Shape(x) total = ReduceProd(sizes) y = Reshape(x, total)"}
  - op: ReduceMax
    emit: _reduced(_greatest_over, data, axes, keepdims, noop_with_empty_axes)
    examples:
      - {data: "f32[n=2, 3]", axes: [-1], keepdims: 0}
      - {data: "bool[4, 2]", axes: [1]}
      - {data: "u8[4, 2]"}
      - {data: "f32[2, n=0]", axes: [1]}
      - {data: "f32[2, 0]", axes: [1]}
  - op: ReduceMin
    emit: _reduced(_least_over, data, axes, keepdims, noop_with_empty_axes)
    examples:
      - {data: "i64[2] = [9007199254740995, 9007199254740993]"}
      - {data: "bool[4, 2]", axes: "i64[1] = [1]", keepdims: 0}
      - {data: "i8[2, n=0]", axes: [1]}
      - {data: "f32[2, 0]", axes: [1]}
  - op: ReduceL1
    emit: _reduced(_sum_over, onnx.Abs(data), axes, keepdims, noop_with_empty_axes)
    examples: [{data: "f32[n=2, 3]", axes: [-1]}, {data: "i64[2, 3]", keepdims: 0}]
  - op: ReduceSumSquare
    emit: _reduced(_sum_over, data * data, axes, keepdims, noop_with_empty_axes)
    examples: [{data: "f32[n=2, 3]", axes: [-1]}, {data: "i32[2, 3]", keepdims: 0}]
  - op: ReduceL2
    let:
      x: tensor(data, 'f32')
    emit: like(SQRT(_reduced(_sum_over, x * x, axes, keepdims, noop_with_empty_axes)), data)
    examples: [{data: "f32[n=2, 3]", axes: [-1]}, {data: "i32[2, 3]", keepdims: 0}, {data: "f32[0]"}]
  - op: ReduceLogSum
    emit: like(LOG(tensor(_reduced(_sum_over, data, axes, keepdims, noop_with_empty_axes), 'f32')), data)
    examples: [{data: "f32[n=2, 3] in 0.1..9", axes: [-1]}, {data: "f32[2, 0]", axes: [1]}]
  - op: ReduceLogSumExp
    emit: like(_reduced(_log_sum_exp_over, tensor(data, 'f32'), axes, keepdims, noop_with_empty_axes), data)
    examples:
      - {data: "f32[3, 2] = [1000, 1001, -1000, -1001, -inf, 2]", axes: [1], keepdims: 0}
      - {data: "f32[n=2, 3]", axes: "i64[1] = [0]"}
      - {data: "f32[2, 0]", axes: [1]}
