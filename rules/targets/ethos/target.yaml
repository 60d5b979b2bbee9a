# Arm's Ethos-U NPUs, as Vela 5.2 places ops on them.
constants:
  ETHOS_LONGEST_AXIS: 2 ** 16  # also the most values in a window
  ETHOS_LONGEST_SUM: 4096  # along one axis of a mean
  ETHOS_LONGEST_STRIDE: 3  # on the U55 and the U65
  ETHOS_MOST_CHOICES: 127  # of an ARG_MAX there
  _TAKE_PLAIN_INTEGERS: "['TRANSPOSE', 'PAD', 'PADV2', 'MIRROR_PAD', 'EXPAND_DIMS', 'GATHER', 'SELECT_V2', 'ARG_MAX']"

targets:
  ethos:
    about: What the Ethos-U NPUs have in common.
    extends: portable
    abstract: true
    quantize: {implied: int8, io_type: int8, restores: ethos_restored}
    skips: [integer-deviation, integer-prelu]  # Vela has no SQRT, and PRELU has a form of its own here
    types: [i8, u8, i16]
    needs:
      at least one axis: all([rank(x) > 0 for x in operands + outputs if not fixed(x)])
      narrow integers to be quantized: |
        op in _TAKE_PLAIN_INTEGERS or not any([_ethos_is_plain_narrow(x) for x in operands + outputs])
    quantization:
      SQRT: {types: []}
      LOG_SOFTMAX: {types: []}
      L2_NORMALIZATION: {types: []}
      GELU: {types: [i8]}
      HARD_SWISH: {types: [i8]}
      PRELU: {types: [i8]}  # Vela aborts on slopes that are narrower than the data
    accepts:
      ABS, EXP, LOG, RSQRT, RELU, RELU6, RELU_0_TO_1, RELU_N1_TO_1, LEAKY_RELU, PRELU, HARD_SWISH, LOGISTIC, TANH: {}
      ADD, SUB, MUL, MAXIMUM, MINIMUM, SQUARED_DIFFERENCE, RESHAPE, SQUEEZE, EXPAND_DIMS, CONCATENATION, SPLIT: {}
      NEG, DIV, SQUARE, LOG_SOFTMAX, L2_NORMALIZATION: {}  # quantization builds these from others
      ADD, SUB, MUL, NEG, SUM, RESHAPE, SQUEEZE, EXPAND_DIMS, TRANSPOSE, MIRROR_PAD: {types: [i8, u8, i16, i32]}
      ELU, GELU: {types: [i8]}
      QUANTIZE:
        needs: {integers to start from: not is_float(x)}
      CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED:
        needs: {constant weights: fixed(filter) and (bias is None or fixed(bias))}
        needs_quantized: {codes that sum to at most 8323072 in each filter: "_ethos_sums_fit(op, filter, 16)"}
      TRANSPOSE_CONV:
        needs:
          a result that its windows just fill: |
            shape(result)[1:3] == [size * s + (max(k - s, 0) if padding == 'VALID' else 0)
                                   for size, s, k in zip(shape(x)[1:3], stride, shape(filter)[1:3])]
      BATCH_MATMUL, MEAN, SLICE, SPLIT: {max_rank: 4}  # Vela crashes on more
      MAX_POOL_2D, AVERAGE_POOL_2D:
        needs:
          a window of at most 256 rows and 65536 values: window[0] <= 256 and prod(window) <= ETHOS_LONGEST_AXIS
      AVERAGE_POOL_2D:
        needs: {a window of at most 8 by 8 if it pads: "max(window) <= 8 or not _ethos_pads(x, result, window, stride)"}
      SUM, MEAN, REDUCE_MAX, REDUCE_MIN:
        needs: {constant axes: fixed(axes)}
      MEAN:
        needs:
          a batch of 1: rank(x) < 4 or shape(x)[-4] == 1
          axes of at most 4096: max(pick(shape(x), flat(axes))) <= ETHOS_LONGEST_SUM
          an axis of size 1 if it averages channels: |
            rank(x) < 3 or 1 in shape(x)[-3:] or rank(x) - 1 not in [axis % rank(x) for axis in flat(axes)]
          at most 65536 values in 16 bits: dtype(x) != 'i16' or count(x) <= ETHOS_LONGEST_AXIS * count(result)
      SOFTMAX:
        needs: {at most 65536 rows: "prod(shape(x)[-3:-1]) <= ETHOS_LONGEST_AXIS"}
      ARG_MAX: {types: [i8, u8, i32, i64]}
      TRANSPOSE, SLICE, STRIDED_SLICE, PAD, PADV2, MIRROR_PAD, TILE:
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
    quantization:
      BATCH_MATMUL: {types: [i8]}
      SUB: {wide_when: _ethos_is_row_maximum(y)}  # these three are steps of `ethos-short-softmax`
      EXP: {wide_when: "_ethos_is_row_power(x) or (rank(x) > 0 and shape(x)[-1] >= 2048)"}
      RSQRT: {wide_when: "made_by(x, 'FULLY_CONNECTED') and made_by(operand(x, 'x'), 'EXP')"}
    accepts:
      CONV_2D:
        needs:
          a stride of at most 3 if it pads or dilates: |
            ethos_short_steps(result, stride)
            or (max(dilation) == 1 and not _ethos_pads(x, result, shape(filter)[1:3], stride))
      DEPTHWISE_CONV_2D:
        needs: {a stride of at most 3: max(stride) <= ETHOS_LONGEST_STRIDE}
      MAX_POOL_2D, AVERAGE_POOL_2D:
        needs:
          a stride of at most 3 if it pads: |
            ethos_short_steps(result, stride) or not _ethos_pads(x, result, window, stride)
      TRANSPOSE_CONV:
        needs:
          a stride of 1 or 2 along both axes: |
            stride in [[1, 1], [2, 2]] or (stride == [1, 2] and shape(x)[1] == shape(filter)[1] == 1)
            or (stride == [2, 1] and shape(x)[2] == shape(filter)[2] == 1)
      BATCH_MATMUL:
        types: [i8]
        needs:
          at most 65536 terms and columns: max(shape(x)[-2 if adj_x else -1], shape(result)[-1]) <= ETHOS_LONGEST_AXIS
      TRANSPOSE:
        needs:
          axes of at most 65536, also as it merges them: ethos_transposes(shape(x), flat(perm))
          two of the last three axes to swap in 32 bits: dtype(x) != 'i32' or _ethos_swaps(shape(x), flat(perm))
      ARG_MAX:
        needs:
          the last axis: fixed(axis) and scalar(axis) % rank(x) == rank(x) - 1
          a batch of 1: prod(shape(x)[:-3]) == 1
          at most 127 values to choose from: shape(x)[-1] <= ETHOS_MOST_CHOICES
      RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR:
        needs:
          a batch of 1: shape(x)[0] == 1
          one factor of 2, 4 or 8: |
            shape(x)[1:3] == [1, 1] or _ethos_factors(x, result, align_corners) in [[2], [4], [8]]
      RESIZE_BILINEAR:
        needs:
          a factor of 2 with half-pixel centres: |
            not half_pixel_centers or shape(x)[1:3] == [1, 1] or _ethos_factors(x, result, False) == [2]
    edges:
      Vela aborts on a bool input or output; make it int32, or cut the model with --inputs or --outputs:
        when: ["dtype(x) == 'bool'", "producer.op == 'input' or consumer.op == 'output'"]
        on_cpu: true
      a copy is half as fast as a maximum:  # Vela copies what cannot be written straight into its place
        when:
          - consumer.op == 'CONCATENATION' and scales(x) and count(x) >= 1024 and shape(x)[-1] >= 8
          - len(consumers) > 1 or producer.op in ['SPLIT', 'SLICE']
        insert: MAXIMUM(x, x)
        shared: false

  ethos-u65:
    about: Arm's Ethos-U65, through Vela. It takes the ops of the U55.
    extends: ethos-u55
    vela: --accelerator-config ethos-u65-256

  ethos-u85:
    about: Arm's Ethos-U85, through Vela.
    extends: ethos
    vela: --accelerator-config ethos-u85-256
    types: [i8, u8, i16, i32, i64, bool]
    accepts:
      ADD, SUB, MUL, NEG, SUM, RESHAPE, SQUEEZE, EXPAND_DIMS, TRANSPOSE, MIRROR_PAD:
        types: [i8, u8, i16, i32, i64, bool]
      SQUARE, MEAN: {types: [i8, u8, i16]}
      REVERSE_V2, CAST, SELECT_V2, LOGICAL_AND, LOGICAL_OR, LOGICAL_NOT, REDUCE_ANY, REDUCE_ALL: {}
      EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL: {}
      CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED:
        needs_quantized:
          codes that sum to at most 8323072 in each filter: _ethos_sums_fit(op, filter, 24 if dtype(x) == 'i16' else 16)
      RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR:
        needs:
          factors of at most 1024: |
            max([0, *_ethos_factors(x, result, align_corners)]) < (2049 if align_corners else 1025)
      RESIZE_BILINEAR:
        needs:
          factors that are powers of two: |
            shape(x)[1:3] == [1, 1]
            or all([factor in [2 ** i for i in range(12)] for factor in _ethos_factors(x, result, align_corners)])
      GATHER:
        needs: {its first axis: axis == batch_dims}
      SCATTER_ND:
        needs:
          constant and distinct rows: |
            fixed(indices) and shape(indices)[-1] == 1 and count(UNIQUE(RESHAPE(indices, [-1]))[0]) == count(indices)
    edges:
      Vela aborts on 64-bit arithmetic for the U85; compute in int32, or use ethos-u65, which leaves it to the CPU:
        when:
          - dtype(x) == 'i64' and consumer.op != 'output'
          - consumer.op == 'SELECT_V2' or not (fixed(x) or made_by(consumer.result, 'moves_data'))

