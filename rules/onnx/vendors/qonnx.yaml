# QONNX, as Brevitas, FINN and hls4ml write it. Grids of up to 8 bits become those of QuantizeLinear, so that weights
# are stored as integers and the layers between two grids run on integers.
constants:
  _ROUNDINGS:
    ROUND: ROUND
    HALF_EVEN: ROUND
    CEIL: CEIL
    FLOOR: FLOOR
    UP: "lambda x: SIGN(x) * CEIL(ABS(x))"
    DOWN: "lambda x: SIGN(x) * FLOOR(ABS(x))"
    HALF_UP: "lambda x: SIGN(x) * FLOOR(ABS(x) + 0.5)"
    HALF_DOWN: "lambda x: SIGN(x) * CEIL(ABS(x) - 0.5)"

macros:
  _rounded(x, mode):
    let:
      known_modes: "{lower(name): rounding for name, rounding in items(_ROUNDINGS)}"
      rounding: known_modes[lower(mode)]
    emit: rounding(x)
  _code_range(width, signed, narrow):
    when: is_number(width)
    let:
      half: 2 ** (scalar(width) - 1)
    emit: "[narrow - half, half - 1] if signed else [0, 2 * half - 1 - narrow]"
  _clamped(x, limits): MINIMUM(MAXIMUM(x, limits[0]), limits[1])
  _signs(x): SELECT_V2(x >= 0, 1.0, -1.0)
  # The type that holds codes within these limits and their zero point, or None.
  _byte_type(limits, zero):
    let:
      low, high: "[min(limits[0], bounds(zero)[0]), max(limits[1], bounds(zero)[1])]"
    cases:
      - {when: not fixed(zero) or any(z % 1 for z in flat(zero)), emit: None}
      - emit: "'u8' if 0 <= low and high <= 255 else 'i8' if -128 <= low and high <= 127 else None"
  _is_one_grid(scale, zero, limits): is_number(scale) and is_number(zero) and _byte_type(limits, zero) is not None
  _on_grid(x, scale, zero, limits):
    let:
      grid: "[scalar(scale), tensor(int(scalar(zero)), _byte_type(limits, zero))]"
    emit: onnx.DequantizeLinear(onnx.QuantizeLinear(x, *grid), *grid)
  # What whole `codes`, held as floats, stand for.
  _decoded(codes, scale, zero, limits):
    let:
      type: _byte_type(limits, zero)
      real: (codes - zero) * scale
      # An integer layer rounds its bias to the weights' scale. So codes of few bits are spread over their byte.
      spread: max([2 ** n for n in range(7) if 2 ** n * max(-limits[0], limits[1]) <= 127] or [1])
    cases:
      - when: ["fixed([codes, scale])", type == 'i8', "all_equal(zero, 0)"]
        emit: dequantized_codes(tensor(codes * spread, type), scale / spread, tensor(zero, type))
      - when: ["fixed([codes, scale])", type]
        emit: dequantized_codes(tensor(codes, type), scale, tensor(zero, type))
      - {when: "_is_one_grid(scale, zero, limits)", emit: "_on_grid(real, scale, zero, limits)"}
      - emit: real

