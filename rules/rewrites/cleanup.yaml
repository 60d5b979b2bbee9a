# Ops that do nothing, and pairs that are one.
rewrites:
  - name: reshape-of-reshape
    match: RESHAPE(RESHAPE(x, inner), outer)
    emit: RESHAPE(x, shape(result))
    examples: [{x: "f32[2, 6]", inner: [3, 4], outer: [-1, 2]}]
  - name: reshape-to-the-same  # what a change of layout leaves of a reshape that moved only unit axes
    match: RESHAPE(x, target)
    when: shape(x) == shape(result)
    emit: x
    examples: [{x: "f32[1, 4, 3, 1]", graph: "channels_last(RESHAPE(x, [1, 1, 4, 3]))"}]
  - name: transpose-of-unit-axes
    stage: [simplify, finish, tune]
    match: TRANSPOSE(x, perm)
    let:
      moving: "[axis for axis in flat(perm) if not surely(shape(x)[axis] == 1)]"
    when: moving == sorted(moving)
    emit: RESHAPE(x, shape(result))
    examples: [{x: "f32[1, 1, n=5, 3]", perm: [0, 2, 3, 1]}]
  - name: squeeze-as-reshape  # only RESHAPE is delegated
    match: ["SQUEEZE(x, **options)", "EXPAND_DIMS(x, axis)"]
    emit: RESHAPE(x, shape(result))
    examples: [{x: "f32[2, 1]", options: {squeeze_dims: [1]}}]
  - name: neutral-operand
    match: [x * 1, x / 1, x + 0, x - 0]
    emit: x
    examples: [{x: "f32[3]"}]
  - name: one-open-size  # -1 says it without any arithmetic at run time
    stage: [finish, tune]
    match: RESHAPE(x, target)
    when:
      - not fixed(target)
      - known(target)
      - len([size for size in shape(result) if not fixed(size)]) <= 1
      - all([size > 0 for size in shape(result) if fixed(size)])
    emit: RESHAPE(x, [size if fixed(size) else -1 for size in shape(result)])
    examples: [{x: "f32[n=2, 6]", graph: "RESHAPE(x, [shape(x)[0], 2, 3])"}]
  - name: pad-of-pad
    match: PAD(PAD(x, inner), outer)
    emit: PAD(x, inner + outer)
    examples: [{x: "f32[2, 3]", inner: [[1, 0], [0, 2]], outer: [[0, 1], [1, 1]]}]
  - name: slice-of-slice
    match: SLICE(SLICE(x, first, length), second, size)
    when: [known(first), known(second), known(size)]
    emit: SLICE(x, first + second, shape(result))
    examples: [{x: "f32[4, 5]", first: [1, 0], length: [3, 4], second: [1, 2], size: [2, 1]}]
  - name: cast-of-cast  # where the type in between loses nothing
    match: CAST(CAST(x, to=between), to=final)
    shared: true
    let:
      holds_integers: not is_float(x) and between in ['i32', 'i64'] and max(-bounds(x)[0], bounds(x)[1]) < 2 ** 31
    when: holds_integers or (is_float(x) and between[0] == 'f' and bits(between) >= bits(dtype(x)))
    emit: CAST(x, to=final)
    examples: [{x: "i16[3]", between: i64, final: f32}, {x: "f32[3]", between: f64, final: f32}]
  - name: broadcast-by-the-op
    match: ["broadcasts(BROADCAST_TO(x, target), y, **options)", "broadcasts(y, BROADCAST_TO(z, target), **options)"]
    shared: true
    when:
      - not made_by(result, 'PRELU')
      - broadcast(shape(given(x, z)), shape(y)) == shape(result)
    emit: broadcasts(x, y, **options) if z is None else broadcasts(y, z, **options)
    examples: [{x: "f32[2, 3]", y: "f32[1, 3]", graph: "x - BROADCAST_TO(y, [2, 3])"}]
