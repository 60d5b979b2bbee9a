# Ops that make a tensor from a few numbers, or from the positions in one.
macros:
  # How far each place of a matrix lies above the diagonal.
  _diagonal_offsets(rows, columns): iota(columns)[None] - iota(rows)[:, None]

converters:
  - op: Constant
    let:
      numbers: "[x for x in [value, sparse_value, value_int, value_ints] if x is not None]"
    cases:
      - {when: numbers, emit: "tensor(numbers[0])"}
      - when: [value_string is None, value_strings is None]
        emit: tensor(given(value_float, value_floats), 'f32')
    examples: [{value: "u8[2, 3]"}, {value_int: -3}, {value_ints: [1, 2]}, {value_floats: [1, 2]}, {value_float: 0.0}]

  - op: ConstantOfShape
    emit: FILL([max(size, 0) for size in flat(input)], RESHAPE(given(value, 0.0), []))
    examples:
      - {input: [2, 3]}
      - {input: "i64[2] = [2, 3]", value: "i8[1] = [-7]"}
      - {input: "i64[2] = [0, 3]", value: "bool[1] = [true]"}
      - {input: [], value: "i64[1] = [5000000000]"}

  - op: Range
    let:
      first, stop, step: "[RESHAPE(x, []) for x in [start, limit, delta]]"
      span: tensor(stop, 'i64') if all_equal(first, 0) else tensor(stop, 'i64') - tensor(first, 'i64')
      stride: tensor(step, 'i64')
      length:
        cases:
          - {when: is_float(start), emit: "scalar(tensor(CEIL((stop - first) / step), 'i32'))"}
          - when: [known(step), known(span) or abs(scalar(step)) == 1]
            emit: ceil_div(scalar(span), scalar(step))
          - emit: scalar(onnx.Div(span + stride - MAXIMUM(MINIMUM(stride, 1), -1), stride))
      is_short: (scalar(stop) - scalar(first)) * scalar(step) <= 2**31 * scalar(step) ** 2
    when: not fixed([first, stop, step]) or is_short or refuse('it has over 2**31 elements, too many for an axis')
    ignores: stash_type  # floats are counted in f32
    emit: iota(max(length, 0), dtype(start)) * step + first
    examples:
      - {start: 1, limit: "i64[] = 7", delta: 1}
      - {start: "i32[] = 10", limit: "i32[] = 3", delta: "i32[] = -3"}
      - {start: "i64[] = 5000000000", limit: "i64[] = 15000000001", delta: "i64[] = 5000000000"}
      - {start: "i16[] = 5", limit: "i16[] = 3", delta: "i16[] = 1"}
      - {start: "f32[] = 1", limit: "f32[] = 2.1", delta: 0.25}
      - {start: 9, limit: 0, delta: -2}

  - op: EyeLike
    let:
      type: dtype(input) if dtype is None else onnx_type(dtype)
    emit: tensor(_diagonal_offsets(*shape(input)) == clamp(k, -FAR_INDEX, FAR_INDEX), type)
    examples: [{input: "i32[n=3, 4]", k: 1, dtype: 1}, {input: "f32[3, 2]", k: -1}]

  - op: Trilu
    let:
      offsets: _diagonal_offsets(*shape(input)[-2:])
      edge: 0 if k is None else clamp(scalar(k), -FAR_INDEX, FAR_INDEX)
    emit: SELECT_V2(offsets >= edge if upper else offsets <= edge, input, like(0, input))
    examples:
      - {input: "f32[2, n=3, m=4]"}
      - {input: "i64[4, 3]", k: "i64[] = -1", upper: 0}
      - {input: "f32[2, 2] = [1, inf, -inf, 2]", k: 5000000000, upper: 0}
      - {input: "bool[0, 3]", k: 1}

  - op: OneHot
    let:
      size: max(scalar(tensor(depth, 'i64')), 0)
      whole: indices if dtype(indices) == 'i32' else tensor(indices, 'i64')
      places: whole if bounds(whole)[0] >= 0 else SELECT_V2(whole < 0, whole + size, whole)
    emit: ONE_HOT(places, size, values[1], values[0], axis=axis % (rank(indices) + 1))
    examples:
      - {indices: "i64[n=5] = [0, -1, 3, -4, 2]", depth: 3, values: [0.5, 2.0]}
      - {indices: "f32[2, 2] = [1, 0, -2, 3]", depth: "f32[] = 4", values: "f32[2]", axis: -2}
      - {indices: "i64[1] = [1]", depth: [3], values: [0, 1], axis: 0}
