# What each op does on quantized tensors. An op that is not listed here takes none.
# DIV is left out because its kernel overflows a shift on small quotients, and then gives garbage.
# An int32 bias beside int16 has later versions of its own. They are not used, since older kernels take it too.
quantization:
  QUANTIZE:
    types: [i8, u8, i16]
    converts: true
    version: 2 if to == 'i16' else 1
  DEQUANTIZE:
    types: [i8, u8, i16]
    converts: true
    int4: [i8]
    version: 6 if code_bits(x) == 4 else 5 if per_channel(x) else by_type(T, i8=2, i16=3)
  BITCAST: {types: [], reads_codes: true}

  CONV_2D:
    types: [i8, i16]
    homogeneous: activation in ['NONE', 'RELU']
    ceiling: &relu6 {when: activation == 'RELU6', at: 6, without: {activation: RELU}}
    narrow: [filter]
    bias: {i8: i32, i16: i64}
    other_bias: {i16: [i32]}
    hybrid: {filter: [8, 4]}
    hybrid_per_channel: grouped
    int4: [i8, i16]
    version: |
      7 if code_bits(filter) == 4 else
      6 if surely(shape(x)[3] != shape(filter)[3]) else
      by_type(dtype(x), i8=3, i16=4) if not is_float(x) else 5 if per_channel(filter) else 2
  DEPTHWISE_CONV_2D:
    types: [i8, i16]
    unpack_first: true
    homogeneous: activation in ['NONE', 'RELU']
    ceiling: *relu6
    narrow: [filter]
    bias: {i8: i32, i16: i64}
    hybrid: {filter: [8]}
    hybrid_per_channel: always
    int4: [i8]
    version: 7 if code_bits(filter) == 4 else 6 if is_float(x) else by_type(dtype(x), i8=3, i16=5)
  TRANSPOSE_CONV:
    types: [i8, i16]
    homogeneous: activation in ['NONE', 'RELU']
    ceiling: *relu6
    narrow: [filter]
    bias: {i8: i32, i16: i64}
    other_bias: {i16: [i32]}
    hybrid: {filter: [8]}
    version: 4 if activation != 'NONE' else 2 if bias is None else 3
  FULLY_CONNECTED:  # the only op that XNNPACK takes with int4 weights, and only with rows of even length
    types: [i8, i16]
    homogeneous: activation in ['NONE', 'RELU']
    ceiling: *relu6
    narrow: [filter]
    bias: {i8: i32, i16: i64}
    other_bias: {i16: [i32]}
    hybrid: {filter: [8, 4]}
    block_size: 32
    fewest_block_rows: 4  # with fewer, the built-in kernel overlooks the blocks
    int4: [i8, i16]
    version: |
      12 if is_float(x) and per_channel(filter) else
      10 if code_bits(filter) == 4 else 9 if is_float(x) else 7 if dtype(x) == 'i16' else
      6 if bias is None else 5 if keep_num_dims else 4
  BATCH_MATMUL:
    types: [i8, i16]
    delicate: x is y
    terms: shape(x)[-2 if adj_x else -1]
    too_large_when: not surely(shape(x)[-2 if adj_x else -1] <= 2 ** 15)  # the sum wraps, or its multiplier becomes 0
    hybrid: {y: [8]}
    hybrid_max_rank: 3
    transposed_by: adj_y
    version: 4 if is_float(x) else by_type(T, i8=2, i16=3)
  EMBEDDING_LOOKUP:
    types: []
    hybrid: {table: [8, 4]}
    even_int4_rows: true
    block_size: 32
    version: 4 if per_channel(table) or code_bits(table) == 4 else 3

  ADD:  # the optimized int8 kernel wraps a result that is beyond int16 before it clamps it
    types: [i8, i16]
    adds: true
    homogeneous: activation in ['NONE', 'RELU'] and not fixed(x) and not fixed(y)
    gain_below: {i8: 64, i16: 16384}
    version: by_type(T, i8=2, i16=3)
  SUB:
    types: [i8, i16]
    delicate: made_by(y, 'MEAN')
    adds: true
    homogeneous: activation in ['NONE', 'RELU'] and not fixed(x) and not fixed(y)
    gain_below: {i8: 524288, i16: 16384}
    version: 5 if T == 'i16' else 3 if rank(result) > 4 else 2
  MUL:
    types: [i8, i16]
    delicate: made_by(x, 'RSQRT') or made_by(y, 'RSQRT')
    gated_by_x: activation == 'NONE' and _is_gate(x, y)
    gated_by_y: activation == 'NONE' and _is_gate(y, x)
    version: by_type(T, i8=3, i16=4)
  SQUARED_DIFFERENCE: {types: [i8], version: 2}
  MAXIMUM: {types: [i8, i16], scale: same, version: 4 if T == 'i16' else 3 if rank(result) > 4 else 2}
  MINIMUM: {types: [i8, i16], scale: same, version: 4 if T == 'i16' else 3 if rank(result) > 4 else 2}
  PRELU: {types: [i8, i16], narrow: [y]}
  SELECT_V2: {types: [i8, i16], scale: same}

  ABS: {types: [i8, i16], version: "by_type(T, i8=2, i16=4)"}
  SQRT: {types: [i8, i16], fails_below_zero: true, delicate: true, version: 2}
  RSQRT: {types: [i8, i16], fails_below_zero: true, delicate: true, version: "by_type(T, i8=2, i16=3)"}
  EXP: {types: [i8, i16], wide_when: "rank(x) > 0 and surely(shape(x)[-1] >= 2048)", version: 2}  # many small terms
  LOG: {types: [i8, i16], version: 2}
  RELU: {types: [i8, i16], saturates: [0, null], version: "by_type(T, i8=2, i16=3)", homogeneous: true}
  RELU6: {types: [i8, i16], saturates: [0, 6], version: "by_type(T, i8=2, i16=3)"}
  RELU_N1_TO_1: {types: [i8], saturates: [-1, 1]}
  RELU_0_TO_1: {types: [i8], saturates: [0, 1]}
  LEAKY_RELU: {types: [i8, i16], version: "by_type(T, i16=2)", homogeneous: true}
  ELU: {types: [i8], saturates: [-6.25, null]}
  HARD_SWISH: {types: [i8], saturates: [-3, null], gain_below: {i8: 128}}
  GELU: {types: [i8, i16], saturates: [-4, null], version: 2}
  LOGISTIC:
    types: [i8, i16]
    scale: {i8: [0.00390625, -128], i16: [0.000030517578125, 0]}
    saturates: [-6.4, 6.4]  # a few steps past the last change, since the ends of a grid fall short by up to half a step
    version: by_type(T, i8=2, i16=3)
  TANH:
    types: [i8, i16]
    scale: {i8: [0.0078125, 0], i16: [0.000030517578125, 0]}
    saturates: [-3.2, 3.2]
    version: by_type(T, i8=2, i16=3)

  SOFTMAX:  # the int8 reference kernel aborts on a row whose exponentials sum to 512 times the largest
    types: [i8, i16]
    wide_when: not surely(shape(x)[-1] < 512)
    too_large_when: not surely(shape(x)[-1] <= 2 ** 16)
    scale: {i8: [0.00390625, -128], i16: [0.000030517578125, 0]}
    version: by_type(T, i8=2, i16=3)
  LOG_SOFTMAX:
    types: [i8]
    scale: {i8: [0.0625, 127]}
    too_large_when: not surely(shape(x)[-1] < 2 ** 12)
    version: 2
  L2_NORMALIZATION:
    types: [i8]
    scale: {i8: [0.0078125, 0]}
    too_large_when: not surely(shape(x)[-1] <= 2 ** 15)
    version: 2
  SUM:
    types: [i8, i16]
    delicate: made_by(x, 'BATCH_MATMUL') and operand(x, 'x') is operand(x, 'y')  # of the blocks of a long product
    terms: most_terms(x, axes)
    too_large_when: sum_may_wrap(most_terms(x, axes), T)
    version: 2
  MEAN:
    types: [i8, i16]
    terms: most_terms(x, axes)
    too_large_when: sum_may_wrap(most_terms(x, axes), T)
    version: "by_type(T, i8=2, i16=3)"
    homogeneous: known(axes) and all([axis % rank(x) != rank(x) - 1 for axis in flat(axes)])
  REDUCE_MAX: {types: [i8, i16], scale: same, version: "by_type(T, i8=2, i16=3)"}
  REDUCE_MIN: {types: [i8, i16], scale: same, version: "by_type(T, i8=2, i16=3)"}
  ARG_MAX: {types: [i8], scale: same, version: 2}
  ARG_MIN: {types: [i8], scale: same, version: 2}
  TOPK_V2: {types: [i8, i16], scale: same, version: "by_type(T, i8=2, i16=3)"}

  MAX_POOL_2D:
    types: [i8, i16]
    picks: true
    scale: same
    version: "by_type(T, i8=2, i16=3)"
    homogeneous: activation in ['NONE', 'RELU']
  AVERAGE_POOL_2D:
    types: [i8, i16]
    terms: prod(window)
    too_large_when: sum_may_wrap(prod(window), T)
    scale: same
    version: "by_type(T, i8=2, i16=3)"
    homogeneous: activation in ['NONE', 'RELU']
  RESIZE_BILINEAR:
    types: [i8, i16]
    too_large_when: |
      any([_positions_drift(old, new, align_corners, half_pixel_centers)
           for old, new in zip(shape(x)[1:3], shape(result)[1:3])])
    scale: same
    version: 4 if T == 'i16' else 3 if half_pixel_centers else 2
    homogeneous: true
  RESIZE_NEAREST_NEIGHBOR:
    types: [i8, i16]
    homogeneous: true
    too_large_when: |
      T == 'i8' and not (align_corners or half_pixel_centers) and
      any([_picks_drift(old, new) for old, new in zip(shape(x)[1:3], shape(result)[1:3])])
    scale: same
    version: 4 if T == 'i16' else 3 if half_pixel_centers or align_corners else 2

  RESHAPE: {types: [i8, i16], scale: same}
  EXPAND_DIMS: {types: [i8, i16], scale: same}
  SQUEEZE: {types: [i8, i16], scale: same}
  TRANSPOSE: {types: [i8, i16], scale: same}
  CONCATENATION: {types: [i8, i16], scale: same}
  SPLIT: {types: [i8, i16], scale: same}
  SLICE: {types: [i8, i16], scale: same}
  STRIDED_SLICE: {types: [i8, i16], scale: same}
  PAD:
    types: [i8, i16]
    scale: same
    version: "4 if rank(x) > 4 else by_type(T, i8=2, i16=3)"
    homogeneous: values(pads)[-1] == [0, 0]
  PADV2: {types: [i8, i16], scale: same, version: "4 if rank(x) > 4 else by_type(T, i8=2, i16=3)"}
  MIRROR_PAD: {types: [i8, i16], scale: same, version: "by_type(T, i8=2, i16=3)"}
  TILE: {types: [i8, i16], scale: same, version: 3}
  BROADCAST_TO: {types: [i8, i16], scale: same}
  REVERSE_V2: {types: [i8, i16], scale: same, version: "by_type(T, i8=3)"}
  DEPTH_TO_SPACE: {types: [i8], scale: same, version: 2}
  SPACE_TO_DEPTH: {types: [i8], scale: same, version: 2}
  GATHER: {types: [i8, i16], scale: same, rows_by: looked_up}
  GATHER_ND: {types: [i8, i16], scale: same}
  SHAPE: {types: [i8, u8, i16], scale: same}

