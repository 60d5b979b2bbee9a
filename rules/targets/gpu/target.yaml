# LiteRT's GPU accelerator, and the classic delegate before it. Both read 1 to 4 axes as B, BC, BWC and BHWC. With
# fewer than four, the accelerator takes some ops and then computes them wrongly, so those are asked for four here.
constants:
  LARGEST_HALF: 65504  # the largest finite float16
  _LAYERS: "['CONV_2D', 'DEPTHWISE_CONV_2D', 'TRANSPOSE_CONV', 'FULLY_CONNECTED']"
  # The delegate makes one kernel of an op of the first list and a following one of the second.
  _MERGED_OPS:
    - "[_LAYERS, ['ADD', 'MUL']]"
    - "[['ADD', 'MUL', 'PAD'], _LAYERS]"
    - "[['PAD'], ['ADD']]"
    - "[['ADD'], ['SUM', 'MEAN', 'REDUCE_MAX', 'REDUCE_MIN', 'REDUCE_PROD']]"

targets:
  gpu:
    about: LiteRT's GPU accelerator.
    extends: portable
    device_name: GPU
    oldest_runtime: "2.14"
    quantize: {widens_to: f32}
    types: [f32, i8, u8]
    narrow: {i64: i32, bool: f32}
    max_rank: 4
    batch_first: true
    enters_subgraphs: true
    largest_constant: 16777216  # no op of the delegate reads constants alone
    skips: [integer-deviation, product-of-transposed, true-infinities]
    computes_in: f16
    finite_math: true
    needs:
      something to compute on: not all([fixed(x) for x in operands]) or op == 'DEQUANTIZE'
      the batch on the first axis of every tensor: |
        batch is None or all([shape(x)[:1] == [batch] for x in operands + outputs if not gpu_stored(x)])
      tensors that are not scalars: all([rank(x) > 0 for x in operands + outputs if not fixed(x)])
      8-bit tensors to be quantized: |
        all([scales(x) for x in operands + outputs if dtype(x) in ['i8', 'u8'] and not fixed(x)])
      constants that float16 can hold: not any([overflows_half(x) for x in operands])
    edges:
      a pad must not be merged into an op that pads otherwise:  # the accelerator ignores the value, and a pool's rules
        when: |
          producer.op in ['PAD', 'PADV2'] and consumer.op in ['MAX_POOL_2D', 'AVERAGE_POOL_2D'] or
          producer.op == 'PADV2' and consumer.op in ['CONV_2D', 'DEPTHWISE_CONV_2D', 'ADD']
        insert: MAXIMUM(x, -LARGEST_HALF if is_float(x) else x)
      a grouped 1 by 1 convolution needs float weights, or `--quantize int8`:  # or the accelerator gets it wrong
        when:
          - consumer.op == 'CONV_2D' and position == 1 and scales(x)
          - shape(x)[1:3] == [1, 1] and shape(x)[3] != shape(consumer.operands[0])[3]
      an input reaches an output only through an op:
        when: [producer.op == 'input', consumer.op == 'output', is_float(x), 0 < rank(x) <= 4, count(x) > 0]
        insert: MUL(x, 1)
      a sum must not be merged into a search for an extreme:  # which would then start from zero
        when:
          - consumer.op in ['REDUCE_MAX', 'REDUCE_MIN'] and not scales(x)
          - made_by(operand(x, 'x') if made_by(x, 'RESHAPE') else x, 'ADD')
        insert: MUL(x, 1)
      an output must not be merged away:  # as it is if its one reader is merged into the op that gives it
        when:
          - consumer.op == 'output' and len(consumers) == 2 and is_float(x)
          - any([_gpu_merges(producer.op, reader['op']) for reader in consumers])
        insert: MUL(x, 1)
      no tensor is two outputs:  # only one of them would be written
        when:
          - consumer.op == 'output' and dtype(x) in ['f32', 'i32', 'i64', 'bool']
          - len([reader for reader in consumers if reader['op'] == 'output']) > 1
        all_outputs: true
        insert: ~~x if dtype(x) == 'bool' else MUL(x, 1)
        shared: false
    accepts:
      ABS, NEG, SIGN, SQUARE, SQRT, RSQRT, EXP, LOG, SIN, COS, FLOOR, CEIL, ROUND: {}
      RELU, RELU6, RELU_N1_TO_1, LEAKY_RELU, ELU, HARD_SWISH, GELU, LOGISTIC, TANH: {}
      LEAKY_RELU:
        needs: {a slope between 0 and 1: 0 <= alpha <= 1}
      QUANTIZE, DEQUANTIZE, MAX_POOL_2D, AVERAGE_POOL_2D, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR: {}
      DEPTH_TO_SPACE, SPACE_TO_DEPTH, TILE, SPLIT: {}
      RESHAPE, TRANSPOSE, SLICE, CONCATENATION: {types: [f32, i8, u8, i32, bool]}
      ADD, SUB, MUL, DIV, POW, MAXIMUM, MINIMUM, SQUARED_DIFFERENCE, FLOOR_DIV, FLOOR_MOD:
        needs: &broadcast
          operands whose axes line up: gpu_lines_up(x, y)
          constants that all samples share: batch is None or not (gpu_per_sample(x) or gpu_per_sample(y))
          two different operands: x is not y or op in ['ADD', 'MUL']
          numbers as operands: dtype(x) != 'bool'
      EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL: {types: [f32, i32, bool], needs: *broadcast}
      ADD, SUB, MUL, DIV, MAXIMUM, MINIMUM, FLOOR_DIV, FLOOR_MOD, ABS, NEG, SUM, REDUCE_MAX, REDUCE_MIN, TILE:
        types: [f32, i8, u8, i32]
      LOGICAL_AND, LOGICAL_OR, LOGICAL_NOT:
        types: [bool]
        needs: {computed operands of one shape: "all([not fixed(x) and shape(x) == shape(result) for x in operands])"}
      SELECT_V2:
        types: [f32, i32, bool]
        needs:
          numbers to choose from: dtype(x) != 'bool'
          a computed condition: not fixed(condition)
          four axes: rank(condition) == 4
          choices of the result's shape, or numbers for one sample: |
            all([shape(z) == shape(result) or (fixed(z) and rank(z) == 0 and shape(result)[0] == 1) for z in [x, y]])
      CAST:
        types: [f32, i32, bool]
        needs: {a change of type: T != to}
      PRELU:
        needs: {a constant slope for each channel: "fixed(y) and rank(x) == 4 and shape(y) == shape(x)[3:]"}

      CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED:
        needs: {constant weights: gpu_stored(filter) and (bias is None or gpu_stored(bias))}
      CONV_2D, DEPTHWISE_CONV_2D, MAX_POOL_2D, AVERAGE_POOL_2D:  # a few images that one sample stacks go one by one
        traits: {max_batch: "1 if batch == 1 and shape(result)[0] <= 8 else None"}
      DEPTHWISE_CONV_2D:
        needs: {a window to multiply channels: "depth_multiplier == 1 or shape(filter)[1:3] != [1, 1]"}
      TRANSPOSE_CONV:
        needs:
          no fused activation: activation == 'NONE'
          nothing to crop: padding == 'VALID' or shape(filter)[1:3] == stride
      FULLY_CONNECTED:
        needs: {rows as its input: "rank(x) > 1 and shape(x)[-1] == shape(filter)[1]"}
      BATCH_MATMUL:
        needs:
          operands with the same leading axes: shape(x)[:-2] == shape(y)[:-2]
          computed operands: not gpu_stored(x) and not gpu_stored(y)
          operands that are not transposed: not adj_x and not adj_y  # the classic delegate ignores both options
          three axes or four: rank(x) > 2
      SOFTMAX:
        needs: {a beta of 1: beta == 1, more than one axis: rank(x) > 1}
      SUM, MEAN, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD:
        needs: {constant axes: fixed(axes)}
      ARG_MAX:
        types: [f32, i32]
        needs:
          floats: is_float(x)
          another axis than the channels: fixed(axis) and scalar(axis) % rank(x) < rank(x) - 1
      CUMSUM:
        needs:
          a plain sum: not exclusive and not reverse
          one of the last two of four axes: rank(x) == 4 and fixed(axis) and scalar(axis) in [2, 3]

      CONCATENATION:
        needs: {four axes to join a constant: "rank(result) == 4 or not any([fixed(x) for x in parts])"}
      SLICE:
        needs: {three axes or four: rank(x) > 2, constant bounds: "fixed([begin, size])"}
      STRIDED_SLICE:
        needs:
          four axes: rank(x) == 4
          positive steps between constant bounds within its input: |
            begin_mask == end_mask == 0 and fixed([begin, end, strides]) and _gpu_steps_within(x, begin, end, strides)
      PAD, PADV2, MIRROR_PAD:
        needs:
          constant amounts: fixed(operands[1:])
          four axes, of which the first is not padded: rank(x) == 4 and shape(result)[0] == shape(x)[0]
      MIRROR_PAD:
        needs: {reflection: mode == 'REFLECT'}
      TOPK_V2:
        types: [f32, i32]
        needs: {floats in multiples of four: "is_float(x) and shape(x)[-1] % 4 == 0", a constant count: fixed(k)}
      GATHER:
        types: [f32, i8, u8, i32]
        needs:
          a list of 32-bit indices: dtype(indices) == 'i32' and rank(indices) == 1 and batch_dims == 0

