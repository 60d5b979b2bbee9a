# Ops that write into a copy of a tensor. Where indices repeat and nothing is reduced, the last update wins.
macros:
  # `x` with `block` written at `starts`.
  _overwritten(x, block, starts):
    let:
      partial: "[axis for axis in range(rank(x)) if not surely(shape(block)[axis] == shape(x)[axis])]"
      axis: partial[0]
      stop: starts[axis] + shape(block)[axis]
    cases:
      - {when: not partial, emit: block}
      - when: [len(partial) == 1, fixed(stop)]  # delegated
        emit: joined([part(x, axis, 0, starts[axis]), block, part(x, axis, stop, shape(x)[axis] - stop)], axis)
      - emit: DYNAMIC_UPDATE_SLICE(x, block, starts)

  scattered_rows(rows, positions, updates, reduction):
    about: "`rows` with `updates` combined into those at `positions`, a vector of i32 with nothing negative."
    let:
      total: shape(rows)[0]
      both: joined([rows, updates], 0)
      owners: joined([iota(total), positions], 0)
      is_narrow: is_float(rows) or bits(dtype(rows)) < 32 or dtype(rows) == 'i32'
      segments(function, x): like(function(x if is_float(x) else tensor(x, 'i32'), owners, total), x)
      # The kernels start from the greatest finite value, so they never give this infinity.
      extreme(function, infinity): |
        SELECT_V2(segments(UNSORTED_SEGMENT_MIN, both == infinity), infinity, segments(function, both))
        if is_float(rows) else segments(function, both)
      combine(a, b): a * b if reduction == 'mul' else onnx.Max(a, b) if reduction == 'max' else onnx.Min(a, b)
      update(state, i):
        let:
          so_far: state[0]
          row: combine(so_far[positions[i]], updates[i])
        emit: "[DYNAMIC_UPDATE_SLICE(so_far, row[None], [scalar(positions[i]), *[0] * (rank(rows) - 1)])]"
    cases:
      - {when: count(updates) == 0, emit: rows}
      - when: reduction == 'none'
        emit: GATHER(both, UNSORTED_SEGMENT_MAX(iota(shape(both)[0]), owners, total))
      - when: dtype(rows) == 'bool'
        emit: segments(UNSORTED_SEGMENT_MAX if reduction in ['add', 'max'] else UNSORTED_SEGMENT_MIN, both)
      - {when: reduction == 'add', emit: "rows + SCATTER_ND(positions[:, None], updates, shape(rows))"}
      - when: reduction == 'mean'
        let:
          terms: on_axis(UNSORTED_SEGMENT_SUM(FILL(shape(owners), 1), owners, total), 0, rank(rows))
          wide(x): tensor(x, 'f32' if is_float(rows) else 'i64')
          sums: scattered_rows(wide(rows), positions, wide(updates), 'add')
        emit: sums / wide(terms) if is_float(rows) else like(sums // wide(terms), rows)
      - when: [not is_narrow, "reduction in ['mul', 'max', 'min']"]
        emit: repeated(count(positions), update, [rows])[0]
      - {when: reduction == 'mul', emit: "segments(UNSORTED_SEGMENT_PROD, both)"}
      - {when: reduction == 'max', emit: "extreme(UNSORTED_SEGMENT_MAX, -inf)"}
      - {when: reduction == 'min', emit: "extreme(UNSORTED_SEGMENT_MIN, inf)"}

converters:
  - op: ScatterND
    let:
      depth: shape(indices)[-1]
      sizes, rest: "[shape(data)[:depth], shape(data)[depth:]]"
      total: prod(shape(indices)[:-1])
      points: RESHAPE(indices, [total, depth])
      # Exporters write `x[a:b, c:d] = y` with the coordinates of every element, in order.
      corner: flat(points[0])
      extents: "[last - first + 1 for first, last in zip(corner, flat(points[-1]))]"
      offsets: points - points[0]
      fills_extents: fixed(points) and min(extents) > 0 and prod(extents) == total
      keeps_sign: all([first >= 0 or first + extent <= 0 for first, extent in zip(corner, extents)])
      stays_inside: all_equal((offsets >= 0) & (offsets < tensor(extents, 'i64')), 1)
      is_in_order: all_equal(flat_positions(offsets, extents) - iota(total), 0)
      is_block: total == 1 or fills_extents and keeps_sign and stays_inside and is_in_order
      starts: "[*[wrapped(first, size) for first, size in zip(corner, sizes)], *[0] * len(rest)]"
    cases:
      - when: [reduction == 'none', total > 0, is_block]
        requires: all([0 <= first <= size - extent for first, extent, size in zip(starts[:depth], extents, sizes)])
        emit: _overwritten(data, RESHAPE(updates, [*extents, *rest]), starts)
      - let:
          rows: RESHAPE(data, [prod(sizes), *rest])
        emit: |
          RESHAPE(scattered_rows(rows, flat_positions(points, sizes), RESHAPE(updates, [total, *rest]), reduction),
                  shape(data))
    examples:
      - {data: "f32[n=5, 2]", indices: [[1], [2]], updates: "f32[2, 2]"}
      - {data: "f32[3, 4]", indices: [[[1, -2], [1, -1]], [[2, -2], [2, -1]]], updates: "f32[2, 2]"}
      - {data: "f32[3, 4]", indices: [[0, 0], [1, 0], [0, 1], [1, 1]], updates: "f32[4]"}
      - {data: "u8[3, 4]", indices: "i64[1, 2] = [-1, 2]", updates: "u8[1]"}
      - {data: "bool[n=4, 2]", indices: "i64[2, 1] = [-1, 0]", updates: "bool[2, 2]"}
      - {data: "f32[n=4, 2]", indices: "i64[m=0, 1]", updates: "f32[m=0, 2]"}
      - {data: "f32[n=4, 2]", indices: "i64[m=0, 1]", updates: "f32[m=0, 2]", reduction: add}
      - {data: "f32[3, 2]", indices: "i64[5, 1] in -3..2", updates: "f32[5, 2]", reduction: add}
      - {data: "i32[3, 2]", indices: "i64[5, 2] in -2..1", updates: "i32[5]", reduction: mul}
      - {data: "f32[3] = [-inf, -inf, 1]", indices: [[1], [1]], updates: "f32[2]", reduction: max}
      - {data: "f32[3, 2]", indices: "i64[5, 1] in -3..2", updates: "f32[5, 2]", reduction: mean, opset: 29}
      - {data: "i64[3, 2] in 0..9000000000", indices: "i64[m=4, 1] in -3..2", updates: "i64[m=4, 2]", reduction: min}

  - op: ScatterElements
    let:
      coordinate(i): |
        tensor(from_start(indices, shape(data)[i]), 'i32') if i == axis % rank(data) else
        on_axis(iota(shape(indices)[i]), i, rank(data))
      terms: "[coordinate(i) * prod(shape(data)[i + 1:]) for i in range(rank(data))]"
      as_vector(x): RESHAPE(x, [count(x)])
      positions: as_vector(fold(ADD, terms[0], terms[1:]))
    emit: RESHAPE(scattered_rows(as_vector(data), positions, as_vector(updates), reduction), shape(data))
    examples:
      - {data: "f32[n=2, 5]", indices: "i64[n=2, 2] = [1, -1, 0, 3]", updates: "f32[n=2, 2]", axis: -1}
      - {data: "i64[3, 4]", indices: "i32[5, 2] in -3..2", updates: "i64[5, 2]", reduction: add}
      - {data: "bool[4]", indices: [0, 0, 2], updates: "bool[3]", reduction: add}
      - {data: "f32[2, 3]", indices: "i64[2, 4] in -3..2", updates: "f32[2, 4]", axis: 1, reduction: mul}
      - {data: "f32[3] = [inf, inf, 1]", indices: [1, 1], updates: "f32[2]", reduction: min}
      - {data: "u8[3]", indices: [1, 1], updates: "u8[2]", reduction: max}
      - {data: "i8[3] = [1, -128, 5]", indices: [1, 1], updates: "i8[2] = [-128, -127]", reduction: mean, opset: 29}

  - op: Scatter
    emit: onnx.ScatterElements(data, indices, updates, axis=axis)
    examples: [{data: "f32[3, 2]", indices: [[2, 0]], updates: "f32[1, 2]", opset: 9}]

  - op: TensorScatter
    let:
      place: axis % rank(past_cache)
      room, length: "[shape(past_cache)[axis], shape(update)[axis]]"
      origin: "[0] * rank(update)"
    requires: length <= room
    cases:
      - {when: write_indices is None, ignores: mode, emit: "_overwritten(past_cache, update, origin)"}
      - when: [mode == 'linear', count(write_indices) == 1]
        emit: _overwritten(past_cache, update, replaced(origin, axis, scalar(write_indices)))
      - when: mode in ['linear', 'circular']
        let:
          distance: iota(room, 'i64') - write_indices[:, None]
          offset: distance % max(room, 1) if mode == 'circular' else distance
          source: SELECT_V2((offset >= 0) & (offset < length), offset + room, iota(room, 'i64'))
        emit: GATHER(joined([past_cache, update], place), source, axis=place, batch_dims=1)
    examples:
      - {past_cache: "f32[2, 5, 3]", update: "f32[2, n=2, 3]"}
      - {past_cache: "f32[1, 2, 5, 3]", update: "f32[1, 2, 2, 3]", write_indices: "i64[1] = [3]"}
      - {past_cache: "f32[2, 2, 5, 3]", update: "f32[2, 2, 2, 3]", write_indices: "i64[2] = [3, 0]"}
      - {past_cache: "f32[2, 4, 3]", update: "f32[2, 2, 3]", write_indices: "i64[2] = [3, 9]", mode: circular, axis: 1}
