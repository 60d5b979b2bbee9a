# Conversions between types. A narrow type is computed in a wider one, so a cast to it rounds or wraps by hand.
constants:
  # ONNX's types 0 to 15, and those from 16 on.
  _CLASSIC_TYPES: |
    ['', 'f32', 'u8', 'i8', 'u16', 'i16', 'i32', 'i64', 'string', 'bool', 'f16', 'f64', 'u32', 'u64', 'c64',
     'complex128']
  _NARROW_TYPES: |
    ['bfloat16', 'float8e4m3fn', 'float8e4m3fnuz', 'float8e5m2', 'float8e5m2fnuz', 'uint4', 'int4', 'float4e2m1',
     'float8e8m0', 'uint2', 'int2', 'float6e2m3', 'float6e3m2']
  # Bits of fraction, the exponent of the smallest normal number, the largest number, and what lies beyond that.
  _FLOAT8_FORMATS:
    float8e4m3fn: record(fraction=3, exponent=-6, largest=448.0, overflow=nan)
    float8e4m3fnuz: record(fraction=3, exponent=-7, largest=240.0, overflow=nan)
    float8e5m2: record(fraction=2, exponent=-14, largest=57344.0, overflow=inf)
    float8e5m2fnuz: record(fraction=2, exponent=-15, largest=57344.0, overflow=nan)
  _SMALL_CONSTANT: 1024  # elements

macros:
  onnx_type_names():
    about: The names that `declared_type` gives, in the order of ONNX's numbers for types.
    emit: "[*_CLASSIC_TYPES, *_NARROW_TYPES]"

  # The greatest power of two that is at most |x|: its bits without the sign and the fraction.
  _leading_power(x):
    let:
      word: BITCAST(ABS(x), to='i32')
    emit: BITCAST(word - word % 2 ** 23, to='f32')

  # x in a float format with that many bits of fraction, and that exponent for its smallest normal number.
  # What exceeds `largest` becomes `overflow`.
  _narrow_float(x, fraction, exponent, largest, overflow):
    let:
      unit: MINIMUM(MAXIMUM(_leading_power(x), 2.0 ** exponent), 2.0 ** 127)
      rounded: ROUND(x / unit * 2 ** fraction) / 2 ** fraction * unit
      limited: SELECT_V2(ABS(rounded) > largest, SELECT_V2(x < 0, -overflow, overflow), rounded)
    emit: SELECT_V2(x != x, x, limited)

  _wrapped_bits(x, width, least): (tensor(x, 'i64') - least) % 2 ** width + least

  cast_to(x, to, saturate):
    about: x cast to the type with ONNX's number `to`.
    let:
      name: onnx_type_names()[to]
      plain: tensor(x, onnx_type(to))
    cases:
      - {when: name == declared_type(x), emit: x}
      - {when: name == 'f16', emit: "standing_for(CAST(CAST(plain, to='f16'), to='f32'), name)"}
      - {when: name == 'bfloat16', emit: "standing_for(_narrow_float(plain, 7, -126, 255 * 2.0 ** 120, inf), name)"}
      - when: name in _FLOAT8_FORMATS
        let:
          format: _FLOAT8_FORMATS[name]
          overflow: format.largest if saturate else format.overflow
        emit: standing_for(_narrow_float(plain, format.fraction, format.exponent, format.largest, overflow), name)
      - {when: name == 'float4e2m1', emit: "_narrow_float(plain, 1, 0, 6.0, 6.0)"}
      - when: name in ['float8e8m0', 'float6e2m3', 'float6e3m2']
        emit: refuse('a cast to ' + name + ' is not supported')
      - {when: "name in ['int4', 'uint4']", emit: "like(_wrapped_bits(x, 4, -8 if name == 'int4' else 0), plain)"}
      - {when: "name in ['int2', 'uint2']", emit: "like(_wrapped_bits(x, 2, -2 if name == 'int2' else 0), plain)"}
      # Out of range the result is undefined. CAST would saturate, where models count on ONNX Runtime's wrapping.
      - {when: [is_float(x), "name in ['u8', 'i8', 'u16', 'i16']"], emit: "like(tensor(x, 'i32'), plain)"}
      - when: [is_float(x), name == 'u64']  # CAST stops at 2 ** 63
        emit: like(tensor(SELECT_V2(x >= 2.0 ** 63, x - 2.0 ** 64, x), 'i64'), plain)
      # x itself would still count as narrow, to a CastLike for one. The product is simplified away later,
      # but it would cost a weight its small stored form.
      - when: [dtype(x) == dtype(plain), declared_type(x) != dtype(x), not fixed(x) or count(x) < _SMALL_CONSTANT]
        emit: x * 1
      - emit: plain

