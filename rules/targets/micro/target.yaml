# TFLite Micro's reference kernels. `as` is the resolver's name for an op, where it is not the op's own in CamelCase.
targets:
  micro:
    about: TFLite Micro, with a plan for its arena in the file.
    extends: portable
    device_name: microcontroller
    fallback: false
    plans_memory: true
    quantize: {widens_to: f32}  # several of its 16-bit kernels are missing, or differ from LiteRT's
    skips: [integer-deviation, broadcast-as-product, nested-concatenation]
    types: [f32, i8, i16]
    narrow: {i64: i32, i32: f32, bool: f32}
    max_rank: 5
    needs:
      int32 where that will do: |  # since it cannot cast to or from int64
        op in ['IF', 'WHILE'] or not any([dtype(x) == 'i64' and fits_int32(x) for x in operands if not fixed(x)])
      8-bit and 16-bit tensors to be quantized: |
        all([scales(x) for x in operands + outputs if dtype(x) in ['i8', 'i16'] and not fixed(x)])
    quantization:
      SQRT: {types: []}
      EXP: {types: []}
      LOG: {types: []}
      RSQRT: {types: [i8]}
      RELU6: {types: [i8], scale: same}  # the kernel only clamps, whatever the scale of its result
      REDUCE_MAX: {types: [i8]}
      REDUCE_MIN: {types: [i8]}
      RESIZE_BILINEAR: {types: [i8]}
      MIRROR_PAD: {types: [i8]}
      GATHER: {types: [i8]}
      GATHER_ND: {types: [i8]}
      TRANSPOSE_CONV: {other_bias: {}}  # a 32-bit bias gives wrong 16-bit results
    traits:
      # The result may lie on an operand of its size that no later op reads.
      overwrites: [ADD, SUB, MUL, DIV, MAXIMUM, MINIMUM, ABS, NEG, SQUARE, SQRT, RSQRT, EXP, LOG, RELU, RELU6,
                   LEAKY_RELU, ELU, HARD_SWISH, LOGISTIC, TANH]
      aliases: [RESHAPE]  # does nothing if its result lies on its operand
      scratch: "[]"  # the bytes of each buffer that its kernel asks the planner for
      keeps: 0  # the bytes that its kernel takes for good, beyond the usual
    accepts:
      SQUARE, SQRT, EXP, LOG, SIN, COS, FLOOR, CEIL, ROUND, FLOOR_DIV, FLOOR_MOD, CUMSUM, NEG: {types: [f32]}
      ABS, RSQRT, RELU, RELU6, LEAKY_RELU, ELU, HARD_SWISH, LOGISTIC, TANH, SOFTMAX, LOG_SOFTMAX, L2_NORMALIZATION: {}
      MAX_POOL_2D, AVERAGE_POOL_2D, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR, DEPTH_TO_SPACE, SPACE_TO_DEPTH: {}
      TRANSPOSE, PRELU: {}
      ADD, SUB, MUL, DIV, SQUARED_DIFFERENCE, MAXIMUM, MINIMUM, SPLIT, PAD, PADV2: {types: [f32, i8, i16, i32]}
      DYNAMIC_UPDATE_SLICE, FILL: {types: [f32, i8, i16, i32]}
      EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL: {types: [f32, i32, i64, bool], max_rank: 4}
      LOGICAL_AND, LOGICAL_OR, LOGICAL_NOT, REDUCE_ALL: {types: [bool], max_rank: 4}
      FLOOR_DIV, FLOOR_MOD, SQUARED_DIFFERENCE, PRELU, L2_NORMALIZATION, STRIDED_SLICE: {max_rank: 4}
      SLICE, STRIDED_SLICE: {types: [f32, i8, i16, i32, bool]}
      RESHAPE, SQUEEZE, CONCATENATION, BROADCAST_TO, REVERSE_V2: {types: [f32, i8, i16, i32, i64, bool]}
      RESHAPE: {max_rank: 6, needs: {tensors that are not empty: count(x) > 0}}  # the shape of a scalar is empty
      CAST:
        types: [f32, i32, bool]
        needs: {a number as its result: to != 'bool'}
      QUANTIZE, DEQUANTIZE:
        types: [f32, i8, u8, i16]
        needs: {one scale: not per_channel(x), integers to start from: dtype(x) != 'f16'}
      SELECT_V2:
        types: [f32, i8, i16, bool]
        needs: {numbers to choose from: dtype(x) != 'bool'}
      CONCATENATION:
        needs: {at most 10 parts: len(parts) <= 10}
      PAD, PADV2, MIRROR_PAD:
        needs: {constant amounts: fixed(pads)}
      PADV2: {as: PadV2}
      CUMSUM: {as: CumSum}
      MIRROR_PAD: {traits: {scratch: "[4 * rank(x)] * 2"}}
      GATHER, GATHER_ND:
        types: [f32, i8, i32]
        needs: {float or 8-bit values: "dtype(x) in ['f32', 'i8']", 32-bit indices: dtype(indices) == 'i32'}
      ARG_MAX, ARG_MIN:
        types: [f32, i8, i32]
        needs: {float or 8-bit values: dtype(x) != 'i32'}
      SUM, MEAN, REDUCE_MAX, REDUCE_MIN, REDUCE_ALL:
        needs: {constant axes: fixed(axes)}
        traits:
          scratch: |
            [*[4 * count(result)] * (op in ['SUM', 'MEAN'] and not is_float(x)), 4 * rank(x), 4 * count(axes)]
      SOFTMAX: {traits: {keeps: 2100 * (T == 'i16')}}

      CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED:
        needs: {float weights for a float input: is_float(filter) == is_float(x)}
        traits: {keeps: "8 * shape(result)[-1]"}
      TRANSPOSE_CONV:
        traits: {scratch: "[] if is_float(x) else [count(result) * bits(dtype(x)) // 2]"}
      BATCH_MATMUL:
        as: BatchMatMul
        needs: {operands of one type: dtype(x) == dtype(y)}
        traits: {keeps: (count(x) + count(y)) * bits(T) // 8}
      UNIDIRECTIONAL_SEQUENCE_LSTM:
        as: UnidirectionalSequenceLSTM
        types: [f32]
        traits: {scratch: "[4 * count(cell_state)] * 4", keeps: 800}
      IF, WHILE: {types: [f32, i32, i64, bool], max_rank: 6}

rewrites:
  # On integers, Micro's FULLY_CONNECTED rounds twice and LiteRT's once. Their convolutions agree.
  - name: micro-dense-as-convolution
    targets: [micro]
    stage: finish
    match: FULLY_CONNECTED(x, w, b, activation=activation, keep_num_dims=_)
    let:
      units, depth: shape(w)
      y: CONV_2D(RESHAPE(x, [1, 1, -1, depth]), RESHAPE(w, [units, 1, 1, depth]), b, activation=activation)
    when: [integers, fixed(w)]
    emit: RESHAPE(y, shape(result))
    examples: [{x: "f32[2, 3, 4]", w: "const f32[5, 4]", graph: "FULLY_CONNECTED(x, w)", integers: i8}]
  - name: micro-many-parts
    targets: [micro]
    stage: refused
    match: CONCATENATION(*parts, axis=axis)
    when: len(parts) > 10
    emit: CONCATENATION([CONCATENATION(parts[i:i + 10], axis=axis) for i in range(0, len(parts), 10)], axis=axis)
    examples: [{x: "f32[2, 3]", graph: "CONCATENATION([x] * 23, axis=1)"}]
  - name: micro-gelu
    targets: [micro]
    stage: refused
    match: GELU(x, approximate=approximate)
    let:
      # A minimax fit of the logit of the normal distribution, which is within 2e-7 of it.
      u: MINIMUM(MAXIMUM(x, -5.5), 5.5)
      square: u * u
      factors: [-2.45844606e-7, 7.63430273e-6, -1.08532756e-4, -7.181005e-5, 0.0726745796, 1.59576706]
      logit: "u * fold(lambda total, factor: total * square + factor, 3.08973866e-9, factors)"
    emit: |
      x * LOGISTIC(x * (x * x * 0.044715 + 1) * sqrt(8 / pi)) if approximate else MAXIMUM(-5.5, x) * LOGISTIC(logit)
    examples: [{x: "f32[200] in -9..9", approximate: false}, {x: "f32[200] in -9..9", approximate: true}]
  - name: micro-sign
    targets: [micro]
    stage: refused
    match: SIGN(x)
    emit: like(x > 0, x) - like(x < 0, x)
    examples: [{x: "f32[3] = [-2, 0, 3]"}]
  - name: micro-angle  # within the first octant by Abramowitz and Stegun's 4.4.49, and elsewhere by reflections
    targets: [micro]
    stage: refused
    match: ATAN2(rise, run)
    let:
      slope: MINIMUM(ABS(rise), ABS(run)) / MAXIMUM(MAXIMUM(ABS(rise), ABS(run)), 1.2e-38)
      factors: [-0.0161657367, 0.0429096138, -0.07528964, 0.1065626393, -0.1420889944, 0.1999355085, -0.3333314528, 1]
      eighth: "slope * fold(lambda total, factor: total * (slope * slope) + factor, 0.0028662257, factors)"
      quarter: SELECT_V2(ABS(rise) > ABS(run), pi / 2 - eighth, eighth)
      is_negative(x): x < 0 if integers else x + 1 / x < 0  # also for -0 and -inf
      half: SELECT_V2(is_negative(run), pi - quarter, quarter)
    emit: SELECT_V2(is_negative(rise), -half, half)
    examples:
      - {rise: "f32[99] in -9..9", run: "f32[99] in -9..9"}
      - {rise: "f32[4] = [0, 0, -inf, 2]", run: "f32[4] = [0, -1, 1, 0]"}
  - name: micro-any
    targets: [micro]
    stage: refused
    match: REDUCE_ANY(x, axes, **options)
    emit: ~REDUCE_ALL(~x, axes, **options)
    examples: [{x: "bool[4, 2]", axes: [1], options: {}}]
  - name: micro-power
    targets: [micro]
    stage: refused
    match: POW(x, y)
    when: is_float(x)
    cases:
      - when: is_number(y) and scalar(y) in range(-64, 65) and scalar(y) != 0
        let: {power: "multiplied_out(x, int(abs(scalar(y))))"}
        emit: power if scalar(y) > 0 else 1 / power
      - when: is_number(y) and abs(scalar(y)) < inf and scalar(y) % 1 != 0  # so that a negative base has no power
        emit: EXP(LOG(x if integers else SELECT_V2(x == -inf, inf, x)) * y)
      - when: is_number(x) and 0 < scalar(x) < inf and scalar(x) != 1
        emit: EXP(y * log(scalar(x)))
    examples:
      - {x: "f32[2, 7] in 0.5..2", graph: "POW(x, 5) + POW(x, -3)"}
      - {x: "f32[3] = [0, 0.5, 30]", graph: "POW(x, 1.3) + POW(0.5, x)"}
  - name: micro-top-few  # each round takes the first of the largest that are left
    targets: [micro]
    stage: refused
    match: TOPK_V2(x, k)
    when: [is_float(x), fixed(k), 0 < scalar(k) <= 32]
    let:
      rows: RESHAPE(x, [-1, shape(x)[-1]])
      lowest: REDUCE_MIN(rows, [1], keep_dims=True)
      next(state, _):
        let:
          left, found, places: state
          best: REDUCE_MAX(SELECT_V2(left > 0, rows, lowest), [1], keep_dims=True)
          place: unsqueezed(ARG_MAX(left + left * tensor(rows >= best, 'f32'), 1, output_type='i32'), 1)
        emit: "[left * tensor(iota(shape(x)[-1]) != place, 'f32'), [*found, best], [*places, place]]"
      rounds: fold(next, [FILL(shape(rows), 1.0), [], []], range(scalar(k)))
    emit: "[RESHAPE(joined(parts, 1), shape(result)) for parts in rounds[1:]]"
    examples: [{x: "f32[2, 4] = [1, 3, 3, -2, 0, 0, 0, 0]", k: 4}]
  - name: micro-product
    targets: [micro]
    stage: refused
    match: REDUCE_PROD(x, axes, keep_dims=_)
    let:
      factors(y, axis): "[part(y, axis, i, 1) for i in range(shape(y)[axis])]"
      product(y, axis): fold(MUL, factors(y, axis)[0], factors(y, axis)[1:])
    when: fixed([axes, *shape(x)]) and all([0 < shape(x)[axis] <= MOST_UNROLLED for axis in flat(axes)])
    emit: RESHAPE(fold(product, x, flat(axes)), shape(result))
    examples: [{x: "f32[2, 3, 4]", graph: "REDUCE_PROD(x, [0, -1])"}]
  - name: micro-category  # encoders cast a float to int64 only to compare it
    targets: [micro]
    match: ["RESHAPE(CAST(x, to='i64'), target) == listed", "CAST(x, to='i64') == listed"]
    shared: true
    let:
      whole: SELECT_V2(x < 0, CEIL(x), FLOOR(x))
    when: [dtype(x) == 'f32', fixed(listed), "max(-bounds(listed)[0], bounds(listed)[1]) <= FLOAT_INTEGERS"]
    emit: (whole if target is None else RESHAPE(whole, target)) == tensor(listed, 'f32')
    examples: [{x: "f32[4] = [-0.5, 1.5, 2, 1e10]", graph: "RESHAPE(CAST(x, to='i64'), [4, 1]) == [0, 1, 3]"}]