macros:
  sum_may_wrap(terms, T):
    about: Whether a sum of this many quantized terms can overflow 32 bits.
    emit: terms > 2 ** (31 - bits(T)) * (2 if T == 'i16' else 1)  # 16-bit codes have no zero point
  # A tensor has fewer than 2 ** 31 elements, and a side of a picture at most 2 ** 16.
  most_terms(x, axes):
    about: The most terms that a sum along `axes` can have.
    let:
      places: summed_axes(x, axes) if fixed(axes) and rank(x) > 0 else range(rank(x))
      longest(size): min(bounds(size)[1], 2 ** 16) if not fixed(size) and _is_picture(x) else bounds(size)[1]
      others: prod([max(bounds(size)[0], 1) for size in without(shape(x), places)])
    emit: min(prod([longest(size) for size in pick(shape(x), places)]), 2 ** 31 // others)
  _is_picture(x): |
    len([size for size in shape(x)[1:] if not fixed(size)]) > 1 or made_by(x, 'MEAN') and _is_picture(operand(x, 'x'))
  # The step between positions has 10 fraction bits, and its error adds up along the axis. Beyond a quarter of an
  # element that blurs edges, and without a flag it can lead past the operand's end.
  _positions_drift(old, new, corners, centres):
    let:
      span, steps: "[old - 1, new - 1] if corners else [old, new]"
      drift: abs((1024 * span + steps // 2) // steps * steps - 1024 * span) if fixed([old, new]) else steps // 2
    cases:
      - {when: steps <= 0 or 1024 * span % steps == 0, emit: false}
      - emit: not surely(drift <= 256 and (corners or centres or drift * new < 1024 * max(old, 1)))
  # The optimized 8-bit kernel's step is up to 2 ** -16 too long, and that must not add up to another element.
  _picks_drift(old, new): |
    not surely(old < 2 ** 15 and new * (new // old if surely(new % old == 0) else new) < 2 ** 16)
  # Either operand of a product would hand a factor on. This guesses at the one that could not take it.
  _is_gate(g, x):
    let:
      are_activations: is_float(x) and g is not x and not fixed(g) and not fixed(x)
      is_smaller: not surely(shape(g) == shape(x))
      is_squashed: made_by(g, 'LOGISTIC', 'TANH', 'GELU')
      term: operand(g, 'x')
      is_affine_in_x: made_by(g, 'ADD') and made_by(term, 'MUL') and operand(term, 'x') is x
      keeps_shape: surely(shape(x) == broadcast(shape(x), shape(g)))
    emit: are_activations and keeps_shape and (is_smaller or is_squashed or is_affine_in_x)
  restored(x, factors): MUL(x, factors)  # gives equalised channels their sizes back
  under_ceiling(x, limits): MINIMUM(x, limits)
  without_negatives(x): RELU(x)
