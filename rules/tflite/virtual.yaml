# Ops that the runtime lacks. Patterns can match them, and what is left of them is written as it `means`.
ops:
  UNDER_TEST: {traits: [unary], types: [f32], options: {depth: null}, means: x}  # x is tested for NaN or infinity
  ERF: {traits: [unary], types: [f32], means: _erf_from_tanh(x) if integers else _erf_from_gelu(x)}

macros:
  _erf_from_tanh(x):  # within 4e-4, and without the quotients that no grid can hold
    let:
      near: MINIMUM(MAXIMUM(x, -2.5), 2.5)
    emit: TANH(near * (near * near * 0.1009 + 1.1284))
  _erf_from_gelu(x):  # the exact GELU is built on erf; near zero, where the difference would cancel, erf is a line
    let:
      size: MINIMUM(MAXIMUM(ABS(x), 0.005), 4)
      t: size * sqrt(2)
    emit: (2 * GELU(t) / t - 1) * (MINIMUM(4, MAXIMUM(-4, x)) / size)
