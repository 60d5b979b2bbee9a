# Bits of integers. The runtime has only XOR and a right shift, both of at most 32 bits.
macros:
  # Applies a function of two i32 tensors to the bits of any integers.
  _by_words(function, a, b):
    cases:
      - when: bits(dtype(a)) == 64
        emit: BITCAST(function(BITCAST(a, to='i32'), BITCAST(b, to='i32')), to=dtype(a))
      - emit: like(function(tensor(a, 'i32'), tensor(b, 'i32')), a)
  # p + q is (p XOR q) + 2 * (p AND q). Halving both first keeps the top bit.
  _common_bits(a, b):
    let:
      p, q: "[RIGHT_SHIFT(a, 1), RIGHT_SHIFT(b, 1)]"
    emit: p + q - BITWISE_XOR(p, q) + (a % 2) * (b % 2)
  _either_bits(a, b): BITWISE_XOR(BITWISE_XOR(a, b), _common_bits(a, b))
  complement(x):
    about: An integer tensor with every bit flipped.
    emit: like(type_limits(dtype(x))[1] if is_unsigned(x) else -1, x) - x

converters:
  - op: BitwiseNot
    emit: complement(X)
    examples: [{X: "i64[2] = [-9223372036854775808, 5]"}, {X: "u8[n=3]"}, {X: "u64[2] = [18446744073709551615, 0]"}]
  - op: BitwiseXor
    emit: _by_words(BITWISE_XOR, A, B)
    examples:
      - {A: "i8[n=2, 3]", B: "i8[3]"}
      - {A: "i64[] = [-9007199254740993]", B: "i64[] = [4294967297]"}
      - {A: "u64[2, 1, 2, 1]", B: "u64[2, 1, 2]"}
  - op: BitwiseAnd
    emit: _by_words(_common_bits, A, B)
    examples:
      - {A: "i32[4] = [-2147483648, 2147483647, -1, 6]", B: "i32[4, 1] = [-2147483648, 2147483647, -1, 3]"}
      - {A: "u64[n=9] in 0..18446744073709551615", B: "u64[3, 1] in 0..18446744073709551615"}
  - op: BitwiseOr
    emit: _by_words(_either_bits, A, B)
    examples: [{A: "u32[9] in 0..4294967295", B: "u32[3, 1] in 0..4294967295"}, {A: "i64[n=9]", B: "i64[]"}]
  - op: BitShift
    let:
      # From here on, and for a negative count, nothing but the sign is left.
      limit: bits(dtype(X)) - (direction == 'RIGHT' and not is_unsigned(X))
      wanted: tensor(Y, 'i64')
      is_within: (wanted >= 0) & (wanted < limit)
      places: SELECT_V2(is_within, wanted, 0)
      factor: like(GATHER(tensor([2 ** i for i in range(limit)], 'u64'), places), X)
      shifted: RIGHT_SHIFT(X, like(places, X)) if bits(dtype(X)) < 64 else X // factor
    cases:
      - {when: direction == 'LEFT', emit: "X * SELECT_V2(is_within, factor, 0)"}
      - {when: direction == 'RIGHT', emit: "SELECT_V2(is_within, shifted, 0 if is_unsigned(X) else -like(X < 0, X))"}
    examples:
      - {X: "u8[n=3] = [255, 1, 77]", Y: "u8[3, 1] = [0, 3, 7]", direction: LEFT}
      - {X: "u32[2] = [4294967295, 77]", Y: "u32[3, 1] = [0, 3, 31]", direction: RIGHT}
      - {X: "u64[2] = [18446744073709551615, 77]", Y: "u64[3, 1] = [0, 33, 63]", direction: LEFT}
      - {X: "u64[2] = [18446744073709551615, 77]", Y: "u64[3, 1] = [0, 33, 63]", direction: RIGHT}
      - {X: "i64[4] = [-9, -9, -9, 9]", Y: "i64[4] = [1, 63, -1, 64]", direction: RIGHT, opset: 28,
         Z: "i64[4] = [-5, -1, -1, 0]"}
      - {X: "i8[3] = [-9, 1, 1]", Y: "i8[3] = [1, 7, 8]", direction: LEFT, opset: 28, Z: "i8[3] = [-18, -128, 0]"}