macros:
  overflows_half(x):
    about: Whether a float constant holds a value beyond the range of float16.
    emit: fixed(x) and is_float(x) and count(x) > 0 and max(-bounds(x)[0], bounds(x)[1]) > LARGEST_HALF
  gpu_stored(w):
    about: Whether a tensor is a constant, or a dequantized one.
    emit: fixed(w) or (made_by(w, 'DEQUANTIZE') and fixed(operand(w, 'x')))
  _gpu_merges(first, second): any([first in firsts and second in seconds for firsts, seconds in _MERGED_OPS])
  _gpu_steps_within(x, begin, end, strides):
    let:
      is_within: all([0 <= first <= stop <= size for first, stop, size in zip(flat(begin), flat(end), shape(x))])
    emit: min(flat(strides)) > 0 and is_within
  gpu_per_sample(w):
    about: Whether a stored tensor has four axes and differs along the batch.
    emit: gpu_stored(w) and rank(w) == 4 and shape(w)[0] > 1
  gpu_lines_up(x, y):
    about: Whether the GPU delegate broadcasts these two operands as TFLite does.
    let:
      constant, other: "[x, y] if gpu_stored(x) else [y, x]"
    cases:
      - {when: not gpu_stored(constant), emit: rank(x) == rank(y)}
      - {when: "shape(other) != broadcast(shape(x), shape(y))", emit: false}
      - emit: rank(constant) == 0 or (rank(constant) == 1 and rank(other) > 1) or rank(x) == rank(y) == 4
