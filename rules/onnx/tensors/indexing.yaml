# Ops that pick elements: by index, by a mask, or by being the first of their kind.
macros:
  flat_positions(coordinates, sizes):
    about: Coordinates along the last axis, as positions in a flattened tensor of these sizes.
    let:
      places: tensor(from_start(coordinates, sizes), 'i32')
    cases:
      - {when: len(sizes) == 1, emit: "squeezed(places, -1)"}
      - emit: SUM(places * tensor([prod(sizes[i + 1:]) for i in range(len(sizes))], 'i32'), [rank(places) - 1])
  _true_positions(flags): squeezed(WHERE(flags), 1)

  # Numbers the distinct elements of a vector, in rising order or as they appear.
  # Gives each element's number, and how many numbers there are.
  _numbered_kinds(vector, in_order):
    let:
      kinds, numbers: UNIQUE(vector)
      total: count(kinds)
      falling: TOPK_V2(kinds, total)[1]
      ranks: total - 1 - UNSORTED_SEGMENT_SUM(iota(total), falling, total)
    emit: "[GATHER(ranks, numbers) if in_order else numbers, total]"

converters:
  - op: Gather
    let:
      place: axis % rank(data)
      size: shape(data)[axis]
      low, high: bounds(indices)
      start: wrapped(scalar(indices) if count(indices) == 1 else low, size)
      spans_a_run: fixed(indices) and (low >= 0 or high < 0) and high - low + 1 == count(indices)
      counts_up: all_equal(RESHAPE(indices, [-1]) - iota(count(indices), dtype(indices)), low)
      is_run: count(indices) == 1 or spans_a_run and counts_up
    requires: not fixed(indices) or count(indices) == 0 or -size <= low and high < size
    cases:
      - when: [known(indices), is_run]  # a slice is delegated, and follows any layout
        emit: |
          RESHAPE(part(data, place, start, count(indices)),
                  [*shape(data)[:place], *shape(indices), *shape(data)[place + 1:]])
      - emit: GATHER(data, from_start(indices, size), axis=place)
    examples:
      - {data: "f32[2, n=4]", indices: -1, axis: 1}
      - {data: "f32[n=5, 2]", indices: [[1, 2], [3, 4]]}
      - {data: "f32[n=5, 2]", indices: [-3, -2]}
      - {data: "f32[n=5, 2]", indices: [-1, 0, 1]}
      - {data: "u16[2, 4]", indices: "i32[2, 3] in -4..3", axis: -1}
      - {data: "bool[4]", indices: "i64[] = -4"}
      - {data: "f32[n=0, 2]", indices: "i64[m=0]"}

  - op: GatherElements
    let:
      reached: SLICE(data, [0] * rank(data), replaced(shape(indices), axis, shape(data)[axis]))
      places: moved_axis(from_start(indices, shape(data)[axis]), axis, -1)
      last: rank(data) - 1
    requires: all([a <= b for a, b in without(zip(shape(indices), shape(data)), [axis])])
    emit: moved_axis(GATHER(moved_axis(reached, axis, -1), places, axis=last, batch_dims=last), -1, axis)
    examples:
      - {data: "f32[n=3, 4, 2]", indices: "i64[n=3, 5, 2] in -4..3", axis: 1}
      - {data: "i64[3, 4]", indices: "i32[5, 2] in -3..2"}
      - {data: "bool[4]", indices: [3, -1, 0]}
      - {data: "f32[n=0, 4]", indices: "i64[n=0, 2]", axis: -1}

  - op: GatherND
    let:
      end: batch_dims + shape(indices)[-1]
      sizes: shape(data)[batch_dims:end]
      rows: RESHAPE(data, [*shape(data)[:batch_dims], prod(sizes), *shape(data)[end:]])
    cases:
      - {when: batch_dims == 0, emit: "GATHER_ND(data, from_start(indices, sizes))"}
      - emit: GATHER(rows, flat_positions(indices, sizes), axis=batch_dims, batch_dims=batch_dims)
    examples:
      - {data: "f32[n=3, 4, 2]", indices: "i64[5, 2] in -3..2"}
      - {data: "bool[3, 4]", indices: [2, -1]}
      - {data: "f32[n=0, 4]", indices: "i64[m=0, 1]"}
      - {data: "i32[n=2, 3, 4, 2]", indices: "i64[n=2, 5, 2] in -3..2", batch_dims: 1}
      - {data: "f32[2, 3, 4]", indices: "i64[2, 1] in -3..2", batch_dims: 1}

  - op: ReverseSequence
    emit: REVERSE_SEQUENCE(input, sequence_lens, seq_dim=time_axis, batch_dim=batch_axis)
    examples:
      - {input: "f32[t=4, 3, 2]", sequence_lens: "i64[3] = [4, 1, 3]"}
      - {input: "u8[2, 4]", sequence_lens: [0, 3], batch_axis: 0, time_axis: 1}

  - op: Compress
    let:
      x: RESHAPE(input, [count(input)]) if axis is None else input
      place: given(axis, 0) % rank(x)
    emit: onnx.Gather(x, _true_positions(condition[:shape(x)[place]]), axis=place)
    examples:
      - {input: "f32[n=3, 2]", condition: "bool[4] = [false, true, false, true]"}
      - {input: "i8[2, 3]", condition: [true, false, true], axis: -1}
      - {input: "f32[2, 3]", condition: "bool[2] = [false, false]", axis: 0}

  - op: NonZero
    emit: TRANSPOSE(WHERE(RESHAPE(tensor(X, 'bool'), shape(X) or [1])), [1, 0])
    examples: [{X: "f32[n=2, 3] = [0, 0.5, nan, -1, 0, 0]"}, {X: "bool[2] = [false, false]"}, {X: "i64[n=0, 2]"}]

  - op: Unique
    let:
      x: RESHAPE(X, [count(X)]) if axis is None else X
      place: given(axis, 0) % rank(x)
      length, width: "[shape(x)[place], prod(without(shape(x), [place]))]"
      # Slices are told apart column by column, each refining the numbers that those before it gave.
      ranks, rank_count: _numbered_kinds(RESHAPE(moved_axis(x, place, -1), [count(x)]), True)
      columns: RESHAPE(tensor(ranks, 'i64'), [width, length])
      refine(state, i): "[tensor(_numbered_kinds(state[0] * rank_count + columns[i], True)[0], 'i64')]"
      keys: x if rank(x) == 1 else repeated(width, refine, [zeros([length], 'i64')])[0]
      numbers, total: _numbered_kinds(keys, sorted)
      first: UNSORTED_SEGMENT_MIN(iota(length), numbers, total)
    emit:
      Y: GATHER(x, first, axis=place)
      indices: tensor(first, 'i64')
      inverse_indices: tensor(numbers, 'i64')
      counts: tensor(UNSORTED_SEGMENT_SUM(FILL([length], 1), numbers, total), 'i64')
    examples:
      - {X: "f32[n=6] = [2, 1, 1, -inf, 4, 2]", sorted: 0, output_count: 4}
      - {X: "i64[3, 4] in -2..2", output_count: 4}
      - {X: "i8[n=9, 2] in -1..1", axis: 0, output_count: 4}
      - {X: "i64[n=2, 9] in 0..1", axis: -1, sorted: 0, output_count: 4}
      - {X: "f32[n=0]", output_count: 4}
