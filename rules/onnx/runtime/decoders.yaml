# ONNX Runtime's ops for gated, recurrent and mixture-of-experts language models.
macros:
  _silu(x): x * LOGISTIC(x)

  # Every expert sees every token, and those that the router did not choose get no weight.
  # A layer is [weights, bias], with the experts on the first axis of both.
  _mixed_experts(x, logits, first, activate, second, k, normalizes):
    let:
      experts, width: "[shape(first[0])[0], shape(x)[-1]]"
      tokens: RESHAPE(x, [prod(shape(x)[:-1]), width])
      best, chosen: TOPK_V2(SOFTMAX(logits), k)
      shares: best / SUM(best, [1], keep_dims=True) if normalizes else best
      layer(y, weights, bias, e): linear(y, weights[e], None if bias is None else bias[e])
      share(e): SUM(SELECT_V2(chosen == e, shares, 0.0), [1], keep_dims=True)
    emit: |
      RESHAPE(added_up([layer(activate(layer(tokens, *first, e)), *second, e) * share(e) for e in range(experts)]),
              shape(x))
  _expert_activation(x, kind, fusion, alpha, beta, limit):
    let:
      pairs: in_groups(x, 2)
      gate: pairs[:, :, 0] if limit is None else MINIMUM(pairs[:, :, 0], limit)
      up: pairs[:, :, 1] if limit is None else onnx.Clip(pairs[:, :, 1], -limit, limit)
    cases:
      - {when: [kind == 'swiglu', fusion == 1], emit: "gate * LOGISTIC(times_factor(gate, alpha)) * (up + beta)"}
      - {when: kind == 'relu', emit: RELU(x)}
      - {when: kind == 'gelu', emit: "GELU(x, approximate=True)"}
      - {when: kind == 'silu', emit: _silu(x)}
      - {when: kind == 'identity', emit: x}

