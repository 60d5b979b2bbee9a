# Ops that do nothing, and pairs that are one.
rewrites:
  - name: reshape-of-reshape
    match: RESHAPE(RESHAPE(x, inner), outer)
    emit: RESHAPE(x, shape(result))
    examples: [{x: "f32[2, 6]", inner: [3, 4], outer: [-1, 2]}]
  - name: transpose-of-unit-axes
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
    stage: finish
    match: RESHAPE(x, target)
    when:
      - not fixed(target)
      - known(target)
      - len([size for size in shape(result) if not fixed(size)]) <= 1
      - all([size > 0 for size in shape(result) if fixed(size)])
    emit: RESHAPE(x, [size if fixed(size) else -1 for size in shape(result)])
    examples: [{x: "f32[n=2, 6]", graph: "RESHAPE(x, [shape(x)[0], 2, 3])"}]