macros:
  _ethos_is_plain_narrow(x): not fixed(x) and dtype(x) in ['i8', 'u8', 'i16'] and not scales(x)
  # The distinct factors of a resize, without that of an axis which has and keeps size 1.
  _ethos_factors(x, y, corners):
    let:
      each: |
        [(b - int(corners)) / max(a - int(corners), 1) for a, b in zip(shape(x)[1:3], shape(y)[1:3]) if a * b > 1]
    emit: each[:1] if each[:1] == each[1:] else each
  # SAME padding may come to nothing.
  ethos_overhang(x, y, window, stride):
    about: How far the windows reach beyond each axis of an image.
    emit: image_overhang(x, y, window, stride)
  _ethos_pads(x, y, window, stride): max(ethos_overhang(x, y, window, stride)) > 0
  ethos_short_steps(y, stride):
    about: Whether no stride is above 3, on the axes where the result has more than one element.
    emit: all([step <= ETHOS_LONGEST_STRIDE or size == 1 for step, size in zip(stride, shape(y)[1:3])])
  # Whether each filter's codes sum to no more than 2 ** power of the largest do.
  _ethos_sums_fit(op, filter, power):
    let:
      rows: RESHAPE(channels_first(filter) if op == 'DEPTHWISE_CONV_2D' else filter, [units, -1])
      units: shape(filter)[-1 if op == 'DEPTHWISE_CONV_2D' else 0]
    emit: count(filter) <= units * 2 ** power or bounds(SUM(ABS(CAST(rows, to='i64')), [1]))[1] <= 127 * 2 ** power
  ethos_transposes(sizes, order):
    about: Whether the Ethos-U takes this transpose.
    cases:
      - when: prod(sizes[:-3]) == 1 and order[:-3] == range(len(order) - 3)
        emit: max(sizes) <= ETHOS_LONGEST_AXIS
      - emit: prod(sorted(sizes)[2:]) <= ETHOS_LONGEST_AXIS
  _ethos_swaps(sizes, order):
    let:
      batch, height, width, depth: "[1, 1, 1, *sizes][-4:]"
      whole: "[*range(4 - len(order)), *[axis + 4 - len(order) for axis in order]]"
    cases:
      - {when: "whole == [0, 2, 1, 3]", emit: batch == 1 and depth <= 16384}
      - {when: "whole == [0, 1, 3, 2]", emit: batch * height <= ETHOS_LONGEST_AXIS}
      - emit: false
  _ethos_is_row_maximum(y):
    cases:
      - match: {y: "RESHAPE(MAX_POOL_2D(x, **options), _)"}
        emit: shape(y)[-1:] == [1]
      - emit: false
  _ethos_is_row_power(x):
    cases:
      - match: {x: "MAXIMUM(SUB(scores, largest, **options), floor)"}
        emit: _ethos_is_row_maximum(largest)
      - emit: false
