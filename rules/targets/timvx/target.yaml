# VeriSilicon's NPUs. An op is accepted only if both the TIM-VX API and the VX delegate for TFLite take it.
# `attributes` are the arguments of the op's C++ constructor, in order. TIM-VX counts axes from the fastest.
targets:
  timvx:
    about: VeriSilicon NPUs, as in the i.MX 8M Plus and the A311D, through TIM-VX.
    extends: accelerator
    writes: [tflite, commands, timvx-source]
    axis_order: WHCN
    alignment: 64
    skips: [fused-activation, true-infinities]  # TIM-VX fuses activations by itself
    quantize: {widens_to: f32}  # the delegate takes no 16-bit results
    quantization: {SELECT_V2: {types: []}}  # the delegate selects only among floats
    types: [f32, i8, u8]
    max_rank: 6
    needs:
      tensors that are neither scalars nor empty: |
        all([count(x) > 0 for x in operands + outputs]) and
        all([rank(x) > 0 for x in operands + outputs if not fixed(x)])
      axes of at most 65535 after the first: all([size <= 65535 for x in operands for size in shape(x)[1:]])
      8-bit tensors to be quantized: all([scales(x) for x in operands + outputs if dtype(x) in ['i8', 'u8']])
    accepts:
      ADD, SUB, MUL, DIV, CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED, MAX_POOL_2D, AVERAGE_POOL_2D:
        needs: {no fused activation: activation == 'NONE'}
      CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED:
        operands: [x, filter, bias]
        needs:
          constant weights: fixed(filter) and (bias is None or fixed(bias))
          weights of the type of its input: dtype(filter) == dtype(x) and code_bits(filter) != 4
      CONV_2D:
        as: {GroupedConv2d: "_vx_groups(x, filter) > 1", Conv2d: true}
        needs: {a batch of 1 if it has groups: "_vx_groups(x, filter) == 1 or shape(x)[0] == 1"}
        attributes:
          padding: padding
          stride: reversed(stride)
          dilation: reversed(dilation)
          groups: _vx_groups(x, filter) if _vx_groups(x, filter) > 1 else None
      DEPTHWISE_CONV_2D:
        as: Conv2d
        attributes:
          {padding: padding, stride: reversed(stride), dilation: reversed(dilation), multiplier: depth_multiplier}
      TRANSPOSE_CONV:
        as: DeConv2d
        needs: {a result no larger than its windows reach: "min(_vx_cropped(x, filter, stride, result)) >= 0"}
        attributes:
          channels: shape(filter)[0]
          padding: "'NONE'"
          ksize: reversed(shape(filter)[1:3])
          stride: reversed(stride)
          output_padding: [0, 0]
          pad: "[n for crop in reversed(_vx_cropped(x, filter, stride, result)) for n in [crop // 2, crop - crop // 2]]"
      FULLY_CONNECTED:
        as: FullyConnected
        needs: {rows as its input: "rank(x) == 2 and shape(x)[1] == shape(filter)[1]"}
        attributes: {axis: 0, weights: "shape(filter)[0]"}
      BATCH_MATMUL:
        as: Matmul
        needs:
          at most one transposed operand: not (adj_x and adj_y)
          operands of one type: dtype(x) == dtype(y)
          operands with the same leading axes: shape(x)[:-2] == shape(y)[:-2]
        attributes: {transpose_a: adj_x, transpose_b: adj_y}
      MAX_POOL_2D, AVERAGE_POOL_2D:
        as: Pool2d
        attributes:
          pool: "'MAX' if op == 'MAX_POOL_2D' else 'AVG_ANDROID'"
          padding: padding
          ksize: reversed(window)
          stride: reversed(stride)
      RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR:
        as: Resize
        operands: [x]
        attributes:
          resize: "'BILINEAR' if op == 'RESIZE_BILINEAR' else 'NEAREST_NEIGHBOR'"
          factor: 0.0
          align_corners: align_corners
          half_pixel_centers: half_pixel_centers
          height: shape(result)[1]
          width: shape(result)[2]

      ADD: {as: Add, attributes: {}}
      SUB: {as: Sub, attributes: {}}
      MUL: {as: Multiply, attributes: {}}
      DIV: {as: Div, attributes: {}}
      POW: {as: Pow}
      MINIMUM: {as: Minimum}
      MAXIMUM: {as: Maximum}
      ABS: {as: Abs}
      NEG: {as: Neg}
      SIN: {as: Sin}
      EXP: {as: Exp}
      LOG: {as: Log}
      SQRT: {as: Sqrt}
      RSQRT: {as: Rsqrt}
      SQUARE: {as: Square}
      FLOOR: {as: Floor}
      RELU: {as: Relu}
      RELU6: {as: Relu6}
      RELU_N1_TO_1: {as: Relu1}
      LEAKY_RELU: {as: LeakyRelu}
      ELU: {as: Elu}
      GELU:
        as: Gelu
        needs: {"the tanh form, which the delegate computes whatever the file says": approximate}
      TANH: {as: Tanh}
      LOGISTIC: {as: Sigmoid}
      HARD_SWISH: {as: HardSwish}
      SWISH: {as: Swish}
      MISH: {as: Mish}
      QUANTIZE, DEQUANTIZE:
        as: DataConvert
        needs: {an activation as its input: not fixed(x)}
        attributes: {}

      EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, SELECT_V2:
        types: [f32, bool]
        needs: {float values: T == 'f32'}
      EQUAL: {as: Equal}
      NOT_EQUAL: {as: NotEqual}
      LESS: {as: Less}
      LESS_EQUAL: {as: LessOrEqual}
      GREATER: {as: Greater}
      GREATER_EQUAL: {as: GreaterOrEqual}
      SELECT_V2: {as: Select, needs: {a condition with the rank of its values: rank(condition) == rank(x)}}
      LOGICAL_AND: {as: LogicalAnd, types: [bool]}
      LOGICAL_OR: {as: LogicalOr, types: [bool]}
      LOGICAL_NOT: {as: LogicalNot, types: [bool]}

      SOFTMAX: {as: Softmax, attributes: {beta: beta, axis: 0}}
      L2_NORMALIZATION: {as: L2Normalization, attributes: {axis: 0}}
      MEAN, SUM, REDUCE_MIN, REDUCE_MAX:
        operands: [x]
        max_rank: 4
        needs: {constant axes: fixed(axes)}
        attributes: {axes: "sorted([_vx_axis(x, axis) for axis in flat(axes)])", keep_dims: keep_dims}
      MEAN: {as: ReduceMean}
      SUM: {as: ReduceSum}
      REDUCE_MIN: {as: ReduceMin}
      REDUCE_MAX: {as: ReduceMax}

      RESHAPE, SQUEEZE, EXPAND_DIMS: {as: Reshape, operands: [x], attributes: {shape: reversed(shape(result))}}
      TRANSPOSE:
        as: Transpose
        operands: [x]
        attributes: {perm: "[_vx_axis(x, axis) for axis in reversed(flat(perm))]"}
      CONCATENATION: {as: Concat, attributes: {axis: "_vx_axis(result, axis)", count: len(parts)}}
      SPLIT:
        as: Split
        operands: [x]
        attributes: {axis: "_vx_axis(x, values(axis))", slices: "[shape(part)[values(axis)] for part in outputs]"}
      SLICE:
        as: Slice
        operands: [x]
        needs:
          a constant start: fixed(begin)
          the whole batch at 4 axes or more: rank(x) < 4 or shape(x)[0] == shape(result)[0]
        attributes: {dims: rank(x), start: reversed(flat(begin)), length: reversed(shape(result))}
      STRIDED_SLICE:
        as: StridedSlice
        operands: [x]
        needs:
          constant and positive steps: fixed([begin, end, strides]) and min(flat(strides)) > 0
        attributes:
          begin: reversed(strided_starts(x, begin, begin_mask))
          end: |
            reversed([first + (size - 1) * step + 1
                      for first, size, step in zip(strided_starts(x, begin, begin_mask), shape(result), flat(strides))])
          steps: reversed(flat(strides))
          begin_mask: 0
          end_mask: 0
          shrink_mask: 0
      PAD, MIRROR_PAD:
        as: Pad
        operands: [x]
        max_rank: 4
        needs: {constant amounts: fixed(pads)}
        attributes:
          front: reversed([before for before, _ in values(pads)])
          back: reversed([after for _, after in values(pads)])
          value: 0
      MIRROR_PAD: {attributes: {pad_mode: mode}}
      DEPTH_TO_SPACE: {as: DepthToSpace}
      SPACE_TO_DEPTH: {as: SpaceToDepth, attributes: {block: "[block_size, block_size]"}}
      REVERSE_V2:
        as: Reverse
        operands: [x]
        needs: {a constant axis: fixed(axes)}
        attributes: {axes: "[_vx_axis(x, axis) for axis in flat(axes)]"}
      GATHER:
        as: Gather
        types: [f32, i8, u8, i32]
        needs:
          a table of real numbers: T != 'i32'
          a list or table of 32-bit indices: dtype(indices) == 'i32' and rank(indices) > 0 and batch_dims == 0
        attributes: {axis: "_vx_axis(x, axis)"}

  timvx-per-tensor:
    about: The same with one scale for each filter, which older chips and drivers run faster.
    extends: timvx
    quantize: {per_channel: false}

macros:
  _vx_axis(x, axis): rank(x) - 1 - axis % rank(x)
  _vx_groups(x, filter): shape(x)[3] // shape(filter)[3]
  _vx_cropped(x, filter, stride, result): |
    [(size - 1) * step + k - kept
     for size, step, k, kept in zip(shape(x)[1:3], stride, shape(filter)[1:3], shape(result)[1:3])]
