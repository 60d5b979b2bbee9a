macros:
  standardized(x, axes, epsilon):
    let:
      centred: x - MEAN(x, axes, keep_dims=True)
    emit: centred * RSQRT(MEAN(centred * centred, axes, keep_dims=True) + epsilon)

converters:
  - op: BatchNormalization
    when: not training_mode
    ignores: [momentum, is_test]
    let:
      factor: scale / SQRT(input_var + epsilon)
    emit: X * on_axis(factor, 1, rank(X)) + on_axis(B - input_mean * factor, 1, rank(X))
  - op: LayerNormalization
    ignores: stash_type
    let:
      scaled: standardized(X, range(axis % rank(X), rank(X)), epsilon) * Scale
    emit:
      Y: scaled if B is None else scaled + B
