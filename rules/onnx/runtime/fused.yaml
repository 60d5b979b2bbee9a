# What ONNX Runtime's optimisers fuse, taken apart again.
converters:
  - op: com.microsoft.Gelu
    emit: GELU(X)
    examples: [{X: "f32[n=2, 7] in -6..6"}]
  - op: com.microsoft.FastGelu
    emit: GELU(plus_optional(X, bias), approximate=True)
    examples: [{X: "f32[n=2, 7] in -6..6"}, {X: "f32[2, 7]", bias: "const f32[7]"}]
  - op: com.microsoft.BiasGelu
    emit: GELU(A + B)
    examples: [{A: "f32[n=2, 7]", B: "const f32[7]"}]
  - op: com.microsoft.QuickGelu
    emit: X * LOGISTIC(times_factor(X, alpha))
    examples: [{X: "f32[n=2, 7] in -90..90"}, {X: "f32[3]", alpha: 1.0}]

  - op: com.microsoft.FusedConv
    let:
      convolved: |
        onnx.Conv(X, W, B, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads,
                  strides=strides)
      total: plus_optional(convolved, Z)
    emit: named_activation(total, activation, *(activation_params or [])) if activation else total
    examples:
      - {X: "f32[1, 2, 4, 4]", W: "const f32[3, 2, 3, 3]", B: "const f32[3]", Z: "f32[1, 3, 2, 2]", activation: Relu}
      - {X: "f32[1, 2, h=4, 4]", W: "const f32[2, 1, 3, 3]", group: 2, activation: Clip, activation_params: [-1, 2]}
      - {X: "f32[1, 2, 5]", W: "const f32[3, 2, 3]", activation: HardSigmoid, activation_params: [0.3, 0.4]}

  - op: com.microsoft.FusedGemm
    let:
      product: onnx.Gemm(A, B, C, alpha=alpha, beta=beta, transA=transA, transB=transB)
    emit: |
      named_activation(product, activation, activation_alpha, given(activation_gamma, activation_beta))
      if activation else product
    examples:
      - {A: "f32[n=2, 3]", B: "const f32[4, 3]", C: "const f32[4]", transB: 1, activation: Tanh}
      - {A: "f32[3, 2]", B: "f32[3, 4]", transA: 1, alpha: 2, activation: LeakyRelu, activation_alpha: 0.2}

  - op: com.microsoft.FusedMatMul
    let:
      swapped(x, flag): swapped_last(x) if flag and rank(x) > 1 else x
      arranged(x, batch_flag, flag): swapped(moved_axis(x, 0, -2) if batch_flag else x, flag)
    emit: times_factor(arranged(A, transBatchA, transA) @ arranged(B, transBatchB, transB), alpha)
    examples:
      - {A: "f32[n=2, 3, 4]", B: "f32[n=2, 5, 4]", transB: 1, alpha: 0.5}
      - {A: "f32[4, 2, 3, 5]", B: "f32[4, 2, 3, 6]", transA: 1, transBatchA: 1, transBatchB: 1}

  - op: SimplifiedLayerNormalization
    ignores: stash_type
    let:
      factor: inverse_root_mean_square(X, range(axis % rank(X), rank(X)), epsilon)
    emit: {Y: X * factor * scale, inv_std_var: factor}
    examples:
      - {X: "f32[n=2, 3, 4]", scale: "const f32[4]"}
      - {X: "f32[2, 3, 4]", scale: "f32[3, 4]", axis: 1, epsilon: 0.1}

  - op: com.microsoft.SkipLayerNormalization
    let:
      total: plus_optional(input + skip, bias)
      mean: MEAN(total, [rank(total) - 1], keep_dims=True)
    emit:
      output: onnx.LayerNormalization(total, gamma, beta, epsilon=epsilon)
      mean: mean
      inv_std_var: inverse_root_mean_square(total - mean, [rank(total) - 1], epsilon)
      input_skip_bias_sum: total
    examples:
      - {input: "f32[n=2, 3, 4]", skip: "f32[3, 4]", gamma: "const f32[4]", beta: "const f32[4]", bias: "const f32[4]"}
      - {input: "f32[2, 3, 4]", skip: "f32[2, 3, 4]", gamma: "f32[4]", output_count: 4}
      - graph: y, "", "", total = com.microsoft.SkipLayerNormalization<epsilon = 0.1>(x, skip, gamma)
        outputs: y, total
        x: f32[2, 3, 4]
        skip: f32[2, 3, 4]
        gamma: f32[4]

  - op: com.microsoft.SkipSimplifiedLayerNormalization
    let:
      total: plus_optional(input + skip, bias)
      factor: inverse_root_mean_square(total, [rank(total) - 1], epsilon)
    emit: {output: total * factor * gamma, inv_std_var: factor, input_skip_bias_sum: total}
    examples:
      - {input: "f32[n=2, 3, 4]", skip: "f32[n=2, 3, 4]", gamma: "const f32[4]", bias: "const f32[4]", epsilon: 0.1}

  - op: com.microsoft.EmbedLayerNormalization
    ignores: mask_index_type
    let:
      batch, length: shape(input_ids)
      places: |
        part(position_embedding, 0, 0, length) if position_ids is None else GATHER(position_embedding, position_ids)
      segments: None if segment_ids is None else GATHER(segment_embedding, segment_ids)
      total: plus_optional(GATHER(word_embedding, input_ids) + places, segments)
    emit:
      output: onnx.LayerNormalization(total, gamma, beta, epsilon=epsilon)
      mask_index: zeros([batch], 'i32') if mask is None else SUM(tensor(mask == 1, 'i32'), [1])
      embedding_sum: total
    examples:
      - input_ids: i32[n=2, s=3] in 0..6
        segment_ids: i32[n=2, s=3] in 0..1
        word_embedding: const f32[7, 4]
        position_embedding: const f32[9, 4]
        segment_embedding: const f32[2, 4]
        gamma: const f32[4]
        beta: const f32[4]
        mask: i32[n=2, s=3] = [1, 1, 0, 1, 0, 0]
        output_count: 3
      - input_ids: i32[2, 3] in 0..6
        word_embedding: const f32[7, 4]
        position_embedding: const f32[9, 4]
        gamma: const f32[4]
        beta: const f32[4]
        position_ids: i32[1, 3] in 0..8
        output_count: 2
