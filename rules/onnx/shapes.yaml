converters:
  - op: Constant
    let:
      numbers: "[x for x in [value, sparse_value, value_int, value_ints] if x is not None]"
      floats: given(value_float, value_floats)
    emit: tensor(numbers[0]) if numbers else tensor(floats, 'f32')
  - op: ConstantOfShape
    emit: FILL(flat(input), RESHAPE(given(value, 0.0), []))
  - {op: Identity, emit: input}
  - op: Shape
    emit: tensor(shape(data)[start:end], 'i64')
  - op: Reshape
    let:
      copies(size): not allowzero and (size == 0 if fixed(size) or not known(shape) else False)
    emit: |
      RESHAPE(data, [shape(data)[i] if i < rank(data) and copies(size) else size for i, size in enumerate(flat(shape))])
  - op: Flatten
    emit: RESHAPE(input, [prod(shape(input)[:axis]), prod(shape(input)[axis:])])
  - op: Squeeze
    let:
      gone: flat(axes) if axes is not None else [i for i, size in enumerate(shape(data)) if size == 1]
    requires: all([shape(data)[axis] == 1 for axis in gone])
    emit: RESHAPE(data, without(shape(data), gone))
  - op: Unsqueeze
    let:
      places: sorted([axis % (rank(data) + count(axes)) for axis in flat(axes)])
      widen(sizes, place): inserted(sizes, place, 1)
    emit: RESHAPE(data, fold(widen, shape(data), places))
  - op: Transpose
    emit: TRANSPOSE(data, given(perm, reversed(range(rank(data)))))
  - op: Concat
    emit: joined(inputs, axis)
  - op: Split
    let:
      size: shape(input)[axis]
      each: ceil_div(size, num_outputs or output_count)
      even: "[clamp(size - i * each, 0, each) for i in range(output_count)]"
    emit: pieces(input, axis, even if split is None else flat(split))
  - op: Slice
    let:
      places: range(count(starts)) if axes is None else flat(axes)
    emit: sliced(data, places, flat(starts), flat(ends), [1] * len(places) if steps is None else flat(steps))
  - op: Expand
    let:
      target: broadcast(shape(input), [max(size, 0) for size in flat(shape)])
    emit: BROADCAST_TO(RESHAPE(input, [*[1] * (len(target) - rank(input)), *shape(input)]), target)
  - op: Range
    cases:
      - when: not is_float(start)
        emit: iota(max(ceil_div(scalar(limit) - scalar(start), scalar(delta)), 0), dtype(start)) * delta + start
      - emit: iota(max(scalar(tensor(CEIL((limit - start) / delta), 'i32')), 0), 'f32') * delta + start
  - op: Pad
    since: 2
    let:
      amounts: flat(pads)
      pairs: zip(amounts[:rank(data)], amounts[rank(data):])
    cases:
      - when: [mode == 'constant', constant_value is None or all_equal(constant_value, 0)]
        emit: PAD(data, pairs)
      - when: mode == 'reflect'
        emit: MIRROR_PAD(data, pairs)
