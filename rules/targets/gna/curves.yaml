# The activations of the GNA. `GNA_PWL` names one of these curves, and the number format fits segments to what it means.
constants:
  # means(x, *parameters)   the function, in other ops
  # ops                     the ops that `gna-activation` replaces by it
  # parameters(y, number)   its parameters, where such an op gives y, perhaps from x and a constant number
  # rises(*parameters)      whether a max pool may be moved before it, which is only right if it never falls
  _CURVE: "record(means=None, ops=[], parameters=lambda y, number: [], rises=lambda *parameters: False)"
  _RISING_CURVE: "record(_CURVE, rises=lambda *parameters: True)"
  GNA_CURVES:
    identity: record(_CURVE, means=copied)
    clamp: |
      record(_RISING_CURVE, means=_clamped, ops=[*_RELU_LIMITS, 'MINIMUM', 'MAXIMUM'], parameters=_limits)
    leaky_relu: |
      record(means=_leaky_relu, ops=['LEAKY_RELU'], parameters=_slope, rises=lambda slope: slope >= 0)
    power: record(_CURVE, means=POW, ops=['POW', 'SQRT', 'RSQRT'], parameters=_exponent)
    gelu: record(_CURVE, means=_gelu, ops=['GELU'], parameters=_approximation)
    logistic: record(_RISING_CURVE, means=LOGISTIC, ops=['LOGISTIC'])
    tanh: record(_RISING_CURVE, means=TANH, ops=['TANH'])
    exp: record(_RISING_CURVE, means=EXP, ops=['EXP'])
    elu: record(_RISING_CURVE, means=ELU, ops=['ELU'])
    log: record(_CURVE, means=LOG, ops=['LOG'])
    abs: record(_CURVE, means=ABS, ops=['ABS'])
    sign: record(_CURVE, means=SIGN, ops=['SIGN'])
    hard_swish: record(_CURVE, means=HARD_SWISH, ops=['HARD_SWISH'])
    softplus: "record(_CURVE, means=lambda x: onnx.Softplus(x))"
    mish: "record(_CURVE, means=lambda x: onnx.Mish(x), ops=['MISH'])"
  _RELU_LIMITS: {RELU: [0.0, inf], RELU6: [0.0, 6.0], RELU_N1_TO_1: [-1.0, 1.0], RELU_0_TO_1: [0.0, 1.0]}

macros:
  _clamped(x, low, high): MINIMUM(MAXIMUM(x, low), high)
  _limits(y, number):
    cases:
      - {when: "made_by(y, 'MINIMUM')", emit: "[-inf, number]"}
      - {when: "made_by(y, 'MAXIMUM')", emit: "[number, inf]"}
      - emit: "[limits for op, limits in items(_RELU_LIMITS) if made_by(y, op)][0]"

  _leaky_relu(x, slope): LEAKY_RELU(x, alpha=slope)
  _slope(y, number): "[operand(y, 'alpha')]"

  _exponent(y, number):
    cases:
      - {when: "made_by(y, 'SQRT')", emit: "[0.5]"}
      - {when: "made_by(y, 'RSQRT')", emit: "[-0.5]"}
      - emit: "[number]"

  _gelu(x, approximate): GELU(x, approximate=approximate == 1)
  _approximation(y, number): "[int(operand(y, 'approximate'))]"
