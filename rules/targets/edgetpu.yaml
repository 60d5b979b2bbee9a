# Google's Edge TPU, by the limits that Coral documents for its compiler.
targets:
  edgetpu:
    about: The Coral Edge TPU, through a .tflite for edgetpu_compiler.
    extends: portable
    device_name: Edge TPU
    rewrites_of: [any-device]
    max_partitions: 1
    oldest_runtime: "2.14"  # what follows the partition runs in the stock runtime
    skips: [integer-deviation, fused-activation]  # it has no SQRT, and its pools take no activation
    quantize:
      implied: int8
      io_type: int8
      per_channel: [CONV_2D, DEPTHWISE_CONV_2D]
      widens_to: f32
      rebuilds: [HARD_SWISH]
    types: [i8, u8]
    needs:
      at most its 3 innermost axes to be longer than 1: |
        all([prod(shape(x)[:-3]) == 1 for x in operands + outputs if not fixed(x)])
      8-bit tensors to be quantized: all([scales(x) for x in outputs if dtype(x) in ['i8', 'u8']])
    accepts:
      ADD, SUB, MUL, MAXIMUM, MINIMUM, SQUARED_DIFFERENCE, QUANTIZE, RSQRT, L2_NORMALIZATION: {}
      LOGISTIC, TANH, RELU, RELU6, RELU_N1_TO_1: {}
      RESHAPE, EXPAND_DIMS, SQUEEZE, TRANSPOSE, SLICE, SPACE_TO_DEPTH, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR: {}
      CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED:
        needs: {constant weights: fixed(filter) and (bias is None or fixed(bias))}
      CONV_2D, DEPTHWISE_CONV_2D:
        needs: {one dilation for both axes: "dilation[0] == dilation[1]"}
      CONV_2D:
        needs: {no groups: "shape(x)[3] == shape(filter)[3]"}
      FULLY_CONNECTED:
        needs: {one row: "count(result) == shape(result)[-1]"}
      AVERAGE_POOL_2D, MAX_POOL_2D:
        needs: {no fused activation: activation == 'NONE'}
      CONCATENATION:
        needs:
          non-constant inputs, or one such input and zeros: |
            not any([fixed(x) for x in parts]) or (len(parts) == 2 and any([all_equal(x, 0) for x in parts]))
      MEAN, SUM, REDUCE_MAX, REDUCE_MIN:
        needs: {constant axes other than the batch: "fixed(axes) and 0 not in [axis % rank(x) for axis in flat(axes)]"}
      MEAN:
        needs:
          a multiple of 4 channels if it reduces them: |
            shape(x)[-1] % 4 == 0 or all([axis % rank(x) != rank(x) - 1 for axis in flat(axes)])
      PAD:
        needs: {constant amounts that leave the batch alone: "fixed(pads) and values(pads)[0] == [0, 0]"}
      PRELU:
        needs: {a constant slope for each channel: "fixed(y) and count(y) == shape(x)[-1] and shape(y)[-1:] == shape(x)[-1:]"}
      SOFTMAX:
        needs: {one row of at most 16000: "count(x) == shape(x)[-1] and count(x) <= 16000"}
      SPLIT:
        needs: {an axis other than the batch: scalar(axis) % rank(x) != 0}
      STRIDED_SLICE:
        needs: {steps of 1: "all_equal(strides, 1)"}

rewrites:
  - name: edgetpu-leaky-relu
    targets: [edgetpu]
    stage: refused
    match: LEAKY_RELU(x, alpha=slope)
    when: rank(x) > 0
    emit: PRELU(x, FILL(shape(x)[-1:], slope * 1.0))
    examples: [{x: "f32[2, 7]", slope: 0.1}]
  - name: edgetpu-rows  # a convolution has no limit of one row
    targets: [edgetpu]
    stage: refused
    match: FULLY_CONNECTED(x, w, b, keep_num_dims=_, activation=activation)
    when: [is_float(x), fixed(w), b is None or fixed(b), "count(result) > shape(result)[-1]"]
    let:
      filter: RESHAPE(w, [shape(w)[0], 1, 1, -1])
    emit: RESHAPE(CONV_2D(RESHAPE(x, [1, 1, -1, shape(w)[1]]), filter, b, activation=activation), shape(result))
    examples: [{x: "f32[2, 3, 4]", w: "const f32[5, 4]", graph: "FULLY_CONNECTED(x, w)"}]
  - name: edgetpu-fused-activation
    targets: [edgetpu]
    stage: finish
    match: unary(fuses_activation(*operands, activation='NONE', **options))
    let:
      kind: "[name for name in ['RELU', 'RELU6', 'RELU_N1_TO_1'] if made_by(result, name)]"
    when: [kind, "not made_by(operand(result, 'x'), 'pools')"]
    emit: fuses_activation(*operands, activation=kind[0], **options)
    examples: [{x: "f32[2, 3]", y: "f32[3]", graph: RELU(x + y)}]
