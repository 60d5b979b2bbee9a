# Arithmetic, powers and rounding, element by element.
macros:
  lined_up(B, A, broadcast, axis):
    about: B, shaped to broadcast with A at `axis`, as opsets before 7 ask.
    emit: |
      RESHAPE(B, [*shape(B), *[1] * (rank(A) - axis % rank(A) - rank(B))]) if broadcast and axis is not None else B

  type_limits(type):
    about: The least and the greatest value of a type.
    cases:
      - {when: type == 'bool', emit: "[False, True]"}
      - {when: "type[0] == 'f'", emit: "[-inf, inf]"}
      - {when: "type[0] == 'u'", emit: "[0, 2 ** bits(type) - 1]"}
      - emit: "[-2 ** (bits(type) - 1), 2 ** (bits(type) - 1) - 1]"
  never_negative(x):
    about: Whether a tensor holds integers that are known not to be negative.
    emit: not is_float(x) and bounds(x)[0] >= 0

  # It has the sign of x.
  truncated_remainder(x, y):
    about: What a division rounded toward zero leaves over.
    let:
      floored: x % y
      of_sizes: ABS(x) % ABS(y)
    cases:
      - {when: [never_negative(x), never_negative(y)], emit: floored}
      - {when: is_float(x), emit: "SELECT_V2(x < 0, -of_sizes, of_sizes)"}
      - emit: SELECT_V2((floored != 0) & ((x < 0) != (y < 0)), floored - y, floored)

  # MAXIMUM or MINIMUM, which pass a NaN on only from their second operand.
  _extreme_of(x, y, op):
    let:
      is_scaled(a, b):
        cases:
          - {match: {a: "MUL(factor, other)"}, when: factor is b, emit: "True"}
          - emit: "False"
      covers(a, b): fixed(b) and bounds(b)[0] <= bounds(b)[1] or is_scaled(a, b)  # a is NaN wherever b is
    cases:
      - {when: "not is_float(x) or covers(y, x)", emit: "op(x, y)"}
      - {when: "covers(x, y)", emit: "op(y, x)"}
      - emit: SELECT_V2(x != x, x, op(x, y))

  multiplied_out(x, n):
    about: x to the power of a number n >= 1, by squaring.
    let:
      root: multiplied_out(x, n // 2)
    emit: x if n == 1 else root * root * x if n % 2 else root * root

  # POW lacks 64 bits, and fails on a negative exponent.
  integer_power(x, y):
    about: Integer powers, one bit of the exponent at a time.
    let:
      base, exponent: "[tensor(x, 'i64'), tensor(y, 'i64')]"
      # Elsewhere only 0, 1 and -1 give anything but 0 or an overflow, and for them the parity decides.
      small: tensor(SELECT_V2((exponent < 0) | (exponent > 63), 62 + exponent % 2, exponent), 'i32')
      step(power, bit): power * power * SELECT_V2(RIGHT_SHIFT(small, bit) % 2 == 1, base, 1)
      power: fold(step, like(1, base), [5, 4, 3, 2, 1, 0])
    emit: like(SELECT_V2((exponent < 0) & (base != 1) & (base != -1), 0, power), x)

converters:
  - op: Add
    emit: ADD(A, lined_up(B, A, broadcast, axis))
    examples:
      - {A: "f32[n=2, 1, 3]", B: "f32[4, 1]"}
      - {A: "f32[0, 3]", B: "f32[]"}
      - {A: "u8[2] = [250, 3]", B: "u8[2] = [10, 4]"}
      - {A: "i64[2] = [9007199254740993, -5]", B: "i64[] = [2]"}
      - {A: "u64[1] = [9223372036854775807]", B: "u64[1] = [9]"}
      - {A: "f32[2, 3, 4]", B: "f32[2, 1, 2, 1, 2, 3, 4]"}
      - {A: "f32[2, 2, 1] = [1, 2, 3, 4]", B: "f32[2] = [10, 20]", broadcast: 1, axis: 0, opset: 6,
         C: "f32[2, 2, 1] = [11, 12, 23, 24]"}
  - op: Sub
    emit: SUB(A, lined_up(B, A, broadcast, axis))
    examples: [{A: "f32[3]", B: "f32[n=2, 1]"}, {A: "u32[2] = [1, 4000000000]", B: "u32[2] = [2, 1]"}]
  - op: Mul
    emit: MUL(A, lined_up(B, A, broadcast, axis))
    examples: [{A: "f16[n=2, 3]", B: "f16[3]"}, {A: "i64[2] = [3000000001, -7]", B: "i64[] = [3000000001]"}]
  - op: Div
    emit: DIV(A, lined_up(B, A, broadcast, axis))
    examples:
      - {A: "f32[n=2, 3]", B: "f32[3]"}
      - {A: "i8[4] = [-7, 7, -128, 0]", B: "i8[4] = [2, -2, 3, 5]"}
      - {A: "i64[3] = [9223372036854775807, -9223372036854775808, -7]", B: "i64[4, 1] = [1, 3, -7, 4294967297]"}
      - {A: "u32[2] = [4294967295, 7]", B: "u32[2, 1] = [2, 4294967294]"}
      - {A: "u64[3] = [18446744073709551615, 9223372036854775808, 7]", B: "u64[3, 1] = [1, 7, 9223372036854775809]"}
  - op: Mod
    let:  # the least integer over -1 would kill the runtime, and 1 leaves the same remainder
      may_trap: not is_float(A) and bounds(A)[0] <= -2 ** 31 and bounds(B)[0] <= -1 <= bounds(B)[1]
      divisor: SELECT_V2(B == -1, 1, B) if may_trap else B
    emit: truncated_remainder(A, divisor) if fmod else A % divisor
    examples:
      - {A: "i32[2] = [-2147483648, 7]", B: "i32[1] = [-1]"}
      - {A: "i64[3] = [9007199254740993, -7, 6]", B: "i64[2, 1] = [3, -5]"}
      - {A: "i32[3] = [-2147483648, -7, 6]", B: "i32[2, 1] = [3, -5]", fmod: 1}
      - {A: "f32[4] = [-1e-10, 7.5, -7.5, 1e20]", B: "f32[3, 1] = [2, -3, inf]", fmod: 1}
      - {A: "u64[2] = [18446744073709551615, 7]", B: "u64[2, 1] = [10, 9223372036854775809]"}
      - {A: "u8[n=5]", B: "u8[] = [3]", fmod: 1}
  - op: Pow
    let:
      exponent: lined_up(Y, X, broadcast, axis)
      n: scalar(Y) if fixed(Y) and count(Y) == 1 and rank(Y) <= rank(X) else nan
      real: POW(tensor(X, 'f32'), tensor(exponent, 'f32'))
    cases:  # XNNPACK does not take POW
      - {name: product, when: "n in range(1, 9 if is_float(X) else 64)", emit: "multiplied_out(X, int(n))"}
      - {name: root, when: [is_float(X), n == 0.5], emit: SQRT(X)}
      - {name: inverse, when: [is_float(X), "n in [-0.5, -1, -2]"], emit: 1 / X ** -n}
      - {name: float, when: is_float(X), emit: real}
      - {name: integer, when: not is_float(Y), emit: "integer_power(X, exponent)"}
      - name: mixed
        emit: SELECT_V2(FLOOR(exponent) == exponent, integer_power(X, exponent), like(real, X))
    examples:
      - {X: "f32[n=2, 3]", Y: 3.0}
      - {X: "f32[3] = [0, 2, 1e30]", Y: 0.5}
      - {X: "f32[3] in 0.1..9", Y: -0.5}
      - {X: "f32[3]", Y: -2}
      - {X: "f32[3] = [-2, 0.5, 3]", Y: "i64[3, 1] = [-3, 0, 5]"}
      - {X: "i64[2] = [3000000001, -4]", Y: 2}
      - {X: "i64[6] = [3, -2, -1, 1, 5, 0]", Y: "i64[6] = [33, 61, -3, 1000, -1, 0]"}
      - {X: "i32[3] = [7, 10, -3]", Y: "f32[3] = [11, 0.5, 3]"}

  - op: Max
    emit: fold(_extreme_of, data_0[0], data_0[1:], MAXIMUM)
    examples:
      - {data_0: ["f32[n=2, 3]", "f32[3]", "f32[]"]}
      - {data_0: ["u64[2] = [18446744073709551615, 1]", "u64[2] = [2, 3]"]}
  - op: Min
    emit: fold(_extreme_of, data_0[0], data_0[1:], MINIMUM)
    examples: [{data_0: ["f32[2]"]}, {data_0: ["u32[2] = [4294967295, 1]", "u32[2] = [2, 3]"]}]
  - op: Sum
    emit: fold(ADD, data_0[0], data_0[1:])
    examples: [{data_0: ["f32[2]"]}, {data_0: ["f32[n=2, 3]", "f32[3]", "f32[]"]}]
  - op: Mean
    emit: fold(ADD, data_0[0], data_0[1:]) / len(data_0)
    examples: [{data_0: ["f32[2]"]}, {data_0: ["f32[n=2, 3]", "f32[3]", "f32[]"]}]

  - op: Neg
    emit: NEG(X)
    examples: [{X: "f32[n=3]"}, {X: "i8[2] = [-128, 5]"}]
  - op: Abs
    emit: X if never_negative(X) else ABS(X)
    examples: [{X: "f32[n=3]"}, {X: "i64[2] = [-9007199254740993, 5]"}, {X: "u32[1] = [4294967295]"}]
  - op: Sign
    emit: SIGN(input)
    examples:
      - {input: "f32[4] = [-inf, 0, 1e-30, 5]"}
      - {input: "i64[3] = [-4294967296, 0, 4294967296]"}
      - {input: "u64[2] = [18446744073709551615, 0]"}
  - op: Floor
    emit: FLOOR(X)
    examples: [{X: "f32[4] = [-0.5, 2.5, 1e20, -inf]"}]
  - op: Ceil
    emit: CEIL(X)
    examples: [{X: "f32[4] = [-0.5, 2.5, 1e20, -inf]"}]
  - op: Round
    emit: ROUND(X)
    examples: [{X: "f32[5] = [-0.5, 1.5, 2.5, 8388609, inf]"}]

  - op: Reciprocal
    emit: 1 / X
    examples: [{X: "f32[4] = [-2, 1e-30, 1e30, inf]"}]
  - op: Sqrt
    emit: SQRT(X)
    examples: [{X: "f32[4] = [0, 1e-30, 2, 1e30]"}]
  - op: Exp
    emit: EXP(input)
    examples: [{input: "f32[4] = [-inf, -100, 0, 88]"}]
  - op: Log
    emit: LOG(input)
    examples: [{input: "f32[4] = [0, 1e-30, 1, 1e30]"}]
  - op: Expm1  # ELU is this function below zero, and expm1(x) = -expm1(-x) * exp(x)
    let:
      above: RELU(input)
    emit: ELU(MINIMUM(0, input)) - ELU(-above) * EXP(above)
    examples: [{input: "f32[6] = [-inf, -2, -1e-20, 0, 1e-4, 80]", opset: 29}]
  - op: Log1p
    let:
      is_small: ABS(input) < 0.03  # where 1 + x would round x away
      small: SELECT_V2(is_small, input, 0.0)  # the series of a large value would take over a quantized range
      series: small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
      finite: SELECT_V2(is_small, series, LOG(1 + input))
    emit: SELECT_V2(input < inf, finite, input)  # XNNPACK's logarithm loses an infinity or a NaN
    examples: [{input: "f32[7] = [-1, -0.029, -1e-20, 0, 0.031, 1e30, inf]", opset: 29}]
