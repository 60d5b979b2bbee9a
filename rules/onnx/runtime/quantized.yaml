# ONNX Runtime's quantized ops. Each is its float op between dequantizing and quantizing.
macros:
  # The result has the type of `codes` even if no zero point says so.
  _quantized_like(real, scale, zero_point, codes): onnx.QuantizeLinear(real, scale, given(zero_point, like(0, codes)))
  _on_channels_first(function, x, is_last): channels_last(function(channels_first(x))) if is_last else function(x)

converters:
  - op: com.microsoft.QuantizeLinear
    emit: onnx.QuantizeLinear(x, y_scale, y_zero_point, axis=axis)
    examples: [{x: "f32[2, 3]", y_scale: "f32[3] in 0.001..0.01", y_zero_point: "i16[3]", axis: 1}]
  - op: com.microsoft.DequantizeLinear
    emit: onnx.DequantizeLinear(x, x_scale, x_zero_point, axis=axis)
    examples: [{x: "u16[2, 3] in 0..65535", x_scale: 0.1, x_zero_point: 30000}]

  - op: com.microsoft.QLinearAdd
    let:
      real: onnx.DequantizeLinear(A, A_scale, A_zero_point) + onnx.DequantizeLinear(B, B_scale, B_zero_point)
    emit: _quantized_like(real, C_scale, C_zero_point, A)
    examples:
      - {A: "i8[n=2, 3]", A_scale: 0.31, A_zero_point: 2, B: "i8[3]", B_scale: 0.17, B_zero_point: 0, C_scale: 0.0217,
         C_zero_point: -5}
  - op: com.microsoft.QLinearMul
    let:
      real: onnx.DequantizeLinear(A, A_scale, A_zero_point) * onnx.DequantizeLinear(B, B_scale, B_zero_point)
    emit: _quantized_like(real, C_scale, C_zero_point, A)
    examples:
      - {A: "u8[n=2, 3]", A_scale: 0.31, A_zero_point: 2, B: "u8[3]", B_scale: 0.173, B_zero_point: 9, C_scale: 0.07,
         C_zero_point: 99}
  - op: com.microsoft.QLinearSigmoid
    emit: _quantized_like(LOGISTIC(onnx.DequantizeLinear(X, X_scale, X_zero_point)), Y_scale, Y_zero_point, X)
    examples: [{X: "u8[n=9] in 0..255", X_scale: 0.031, X_zero_point: 128, Y_scale: 0.0039, Y_zero_point: 0}]
  - op: com.microsoft.QLinearLeakyRelu
    let:
      real: onnx.LeakyRelu(onnx.DequantizeLinear(X, X_scale, X_zero_point), alpha=alpha)
    emit: _quantized_like(real, Y_scale, Y_zero_point, X)
    examples: [{X: "i8[9] in -128..127", X_scale: 0.031, X_zero_point: 5, Y_scale: 0.0239, Y_zero_point: 1, alpha: 0.2}]
  - op: com.microsoft.QLinearConcat
    requires: [len(inputs) % 3 == 0, all(x is not None for x in inputs)]  # ONNX Runtime crashes otherwise
    let:
      parts: "[onnx.DequantizeLinear(*inputs[i:i + 3]) for i in range(0, len(inputs), 3)]"
    emit: onnx.QuantizeLinear(joined(parts, axis), Y_scale, Y_zero_point)
    examples:
      - Y_scale: 0.13
        Y_zero_point: const u8[] = [20]
        inputs: ["u8[2, 3]", 0.21, "const u8[] = [3]", "u8[2, 1]", 0.37, "const u8[] = [9]"]
        axis: -1
  - op: com.microsoft.QLinearWhere
    let:
      first: onnx.DequantizeLinear(X, x_scale, x_zero_point)
      second: onnx.DequantizeLinear(Y, y_scale, y_zero_point)
    emit: onnx.QuantizeLinear(onnx.Where(condition, first, second), z_scale, z_zero_point)
    examples:
      - condition: bool[2, 3]
        X: u8[2, 3]
        x_scale: 0.21
        x_zero_point: 3
        Y: u8[3]
        y_scale: 0.37
        y_zero_point: 9
        z_scale: 0.13
        z_zero_point: 30
  - op: com.microsoft.QLinearSoftmax
    let:
      x: onnx.DequantizeLinear(X, X_scale, x_zero_point)
      # Before opset 13, softmax takes all the axes from `axis` on as one.
      real: RESHAPE(SOFTMAX(onnx.Flatten(x, axis=axis)), shape(x)) if opset < 13 else onnx.Softmax(x, axis=axis)
    emit: onnx.QuantizeLinear(real, y_scale, y_zero_point)
    examples:
      - graph: y = com.microsoft.QLinearSoftmax<opset = 13, axis = 1>(x, s, z, t, z)
        x: u8[2, 3, 2]
        s: 0.21
        t: 0.00390625
        z: const u8[] = [0]
      - graph: y = com.microsoft.QLinearSoftmax<opset = 11, axis = 1>(x, s, z, t, z)
        x: u8[2, 3, 2]
        s: 0.21
        t: 0.00390625
        z: const u8[] = [0]
  - op: com.microsoft.QLinearAveragePool
    let:
      pooled(x): |
        onnx.AveragePool(x, auto_pad=auto_pad, ceil_mode=ceil_mode, count_include_pad=count_include_pad,
                         kernel_shape=kernel_shape, pads=pads, strides=strides)
      real: _on_channels_first(pooled, onnx.DequantizeLinear(X, x_scale, x_zero_point), channels_last)
    emit: _quantized_like(real, y_scale, y_zero_point, X)
    examples:
      - X: u8[1, 4, 5, 2]
        x_scale: 0.21
        x_zero_point: 3
        y_scale: 0.0371
        y_zero_point: 20
        kernel_shape: [3, 3]
        pads: [1, 0, 1, 0]
        channels_last: 1
  - op: com.microsoft.QLinearGlobalAveragePool
    let:
      x: onnx.DequantizeLinear(X, x_scale, x_zero_point)
      pooled(y): onnx.GlobalAveragePool(y)
    emit: onnx.QuantizeLinear(_on_channels_first(pooled, x, channels_last), y_scale, y_zero_point)
    examples: [{X: "u8[n=2, 3, 4, 5]", x_scale: 0.21, x_zero_point: 3, y_scale: 0.0371, y_zero_point: 20}]

  - op: com.microsoft.QGemm
    let:
      left: onnx.DequantizeLinear(A, a_scale, a_zero_point)
      right: onnx.DequantizeLinear(B, b_scale, b_zero_point, axis=0 if transB else 1)
      bias: dequantized_bias(C, a_scale, b_scale)
      real: onnx.Gemm(left, right, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    emit: real if y_scale is None else _quantized_like(real, y_scale, y_zero_point, A)
    examples:
      - A: u8[n=2, 3]
        a_scale: 0.21
        a_zero_point: 3
        B: const i8[4, 3]
        b_scale: const f32[4] in 0.1..0.2
        b_zero_point: [0, 0, 0, 0]
        C: const i32[4] in -99..99
        y_scale: 0.0771
        y_zero_point: const u8[] = [100]
        transB: 1
        alpha: 0.5
      - {A: "u8[3, 2]", a_scale: 0.21, a_zero_point: 3, B: "u8[3, 4]", b_scale: 0.1, b_zero_point: 7, transA: 1}

  - op: com.microsoft.MatMulIntegerToFloat
    let:
      left: onnx.DequantizeLinear(A, a_scale, a_zero_point, axis=-1)
    emit: plus_optional(left @ onnx.DequantizeLinear(B, b_scale, b_zero_point, axis=-1), bias)
    examples:
      - {A: "u8[n=2, 3]", B: "const i8[3, 4]", a_scale: "f32[1]", b_scale: "const f32[4]", a_zero_point: "u8[1]"}
      - {A: "u8[2, 2, 3]", B: "u8[3, 4]", a_scale: 0.2, b_scale: 0.3, b_zero_point: 9, bias: "f32[4]"}
  - op: com.microsoft.DynamicQuantizeMatMul
    let:
      codes, scale, zero: onnx.DynamicQuantizeLinear(A)
    emit: com.microsoft.MatMulIntegerToFloat(codes, B, scale, b_scale, zero, b_zero_point, bias)
    examples:
      - {A: "f32[n=2, 3, 5]", B: "const i8[5, 4]", b_scale: "const f32[4] in 0.1..1", bias: "const f32[4]"}

  # As ONNX Runtime on one thread. On more, it splits the batch and finds a range for each part of the state.
  - op: com.microsoft.DynamicQuantizeLSTM
    ignores: hidden_size
    let:
      functions: lstm_activations(activations, activation_alpha, activation_beta)
      project(x, d): com.microsoft.DynamicQuantizeMatMul(x, W[d], W_scale[d], W_zero_point[d], joint_bias(B, d))
      recall(h, d): com.microsoft.DynamicQuantizeMatMul(h, R[d], R_scale[d], R_zero_point[d])
      step(state, row, d): lstm_cell(row + recall(state[0], d), state[1], d, P, functions, clip, input_forget)
    emit: recurrent_layer(project, step, X, shape(R)[1], [initial_h, initial_c], sequence_lens, direction, 0)
    examples:
      - X: f32[t=4, 1, 3]
        W: const i8[2, 3, 8]
        R: const i8[2, 2, 8]
        B: const f32[2, 16]
        W_scale: const f32[2, 8] in 0.05..0.1
        W_zero_point: const i8[2, 8] in 0..0
        R_scale: const f32[2] in 0.05..0.1
        R_zero_point: const i8[2] in 0..0
        hidden_size: 2
        direction: bidirectional
        output_count: 3

  - op: com.microsoft.GatherBlockQuantized
    let:
      # Bytes hold several codes along the last axis, and their zero point is in the middle unless given.
      is_bytes: declared_type(data) == 'u8'
      codes: byte_fields(data, bits) if is_bytes else data
      zero: |
        zero_points if not is_bytes else like(2 ** (bits - 1), data) if zero_points is None else
        part(byte_fields(zero_points, bits), -1, 0, shape(scales)[-1])
      rows(x): x if x is None or rank(x) == 0 else onnx.Gather(x, indices, axis=gather_axis)
      place: quantize_axis % rank(data)
      # The file stores such a table as its codes, and dequantizes only the rows that are asked for.
      is_table: fixed([data, scales]) and (zero is None or fixed(zero)) and rank(data) == 2
    cases:
      - when: [place > gather_axis % rank(data), "not is_table or shape(codes)[1] % block_size != 0"]
        emit: |
          onnx.DequantizeLinear(rows(codes), rows(scales), rows(zero), axis=place - rank(data), block_size=block_size)
      - emit: rows(onnx.DequantizeLinear(codes, scales, zero, axis=place, block_size=block_size))
    examples:
      - {data: "const u8[5, 16] in 0..255", indices: "i64[n=2, 3] in -5..4", scales: "const f32[5, 2]", block_size: 16}
      - {data: "const u8[5, 12] in 0..255", indices: "i64[3] in 0..4", scales: "const f32[5, 2]", block_size: 16}
      - data: const u8[5, 24] in 0..255
        indices: i64[3] in 0..4
        scales: const f32[5, 3]
        zero_points: const u8[5, 2] in 0..255
        block_size: 16
      - data: const int4[32, 3] in -8..7
        indices: i32[4] in 0..31
        scales: const f32[2, 3]
        quantize_axis: 0
        block_size: 16

  - op: com.microsoft.MatMulNBits
    ignores: accuracy_level  # it allows less precision, and does not ask for it
    let:
      blocks: ceil_div(K, block_size)
      unpack(x, length): onnx.Unpack(RESHAPE(x, [N, count(x) // N]), length, bits=bits)
      codes: unpack(B, blocks * block_size)
      zero: |
        like(2 ** (bits - 1), codes) if zero_points is None else
        RESHAPE(zero_points, [N, blocks]) if is_float(zero_points) else unpack(zero_points, blocks)
      scale: RESHAPE(scales, [N, blocks])
      per_column(p): p if rank(p) == 0 else GATHER(p, g_idx[:K], axis=1)
      filter: |
        onnx.DequantizeLinear(codes, scale, zero, block_size=block_size)[:, :K] if g_idx is None else
        dequantized_codes(codes[:, :K], per_column(scale), per_column(zero))
    when: count(B) > 0
    emit: linear(A, filter, bias) if rank(A) > 1 else linear(A[None], filter, bias)[0]
    examples:
      - {A: "f32[n=2, 3, 32]", B: "const u8[4, 2, 8] in 0..255", scales: "const f32[8]", K: 32, N: 4, block_size: 16}
      - A: f32[2, 40]
        B: const u8[4, 3, 8] in 0..255
        scales: const f32[4, 3]
        zero_points: const u8[4, 2] in 0..255
        bias: const f32[4]
        K: 40
        N: 4
        block_size: 16
      - A: f32[32]
        B: const u8[4, 2, 8] in 0..255
        scales: const f32[8]
        zero_points: const f32[8] in 6..9
        g_idx: const i32[32] in 0..1
        K: 32
        N: 4
        block_size: 16
      - {A: "f32[2, 32]", B: "u8[4, 1, 32] in 0..255", scales: "f32[4]", K: 32, N: 4, block_size: 32, bits: 8}
      - {A: "f32[2, 32]", B: "const u8[4, 2, 4] in 0..255", scales: "f32[8]", K: 32, N: 4, block_size: 16, bits: 2}
