# Ops that the runtime lacks. Patterns can match them, and what is left of them is written as it `means`.
ops:
  ERF: {traits: [unary], types: [f32], means: erf_from_gelu(x)}

macros:
  erf_from_gelu(x):  # the exact GELU is built on erf; near zero, where the difference would cancel, erf is a line
    let:
      size: MINIMUM(MAXIMUM(ABS(x), 0.005), 4)
      t: size * sqrt(2)
    emit: (2 * GELU(t) / t - 1) * (MINIMUM(4, MAXIMUM(-4, x)) / size)
