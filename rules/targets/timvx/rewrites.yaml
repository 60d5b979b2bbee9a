# The activations that TIM-VX has as one op, and what brings other ops into its set.
ops:
  SWISH: {traits: [unary], types: [f32], means: "MUL(x, LOGISTIC(x))"}
  MISH: {traits: [unary], types: [f32], means: onnx.Mish(x)}

quantization:
  SWISH: {types: [i8], saturates: [-8, null]}
  MISH: {types: [i8], saturates: [-8, null]}

rewrites:
  - name: swish
    targets: [timvx]
    match: x * LOGISTIC(x)
    emit: SWISH(x)
    examples: [{x: "f32[2, 7] in -9..9"}]
  - name: mish
    targets: [timvx, gna]  # in steps, its exponential would outgrow GNA's 16 bits
    regroups: true
    match:
      - |
        x * ((EXP(MINIMUM(x, 20)) * (EXP(MINIMUM(x, 20)) + 2)) / (EXP(MINIMUM(x, 20)) * (EXP(MINIMUM(x, 20)) + 2) + 2))
      - x * TANH(MAXIMUM(MINIMUM(MAXIMUM(LOG(1 + EXP(MINIMUM(x, 20))), LOGISTIC(x)), EXP(MINIMUM(x, 20))), x))
      - x * TANH(LOG(1 + EXP(x)))
    emit: MISH(x)
    examples:
      - {x: "f32[2, 7] in -9..9", graph: onnx.Mish(x)}
      - {x: "f32[2, 7] in -9..9", graph: x * TANH(onnx.Softplus(x))}
      - {x: "f32[2, 7] in -9..9", graph: x * TANH(LOG(1 + EXP(x)))}

  - name: vx-rows
    targets: [timvx]
    stage: refused
    match: FULLY_CONNECTED(x, w, b, **options)
    when: [fixed(w), "rank(x) != 2 or shape(x)[1] != shape(w)[1]"]
    emit: RESHAPE(FULLY_CONNECTED(RESHAPE(x, [-1, shape(w)[1]]), w, b, **options), shape(result))
    examples: [{x: "f32[2, 3, 4]", w: "const f32[5, 4]", graph: "FULLY_CONNECTED(x, w)"}]
  - name: vx-constant-indices
    targets: [timvx]
    stage: refused
    match: GATHER(x, indices, axis=axis)
    when: [fixed(indices), dtype(indices) == 'i64' or rank(indices) == 0]
    emit: RESHAPE(GATHER(x, tensor(flat(indices), 'i32'), axis=axis), shape(result))
    examples: [{x: "f32[2, 7]", rows: "const i64[3] = [5, 0, 3]", graph: "GATHER(x, rows, axis=1)"}]
  - name: vx-squared-difference
    targets: [timvx]
    stage: refused
    match: SQUARED_DIFFERENCE(x, y)
    emit: (x - y) * (x - y)
    examples: [{x: "f32[2, 7]", y: "f32[7]"}]
  - name: vx-gelu
    targets: [timvx]
    stage: refused
    match: GELU(x, approximate=False)
    let:
      size: MINIMUM(ABS(x), 6)
      # The normal distribution's tail is half the exponential of a polynomial, to within 2e-7 of the result.
      step(total, factor): (total + factor) * size
      power: fold(step, 0.0000218975181 * size, [-0.000522047161, 0.00555598824, -0.0369351579, -0.318078702, -0.797917022])
    cases:
      - {when: integers, emit: "GELU(x, approximate=True)"}  # it is off by less than 5e-4, which the SQNR includes
      - emit: RELU(x) - 0.5 * size * EXP(power)
    examples:
      - {x: "f32[2, 7] in -7..7", graph: GELU(x)}
      - {x: "f32[4] = [-6, 0, 0.01, 6]", integers: i8, graph: GELU(x)}
  - name: vx-cosine
    targets: [timvx]
    stage: refused
    match: COS(x)
    emit: 1 - 2 * SQUARE(SIN(x * 0.5))  # adding a quarter turn would round a large angle
    examples: [{x: "f32[2, 7] in -1..1"}]
  - name: vx-pad-with-value
    targets: [timvx]
    stage: refused
    match: PADV2(x, pads, value)
    when: [is_float(x), fixed(pads), fixed(value), abs(scalar(value)) < inf]
    emit: PAD(x, pads) + PADV2(FILL(shape(x), 0.0), pads, value)
    examples: [{x: "f32[2, 3]", graph: "PADV2(x, [[0, 1], [2, 0]], 1.5)"}]
