# Normalizations. `stash_type` asks for no more than float32, in which everything is computed.
macros:
  _deviation(x, axes): x - MEAN(x, axes, keep_dims=True)
  mean_square(x, axes):
    about: The mean of the squares along `axes`, which are kept.
    emit: MEAN(x * x, axes, keep_dims=True)
  inverse_root_mean_square(x, axes, epsilon):
    about: 1 / sqrt(mean square + epsilon) along `axes`.
    emit: RSQRT(mean_square(x, axes) + epsilon)
  standardized(x, axes, epsilon):
    about: x with mean 0 and variance 1 along `axes`.
    emit: _deviation(x, axes) * inverse_root_mean_square(_deviation(x, axes), axes, epsilon)
  # Values for each channel, or for each channel and position, shaped to broadcast against x.
  _from_axis_1(values, x): RESHAPE(values, [*shape(values), *[1] * (rank(x) - 1 - rank(values))])
  # Each channel is averaged by itself first, so that only small tensors are reshaped and x can take any layout.
  group_mean(x, groups):
    about: The mean of each group of channels.
    let:
      each: MEAN(x, range(2, rank(x)), keep_dims=True)
      grouped: RESHAPE(each, [shape(x)[0], groups, shape(x)[1] // groups])
    emit: RESHAPE(MEAN(grouped, [2], keep_dims=True) * FILL(shape(grouped)[2:], 1.0), shape(each))
  _standardized_groups(x, groups, epsilon):
    let:
      centred: x - group_mean(x, groups)
    cases:
      - {when: groups == 1, emit: "standardized(x, range(1, rank(x)), epsilon)"}
      - emit: centred * RSQRT(group_mean(centred * centred, groups) + epsilon)

converters:
  - op: BatchNormalization
    ignores: [momentum, is_test, spatial]  # the shape of the statistics tells whether they are spatial
    let:
      normalized(mean, variance):
        let:
          factor: 1 / SQRT(variance + epsilon) * scale  # ONNX Runtime's steps, since a large mean shows the last bit
        emit: X * _from_axis_1(factor, X) + _from_axis_1(B - mean * factor, X)
      axes: without(range(rank(X)), [1])
      batch_mean: RESHAPE(MEAN(X, axes, keep_dims=True), shape(scale))
      batch_variance: RESHAPE(mean_square(_deviation(X, axes), axes), shape(scale))
    cases:
      - name: inference
        when: [not training_mode, output_count == 1]
        emit: normalized(input_mean, input_var)
      - name: training
        when: training_mode
        emit:
          Y: standardized(X, axes, epsilon) * _from_axis_1(scale, X) + _from_axis_1(B, X)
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
    cases:
      - name: groups  # as PyTorch writes a group normalization
        match: {input: "RESHAPE(source, sizes)"}
        let:
          groups: shape(input)[1]
        when:
          - rank(source) > 2 and fixed([groups, shape(source)[1]])
          - shape(source)[0] == shape(input)[0] and shape(source)[1] > groups and shape(source)[1] % groups == 0
          - all_equal(scale, 1) and all_equal(B, 0)
        emit: RESHAPE(_standardized_groups(source, groups, epsilon), shape(input))
      - emit: standardized(input, range(2, rank(input)), epsilon) * _from_axis_1(scale, input) + _from_axis_1(B, input)
    examples:
      - {input: "f32[n=2, 3, h=4, 5]", scale: "const f32[3]", B: "const f32[3]"}
      - {input: "f32[1, 2, 9] in 100..101", scale: "f32[2]", B: "f32[2]", epsilon: 0.01}
      - x: f32[n=2, 6, h=4, 3]
        scale: [1.0, 1.0]
        B: [0.0, 0.0]
        grouped: [0, 2, -1]
        graph: r = Reshape(x, grouped) y = InstanceNormalization(r, scale, B)
  - op: GroupNormalization  # with a scale and a bias for each group
    let:
      spread(values): on_axis(BROADCAST_TO(values[:, None], [num_groups, shape(X)[1] // num_groups]), 1, rank(X))
    emit: _standardized_groups(X, num_groups, epsilon) * spread(scale) + spread(bias)
    examples:
      - {X: "f32[n=2, 6, 4]", scale: "f32[2]", bias: "f32[2]", num_groups: 2}
      - {X: "f32[2, 6, 4]", scale: "f32[1]", bias: "f32[1]", num_groups: 1}
  - op: GroupNormalization
    since: 21
    ignores: stash_type
    emit: _standardized_groups(X, num_groups, epsilon) * _from_axis_1(scale, X) + _from_axis_1(bias, X)
    examples: [{X: "f32[n=2, 6, h=4, 3]", scale: "const f32[6]", bias: "const f32[6]", num_groups: 2}]
  - op: LayerNormalization
    ignores: stash_type
    let:
      axes: range(axis % rank(X), rank(X))
      scaled: standardized(X, axes, epsilon) * Scale
    emit:
      Y: scaled if B is None else scaled + B
      Mean: MEAN(X, axes, keep_dims=True)
      InvStdDev: inverse_root_mean_square(_deviation(X, axes), axes, epsilon)
    examples:
      - {X: "f32[n=2, 3, 8] in 100..101", Scale: "const f32[8]", B: "const f32[8]"}
      - {X: "f32[2, 3, 4]", Scale: "f32[3, 4]", axis: -2, epsilon: 0.1, output_count: 3}
  - op: RMSNormalization
    ignores: stash_type
    emit: X * inverse_root_mean_square(X, range(axis % rank(X), rank(X)), epsilon) * scale
    examples: [{X: "f32[n=2, 3, 8]", scale: "const f32[8]"}, {X: "f32[2, 3, 4]", scale: "f32[3, 4]", axis: 1}]
  - op: MeanVarianceNormalization
    let:
      centred: _deviation(X, axes)
    emit: centred / (SQRT(mean_square(centred, axes)) + epsilon)
    examples: [{X: "f32[n=2, 3, 4, 2]", opset: 13}, {X: "f32[3, 9]", axes: [1], opset: 13}]
  - op: LpNormalization
    when: p in [1, 2]
    let:
      total(x): SUM(x, [axis % rank(x)], keep_dims=True)
      norm: total(ABS(input)) if p == 1 else SQRT(total(input * input))
    emit: input / REPAIRED(norm != 0, MAXIMUM(norm, 2.0 ** -126), inf)  # also values whose squares underflow give 0
    examples: [{input: "f32[3, 2] = [0, 0, 1e-10, 2e-10, 3, -4]"}, {input: "f32[n=3, 4]", p: 1, axis: 0}]
  - op: LRN  # the reference kernel of LOCAL_RESPONSE_NORMALIZATION misses a channel
    let:
      squares: PAD(X * X, replaced([[0, 0]] * rank(X), 1, [(size - 1) // 2, size // 2]))
      shifted: "[part(squares, 1, i, shape(X)[1]) for i in range(size)]"
      level: onnx.Sum(*shifted) * (alpha / size) + bias
    emit: X * (RSQRT(level * SQRT(level)) if beta == 0.75 else level ** -beta)
    examples: [{X: "f32[n=2, 7, 3, 3]", size: 5, alpha: 0.5}, {X: "f32[1, 2, 3, 3]", size: 3, beta: 0.6, bias: 2}]
