# Random ops. They follow the source's distribution, but no two runtimes draw the same numbers.
macros:
  # Two seeds of 0 would mean that there is none.
  _drawn(op, sizes, seed): |
    op(sizes) if seed is None else op(sizes, seed=int(seed) % 2 ** 31, seed2=1 + int(seed % 1 * 2 ** 24))

converters:
  - op: RandomUniform
    ignores: dtype  # a kind of float
    emit: _drawn(RANDOM_UNIFORM, shape, seed) * (high - low) + low
    examples: [{shape: [2, 300], low: -3, high: 5, seed: 0}]
  - op: RandomUniformLike
    ignores: dtype
    emit: _drawn(RANDOM_UNIFORM, shape(input), seed) * (high - low) + low
    examples: [{input: "f32[n=2, 300]"}, {input: "i64[]", dtype: 1, low: 2, high: 3}]
  - op: RandomNormal
    ignores: dtype
    emit: _drawn(RANDOM_STANDARD_NORMAL, shape, seed) * scale + mean
    examples: [{shape: [2, 300], mean: 3, scale: 0.5, seed: 1.5}]
  - op: RandomNormalLike
    ignores: dtype
    emit: _drawn(RANDOM_STANDARD_NORMAL, shape(input), seed) * scale + mean
    examples: [{input: "f32[n=2, 300]"}]
  - op: Bernoulli
    emit: tensor(_drawn(RANDOM_UNIFORM, shape(input), seed) < input, 'f32' if dtype is None else onnx_type(dtype))
    examples: [{input: "f32[n=2, 300] in 0..1"}, {input: "f32[300] in 0..1", dtype: 9, seed: 3}]
  - op: Multinomial
    let:
      batch, classes: shape(input)
      steps: CUMSUM(SOFTMAX(input), 1)
      # Scaled to the last step, so that rounding cannot carry a draw past it.
      draws: _drawn(RANDOM_UNIFORM, [batch, sample_size, 1], seed) * unsqueezed(part(steps, 1, classes - 1, 1), 1)
    emit: tensor(SUM(tensor(unsqueezed(steps, 1) <= draws, 'i32'), [2]), onnx_type(dtype))
    examples:
      - {input: "f32[n=2, 5]", sample_size: 300, opset: 21}
      - {input: "f32[1, 3] = [-inf, 0, -inf]", dtype: 7, opset: 21}
  - op: Dropout  # before opset 12 nothing says that a model is being trained
    ignores: [ratio, is_test]
    emit:
      output: data
      mask: FILL(shape(data), True)
    examples: [{data: "f32[n=2, 3]", ratio: 0.3}]
  - op: Dropout
    since: 12
    ignores: [ratio, seed]
    let:
      share: RESHAPE(given(ratio, 0.5), []) * tensor(RESHAPE(training_mode, []), 'f32')
      kept: _drawn(RANDOM_UNIFORM, shape(data), seed) >= share
    cases:
      - name: inference
        when: training_mode is None or all_equal(training_mode, 0) or all_equal(share, 0)
        emit: {output: data, mask: "FILL(shape(data), True)"}
      - name: training
        emit: {output: "data * tensor(kept, 'f32') / (1 - share)", mask: kept}
    examples:
      - {data: "f32[n=2, 3]", ratio: 0.3, output_count: 2}
      - {data: "f32[2, 3]", ratio: 0.0, training_mode: true}
      - {data: "f32[2, 9]", ratio: "f32[] = [0.25]", training_mode: "bool[] = [false]", output_count: 2}
      - {data: "f32[2, 9]", ratio: "f32[] = [0]", training_mode: true, seed: 3}
