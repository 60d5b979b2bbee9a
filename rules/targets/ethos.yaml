# Arm's Ethos-U NPUs, as Vela 5.2 places ops on them.
targets:
  ethos:
    about: What the Ethos-U NPUs have in common.
    extends: portable
    abstract: true
    quantize: {implied: int8, io_type: int8}
    skips: [integer-deviation]  # Vela has no SQRT
    types: [i8, u8, i16]
    needs:
      integers to be quantized: all([is_float(x) or scales(x) for x in operands + outputs if not fixed(x)])
    quantization:
      SQRT: {types: []}
      GELU: {types: [i8]}
      HARD_SWISH: {types: [i8]}
    accepts:
      ABS, EXP, LOG, RSQRT, RELU, RELU6, RELU_0_TO_1, RELU_N1_TO_1, LEAKY_RELU, PRELU, HARD_SWISH, LOGISTIC, TANH: {}
      ADD, SUB, MUL, MAXIMUM, MINIMUM, SQUARED_DIFFERENCE, RESHAPE, SQUEEZE, EXPAND_DIMS, CONCATENATION, SPLIT: {}
      NEG, DIV, SQUARE: {}  # quantization builds these from others
      ELU, GELU: {types: [i8]}
      QUANTIZE:
        needs: {integers to start from: not is_float(x)}
      CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED:
        needs: {constant weights: fixed(filter) and (bias is None or fixed(bias))}
      TRANSPOSE_CONV:
        needs:
          a result that its windows just fill: |
            shape(result)[1:3] == [size * s + (max(k - s, 0) if padding == 'VALID' else 0)
                                   for size, s, k in zip(shape(x)[1:3], stride, shape(filter)[1:3])]
      BATCH_MATMUL: {}
      MAX_POOL_2D, AVERAGE_POOL_2D:
        needs: {a window of at most 256 rows and 65536 values: "window[0] <= 256 and prod(window) <= 65536"}
      AVERAGE_POOL_2D:
        needs: {a window of at most 8 by 8 if it pads: padding == 'VALID' or max(window) <= 8}
      SUM, MEAN, REDUCE_MAX, REDUCE_MIN:
        needs: {constant axes: fixed(axes)}
      MEAN:
        needs:
          a batch of 1: rank(x) < 4 or shape(x)[-4] == 1
          axes of at most 4096: max(pick(shape(x), flat(axes))) <= 4096
          an axis of size 1 if it averages channels: |
            rank(x) < 3 or 1 in shape(x)[-3:] or rank(x) - 1 not in [axis % rank(x) for axis in flat(axes)]
          at most 65536 values in 16 bits: dtype(x) != 'i16' or count(x) <= 65536 * count(result)
      SOFTMAX:
        needs: {at most 65536 rows: "prod(shape(x)[-3:-1]) <= 65536"}
      ARG_MAX:
        types: [i8, u8, i16, i32, i64]
        needs: {integers to be quantized: is_float(x) or scales(x)}
      TRANSPOSE, SLICE, STRIDED_SLICE, PAD, PADV2, MIRROR_PAD, TILE, REVERSE_V2:
        needs: {constant parameters: "fixed(operands[1:])"}
      STRIDED_SLICE:
        needs:
          forward steps along height and width only: |
            min(flat(strides)) > 0 and flat(strides)[-1] == 1 and prod(flat(strides)[:-3]) == 1
      RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR: {}

  ethos-u55:
    about: Arm's Ethos-U55, through Vela.
    extends: ethos
    vela: --accelerator-config ethos-u55-128
    quantization: {BATCH_MATMUL: {types: [i8]}}
    accepts:
      CONV_2D:
        needs:
          a stride of at most 3 if it pads or dilates: max(stride) <= 3 or (padding == 'VALID' and max(dilation) == 1)
      DEPTHWISE_CONV_2D:
        needs: {a stride of at most 3: max(stride) <= 3}
      MAX_POOL_2D, AVERAGE_POOL_2D:
        needs: {a stride of at most 3 if it pads: max(stride) <= 3 or padding == 'VALID'}
      TRANSPOSE_CONV:
        needs:
          a stride of 1 or 2 along both axes: |
            stride in [[1, 1], [2, 2]] or (stride == [1, 2] and shape(x)[1] == shape(filter)[1] == 1)
            or (stride == [2, 1] and shape(x)[2] == shape(filter)[2] == 1)
      BATCH_MATMUL: {types: [i8]}
      ARG_MAX:
        needs:
          the last axis: fixed(axis) and scalar(axis) % rank(x) == rank(x) - 1
          at most 127 values to choose from: shape(x)[-1] <= 127
      RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR:
        needs:
          one factor of 2, 4 or 8: shape(x)[1:3] == [1, 1] or ethos_factors(x, result, align_corners) in [[2], [4], [8]]
      RESIZE_BILINEAR:
        needs:
          a factor of 2 with half-pixel centres: |
            not half_pixel_centers or shape(x)[1:3] == [1, 1] or ethos_factors(x, result, False) == [2]

  ethos-u65:
    about: Arm's Ethos-U65, through Vela. It takes the ops of the U55.
    extends: ethos-u55
    vela: --accelerator-config ethos-u65-256

  ethos-u85:
    about: Arm's Ethos-U85, through Vela.
    extends: ethos
    vela: --accelerator-config ethos-u85-256
    accepts:
      RESIZE_BILINEAR:
        needs:
          factors that are powers of two: |
            all([factor in [2 ** i for i in range(11)] for factor in ethos_factors(x, result, align_corners)])
      GATHER:
        types: [i8, u8, i16, i32]
        needs:
          integers to be quantized: is_float(x) or scales(x)
          its first axis: axis == batch_dims

