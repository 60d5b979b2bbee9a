# For devices without 64-bit integers. A target's `narrow` puts casts around each op whose values provably fit a
# narrower type. These rules take the casts out again, and narrow what is not an op's data.
macros:
  fits_int32(x):
    about: Whether all values of an integer tensor are known to fit i32.
    emit: -2 ** 31 <= bounds(x)[0] and bounds(x)[1] < 2 ** 31

converters:
  - op: convkit.ports.Int32  # what --int32 ends an int64 output with
    inputs: [x]
    outputs: [y]
    let:
      is_sign: made_by(x, 'CAST') and made_by(operand(x, 'x'), 'SIGN')  # the label of an outlier detector
    when: |
      fits_int32(x) or is_sign or refuse('--int32: nothing in the model keeps this output within 32 bits')
    emit: tensor(operand(x, 'x') if is_sign else x, 'i32')
    examples: [{x: [-7, 2147483647], y: "i32[2] = [-7, 2147483647]"}]
  - op: convkit.pixels.Half  # where --pixels meets a float16 model, which is computed in float32 anyway
    inputs: [x]
    outputs: [y]
    emit: standing_for(x, 'f16')
    examples: [{x: "f32[2] = [0.5, -3]", y: "f32[2] = [0.5, -3]"}]

rewrites:
  - name: narrow-casts
    targets: [micro, gpu, any-device]
    stage: refused
    match: CAST(CAST(x, to='i64'), to=to)
    shared: true
    when: dtype(x) in ['i32', 'bool']
    emit: CAST(x, to=to)
    examples: [{x: "f32[4, 3]", graph: "CAST((CAST(x > 0, to='i64')[1:] * 7 - 3) % 5, to='f32')"}]
  - name: narrow-index-of-extreme
    targets: [micro, gpu, any-device]
    stage: refused
    match: finds_index(x, axis, output_type='i64')
    emit: CAST(finds_index(x, axis, output_type='i32'), to='i64')
    examples: [{x: "f32[4, 3]", graph: "ARG_MAX(x, 1)"}]
  - name: narrow-indices  # one that does not fit lies outside any tensor, and so fails in the source
    targets: [micro, gpu, any-device]
    stage: refused
    match: ["GATHER(x, indices, **options)", "GATHER_ND(y, indices)"]
    when: dtype(indices) == 'i64'
    let:
      narrow: tensor(operand(indices, 'x') if made_by(indices, 'CAST') else indices, 'i32')
    emit: GATHER(x, narrow, **options) if y is None else GATHER_ND(y, narrow)
    examples: [{x: "f32[4, 3]", i: "f32[5] in 0..3", graph: "GATHER(x, CAST(i, to='i64'))"}]

  # Micro adds, multiplies, divides and compares 32-bit integers. These are exact for any values.
  - name: whole-quotients
    targets: [micro]
    stage: refused
    match: [x // y, x % y]
    when: dtype(x) == 'i32'
    let:
      rest: x - DIV(x, y) * y
      is_over: tensor(rest < 0 if bounds(y)[0] > 0 else (rest != 0) & ((rest < 0) != (y < 0)), 'i32')
    emit: rest + is_over * y if made_by(result, 'FLOOR_MOD') else DIV(x, y) - is_over
    examples:
      - {x: "i32[9] in -2147483648..2147483647", y: "i32[3, 1] = [3, -5, 2147483647]", graph: x % y}
      - {x: "i32[9] in -99..99", graph: x // 7}
  - name: whole-signs
    targets: [micro]
    stage: refused
    match: [-x, ABS(x)]
    when: dtype(x) == 'i32'
    emit: SUB(0, x) if made_by(result, 'NEG') else MAXIMUM(x, SUB(0, x))
    examples: [{x: "i32[9] in -99..99", graph: "-ABS(x)"}]
  - name: whole-choices
    targets: [micro]
    stage: refused
    match: SELECT_V2(condition, x, y)
    when: dtype(x) == 'i32' and max(-bounds(result)[0], bounds(result)[1]) > 2 ** 24  # else it is done in float
    emit: x * tensor(condition, 'i32') + y * tensor(~condition, 'i32')
    examples: [{condition: "bool[2, 1]", x: "i32[3] in -99..99", y: "i32[2, 3] in -99..99"}]
  - name: whole-lookups  # Micro gathers floats, which hold each half of a 32-bit integer exactly
    targets: [micro]
    stage: refused
    match: GATHER(x, indices, **options)
    when: [dtype(x) == 'i32', fixed(x), "max(-bounds(x)[0], bounds(x)[1]) > FLOAT_INTEGERS"]
    emit: GATHER(x // 2 ** 16, indices, **options) * 2 ** 16 + GATHER(x % 2 ** 16, indices, **options)
    examples:
      - {x: "const i32[3] = [-2147483648, 16777217, 2147483647]", indices: "i32[9] in 0..2", options: {}}
  - name: cast-to-truth
    targets: [micro]
    stage: refused
    match: CAST(x, to='bool')
    emit: x != 0
    examples: [{x: "f32[3] = [-0.5, 0, 2]"}]
