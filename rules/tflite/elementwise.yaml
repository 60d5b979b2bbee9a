# Builtins that work element by element. `types` are those that all of LiteRT's kernel sets accept.
ops:
  ADD:
    traits: [broadcasts, commutative, fuses_activation, overwrites, adds]
    types: [f32, i32, i64]
    table: AddOptions
    on_sizes: x + y
    version: 4 if T == 'i64' else 1
  SUB:
    traits: [broadcasts, fuses_activation, overwrites, adds]
    types: [f32, i32, i64]
    table: SubOptions
    on_sizes: x - y
    magnitude: "[] if _unrounded(x) is _unrounded(y) else None"  # the fraction of a position
    version: 4 if T == 'i64' else 3 if rank(result) > 4 and not surely(shape(x) == shape(y)) else 1
  MUL:
    traits: [broadcasts, commutative, fuses_activation, overwrites]
    types: [f32, i32, i64]
    table: MulOptions
    on_sizes: x * y
    magnitude: "[[x, 1], [y, 1]]"
    version: 5 if T == 'i64' else 1
  DIV:  # integers are rounded toward zero
    traits: [broadcasts, fuses_activation, ordered, overwrites]
    types: [f32, i32]
    singular_in: [y]
    magnitude: "[[x, 1], [y, -1]]"
    table: DivOptions
    on_sizes: max(x, 0) // y - max(-x, 0) // y if surely(y > 0) else x // y if (x >= 0) == (y >= 0) else -(-x // y)
    version: 2 if rank(result) > 4 else 1
  FLOOR_DIV:  # fails on a zero divisor, in float too
    traits: [broadcasts, ordered, jumps]
    types: [f32, i32]
    on_sizes: x // y
    magnitude: "[[x, 1], [y, -1]]"
    version: 2 if T == 'f32' else 1
  FLOOR_MOD:  # takes the sign of the divisor
    traits: [broadcasts, ordered, jumps]
    types: [f32, i32, i64]
    on_sizes: x % y
    magnitude: "[[y, 1]]"
    bounds: "[min(bounds(y)[0] + 1, 0), max(bounds(y)[1] - 1, 0)]"
  POW:
    traits: [broadcasts, ordered]
    types: [f32, i32]
    singular_in: [x]
    magnitude: "[[x, flat(y)[0]]] if is_number(y) else None"
  MAXIMUM:
    traits: [broadcasts, commutative, ordered, only_compares, proportional]
    types: [f32, i32, i64]
    on_sizes: max(x, y)
    version: 3 if rank(result) > 4 else 1
  MINIMUM:
    traits: [broadcasts, commutative, ordered, only_compares, proportional]
    types: [f32, i32, i64]
    on_sizes: min(x, y)
    version: 3 if rank(result) > 4 else 1
  SQUARED_DIFFERENCE: {traits: [broadcasts, commutative], types: [f32, i32]}
  PRELU:  # y, the slope, must broadcast to the shape of x
    traits: [broadcasts]
    types: [f32]
    requires: broadcast(shape(x), shape(y)) is not None  # which tells validation what sizes to try
    shape: shape(x)
    magnitude: "[[x, 1]]"
    max_rank: 4
  ATAN2:  # the angle of the point (y, x); nothing is broadcast
    operands: {x: T, y: T}
    types: [f32]
    shape: "[same(a, b) for a, b in zip(shape(x), shape(y))]"
    layout: {follows: [x, y]}

  EQUAL: {traits: [broadcasts, compares, commutative, jumps], types: [f32, i32, i64, bool], on_sizes: x == y}
  NOT_EQUAL: {traits: [broadcasts, compares, commutative, jumps], types: [f32, i32, i64, bool], on_sizes: x != y}
  LESS:
    traits: [broadcasts, compares, ordered, only_compares, jumps]
    types: [f32, i32, i64]
    on_sizes: x < y
  LESS_EQUAL:
    traits: [broadcasts, compares, ordered, only_compares, jumps]
    types: [f32, i32, i64]
    on_sizes: x <= y
  GREATER:
    traits: [broadcasts, compares, ordered, only_compares, jumps]
    types: [f32, i32, i64]
    on_sizes: x > y
  GREATER_EQUAL:
    traits: [broadcasts, compares, ordered, only_compares, jumps]
    types: [f32, i32, i64]
    on_sizes: x >= y
  LOGICAL_AND: {traits: [broadcasts, commutative], types: [bool], on_sizes: "min(x, y)"}
  LOGICAL_OR: {traits: [broadcasts, commutative], types: [bool], on_sizes: "max(x, y)"}
  LOGICAL_NOT: {traits: [unary], types: [bool], on_sizes: 1 - x}
  BITWISE_XOR: {traits: [broadcasts, commutative], types: [i8, u8, i16, u16, i32, u32], max_rank: 4}
  RIGHT_SHIFT: {traits: [broadcasts, ordered], types: [i8, u8, i16, u16, i32, u32], max_rank: 4}
  SELECT_V2:
    traits: [proportional]
    operands: {condition: bool, x: T, y: T}
    types: [f32, i32, i64, bool, i8, u8, i16]
    shape: broadcast(shape(condition), shape(x), shape(y))
    layout: {follows: [condition, x, y]}
    tiling:
      halo:
        condition: broadcast_halo(condition, result)
        x: broadcast_halo(x, result)
        y: broadcast_halo(y, result)
    max_rank: 5
    on_sizes: x if condition else y

  ABS: {traits: [unary, ordered, proportional], types: [f32, i32], on_sizes: abs(x), version: 5 if T == 'i32' else 1}
  NEG: {traits: [unary, proportional], types: [f32, i32, i64], on_sizes: -x}
  SIGN: {traits: [unary, ordered, jumps], types: [f32, i32], magnitude: "[]", version: 2 if T == 'i32' else 1}
  SQUARE: {traits: [unary], types: [f32], magnitude: "[[x, 2]]"}
  SQRT: {traits: [unary], types: [f32], singular_in: [x], magnitude: "[[x, 0.5]]"}
  RSQRT: {traits: [unary], types: [f32], singular_in: [x], magnitude: "[[x, -0.5]]"}
  EXP: {traits: [unary], types: [f32]}
  LOG: {traits: [unary], types: [f32], singular_in: [x]}
  SIN: {traits: [unary, periodic], types: [f32]}
  COS: {traits: [unary, periodic], types: [f32]}
  FLOOR: {traits: [unary, jumps, proportional], types: [f32]}
  CEIL: {traits: [unary, jumps, proportional], types: [f32]}
  ROUND: {traits: [unary, jumps, proportional], types: [f32]}  # ties go to even

  RELU: {traits: [unary, proportional], types: [f32]}
  RELU6: {traits: [unary], types: [f32]}
  RELU_N1_TO_1: {traits: [unary], types: [f32]}
  RELU_0_TO_1: {traits: [unary], types: [f32]}
  LEAKY_RELU: {traits: [unary, proportional], types: [f32], options: {alpha: null}, table: LeakyReluOptions}
  ELU: {traits: [unary], types: [f32]}
  HARD_SWISH: {traits: [unary], types: [f32]}
  GELU: {traits: [unary], types: [f32], options: {approximate: false}, table: GeluOptions}
  LOGISTIC: {traits: [unary], types: [f32]}
  TANH: {traits: [unary], types: [f32]}

  CAST:  # floats are truncated and saturate; integers wrap
    traits: [unary, jumps, proportional]
    options: {to: null}
    fields: {to: result}
    types: [f16, f32, f64, i8, u8, i16, u16, i32, u32, i64, bool]
    dtype: to
    unchanged_when: T == to
    on_sizes: x != 0 if to == 'bool' else x
    version: |
      5 if any([t in ['f16', 'f64'] for t in [T, to]]) else 4 if 'u16' in [T, to] else
      3 if 'i8' in [T, to] else 2 if 'u32' in [T, to] else 1
  BITCAST:  # a narrower type adds a last axis, and a wider one takes it away
    traits: [aliases]
    operands: {x: T}
    options: {to: null}
    fields: {to: result}
    types: [f16, f32, f64, i8, u8, i16, u16, i32, u32, i64, u64]
    dtype: to
    shape: |
      shape(x) if bits(T) == bits(to) else
      shape(x)[:-1] if bits(T) < bits(to) else [*shape(x), bits(T) // bits(to)]
  DEQUANTIZE:
    traits: [unary, unpacks]
    types: [f16]
    dtype: "'f32'"
    version: 3
  QUANTIZE:  # from float, or from one scale to another
    traits: [unary, unpacks, jumps]
    options: {to: null}
    fields: {to: result}
    types: []
    dtype: to
  REAL: {traits: [unary], types: [c64], dtype: "'f32'"}
  IMAG: {traits: [unary], types: [c64], dtype: "'f32'"}

macros:
  # The tensor that x stays within a fixed distance of.
  _unrounded(x, depth=6):
    let:
      a, b: "[operand(x, 'x'), operand(x, 'y')]"
    cases:
      - {when: depth == 0, emit: x}
      - {when: "made_by(x, 'FLOOR', 'CEIL', 'ROUND', 'CAST', 'cheap')", emit: "_unrounded(a, depth - 1)"}
      - {when: "made_by(x, 'adds') and fixed(b)", emit: "_unrounded(a, depth - 1)"}
      - {when: "made_by(x, 'ADD') and fixed(a)", emit: "_unrounded(b, depth - 1)"}
      - emit: x
