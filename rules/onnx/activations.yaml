converters:
  - {op: Relu, emit: RELU(X)}
  - {op: Sigmoid, emit: LOGISTIC(X)}
  - {op: Tanh, emit: TANH(input)}
  - {op: LeakyRelu, emit: "LEAKY_RELU(X, alpha=alpha)"}
  - {op: HardSwish, emit: HARD_SWISH(X)}
  - {op: HardSigmoid, emit: "MINIMUM(MAXIMUM(X * alpha + beta, 0), 1)"}
  - {op: Gelu, emit: "GELU(X, approximate=approximate == 'tanh')"}
  - op: Softplus  # split at zero, so that EXP cannot overflow
    emit: RELU(X) + LOG(1 + EXP(-ABS(X)))
  - op: Erf  # GELU is built on erf. Clamping keeps the division away from zero.
    let:
      size: MINIMUM(MAXIMUM(ABS(input), 1e-20), 4)
      t: size * sqrt(2)
    emit: (2 * GELU(t) / t - 1) * (MINIMUM(MAXIMUM(input, -4), 4) / size)
  - op: Clip
    let:
      raised: input if min is None else MAXIMUM(input, RESHAPE(min, []))
    emit: raised if max is None else MINIMUM(raised, RESHAPE(max, []))
  - op: Softmax
    emit: RESHAPE(SOFTMAX(input if axis % rank(input) == rank(input) - 1 else onnx.Flatten(input, axis=axis)), shape(input))
  - op: Softmax
    since: 13
    emit: along(axis, SOFTMAX, input)
