# The places of the largest and smallest elements.
macros:
  _extreme_index(op, data, axis, keepdims, select_last_index):
    let:
      place: axis % rank(data)
      found: shape(data)[place] - 1 - op(REVERSE_V2(data, [place]), place) if select_last_index else op(data, place)
    emit: unsqueezed(found, place) if keepdims else found
  _order_reversed(x): -x if is_float(x) else complement(x)  # negating the least integer would overflow

converters:
  - op: ArgMax
    emit: _extreme_index(ARG_MAX, data, axis, keepdims, select_last_index)
    examples:
      - {data: "f32[n=2, 3, 4]", axis: -2}
      - {data: "i32[2, n=9] in 0..2", axis: 1, keepdims: 0, select_last_index: 1}
      - {data: "i64[3] = [9007199254740992, 9007199254740993, 5]", keepdims: 0}
  - op: ArgMin
    emit: _extreme_index(ARG_MIN, data, axis, keepdims, select_last_index)
    examples: [{data: "f32[3] = [inf, -inf, -inf]", select_last_index: 1}, {data: "u8[n=4, 5]", axis: -1}]
  - op: TopK
    ignores: sorted  # a sorted result serves either way
    let:
      oriented(x): x if largest else _order_reversed(x)
      best, places: TOPK_V2(oriented(moved_axis(X, axis, -1)), scalar(K))
    emit:
      Values: moved_axis(oriented(best), -1, axis)
      Indices: tensor(moved_axis(places, -1, axis), 'i64')
    examples:
      - {X: "f32[n=2, 5, 3]", K: [2], axis: 1}
      - {X: "f32[2, 5]", K: "i64[1] = [3]", largest: 0}
      - {X: "f32[2, 5]", k: 5, opset: 9}
      - {X: "f32[2, 5]", K: [0]}
      - {X: "i64[4] = [-9223372036854775808, 7, 7, 9223372036854775807]", K: [3], largest: 0}
      - {X: "u64[3] = [1, 18446744073709551615, 7]", K: [2]}
      - {X: "u8[n=2, 9]", K: [4], largest: 0}