converters:
  - op: Cast
    ignores: round_mode  # only for float8e8m0
    emit: cast_to(input, to, saturate)
    examples:
      - {input: "f32[5] = [0.1, 2049, 65519, 65520, 1e-7]", to: 10}
      - {input: "f32[n=4] = [-2.7, 2.7, 0, 3e9]", to: 7}
      - {input: "f32[4] = [-1.5, 200, 255.9, 300]", to: 2}
      - {input: "f32[2] = [3.5, 1e19]", to: 13}
      - {input: "f32[4] = [0, -0.0, 0.1, nan]", to: 9}
      - {input: "i64[3] = [4294967297, -1, 200]", to: 3}
      - {input: "u64[3] = [18446744073709551615, 4294967296, 0]", to: 1}
      - {input: "bool[]", to: 11}
      - {input: "f32[7] = [1.00390625, 1.01171875, -0.1, 1e-30, 3.4e38, -inf, 0]",
         graph: "narrow = Cast<to=16>(input) y = Cast<to=1>(narrow)"}
      - {input: &spread "f32[9] = [0, 1e-5, 0.003, -0.3, 17, 19, 250, 470, -1e6]",
         graph: "narrow = Cast<to=17>(input) y = Cast<to=1>(narrow)"}
      - {input: *spread, graph: "narrow = Cast<to=18>(input) y = Cast<to=1>(narrow)"}
      - {input: *spread, graph: "narrow = Cast<to=19, saturate=0>(input) y = Cast<to=1>(narrow)"}
      - {input: *spread, graph: "narrow = Cast<to=20>(input) y = Cast<to=1>(narrow)"}
      - {input: *spread, graph: "narrow = Cast<to=23>(input) y = Cast<to=1>(narrow)"}
      - {input: "i32[4] = [-9, -8, 7, 8]", graph: "narrow = Cast<to=22>(input) y = Cast<to=6>(narrow)"}
      - {input: "i32[4] = [-1, 0, 3, 4]", graph: "narrow = Cast<to=25>(input) y = Cast<to=6>(narrow)", opset: 25}
  - op: CastLike
    ignores: round_mode
    emit: cast_to(input, index(onnx_type_names(), declared_type(target_type)), saturate)
    examples:
      - {input: "f32[n=3]", target_type: "f16[1]"}
      - {input: "i64[3]", target_type: "const f32[0]"}
      - {x: "f32[1] = [1e30]", half: "f16[1]", graph: "wide = Cast<to=1>(half) y = CastLike(x, wide)"}
      - x: f32[1] = [2049]
        graph: h = Cast<to=10>(x) sum = Add(h, h) like = CastLike(x, sum) back = Cast<to=1>(like) y = Sub(x, back)
  - op: BitCast
    let:
      source, target: "[declared_type(input), onnx_type_names()[to]]"
      native: "['f16', 'f32', 'i8', 'u8', 'i16', 'u16', 'i32', 'u32', 'i64', 'u64', 'bool']"
      stored(type): "'u8' if type == 'bool' else type"
    # Other floats have lost their own bits by being computed as float32.
    when: [source in native, target in native, bits(source) == bits(target)]
    emit: tensor(BITCAST(tensor(input, stored(source)), to=stored(target)), onnx_type(to))
    examples:
      - {input: "f32[n=2] = [1, -inf]", to: 6, output: "i32[2] = [1065353216, -8388608]"}
      - {input: "u16[] = [15360]", to: 10, output: "f16[] = [1]"}
      - {input: "bool[2] = [true, false]", to: 2, output: "u8[2] = [1, 0]"}
