# What ONNX Runtime's optimiser fuses for GPUs, mostly in diffusion models. It has no CPU kernels for these, so they
# are declared as private ops, and their examples state results.
converters:
  - op: com.microsoft.GroupNorm
    inputs: [X, gamma, beta]
    attributes: {groups: null, activation: 0, channels_last: 1, epsilon: 0.00001}
    let:
      normalized(x): onnx.GroupNormalization(x, gamma, beta, num_groups=groups, epsilon=epsilon)
      y: channels_last(normalized(channels_first(X))) if channels_last else normalized(X)
    emit: y * LOGISTIC(y) if activation else y
    examples:
      - {X: "f32[1, 1, 2, 2] = [1, 8, 5, 2]", gamma: [1.0, 2.0], beta: [0.0, 2.0], groups: 2, activation: 1,
         Y: "f32[1, 1, 2, 2] = [-0.268941, 3.928055, 0.731059, 0]"}
      - {X: "f32[1, 2, 1, 1] = [1, 5]", gamma: [1.0, 2.0], beta: [0.0, 2.0], groups: 1, channels_last: 0,
         Y: "f32[1, 2, 1, 1] = [-1, 4]"}
  - op: com.microsoft.SkipGroupNorm
    inputs: [X, gamma, beta, skip, bias]
    attributes: {groups: null, activation: 0, channels_last: 1, epsilon: 0.00001}
    outputs: [Y, S]
    when: channels_last
    let:
      total: plus_optional(X + (skip[:, None, None] if rank(skip) == 2 else skip), bias)
    emit:
      Y: com.microsoft.GroupNorm(total, gamma, beta, groups=groups, activation=activation, epsilon=epsilon)
      S: total
    examples:
      - {X: "f32[1, 1, 1, 2] = [1, 2]", gamma: [1.0, 2.0], beta: [0.0, 2.0], skip: "f32[1, 2] = [0, 1]", groups: 1,
         bias: [0.0, 2.0], Y: "f32[1, 1, 1, 2] = [-1, 4]", S: "f32[1, 1, 1, 2] = [1, 5]"}
  - op: com.microsoft.BiasAdd
    inputs: [X, bias, skip]
    emit: X + bias + skip
    examples:
      - {X: "f32[1, 1, 2] = [1, 2]", bias: [10.0, 20.0], skip: "f32[1, 1, 2] = [3, 5]", Y: "f32[1, 1, 2] = [14, 27]"}
  - op: com.microsoft.BiasSplitGelu
    inputs: [X, bias]
    let:
      left, right: pieces(X + bias, -1, [shape(X)[-1] // 2] * 2)
    emit: left * GELU(right)
    examples: [{X: "f32[1, 1, 2] = [1, 0]", bias: [1.0, 1.0], Y: "f32[1, 1, 1] = [1.682689]"}]
  - op: com.microsoft.GemmFastGelu
    inputs: [X, W, bias]
    emit: com.microsoft.FastGelu(X @ W, bias)
    examples: [{X: "f32[1, 2] = [1, 2]", W: [[2.0], [-1.0]], bias: [1.0], Y: "f32[1, 1] = [0.841192]"}]
  - op: com.microsoft.NhwcConv  # the filter is channels-last too
    inputs: [X, W, B]
    attributes: {auto_pad: NOTSET, dilations: null, group: 1, kernel_shape: null, pads: null, strides: null}
    emit: |
      channels_last(onnx.Conv(channels_first(X), channels_first(W), B, auto_pad=auto_pad, dilations=dilations,
                              group=group, kernel_shape=kernel_shape, pads=pads, strides=strides))
    examples:
      - {X: "f32[1, 1, 3, 2] = [1, 2, 3, 4, 5, 6]", W: "const f32[1, 1, 2, 2] = [1, 10, 100, 1000]",
         Y: "f32[1, 1, 2, 1] = [4321, 6543]"}
