# What ONNX Runtime's quantizer makes of an optimised model, beyond the QLinear ops.
constants:
  # What each 4-bit code of bitsandbytes stands for, by `quant_type`.
  _FP4: "[sign * n / 12 for sign in [1, -1] for n in [0, 0.0625, 8, 12, 4, 6, 2, 3]]"
  _NF4: [-1.0, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363, 0.0,
         0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1.0]

converters:
  - op: com.microsoft.QAttention
    when: [not past_present_share_buffer, not do_rotary]
    let:
      x: onnx.DequantizeLinear(input, input_scale, input_zero_point)
      weights: onnx.DequantizeLinear(weight, weight_scale, weight_zero_point, axis=1)
    emit: |
      com.microsoft.Attention(x, weights, bias, mask_index, past, num_heads=num_heads, unidirectional=unidirectional,
                              mask_filter_value=mask_filter_value, scale=scale, output_count=2)
    examples:
      - {input: "u8[n=2, s=3, 4] in 0..255", weight: "const i8[4, 12]", bias: "const f32[12]", num_heads: 2,
         input_scale: "f32[] = [0.01]", input_zero_point: "u8[] = [120]", weight_scale: "const f32[12] in 0.05..0.1",
         mask_index: "i32[n=2] = [3, 2]"}

  - op: com.microsoft.QEmbedLayerNormalization
    let:
      real(codes, scale, zero_point): None if codes is None else onnx.DequantizeLinear(codes, scale, zero_point)
      words: real(word_embedding_quant, word_embedding_scale, word_embedding_zero_point)
      places: real(position_embedding_quant, position_embedding_scale, position_embedding_zero_point)
      segments: real(segment_embedding, segment_embedding_scale, segment_embedding_zero_point)
      gamma: real(gamma_quant, gamma_scale, gamma_zero_point)
      beta: real(beta_quant, beta_scale, beta_zero_point)
    emit: |
      com.microsoft.EmbedLayerNormalization(input_ids, segment_ids, words, places, segments, gamma, beta, mask,
                                            epsilon=epsilon, output_count=2)
    examples:
      - {input_ids: "i32[n=2, s=3] in 0..6", mask: "i32[n=2, s=3] = [1, 1, 0, 1, 0, 0]",
         word_embedding_quant: "const u8[7, 4]", word_embedding_scale: 0.1, word_embedding_zero_point: 9,
         position_embedding_quant: "const u8[5, 4]", position_embedding_scale: 0.2, position_embedding_zero_point: 7,
         gamma_quant: "const u8[4]", gamma_scale: 0.1, gamma_zero_point: 0,
         beta_quant: "const u8[4]", beta_scale: 0.05, beta_zero_point: 10}

  - op: com.microsoft.QLinearConv
    let:
      convolved(image): |
        onnx.QLinearConv(image, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, B, **window)
      window: |
        record(auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads,
               strides=strides)
    emit: channels_last(convolved(channels_first(x))) if channels_last else convolved(x)
    examples:
      - {x: "u8[1, 4, 5, 2] in 0..255", x_scale: 0.0213, x_zero_point: 120, w: "const i8[3, 2, 3, 3]", w_scale: 0.05,
         w_zero_point: 0, y_scale: 0.0571, y_zero_point: "const u8[] = [100]", channels_last: 1}

  - op: com.microsoft.MatMulBnb4
    ignores: training_mode
    when: quant_type in [0, 1]
    let:
      codes: ungrouped(stacked([byte_field(B, 4, 4), byte_field(B, 0, 4)], -1))  # the high half comes first
      levels: GATHER(tensor([_FP4, _NF4][quant_type], 'f32'), tensor(codes, 'i32'))
      blocks: in_groups(fitted_to(levels, count(absmax) * block_size), block_size)
      weights: RESHAPE(fitted_to(ungrouped(blocks * absmax[:, None]), N * K), [N, K])
    emit: A @ (swapped_last(weights) if transB else weights)
    examples:
      - {A: "f32[n=2, 20]", B: "const u8[30] in 0..255", absmax: "const f32[4]", K: 20, N: 3, block_size: 16,
         quant_type: 1}
      - {A: "f32[2, 32]", B: "const u8[64] in 0..255", absmax: "const f32[8]", K: 32, N: 4, block_size: 16,
         quant_type: 0}
