# Quantized and integer ops, as exact arithmetic. A QLinear op is its float op between dequantizing and quantizing.
constants:
  _LEAST_SCALE: 1e-30

macros:
  # Whether the runtime's integer kernels could work with these parameters.
  _suits_integer_kernels(scale, zero_point, type):
    let:
      is_per_tensor: fixed([scale, zero_point]) and count(scale) == 1 and count(zero_point) == 1
      has_kernels: type in ['i8', 'u8'] or type == 'i16' and scalar(zero_point) == 0
    emit: is_per_tensor and _LEAST_SCALE < scalar(scale) < inf and has_kernels
  # A scale or a zero point, shaped to broadcast against x.
  _spread_parameter(p, x, axis, block_size):
    cases:
      - {when: count(p) == 1, emit: "RESHAPE(p, [])"}
      - {when: block_size, emit: "GATHER(p, iota(shape(x)[axis]) // block_size, axis=axis % rank(x))"}
      - {when: rank(p) == 1, emit: "on_axis(p, axis, rank(x))"}
      - emit: p
  dequantized_codes(codes, scale, zero_point):
    about: "(codes - zero_point) * scale, which is stored as the codes if it is constant."
    let:
      centred: tensor(codes, 'f32') if all_equal(zero_point, 0) else tensor(codes, 'f32') - tensor(zero_point, 'f32')
    emit: packed(centred if all_equal(scale, 1) else centred * scale, codes, scale, zero_point)

  # The codes less their zero point, as floats, and the greatest magnitude that those can have.
  # For a hybrid layer, whose weights are rounded anew once their scale is folded in.
  _real(x, zero_point, axis):
    emit: x if is_float(x) else tensor(x, 'f32') - _spread_parameter(tensor(given(zero_point, 0), 'f32'), x, axis, 0)
  _centred(x, zero_point, axis):
    let:
      low, high: "[0, 0] if zero_point is None else bounds(zero_point)"
    emit: "[onnx.DequantizeLinear(x, 1.0, zero_point, axis=axis), max(bounds(x)[1] - low, high - bounds(x)[0], 1)]"
  dequantized_bias(bias, first_scale, second_scale):
    about: A bias that is stored in units of the product of two scales.
    emit: |
      None if bias is None else onnx.DequantizeLinear(bias, first_scale * second_scale, axis=-1)

