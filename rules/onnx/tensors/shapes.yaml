# Ops that read, change or cut the shape of a tensor.
macros:
  # Which of `total` axes are among `axes`, a tensor.
  _axis_flags(axes, total): REDUCE_ANY(iota(total, 'i64')[:, None] == RESHAPE(from_start(axes, total), [1, -1]), [1])

converters:
  - op: Identity
    emit: input
    examples: [{input: "u16[n=2, 3]"}]

  - op: Shape
    emit: tensor(shape(data)[start:end], 'i64')
    examples:
      - {data: "f32[n=2, 3, 4]"}
      - {data: "f32[2, n=3, 4]", start: -2, end: 10}
      - {data: "f32[2, 3]", start: 2, end: 1}

  - op: Size
    emit: tensor(count(data), 'i64')
    examples: [{data: "f32[n=2, 3, m=4]"}, {data: "bool[]"}]

  - op: Reshape
    let:
      # A size of the data itself is taken as it is, so that equal sizes stay provably equal.
      is_literal(size): not fixed(size) and surely(size >= 0) and empty_without(size, data)
      copies(i, size): not allowzero and i < rank(data) and not is_literal(size) and size == 0
      target: "[shape(data)[min(i, rank(data) - 1)] if copies(i, size) else size for i, size in enumerate(flat(shape))]"
    ignores: consumed_inputs
    emit: RESHAPE(data, target)
    examples:
      - {data: "f32[n=2, 3, 4]", shape: [0, -1, 2]}
      - {data: "f32[2, 3, 4]", shape: "i64[3] = [-1, 0, 2]"}
      - {data: "f32[0, 3, 4]", shape: [3, 4, 0], allowzero: 1}
      - {data: "f32[2, 0, 4]", shape: [0, -1, 2]}
      - {data: "u64[1, 1]", shape: []}
      - {data: "f32[2, 3]", other: "f32[n=0, m=3]", graph: "sizes = Shape(other) y = Reshape(data, sizes)"}
      - {data: "f32[k=2, 3]", other: "f32[n=0, m=3]", graph: "sizes = Shape(other) y = Reshape(data, sizes)"}
      - {data: "bool[]", shape: [1, -1]}

  - op: Flatten
    emit: RESHAPE(input, [prod(shape(input)[:axis]), prod(shape(input)[axis:])])
    examples:
      - {input: "f32[n=2, 3, m=4]"}
      - {input: "i8[2, 3, 4]", axis: -1}
      - {input: "f32[2, 0]", axis: 0}

  - op: Squeeze
    cases:
      - name: every axis of size 1
        when: axes is None or count(axes) == 0
        let:
          drop(x, axis): "branch(shape(x)[axis] == 1, lambda: squeezed(x, axis), lambda: x)"
        emit: fold(drop, data, reversed(range(rank(data))))
      - when: fixed(axes)
        requires: all([shape(data)[axis] == 1 for axis in flat(axes)])
        emit: RESHAPE(data, without(shape(data), flat(axes)))
      - let:
          kept: RESHAPE(WHERE(~_axis_flags(axes, rank(data))), [rank(data) - count(axes)])
        emit: RESHAPE(data, GATHER(tensor(shape(data), 'i32'), kept))
    examples:
      - {data: "f32[1, 3, 1, 2]"}
      - {data: "f32[2, 1, 4]", axes: []}
      - {data: "f32[n=1, m=3, 1]", axes: [-1, 0]}
      - {data: "f32[1, 3, 1, 2]", axes: "i64[2] = [-2, 0]"}
      - {data: "i64[1, 3]", axes: [0], opset: 11}

  - op: Unsqueeze
    let:
      total: rank(data) + count(axes)
    cases:
      - when: fixed(axes)
        let:
          widen(sizes, place): inserted(sizes, place, 1)
        emit: RESHAPE(data, fold(widen, shape(data), sorted([axis % total for axis in flat(axes)])))
      - let:
          is_old: tensor(~_axis_flags(axes, total), 'i32')
        emit: RESHAPE(data, GATHER(tensor([1, *shape(data)], 'i32'), CUMSUM(is_old, 0) * is_old))
    examples:
      - {data: "f32[n=2, 3]", axes: [-1, 0, 2]}
      - {data: "f32[n=2, 3]", axes: "i64[2] = [-1, 1]"}
      - {data: "bool[]", axes: [0], opset: 11}

  - op: Transpose
    emit: TRANSPOSE(data, given(perm, reversed(range(rank(data)))))
    examples:
      - {data: "u64[n=2, 3, 4]"}
      - {data: "f32[2, 3, 2, 2, 3, 2, 2]", perm: [0, 1, 4, 5, 2, 3, 6]}
      - {data: "f32[2, 3, 2, 2, 3, 2, 2]"}
      - {data: "f32[n=0, 3]"}
      - {data: "f32[]"}

  - op: Concat
    emit: joined(inputs, given(axis, 1))
    examples:
      - {inputs: ["f32[2, n=0, 3]", "f32[2, m=1, 3]"], axis: -2}
      - {inputs: ["u32[2]", "u32[0]", "const u32[3]"], axis: 0}
      - {inputs: ["bool[2, 1]", "bool[2, 2]"], axis: 1}

  - op: Split
    since: 2
    let:
      size: shape(input)[axis]
      each: ceil_div(size, num_outputs or output_count)
      even: "[clamp(size - i * each, 0, each) for i in range(output_count)]"
      lengths: even if split is None else [max(length, 0) for length in flat(split)]
    requires: [sum(lengths) == size, (num_outputs or output_count) == output_count]
    emit: pieces(input, axis, lengths)
    examples:
      - {input: "f32[n=2, 6]", axis: -1, num_outputs: 3, output_count: 3}
      - {input: "bool[n=7]", num_outputs: 4, output_count: 4}
      - {input: "f32[5, 2]", split: [2, 0, 3], output_count: 3, opset: 11}
      - {input: "i64[5, 2]", split: "i64[3] = [2, 0, 3]", output_count: 3}

  - op: Slice
    let:
      places: range(count(starts)) if axes is None else flat(axes)
    emit: sliced(data, places, flat(starts), flat(ends), [1] * len(places) if steps is None else flat(steps))
    examples:
      - {data: "f32[n=4, 5]", starts: [1, -3], ends: [9223372036854775807, -1]}
      - {data: "f32[n=4, 5]", starts: [-1], ends: [-9223372036854775807], axes: [0], steps: [-1]}
      - {data: "f32[n=0, 5]", starts: [-1], ends: [-9223372036854775807], axes: [0], steps: [-1]}
      - {data: "u8[4, n=9]", starts: [1], ends: [1000], axes: [-1], steps: [3]}
      - {data: "f32[4, 5]", starts: [2], ends: [0], opset: 9}
      - {data: "f32[4, 5]", starts: [1], ends: [4], axes: [1], steps: [9223372036854775807]}
      - {data: "f32[4, 5]", starts: "i64[1] = [3]", ends: "i64[1] = [1]"}
      - data: f32[4, 5, 6]
        starts: i64[2] = [20, 1]
        ends: i64[2] = [-20, 3]
        axes: i64[2] = [-1, 0]
        steps: i64[2] = [-2, 1]

  - op: Expand
    let:
      target: broadcast(shape(input), [max(size, 0) for size in flat(shape)])
    emit: BROADCAST_TO(RESHAPE(input, [*[1] * (len(target) - rank(input)), *shape(input)]), target)
    examples:
      - {input: "f32[n=3, 1]", shape: [2, 1, 4]}
      - {input: "bool[3, 1]", shape: "i64[3] = [2, 1, 4]"}
      - {input: "f32[n=0, 1]", shape: [2, 1, 4]}
      - {input: "u32[2, 3]", shape: [1]}

  - op: Tile
    since: 6
    emit: TILE(input, [max(times, 0) for times in flat(repeats)])
    examples:
      - {input: "f32[n=2, 3]", repeats: [2, 1]}
      - {input: "i8[2, 3]", repeats: "i64[2] = [3, 2]"}
      - {input: "f32[2, 3]", repeats: "i64[2] = [0, 2]"}
      - {input: "f32[n=0, 3]", repeats: [2, 2]}