macros:
  # The distinct factors of a resize, without that of an axis which has and keeps size 1.
  ethos_factors(x, y, corners):
    let:
      each: |
        [(b - int(corners)) / max(a - int(corners), 1) for a, b in zip(shape(x)[1:3], shape(y)[1:3]) if a * b > 1]
    emit: each[:1] if each[:1] == each[1:] else each

rewrites:
  # Vela sums a whole image into one place, which leaves most of the array idle. Columns are summed side by side.
  - name: ethos-mean-by-columns
    targets: [ethos]
    stage: finish
    match: MEAN(x, axes, **options)
    when:
      - integers and rank(x) == 4 and fixed(axes) and sorted([axis % 4 for axis in flat(axes)]) == [1, 2]
      - shape(x)[0] == 1 and 4 <= shape(x)[1] <= 64 and shape(x)[2] >= 4
    emit: MEAN(DEPTHWISE_CONV_2D(x, FILL([1, shape(x)[1], 1, shape(x)[3]], 1 / shape(x)[1])), axes, **options)
    examples: [{x: "f32[1, 7, 5, 3]", axes: [1, 2], options: {}, integers: i8, target: ethos-u55}]
  # The array reads 8 channels at a time, so the pixels that one step passes become channels of one pixel.
  - name: ethos-pixels-as-channels
    targets: [ethos]
    stage: finish
    match:
      - CONV_2D(PAD(x, pads), w, b, stride=stride, padding='VALID', activation=activation)
      - CONV_2D(x, w, b, stride=stride, padding=padding, activation=activation)
    let:
      batch, height, width, depth: shape(x)
      units, rows, taps, _: shape(w)
      step: stride[1]
      reach(axis): (shape(result)[axis] - 1) * stride[axis - 1] + shape(w)[axis] - shape(x)[axis]
      before(axis): values(pads)[axis][0] if pads is not None else max(reach(axis), 0) // 2 * (padding == 'SAME')
      lead: -before(2) % step  # zero taps, so that a window starts at a joined pixel
      columns: ceil_div(lead + taps, step)
      filter: PAD(w, [[0, 0], [0, 0], [lead, columns * step - lead - taps], [0, 0]])
      left: ceil_div(before(2), step)
      right: shape(result)[2] + columns - 1 - left - width // step
      amounts: "[[0, 0], [before(1), max(reach(1) - before(1), 0)], [left, right], [0, 0]]"
      image: PAD(RESHAPE(x, [batch, height, width // step, depth * step]), amounts)
    when:
      - integers and fixed(w) and shape(w)[3] == depth
      - pads is None or (fixed(pads) and values(pads)[0] == values(pads)[3] == [0, 0])
      - step > 1 and depth * step <= 8 and width % step == 0 and right >= 0
    emit: |
      CONV_2D(image, RESHAPE(filter, [units, rows, columns, depth * step]), b, stride=[stride[0], 1],
              activation=activation)
    examples:
      - {x: "f32[1, 8, 8, 3]", w: "const f32[4, 7, 7, 3]", integers: i8, target: ethos-u55,
         graph: "CONV_2D(pad_spatial(x, [3, 3], [3, 3]), w, stride=[2, 2])"}
      - {x: "f32[1, 7, 6, 1]", w: "const f32[4, 3, 5, 1]", integers: i8, target: ethos-u55,
         graph: "CONV_2D(x, w, stride=[2, 2], padding='SAME')"}

  # Vela refuses a padded convolution with a stride above 3, and may abort on one that follows a PAD.
  - name: ethos-shorter-steps
    targets: [ethos-u55]
    stage: finish
    match: CONV_2D(x, w, b, stride=stride, padding=padding, activation=activation)
    let:
      totals: |
        [max((n - 1) * s + k - size, 0)
         for n, s, k, size in zip(shape(result)[1:3], stride, shape(w)[1:3], shape(x)[1:3])]
      padded: PAD(x, [[0, 0], *[[total // 2, total - total // 2] for total in totals], [0, 0]])
      steps: "[max([step for step in [1, 2, 3] if s % step == 0]) for s in stride]"
      dense: CONV_2D(padded if padding == 'SAME' else x, w, b, stride=steps, activation=activation)
    when: [max(stride) > 3, "padding == 'SAME' or made_by(x, 'PAD')"]
    emit: dense[:, ::stride[0] // steps[0], ::stride[1] // steps[1]]
    examples:
      - {x: "f32[1, 9, 9, 8]", w: "const f32[2, 3, 3, 8]", graph: "CONV_2D(x, w, stride=[4, 4], padding='SAME')"}
  - name: ethos-long-strides
    targets: [ethos-u55]
    stage: refused
    match: DEPTHWISE_CONV_2D(x, w, b, stride=stride, padding='VALID', **options)
    when: max(stride) > 3
    emit: DEPTHWISE_CONV_2D(x, w, b, **options)[:, ::stride[0], ::stride[1]]
    examples: [{x: "f32[1, 9, 9, 2]", w: "const f32[1, 3, 3, 2]", graph: "DEPTHWISE_CONV_2D(x, w, stride=[4, 4])"}]
  - name: ethos-repeated-pixels
    targets: [ethos-u55]
    stage: refused
    match: RESIZE_NEAREST_NEIGHBOR(x, size, half_pixel_centers=_)
    let:
      batch, height, width, depth: shape(x)
      down, across: "[shape(result)[1] // height, shape(result)[2] // width]"
      wide: TILE(x, [1, 1, 1, across])
    when: shape(result)[1:3] == [height * down, width * across]
    emit: RESHAPE(TILE(RESHAPE(wide, [batch, height, 1, width * across * depth]), [1, 1, down, 1]), shape(result))
    examples: [{x: "f32[1, 2, 3, 2]", graph: "RESIZE_NEAREST_NEIGHBOR(x, [6, 6])"}]
  - name: ethos-mean-of-rows
    targets: [ethos]
    stage: refused
    match: MEAN(x, axes, **options)
    let:
      gone: sorted([axis % rank(x) for axis in flat(axes)])
      sizes: "[1, prod(shape(x)[:gone[0]]), prod(pick(shape(x), gone)), prod(shape(x)[gone[-1] + 1:])]"
    when: [fixed(axes), "gone == range(gone[0], gone[-1] + 1)", "sizes[2] <= 4096", sizes != shape(x)]
    emit: RESHAPE(MEAN(RESHAPE(x, sizes), [2], keep_dims=True), shape(result))
    examples: [{x: "f32[2, 3, 4, 5]", axes: [3], options: {}, target: ethos-u55}]
  - name: ethos-root
    targets: [ethos]
    stage: refused
    match: SQRT(x)
    emit: x * RSQRT(MAXIMUM(x, 1e-12))
    examples: [{x: "f32[2, 7] in 0..4", target: ethos-u55}]
  - name: ethos-blocks
    targets: [ethos]
    stage: refused
    match: ["DEPTH_TO_SPACE(x, block_size=k)", "SPACE_TO_DEPTH(y, block_size=k)"]
    let:
      batch, height, width, channels: shape(given(x, y))
      split: |
        [batch * height, width, k, channels // k] if y is None else [batch * height // k, k, width // k, k * channels]
    emit: RESHAPE(TRANSPOSE(RESHAPE(given(x, y), split), [0, 2, 1, 3]), shape(result))
    examples:
      - {x: "f32[1, 2, 3, 8]", k: 2, target: ethos-u55}
      - {y: "f32[1, 2, 4, 3]", graph: "SPACE_TO_DEPTH(y, block_size=2)", target: ethos-u55}
