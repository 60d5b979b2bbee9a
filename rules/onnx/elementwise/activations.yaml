# Activation functions.
macros:
  # Before opset 13, the axes from `axis` on counted as one.
  _along_rest(axis, function, x):
    let:
      first: axis % rank(x)
    emit: RESHAPE(function(RESHAPE(x, [*shape(x)[:first], prod(shape(x)[first:])])), shape(x))
  _first_peak(x):
    let:  # the runtime finds no peak in a row without elements
      rows: x if surely(shape(x)[-1] > 0) else PADV2(x, [*[[0, 0]] * (rank(x) - 1), [0, 1]], -inf)
    emit: x if surely(count(x) == 0) else ONE_HOT(ARG_MAX(rows, rank(x) - 1, output_type='i32'), shape(x)[-1], 1.0, 0.0)

converters:
  - op: Relu
    emit: RELU(X) if is_float(X) else MAXIMUM(X, 0)
    examples: [{X: "f32[n=2, 3]"}, {X: "i32[2] = [-5, 2147483647]"}]
  - op: LeakyRelu
    emit: LEAKY_RELU(X, alpha=alpha)
    examples: [{X: "f32[n=9]"}, {X: "f32[9]", alpha: -2}, {X: "f32[9]", alpha: 0}]
  - op: PRelu
    let:  # a vector has one slope for each channel
      lined: on_axis(slope, 1, rank(X)) if rank(slope) == 1 and rank(X) > 1 else slope
    emit: onnx.PRelu(X, lined)
    examples:
      - {X: "f32[1, 2, 2] = [-1, 2, -3, -4]", slope: [0.5, 2], opset: 6, Y: "f32[1, 2, 2] = [-0.5, 2, -6, -8]"}
  - op: PRelu
    since: 7
    cases:
      - {when: not is_float(X), emit: "MAXIMUM(X, 0) + MINIMUM(X, 0) * slope"}
      - {when: [fixed(slope), count(slope) == 1], emit: "LEAKY_RELU(X, alpha=scalar(slope))"}
      - emit: PRELU(X, slope)
    examples:
      - {X: "i32[9]", slope: "i32[1]"}
      - {X: "f32[9]", slope: [0.25]}
      - {X: "f32[n=2, 3, 4, 5]", slope: "const f32[3, 1, 1]"}
      - {X: "f32[2, 3, 2, 4, 5]", slope: "f32[3, 1, 4, 1]"}
  - op: ThresholdedRelu
    emit: SELECT_V2(X > alpha, X, 0)
    examples: [{X: "f32[4] = [-inf, 1, 1.5, inf]"}, {X: "f32[n=9]", alpha: -0.5}]
  - op: Shrink
    let:
      x: tensor(input, 'f32')
      moved(op): op(input, int(bias)) if 0 <= bias == int(bias) else like(op(x, bias), input)  # exact for integers
    emit: SELECT_V2(x < -lambd, moved(ADD), SELECT_V2(x > lambd, moved(SUB), 0))
    examples: [{input: "f32[n=9]", bias: 0.3}, {input: "i32[9]", bias: 2, lambd: 1.5}, {input: "u8[9]"}]
  - op: Clip
    let:
      raised: input if min is None else MAXIMUM(RESHAPE(min, []), input)  # a NaN survives in second place
    emit: raised if max is None else MINIMUM(RESHAPE(max, []), raised)
    examples:
      - {input: "f32[n=9]", min: -0.5, max: 0.5, opset: 7}
      - {input: "f32[9]", min: "f32[] = [1]", max: "f32[] = [-1]"}
      - {input: "i64[2] = [9007199254740995, -3]", max: 9007199254740993}
      - {input: "i8[9]", min: 0}
      - {input: "f32[2]"}

  - op: Elu
    emit: ELU(X) if alpha == 1 else LEAKY_RELU(ELU(X), alpha=alpha)
    examples: [{X: "f32[n=9]"}, {X: "f32[4] = [-inf, -1e-6, -2, 1e30]", alpha: 2}]
  - op: Selu
    emit: onnx.Elu(X, alpha=alpha) * gamma
    examples: [{X: "f32[4] = [-inf, -1e-6, -2, 1e30]"}, {X: "f32[n=9]", alpha: 2, gamma: 3}]
  - op: Celu
    emit: ELU(X / alpha) * alpha if alpha > 0 else RELU(X) + onnx.Expm1(MINIMUM(X, 0) / alpha) * alpha
    examples: [{X: "f32[4] = [-100, -1e-6, -2, 1e30]", alpha: 2}, {X: "f32[n=9]", alpha: -2}]
  - op: Sigmoid
    emit: LOGISTIC(X)
    examples: [{X: "f32[5] = [-inf, -20, 0, 100, inf]"}]
  - op: HardSigmoid
    emit: MINIMUM(MAXIMUM(X * alpha + beta, 0), 1)
    examples: [{X: "f32[n=9] in -4..4"}, {X: "f32[9]", alpha: 0.5, beta: 0.6}]
  - op: HardSwish
    emit: HARD_SWISH(X)
    examples: [{X: "f32[n=9] in -4..4"}]
  - op: Swish
    emit: X * LOGISTIC(X if alpha == 1 else X * alpha)
    examples: [{X: "f32[4] = [-100, -1, 0, 100]"}, {X: "f32[n=9]", alpha: 1.7}]
  - op: SwiGLU
    emit: onnx.Swish(A, alpha=alpha) * B
    examples: [{A: "f32[n=2, 5]", B: "f32[n=2, 5]", alpha: 1.7}]
  - op: Gelu
    when: approximate in ['none', 'tanh']
    emit: GELU(X, approximate=approximate == 'tanh')
    examples: [{X: "f32[5] = [-100, -3, 0, 1, 1e10]"}, {X: "f32[n=9]", approximate: tanh}]
  - op: GeGLU
    emit: onnx.Gelu(A, approximate=approximate) * B
    examples: [{A: "f32[n=2, 5]", B: "f32[n=2, 5]"}, {A: "f32[5]", B: "f32[5]", approximate: tanh}]
  - op: Erf
    when: is_float(input)
    emit: ERF(input)
    examples: [{input: "f32[6] = [-inf, -3, -0.5, 0, 1, 100]"}]
  - op: Softsign
    emit: input / (1 + ABS(input))
    examples: [{input: "f32[4] = [-1e30, -1e-20, 0, 2]"}]
  - op: Softplus
    let:
      grown: EXP(MINIMUM(X, 20))  # from 20 on the result is X
      # Far below zero, adding 1 rounds everything away. The true value lies between these two, which meet there.
      bounded: MINIMUM(MAXIMUM(LOG(1 + grown), LOGISTIC(X)), grown)
    emit: MAXIMUM(bounded, X)
    examples: [{X: "f32[8] = [-inf, -30, -8, 0, 15, 21, 100, 1e30]"}]
  - op: Mish  # tanh(log(1 + e)) as a ratio
    let:
      grown: EXP(MINIMUM(X, 20))
      excess: grown * (grown + 2)
    emit: X * (excess / (excess + 2))
    examples: [{X: "f32[7] = [-100, -20, -1, 0, 2, 21, 1e30]"}]

  - op: Softmax
    emit: _along_rest(axis, SOFTMAX, input)
    examples: [{input: "f32[n=2, 3, 4]"}, {input: "f32[2, 3]", axis: 0}]
  - op: Softmax
    since: 13
    emit: along(axis, SOFTMAX, input)
    examples: [{input: "f32[2, n=3, 4]", axis: -2}, {input: "f32[3] = [1e4, 10001, -inf]"}, {input: "f32[0, 3]"}]
  - op: LogSoftmax
    emit: _along_rest(axis, LOG_SOFTMAX, input)
    examples: [{input: "f32[n=2, 3, 4]"}]
  - op: LogSoftmax
    since: 13
    emit: along(axis, LOG_SOFTMAX, input)
    examples: [{input: "f32[2, n=3, 4]", axis: 0}, {input: "f32[3] = [1e4, 10001, -500]"}, {input: "f32[3, 0]"}]
  - op: Hardmax
    emit: _along_rest(axis, _first_peak, input)
    examples: [{input: "f32[n=2, 3, 4]"}]
  - op: Hardmax
    since: 13
    emit: along(axis, _first_peak, input)
    examples:
      - {input: "f32[2, n=3, 4]", axis: 1}
      - {input: "f32[3] = [1, 3, 3]"}
      - {input: "f32[3, 0]"}
      - {input: "f32[3, n=0]"}