converters:
  - op: DequantizeLinear
    ignores: output_dtype
    let:
      zero: given(x_zero_point, like(0, x))
      place: axis % rank(x)
      size: shape(x)[place]
      in_blocks: RESHAPE(x, [*shape(x)[:place], size // block_size, block_size, *shape(x)[place + 1:]])
      per_block(p): RESHAPE(p, []) if surely(count(p) == 1) else unsqueezed(p, place + 1)
    cases:
      - name: an activation on one grid
        when: [not fixed(x), "_suits_integer_kernels(x_scale, zero, declared_type(zero))"]
        ignores: [axis, block_size]
        emit: DECODE(x, scale=scalar(x_scale), zero_point=scalar(zero))
      - name: whole blocks
        when: [block_size, size % block_size == 0]
        emit: RESHAPE(dequantized_codes(in_blocks, per_block(x_scale), per_block(zero)), shape(x))
      - emit: dequantized_codes(x, *[_spread_parameter(p, x, axis, block_size) for p in [x_scale, zero]])
    examples:
      - {x: "u8[n=2, 3] in 0..255", x_scale: 0.5, x_zero_point: 128}
      - {x: "i8[2, 3, 2] in -128..127", x_scale: "f32[3]", x_zero_point: "i8[3]", axis: -2}
      - {x: "const i8[4, 3]", x_scale: "const f32[4] in 0.1..1", axis: 0}
      - {x: "const u8[4, 8] in 0..255", x_scale: "const f32[4, 2]", x_zero_point: "const u8[4, 2]", block_size: 4}
      - {x: "const int4[5, 2] in -8..7", x_scale: "f32[3, 2]", axis: 0, block_size: 2}
      - {x: "i32[3] in -2000000000..2000000000", x_scale: [0.25]}
      - {x: "u16[3] = [0, 40000, 65535]", x_scale: 2.0, x_zero_point: 32767, opset: 21}
      - {x: "u8[3]", x_scale: 2.0, opset: 10}

  - op: QuantizeLinear
    ignores: [precision, saturate]  # every float type is computed as f32, and integers always saturate
    let:
      name: onnx_type_names()[output_dtype or 2] if y_zero_point is None else declared_type(y_zero_point)
      number: index(onnx_type_names(), name)
      width: int(name[-1]) if 'int' in name else bits(name)
      low: 0 if name[0] == 'u' else -2 ** (width - 1)
      spread(p): _spread_parameter(tensor(p, 'f32'), x, axis, block_size)
      steps: tensor(x, 'f32') / spread(y_scale)
      shifted(y): y if y_zero_point is None else y + spread(y_zero_point)
    cases:
      - when: name[0] == 'f'
        emit: cast_to(shifted(steps), number, saturate)
      - name: an activation on one grid
        when: [not fixed(x), is_float(x), "_suits_integer_kernels(y_scale, given(y_zero_point, 0), name)"]
        ignores: [axis, block_size]
        emit: ENCODE(x, scale=scalar(y_scale), zero_point=scalar(given(y_zero_point, 0)), to=name)
      - when: width <= 16
        emit: tensor(MINIMUM(MAXIMUM(shifted(ROUND(steps)), low), low + 2 ** width - 1), onnx_type(number))
    examples:
      - {x: "f32[7] = [0, 1, 3, -1, 5, 1e10, -1000]", y_scale: 2.0, y_zero_point: "const u8[] = [127]"}
      - {x: "f32[n=2, 3] in -99..99", y_scale: "f32[3] in 0.1..1", y_zero_point: "i8[3]", axis: -1}
      - {x: "f32[2, 5]", y_scale: "f32[2, 3] in 0.00001..0.001", block_size: 2, output_dtype: 5}
      - {x: "f32[4] in -9..300", y_scale: 1.0, opset: 10}
      - graph: q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)
        x: f32[4, 4] in -9..9
        s: 0.5
        z: const int4[] = [1]
      - graph: q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)
        x: f32[4, 4] in -300..300
        s: 0.5
        z: const float8_e4m3fn[] = [0]

  - op: DynamicQuantizeLinear
    let:
      low: MINIMUM(REDUCE_MIN(x, range(rank(x))), 0)
      high: MAXIMUM(REDUCE_MAX(x, range(rank(x))), 0)
      scale: SELECT_V2(high == low, 1.0, (high - low) / 255)
      zero: onnx.QuantizeLinear(-low, scale)
    # A hybrid kernel rounds its input itself. So x goes on as it is, and the products that read it stay in float.
    emit: "[x, 1.0, 0.0] if left_to_hybrid_kernels() else [onnx.QuantizeLinear(x, scale, zero), scale, zero]"
    examples: [{x: "f32[n=3, 4]"}, {x: "f32[5] in 1..4"}, {x: "f32[5] in -4..-1"}, {x: "f32[2] = [0, 0]"}]

  - op: MatMulInteger
    let:
      a, reach: _centred(A, a_zero_point, -2)
      b, weight_reach: _centred(B, b_zero_point, -1)
      gain: product_gain(b, [max(rank(B) - 2, 0)], weight_reach)
      exact:
        cases:
          - when: gain <= FLOAT_INTEGERS // 2
            emit: "whole_product(lambda x: x @ b, a, reach, gain)"
          - emit: tensor(a, 'i32') @ tensor(b, 'i32')
    emit: _real(A, a_zero_point, -2) @ _real(B, b_zero_point, -1) if is_float(A) or is_float(B) else exact
    examples:
      - {A: "u8[n=2, 3] in 0..255", B: "u8[3, 4] in 0..255", a_zero_point: "u8[]", b_zero_point: "u8[4]"}
      - {A: "u8[2, 3, 2000] in 200..255", B: "const i8[2000, 4] in 100..127", a_zero_point: "u8[]"}
      - {A: "i8[2, k=3]", B: "i8[k=3, 4]"}

  - op: ConvInteger
    let:
      centred, reach: _centred(x, x_zero_point, 1)
      filter, weight_reach: _centred(w, w_zero_point, 0)
      convolved(y, weights): |
        onnx.Conv(y, weights, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape,
                  pads=pads, strides=strides)
      gain: product_gain(filter, range(1, rank(w)), weight_reach)
      exact: "whole_product(lambda y: convolved(y, filter), centred, reach, gain)"
    emit: convolved(_real(x, x_zero_point, 1), _real(w, w_zero_point, 0)) if is_float(x) or is_float(w) else exact
    examples:
      - {x: "u8[1, 2, h=4, 4] in 0..255", w: "u8[4, 1, 2, 2]", x_zero_point: "u8[]", group: 2, pads: [1, 0, 1, 1]}
      - {x: "u8[1, 300, 5] in 200..255", w: "const u8[2, 300, 3] in 200..255", w_zero_point: 3, strides: [2]}

  - op: QLinearMatMul
    let:
      left: onnx.DequantizeLinear(a, a_scale, a_zero_point, axis=-2)
      right: onnx.DequantizeLinear(b, b_scale, b_zero_point, axis=-1)
    emit: onnx.QuantizeLinear(left @ right, y_scale, y_zero_point, axis=-2)
    examples:
      - a: u8[n=2, 3, 4] in 0..255
        a_scale: 0.0213
        a_zero_point: 120
        b: const i8[4, 3] in -127..127
        b_scale: const f32[3] in 0.001..0.01
        b_zero_point: [0, 0, 0]
        y_scale: 0.0171
        y_zero_point: const u8[] = [100]

  - op: QLinearConv
    let:
      filter: onnx.DequantizeLinear(w, w_scale, w_zero_point, axis=0)
      image: onnx.DequantizeLinear(x, x_scale, x_zero_point)
      bias: dequantized_bias(B, x_scale, w_scale)
      real: |
        onnx.Conv(image, filter, bias, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape,
                  pads=pads, strides=strides)
    emit: onnx.QuantizeLinear(real, y_scale, y_zero_point)
    examples:
      - x: u8[n=1, 2, 4, 4] in 0..255
        x_scale: 0.0213
        x_zero_point: 120
        w: const i8[3, 2, 3, 3] in -127..127
        w_scale: const f32[3] in 0.001..0.01
        w_zero_point: [0, 0, 0]
        y_scale: 0.0571
        y_zero_point: const u8[] = [100]
        B: const i32[3] in -9000..9000
        pads: [1, 1, 1, 1]
