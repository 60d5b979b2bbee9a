# Normalizations. `stash_type` asks for no more than float32, in which everything is computed.
macros:
  deviation(x, axes): x - MEAN(x, axes, keep_dims=True)
  mean_square(x, axes): MEAN(x * x, axes, keep_dims=True)
  inverse_root_mean_square(x, axes, epsilon): RSQRT(mean_square(x, axes) + epsilon)
  standardized(x, axes, epsilon): deviation(x, axes) * inverse_root_mean_square(deviation(x, axes), axes, epsilon)
  # Values for each channel, or for each channel and position, shaped to broadcast against x.
  from_axis_1(values, x): RESHAPE(values, [*shape(values), *[1] * (rank(x) - 1 - rank(values))])
  # Groups of neighbouring channels along a new axis 1, each standardized.
  standardized_groups(x, groups, epsilon):
    let:
      grouped: RESHAPE(x, [shape(x)[0], groups, shape(x)[1] // groups, *shape(x)[2:]])
    emit: standardized(grouped, range(2, rank(grouped)), epsilon)

converters:
  - op: BatchNormalization
    ignores: [momentum, is_test, spatial]  # the shape of the statistics tells whether they are spatial
    let:
      normalized(mean, variance):
        let:
          factor: scale / SQRT(variance + epsilon)
        emit: X * from_axis_1(factor, X) + from_axis_1(B - mean * factor, X)
      axes: without(range(rank(X)), [1])
      batch_mean: RESHAPE(MEAN(X, axes, keep_dims=True), shape(scale))
      batch_variance: RESHAPE(mean_square(deviation(X, axes), axes), shape(scale))
    cases:
      - name: inference
        when: [not training_mode, output_count == 1]
        emit: normalized(input_mean, input_var)
      - name: training
        when: training_mode
        emit:
          Y: standardized(X, axes, epsilon) * from_axis_1(scale, X) + from_axis_1(B, X)
          running_mean: input_mean * momentum + batch_mean * (1 - momentum)
          running_var: input_var * momentum + batch_variance * (1 - momentum)
    examples:
      - {X: "f32[n=2, 3, 4, 5]", scale: "const f32[3]", B: "const f32[3]", input_mean: "const f32[3]",
         input_var: "const f32[3] in 0..2", epsilon: 0.01}
      - {X: "f32[2, 3, 4]", scale: "f32[3, 4]", B: "f32[3, 4]", mean: "f32[3, 4]", var: "f32[3, 4] in 0..2",
         spatial: 0, opset: 7}
      - {X: "f32[n=2, 3, 4]", scale: "f32[3]", B: "f32[3]", input_mean: "f32[3]", input_var: "f32[3] in 0..2",
         training_mode: 1, momentum: 0.7, output_count: 3}
  - op: InstanceNormalization
    emit: standardized(input, range(2, rank(input)), epsilon) * from_axis_1(scale, input) + from_axis_1(B, input)
    examples:
      - {input: "f32[n=2, 3, h=4, 5]", scale: "const f32[3]", B: "const f32[3]"}
      - {input: "f32[1, 2, 9] in 100..101", scale: "f32[2]", B: "f32[2]", epsilon: 0.01}
  - op: GroupNormalization  # with a scale and a bias for each group
    let:
      groups: standardized_groups(X, num_groups, epsilon)
    emit: RESHAPE(groups * from_axis_1(scale, groups) + from_axis_1(bias, groups), shape(X))
    examples: [{X: "f32[n=2, 6, 4]", scale: "f32[2]", bias: "f32[2]", num_groups: 2}]
  - op: GroupNormalization
    since: 21
    ignores: stash_type
    emit: RESHAPE(standardized_groups(X, num_groups, epsilon), shape(X)) * from_axis_1(scale, X) + from_axis_1(bias, X)
    examples: [{X: "f32[n=2, 6, h=4, 3]", scale: "const f32[6]", bias: "const f32[6]", num_groups: 2}]
  - op: LayerNormalization
    ignores: stash_type
    let:
      axes: range(axis % rank(X), rank(X))
      scaled: standardized(X, axes, epsilon) * Scale
    emit:
      Y: scaled if B is None else scaled + B
      Mean: MEAN(X, axes, keep_dims=True)
      InvStdDev: inverse_root_mean_square(deviation(X, axes), axes, epsilon)
    examples:
      - {X: "f32[n=2, 3, 8] in 100..101", Scale: "const f32[8]", B: "const f32[8]"}
      - {X: "f32[2, 3, 4]", Scale: "f32[3, 4]", axis: -2, epsilon: 0.1, output_count: 3}
  - op: RMSNormalization
    ignores: stash_type
    emit: X * inverse_root_mean_square(X, range(axis % rank(X), rank(X)), epsilon) * scale
    examples: [{X: "f32[n=2, 3, 8]", scale: "const f32[8]"}, {X: "f32[2, 3, 4]", scale: "f32[3, 4]", axis: 1}]
  - op: MeanVarianceNormalization
    let:
      centred: deviation(X, axes)
    emit: centred / (SQRT(mean_square(centred, axes)) + epsilon)
    examples: [{X: "f32[n=2, 3, 4, 2]", opset: 13}, {X: "f32[3, 9]", axes: [1], opset: 13}]
  - op: LpNormalization
    when: p in [1, 2]
    let:
      total(x): SUM(x, [axis % rank(x)], keep_dims=True)
      norm: total(ABS(input)) if p == 1 else SQRT(total(input * input))
    emit: input / MAXIMUM(norm, 2.0 ** -126)  # zeros stay zeros
    examples: [{input: "f32[3, 2] = [0, 0, 1e-10, 2e-10, 3, -4]"}, {input: "f32[n=3, 4]", p: 1, axis: 0}]
  - op: LRN  # the reference kernel of LOCAL_RESPONSE_NORMALIZATION misses a channel
    let:
      squares: PAD(X * X, replaced([[0, 0]] * rank(X), 1, [(size - 1) // 2, size // 2]))
      shifted: "[part(squares, 1, i, shape(X)[1]) for i in range(size)]"
      level: onnx.Sum(*shifted) * (alpha / size) + bias
    emit: X * (RSQRT(level * SQRT(level)) if beta == 0.75 else level ** -beta)
    examples: [{X: "f32[n=2, 7, 3, 3]", size: 5, alpha: 0.5}, {X: "f32[1, 2, 3, 3]", size: 3, beta: 0.6, bias: 2}]