converters:
  - op: com.microsoft.MoE
    when:
      - not use_sparse_mixer and not swiglu_limit_after_activation
      - fc3_experts_weights is None and fc3_experts_bias is None
    let:
      activate(x): |
        _expert_activation(x, activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    emit: |
      _mixed_experts(input, router_probs, [fc1_experts_weights, fc1_experts_bias], activate,
                     [fc2_experts_weights, fc2_experts_bias], k, normalize_routing_weights)
    examples:
      - {input: "f32[1, t=5, 4]", router_probs: "f32[t=5, 3]", fc1_experts_weights: "const f32[3, 12, 4]",
         fc1_experts_bias: "const f32[3, 12]", fc2_experts_weights: "const f32[3, 4, 6]", k: 2, swiglu_fusion: 1,
         activation_type: swiglu, activation_alpha: 1.7, activation_beta: 1.0, swiglu_limit: 2.0,
         normalize_routing_weights: 1}
      - {input: "f32[5, 4]", router_probs: "f32[5, 3]", fc1_experts_weights: "const f32[3, 6, 4]",
         fc2_experts_weights: "const f32[3, 4, 6]", fc2_experts_bias: "const f32[3, 4]", activation_type: gelu}
      - {input: "f32[5, 4]", router_probs: "f32[5, 3]", fc1_experts_weights: "const f32[3, 6, 4]",
         fc2_experts_weights: "const f32[3, 4, 6]", k: 2}
  - op: com.microsoft.QMoE
    ignores: accuracy_level  # it allows less precision, and does not ask for it
    when:
      - quant_type == 'int' and expert_weight_bits in [2, 4, 8]
      - not use_sparse_mixer and not swiglu_limit_after_activation
      - fc3_experts_weights is None
    let:
      real(bytes, scales):
        let:
          codes: byte_fields(bytes, expert_weight_bits)
          blocks: in_groups(codes, block_size if rank(scales) == 3 else shape(codes)[2])
          scale: RESHAPE(scales, [*shape(blocks)[:3], 1])
        emit: ungrouped(dequantized_codes(blocks, scale, like(2 ** (expert_weight_bits - 1), codes)))
      activate(x): |
        _expert_activation(x, activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
      first: "[real(fc1_experts_weights, fc1_scales), fc1_experts_bias]"
      second: "[real(fc2_experts_weights, fc2_scales), fc2_experts_bias]"
    emit: _mixed_experts(input, router_probs, first, activate, second, k, normalize_routing_weights)
    examples:
      - {input: "f32[t=3, 16]", router_probs: "f32[t=3, 3]", k: 2, activation_type: swiglu, swiglu_fusion: 1,
         fc1_experts_weights: "const u8[3, 32, 8] in 0..255", fc1_scales: "const f32[3, 32] in 0.01..0.05",
         fc2_experts_weights: "const u8[3, 16, 8] in 0..255", fc2_scales: "const f32[3, 16] in 0.01..0.05",
         normalize_routing_weights: 1}
      - {input: "f32[3, 32]", router_probs: "f32[3, 3]", k: 2, activation_type: swiglu, swiglu_fusion: 1,
         fc1_experts_weights: "const u8[3, 64, 16] in 0..255", fc1_scales: "const f32[3, 64, 2] in 0.01..0.05",
         fc2_experts_weights: "const u8[3, 32, 16] in 0..255", fc2_scales: "const f32[3, 32, 2] in 0.01..0.05",
         block_size: 16, normalize_routing_weights: 1}

  - op: com.microsoft.CausalConvWithState
    when: ndim == 1
    emit: |
      onnx.CausalConvWithState(input, weight, bias, past_state, activation=activation, dilation=dilation,
                               output_count=2)
    examples:
      - {input: "f32[n=2, 3, t=5]", weight: "const f32[3, 1, 4]", bias: "const f32[3]", past_state: "f32[n=2, 3, 3]",
         activation: silu, output_count: 2}
  - op: com.microsoft.LinearAttention
    ignores: chunk_size
    emit: |
      onnx.LinearAttention(query, key, value, past_state, decay, beta, q_num_heads=q_num_heads,
                           kv_num_heads=kv_num_heads, scale=scale, update_rule=update_rule, output_count=2)
    examples:
      - {query: "f32[1, t=3, 8]", key: "f32[1, t=3, 8]", value: "f32[1, t=3, 6]", past_state: "f32[1, 2, 4, 3]",
         decay: "f32[1, t=3, 2] in -1..0", beta: "f32[1, t=3, 2] in 0..1", q_num_heads: 2, kv_num_heads: 2}
  - op: com.microsoft.LinearAttentionGate
    emit: {decay: decay_scale * onnx.Softplus(a + dt_bias), beta: LOGISTIC(b)}
    examples:
      - {a: "f32[1, t=3, 2]", dt_bias: "const f32[2]", decay_scale: "const f32[2]", b: "f32[1, t=3, 2]",
         output_count: 2}
  - op: com.microsoft.GatedRMSNorm
    when: activation in ['silu', 'swish', 'sigmoid']
    let:
      groups: in_groups(X, count(scale))
      normalized: ungrouped(groups * inverse_root_mean_square(groups, [rank(X)], epsilon) * scale)
    emit: normalized * (LOGISTIC(gate) if activation == 'sigmoid' else _silu(gate))
    examples:
      - {X: "f32[1, t=3, 8]", scale: "const f32[4]", gate: "f32[1, t=3, 8]"}
      - {X: "f32[2, 4]", scale: "f32[4]", gate: "f32[2, 4]", activation: sigmoid, epsilon: 0.1}
  - op: com.microsoft.GatedAdd
    emit: X + Y * (gate if gate_weight is None else LOGISTIC(gate @ gate_weight))
    examples: [{X: "f32[n=2, 4]", Y: "f32[n=2, 4]", gate: "f32[n=2, 1]"}]
  - op: com.microsoft.ScaledSiLU
    emit: _silu(times_factor(X, alpha) if scale is None else X * RESHAPE(scale, []))
    examples: [{X: "f32[n=2, 4]", alpha: 0.5}, {X: "f32[2, 4]", scale: "f32[]"}]

  - op: com.microsoft.MRotaryEmbedding
    when: [not is_packed_batching, "scale in [None, 1]"]
    let:
      half: sum(mrope_section)
      # Which of time, height and width gives the angle of each pair.
      streams: |
        [i % 3 if i < 3 * mrope_section[i % 3] else 0 for i in range(half)] if mrope_layout else
        [stream for stream, length in enumerate(mrope_section) for _ in range(length)]
      angles(cache):
        let:
          rows(stream): GATHER(part(cache, 1, 0, half), position_ids[stream])
          is_from(stream): tensor([own == stream for own in streams], 'bool')
        emit: SELECT_V2(is_from(0), rows(0), SELECT_V2(is_from(1), rows(1), rows(2)))
      heads: num_heads if rank(input) == 3 else None
    emit: |
      onnx.RotaryEmbedding(input, angles(cos_cache), angles(sin_cache), interleaved=interleaved, num_heads=heads,
                           rotary_embedding_dim=rotary_embedding_dim)
    examples:
      - {input: "f32[1, s=3, 24]", position_ids: "i64[3, 1, s=3] in 0..8", cos_cache: "const f32[9, 6]",
         sin_cache: "const f32[9, 6]", mrope_section: [3, 2, 1], num_heads: 2}
      - {input: "f32[2, 2, 3, 16]", position_ids: "i64[3, 2, 3] in 0..8", cos_cache: "f32[9, 6]",
         sin_cache: "f32[9, 6]", mrope_section: [3, 2, 1], mrope_layout: 1, interleaved: 1, num_heads: 2,
         rotary_embedding_dim: 12}
