# Circular and hyperbolic functions, and their inverses.
macros:
  _other_leg(x): SQRT((1 - x) * (1 + x))  # of a right triangle with hypotenuse 1; exact near 1, unlike 1 - x * x
  # log(1 + excess), for an excess that tends to 2 * x, and that overflows before x does.
  _hyperbolic_angle(x, excess): |
    SELECT_V2((x > 1e9) & (x < inf), LOG(x) + log(2), SELECT_V2(x == inf, x, onnx.Log1p(excess)))

converters:
  - op: Sin
    emit: SIN(input)
    examples: [{input: "f32[5] = [0, 1e-20, -2, 100, 10000]"}]
  - op: Cos
    emit: COS(input)
    examples: [{input: "f32[5] = [0, 1e-20, -2, 100, 10000]"}]
  - op: Tan
    emit: SIN(input) / COS(input)
    examples: [{input: "f32[5] = [0, 1e-20, -2, 1.57, 100]"}]
  - op: Asin
    emit: ATAN2(input, _other_leg(input))
    examples: [{input: "f32[5] = [-1, -1e-20, 0, 0.9999, 1]"}]
  - op: Acos
    emit: ATAN2(_other_leg(input), input)
    examples: [{input: "f32[5] = [-1, -1e-20, 0, 0.9999, 1]"}]
  - op: Atan
    emit: ATAN2(input, FILL(shape(input), 1.0))
    examples: [{input: "f32[n=5] = [-inf, -1e-20, 0, 2, 1e30]"}, {input: "f32[]"}]
  - op: Sinh  # a difference of exponentials would cancel near zero
    emit: TANH(input) * onnx.Cosh(input)
    examples: [{input: "f32[5] = [-89, -1e-20, 0, 1e-3, 5]"}]
  - op: Cosh  # halved inside EXP, which would overflow first
    emit: EXP(input - log(2)) + EXP(-log(2) - input)
    examples: [{input: "f32[4] = [-89, 0, 1e-3, 5]"}]
  - op: Tanh
    emit: TANH(input)
    examples: [{input: "f32[5] = [-inf, -1e-20, 0, 2, 100]"}]
  - op: Asinh
    let:
      size: ABS(input)
      angle: _hyperbolic_angle(size, size + size * size / (1 + SQRT(1 + size * size)))
    emit: SELECT_V2(input < 0, -angle, angle)
    examples: [{input: "f32[6] = [-inf, -1e30, -1e-20, 0, 0.02, 5]"}]
  - op: Acosh
    emit: _hyperbolic_angle(input, input - 1 + SQRT(input - 1) * SQRT(input + 1))
    examples: [{input: "f32[5] = [1, 1.000001, 5, 1e30, inf]"}]
  - op: Atanh
    emit: onnx.Log1p(input) * 0.5 - onnx.Log1p(-input) * 0.5
    examples: [{input: "f32[4] = [-0.999999, -1e-20, 0, 0.5]"}]
