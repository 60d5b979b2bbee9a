macros:
  # Before opset 7, B was lined up with A at `axis`, and not at the end.
  lined_up(B, A, broadcast, axis): |
    RESHAPE(B, [*shape(B), *[1] * (rank(A) - axis % rank(A) - rank(B))]) if broadcast and axis is not None else B

converters:
  - op: Add
    emit: ADD(A, lined_up(B, A, broadcast, axis))
  - op: Sub
    emit: SUB(A, lined_up(B, A, broadcast, axis))
  - op: Mul
    emit: MUL(A, lined_up(B, A, broadcast, axis))
  - op: Div
    emit: DIV(A, lined_up(B, A, broadcast, axis))
  - op: Pow
    let:
      exponent: lined_up(Y, X, broadcast, axis)
      raises_to(value): count(Y) == 1 and rank(Y) <= rank(X) and all_equal(Y, value)
    cases:
      - {when: raises_to(2), emit: X * X}
      - emit: like(POW(tensor(X, 'f32'), tensor(exponent, 'f32')), X)
  - {op: Neg, emit: NEG(X)}
  - {op: Sqrt, emit: SQRT(X)}
  - {op: Reciprocal, emit: 1 / X}
  - {op: Exp, emit: EXP(input)}
  - {op: Max, emit: "fold(MAXIMUM, data_0[0], data_0[1:])"}
  - {op: Min, emit: "fold(MINIMUM, data_0[0], data_0[1:])"}
  - op: Equal
    emit: A == lined_up(B, A, broadcast, axis)
  - {op: Where, emit: "SELECT_V2(condition, X, Y)"}
  - {op: IsNaN, emit: X != X}
  - op: Cast
    ignores: [saturate, round_mode]
    emit: tensor(input, onnx_type(to))
  - op: Less
    emit: A < lined_up(B, A, broadcast, axis)
