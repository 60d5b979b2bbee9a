# Ops that the runtime lacks. Patterns can match them, and what is left of them is written as it `means`.
ops:
  ERF: {traits: [unary], types: [f32], means: erf_from_gelu(x)}

macros:
  erf_from_gelu(x):  # the exact GELU is built on erf; clamping keeps the division away from zero
    let:
      size: MINIMUM(MAXIMUM(ABS(x), 1e-20), 4)
      t: size * sqrt(2)
    emit: (2 * GELU(t) / t - 1) * (MINIMUM(MAXIMUM(x, -4), 4) / size)