converters:
  - op: qonnx.custom_op.general.Quant
    aliases: [qonnx.custom_op.general.IntQuant, finn.custom_op.general.Quant, onnx.brevitas.Quant]
    inputs: [X, scale, zeropt, bitwidth]
    attributes: {signed: 1, narrow: 1, rounding_mode: ROUND}
    requires: all(x is not None for x in [scale, zeropt, bitwidth])
    let:
      zero: tensor(zeropt, 'f32')
      limits: _code_range(bitwidth, signed, narrow)
      steps: X / scale + zero
    cases:
      - name: bipolar
        when: [signed, "all_equal(bitwidth, 1)"]
        ignores: [narrow, rounding_mode]
        emit: _decoded(_signs(steps), scale, zero, [-1, 1])
      - name: an activation on one grid  # which the layer before it can round to. Only ties may go another way
        when:
          - not fixed(X) and rank(X) >= max(rank(scale), rank(zero))
          - lower(rounding_mode) in ['round', 'half_even']
          - _is_one_grid(scale, zero, limits) and scalar(scale) > 0
        let:
          # Fewer than 8 bits are a clamp on the codes of a byte.
          bytes: _on_grid(X, scale, zero, limits)
          ends: type_limits(_byte_type(limits, zero))
          reach: "[None if code == end else (code - scalar(zero)) * scalar(scale) for code, end in zip(limits, ends)]"
        emit: bytes if limits == ends else _on_grid(onnx.Clip(bytes, *reach), scale, zero, limits)
      - emit: _decoded(_rounded(_clamped(steps, limits), rounding_mode), scale, zero, limits)
    examples:
      - {X: "f32[6] = [-9, -0.3, 0.125, 0.375, 0.7, 9]", scale: 0.25, zeropt: 0.0, bitwidth: 4.0, narrow: 0,
         Y: "f32[6] = [-2, -0.25, 0, 0.5, 0.75, 1.75]"}
      - {X: "f32[3] = [-9, 0.6, 900]", scale: 0.5, zeropt: 3.0, bitwidth: 8.0, signed: 0,
         Y: "f32[3] = [-1.5, 0.5, 125.5]"}
      - {X: "f32[3] = [-0.1, 0, 4]", scale: 0.5, zeropt: 0.0, bitwidth: 1.0, Y: "f32[3] = [-0.5, 0.5, 0.5]"}
      - {X: "f32[2, 2] = [-1.25, 0.25, 2.5, -9]", scale: [[0.5], [1.0]], zeropt: 0.0, bitwidth: 3.0,
         rounding_mode: HALF_UP, Y: "f32[2, 2] = [-1.5, 0.5, 3, -3]"}

  - op: qonnx.custom_op.general.BipolarQuant
    aliases: [finn.custom_op.general.BipolarQuant, onnx.brevitas.BipolarQuant]
    inputs: [X, scale]
    emit: _decoded(_signs(X), scale, tensor(0.0), [-1, 1])
    examples: [{X: "f32[3] = [-0.1, 0, 4]", scale: 0.5, Y: "f32[3] = [-0.5, 0.5, 0.5]"}]

  - op: qonnx.custom_op.general.Trunc
    aliases: [finn.custom_op.general.Trunc, onnx.brevitas.Trunc]
    inputs: [X, scale, zeropt, in_bitwidth, more...]  # the output's width, and in version 2 its scale before that
    attributes: {rounding_mode: FLOOR, signed: 1, narrow: 0}
    let:
      codes: ROUND(X / scale + zeropt)
    cases:
      - name: version 1
        when: len(more) == 1
        ignores: [signed, narrow]
        emit: (_rounded(codes / 2.0 ** (scalar(in_bitwidth) - scalar(more[0])), rounding_mode) - zeropt) * scale
      - name: version 2
        when: len(more) == 2
        ignores: in_bitwidth
        let:
          out_scale, width: more
          divisor: POW(2.0, ROUND(LOG(out_scale / scale) / log(2)))
          limits: _code_range(width, signed, narrow)
        emit: _decoded(_rounded(_clamped(codes / divisor, limits), rounding_mode), out_scale, zeropt / divisor, limits)
    examples:
      - {X: "f32[3] = [-0.5, 3.5, 4]", scale: 0.5, zeropt: 0.0, in_bitwidth: 6.0, more: [4.0],
         Y: "f32[3] = [-0.5, 0.5, 1]"}
      - {X: "f32[3] = [-0.5, 3.5, 99]", scale: 0.5, zeropt: 0.0, in_bitwidth: 8.0, more: [2.0, 4.0],
         Y: "f32[3] = [-2, 2, 14]"}

  - op: qonnx.custom_op.general.FloatQuant
    inputs: [X, scale, exponent_bitwidth, mantissa_bitwidth, exponent_bias, max_val]
    attributes: {rounding_mode: ROUND, saturation: 1, has_inf: 0, has_nan: 0, has_subnormal: 0}
    ignores: [has_inf, has_nan, has_subnormal]  # as QONNX does, where values saturate
    when:
      - saturation
      - all(is_number(x) for x in [exponent_bitwidth, mantissa_bitwidth, exponent_bias, max_val])
    let:
      mantissa, bias: "[scalar(mantissa_bitwidth), scalar(exponent_bias)]"
      top: 2 ** scalar(exponent_bitwidth) - 1 - bias
      largest: min((2 - 2.0 ** -mantissa) * 2.0 ** top, scalar(max_val))
      x: _clamped(X / scale, [-2 * largest, 2 * largest])
      # The logarithm may be off at a power of two, so it only finds the nearest one.
      size: MAXIMUM(ABS(x), 2.0 ** (1 - bias))
      power: POW(2.0, ROUND(LOG(size) / log(2)))
      step: SELECT_V2(size < power, power * 0.5, power) * 2.0 ** -mantissa
    emit: _clamped(_rounded(x / step, rounding_mode) * step, [-largest, largest]) * scale
    examples:
      - {X: "f32[6] = [0.2, 0.3, 1.2, 2.6, -5.1, 99]", scale: 1.0, exponent_bitwidth: 2.0, mantissa_bitwidth: 1.0,
         exponent_bias: 1.0, max_val: 6.0, Y: "f32[6] = [0, 0.5, 1, 3, -6, 6]"}

  - op: qonnx.custom_op.general.MultiThreshold
    aliases: [finn.custom_op.general.MultiThreshold]
    inputs: [X, thresholds]
    attributes: {out_scale: 1.0, out_bias: 0.0, data_layout: NCHW, out_dtype: null}
    ignores: out_dtype  # a remark for FINN's compiler
    let:
      passed(x): SUM(tensor(unsqueezed(x, -1) >= thresholds, 'f32'), [rank(x)])
    emit: times_factor(along(-1 if data_layout[-1:] == 'C' else 1, passed, X), out_scale) + out_bias
    examples:
      - {X: "f32[1, 2, 2] = [0, 1, 1, 9]", thresholds: [[0.5, 1.0], [2.0, 3.0]], out_scale: 2.0, out_bias: -1.0,
         Y: "f32[1, 2, 2] = [-1, 3, -1, 3]"}
