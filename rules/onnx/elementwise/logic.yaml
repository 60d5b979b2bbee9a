# Comparisons, truth values and selection.
macros:
  # A comparison, which may be a test for NaN or infinity in other words.
  _onnx_comparison(op, a, b):
    let:
      is_infinity(c): fixed(c) and count(c) == 1 and magnitude_limit(c) == inf
      is_test: is_float(a) and (a is b or is_infinity(a) or is_infinity(b))
    emit: op(under_test(a), under_test(b)) if is_test else op(a, b)

converters:
  - op: Equal
    emit: _onnx_comparison(EQUAL, A, lined_up(B, A, broadcast, axis))
    examples:
      - {A: "i64[2] = [9007199254740993, 1]", B: "i64[2, 1] = [9007199254740992, 1]"}
      - {A: "bool[n=2, 3]", B: "bool[3]"}
      - {A: "f32[3] = [nan, inf, 0]", B: "f32[3] = [nan, inf, -0.0]"}
  - op: Less
    emit: _onnx_comparison(LESS, A, lined_up(B, A, broadcast, axis))
    examples:
      - {A: "f32[3] = [nan, -inf, 1]", B: "f32[] = [1]"}
      - {A: "u64[2] = [18446744073709551615, 1]", B: "u64[2, 1] = [2, 9223372036854775808]"}
  - op: LessOrEqual
    emit: _onnx_comparison(LESS_EQUAL, A, B)
    examples: [{A: "f32[3] = [nan, -inf, 1]", B: "f32[] = [1]"}, {A: "i8[n=2, 9]", B: "i8[9]"}]
  - op: Greater
    emit: _onnx_comparison(GREATER, A, lined_up(B, A, broadcast, axis))
    examples: [{A: "f32[3] = [nan, inf, 1]", B: "f32[] = [1]"}, {A: "u32[2] = [4294967295, 1]", B: "u32[] = [1]"}]
  - op: GreaterOrEqual
    emit: _onnx_comparison(GREATER_EQUAL, A, B)
    examples: [{A: "f32[3] = [nan, inf, 1]", B: "f32[] = [1]"}, {A: "i64[0, 2]", B: "i64[2]"}]
  - op: IsNaN
    emit: under_test(X) != under_test(X)
    examples: [{X: "f32[3] = [nan, inf, 1]"}]
  - op: IsInf
    cases:
      - {when: [detect_positive, detect_negative], emit: ABS(under_test(X)) == inf}
      - {when: detect_positive != detect_negative, emit: under_test(X) == (inf if detect_positive else -inf)}
      - {when: [not detect_positive, not detect_negative], emit: "FILL(shape(X), False)"}
    examples:
      - {X: "f32[4] = [nan, inf, -inf, 3e38]"}
      - {X: "f32[4] = [nan, inf, -inf, 3e38]", detect_positive: 0}
      - {X: "f32[n=2] = [inf, -inf]", detect_positive: 0, detect_negative: 0}

  - op: Not
    emit: ~X
    examples: [{X: "bool[n=5]"}, {X: "bool[]"}]
  - op: And
    emit: A & lined_up(B, A, broadcast, axis)
    examples: [{A: "bool[n=4, 1]", B: "bool[5]"}]
  - op: Or
    emit: A | lined_up(B, A, broadcast, axis)
    examples: [{A: "bool[n=4, 1]", B: "bool[5]"}]
  - op: Xor
    emit: A != lined_up(B, A, broadcast, axis)
    examples: [{A: "bool[n=4, 1]", B: "bool[5]"}]
  - op: Where
    emit: SELECT_V2(condition, X, Y)
    examples:
      - {condition: "bool[n=4, 1]", X: "f32[5]", Y: "f32[] = [-inf]"}
      - {condition: "bool[]", X: "i64[] = [9007199254740993]", Y: "i64[] = [-9007199254740993]"}
      - {condition: "bool[2, 1, 2, 1, 2, 1]", X: "f32[1, 2, 1, 2, 1, 2]", Y: "f32[2]"}
