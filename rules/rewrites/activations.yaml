# Activations that exporters spell out, and their fusion into the op before them.
rewrites:
  - name: relu
    match: MAXIMUM(x, 0)
    when: is_float(x)
    emit: RELU(x)
    examples: [{x: "f32[2, 7]"}]
  - name: relu6
    match: ["MINIMUM(RELU(x), 6)", "RELU(MINIMUM(x, 6))"]
    emit: RELU6(x)
    examples: [{x: "f32[2, 7] in -9..9"}]
  - name: relu-minus-one-to-one
    match: ["MINIMUM(MAXIMUM(x, -1), 1)", "MAXIMUM(MINIMUM(x, 1), -1)"]
    when: is_float(x)
    emit: RELU_N1_TO_1(x)
    examples: [{x: "f32[2, 7] in -3..3"}]
  - name: leaky-relu
    match: ["MAXIMUM(x, x * slope)", "PRELU(x, slope)"]
    when: [is_float(x), is_number(slope), 0 <= scalar(slope) <= 1]
    emit: LEAKY_RELU(x, alpha=scalar(slope))
    examples: [{x: "f32[2, 7]", slope: 0.1}]
  - name: hard-swish
    regroups: true
    match:
      - x * RELU6(x + 3) / 6
      - x * RELU6(x + 3) * (1 / 6)
      - x * (RELU6(x + 3) / 6 or RELU6(x + 3) * (1 / 6))
      - (x / 6 or x * (1 / 6)) * RELU6(x + 3)
      - x * (MINIMUM(RELU((x * (1 / 6) or x / 6) + 0.5), 1) or RELU_0_TO_1(x * (1 / 6) + 0.5))
    emit: HARD_SWISH(x)
    examples:
      - {x: "f32[2, 7] in -5..5"}
      - {x: "f32[2, 7] in -5..5", graph: "x * onnx.HardSigmoid(x, alpha=1 / 6)"}

  # The factor 1/2 may stand anywhere. Where it comes last, it cancels the 2 that is emitted here.
  - name: gelu
    regroups: true
    match: (x or x * half) * (ERF(x / 1.41421356 or x * 0.70710678) + 1)
    when: half is None or is_number(half)
    emit: GELU(x) * (2 * given(half, 1))
    examples:
      - {x: "f32[2, 7]", graph: "x * (ERF(x / sqrt(2)) + 1) * 0.5"}
      - {x: "f32[2, 7]", graph: "x * 0.5 * (1 + ERF(x * sqrt(0.5)))"}
  - name: gelu-of-distribution
    regroups: true
    match: x * ((ERF(x / 1.41421356 or x * 0.70710678) + 1) * 0.5)
    emit: GELU(x)
    examples: [{x: "f32[2, 7]", graph: "x * (0.5 * (1 + ERF(x / sqrt(2))))"}]
  - name: tanh-gelu
    regroups: true
    match: |
      (x or x * half) * (1 + TANH(0.79788456 * (x + (0.044715 * (x * x * x or x ** 3) or 0.044715 * x * x * x))
                                  or 0.79788456 * x * (1 + 0.044715 * x * x)))
    when: half is None or is_number(half)
    emit: GELU(x, approximate=True) * (2 * given(half, 1))
    examples: [{x: "f32[2, 7]", graph: "0.5 * x * (1 + TANH(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))"}]
  - name: tanh-gelu-of-distribution
    regroups: true
    match: x * (0.5 * (1 + TANH(0.79788456 * (x + 0.044715 * (x * x * x or x ** 3)))))
    emit: GELU(x, approximate=True)
    examples: [{x: "f32[2, 7]", graph: "x * (0.5 * (1 + TANH(sqrt(2 / pi) * (x + 0.044715 * x ** 3))))"}]

  - name: activation-before-reshape
    match: unary(RESHAPE(x, target))
    when:
      - made_by(result, 'RELU', 'RELU6', 'RELU_N1_TO_1')
      - made_by(x, 'fuses_activation')
      - sole_path(result, 2)
    emit: RESHAPE(unary(x), shape(result))
    examples: [{x: "f32[2, 6]", graph: "RELU(RESHAPE(x + x, [3, 4]))"}]
  - name: fused-activation
    stage: finish
    match: unary(fuses_activation(*operands, activation='NONE', **options))
    let:
      kind: "[name for name in ['RELU', 'RELU6', 'RELU_N1_TO_1'] if made_by(result, name)]"
    when: kind
    emit: fuses_activation(*operands, activation=kind[0], **options)
    examples:
      - {x: "f32[1, 4, 4, 2]", w: "const f32[3, 1, 1, 2] in -9..9", graph: "RELU6(CONV_2D(x, w))"}
      - {x: "f32[2, 3]", y: "f32[3]", graph: RELU(x + y)}

macros:
  sole_path(x, steps):
    about: Whether nothing else reads the `steps` tensors that lead to x.
    emit: steps == 0 or (uses(operand(x, 'x')) == 1 and sole_path(operand(x, 'x'), steps - 1))
