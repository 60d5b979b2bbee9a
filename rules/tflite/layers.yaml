# Builtins with weights or windows. Activations are channels-last.
ops:
  CONV_2D:  # filter is [out, height, width, in / groups]; the shapes imply the groups
    traits: [windowed, weighted, fuses_activation]
    operands: {x: T, filter: T, bias: T}
    defaults: {bias: "FILL(shape(filter)[:1], 0.0)"}
    options: {dilation: [1, 1]}
    table: Conv2DOptions
    fields: {dilation: [dilation_h_factor, dilation_w_factor]}
    requires: [rank(x) == 4, rank(filter) == 4, "shape(x)[3] % shape(filter)[3] == 0"]
    shape: "[shape(x)[0], *windows(x, shape(filter)[1:3], stride, dilation, padding), shape(filter)[0]]"
    tiling:
      halo:
        x: |
          [*window_halo(x, shape(filter)[1:3], stride, dilation, padding),
           halo(None) if shape(x)[3] == shape(filter)[3] else None]
        filter: channel_halo(result, 0)
        bias: channel_halo(result, 0)
      unpadded: {padding: VALID}
    version: 6 if surely(shape(x)[3] != shape(filter)[3]) else 1
  DEPTHWISE_CONV_2D:  # filter is [1, height, width, in * depth_multiplier]
    traits: [windowed, weighted, fuses_activation]
    operands: {x: T, filter: T, bias: T}
    defaults: {bias: "FILL(shape(filter)[3:], 0.0)"}
    options: {dilation: [1, 1], depth_multiplier: 1}
    facts: {out_axis: -1}
    table: DepthwiseConv2DOptions
    fields: {dilation: [dilation_h_factor, dilation_w_factor]}
    requires: [rank(x) == 4, "shape(x)[3] * depth_multiplier == shape(filter)[3]"]
    shape: "[shape(x)[0], *windows(x, shape(filter)[1:3], stride, dilation, padding), shape(filter)[3]]"
    tiling:
      halo:
        x: |
          [*window_halo(x, shape(filter)[1:3], stride, dilation, padding), halo(3) if depth_multiplier == 1 else None]
        filter: channel_halo(result, 3)
        bias: channel_halo(result, 0)
      unpadded: {padding: VALID}
    version: 1 if dilation == [1, 1] else 2
  TRANSPOSE_CONV:  # filter is [out, height, width, in]; no groups and no dilation
    traits: [windowed, weighted, fuses_activation]
    operands: {target: i32, filter: T, x: T, bias: T}
    defaults: {bias: None}
    table: TransposeConvOptions
    requires: [rank(x) == 4, "shape(x)[3] == shape(filter)[3]"]
    shape: values(target)
    multiplications: count(x) * prod(shape(filter)[:-1])
    version: 4 if activation != 'NONE' else 1 if bias is None else 3
  CONV_3D:  # filter is [depth, height, width, in, out]; no groups
    traits: [weighted, fuses_activation]
    operands: {x: T, filter: T, bias: T}
    defaults: {bias: None}
    options: {padding: VALID, stride: [1, 1, 1], dilation: [1, 1, 1]}
    types: [f32]
    facts: {out_axis: -1, in_axis: -2}
    table: Conv3DOptions
    fields:
      stride: [stride_d, stride_h, stride_w]
      dilation: [dilation_d_factor, dilation_h_factor, dilation_w_factor]
    requires: [rank(x) == 5, "shape(x)[4] == shape(filter)[3]"]
    shape: "[shape(x)[0], *windows(x, shape(filter)[:3], stride, dilation, padding), shape(filter)[4]]"
    layout: fixed
    tiling:
      halo: {x: "[*window_halo(x, shape(filter)[:3], stride, dilation, padding), None]"}
      unpadded: {padding: VALID}
  CONV_3D_TRANSPOSE:  # filter is [depth, height, width, out, in]; no groups
    traits: [weighted, fuses_activation]
    operands: {target: i32, filter: T, x: T, bias: T}
    defaults: {bias: None}
    options: {padding: VALID, stride: [1, 1, 1]}
    types: [f32]
    facts: {out_axis: -2}
    table: Conv3DOptions
    fields: {stride: [stride_d, stride_h, stride_w]}
    requires: [rank(x) == 5, "shape(x)[4] == shape(filter)[4]"]
    shape: values(target)
    multiplications: count(x) * prod(shape(filter)[:-1])
    layout: fixed
  FULLY_CONNECTED:  # filter is [out, in]
    traits: [weighted, fuses_activation]
    operands: {x: T, filter: T, bias: T}
    defaults: {bias: None}
    options: {keep_num_dims: true}
    types: [f32]
    table: FullyConnectedOptions
    requires: [rank(filter) == 2, "not keep_num_dims or shape(x)[-1] == shape(filter)[1]"]
    shape: "[*(shape(x)[:-1] if keep_num_dims else [count(x) // shape(filter)[1]]), shape(filter)[0]]"
    layout: {follows: [x], keeps_last: 1, when: keep_num_dims}
    tiling: {halo: {x: "halo_except(x, [-1]) if shape(x)[:-1] == shape(result)[:-1] else None"}}
    max_rank: 6
    version: 6 if bias is None else 5 if keep_num_dims else 1
  BATCH_MATMUL:
    traits: [multiplies_matrices]
    operands: {x: T, y: T}
    options: {adj_x: false, adj_y: false}
    types: [f32]
    table: BatchMatMulOptions
    requires: [rank(x) >= 2, rank(y) >= 2, "shape(x)[-2 if adj_x else -1] == shape(y)[-1 if adj_y else -2]"]
    shape: |
      [*broadcast(shape(x)[:-2], shape(y)[:-2]), shape(x)[-1 if adj_x else -2], shape(y)[-2 if adj_y else -1]]
    magnitude: "[[x, 1], [y, 1], [[shape(x)[-2 if adj_x else -1], shape(y)[-1 if adj_y else -2]], 1]]"
    multiplications: count(result) * shape(x)[-2 if adj_x else -1]
    layout: {follows: [x, y], keeps_last: 2}
    tiling:
      halo:
        x: "[*broadcast_halo(x, result)[:-2], halo(rank(x) - (1 if adj_x else 2)), None]"
        y: "[*broadcast_halo(y, result)[:-2], halo(None), None]"
    max_rank: 5

  MAX_POOL_2D: {traits: [windowed, pools, selects, fuses_activation]}
  AVERAGE_POOL_2D:  # SAME padding is left out of the divisor
    traits: [windowed, pools, proportional, fuses_activation]
  RESIZE_BILINEAR:
    traits: [resizes, proportional]
    types: [f32]
    table: ResizeBilinearOptions
    version: 3 if half_pixel_centers else 1
  RESIZE_NEAREST_NEIGHBOR:
    traits: [resizes, proportional]
    types: [f32]
    table: ResizeNearestNeighborOptions
    tiling:
      halo: {x: "None if align_corners else [halo(0), _repeated(x, result, 1), _repeated(x, result, 2), halo(3)]"}
      operands: {size: "sizes[1:3]"}
    version: 3 if half_pixel_centers or align_corners else 1

  BIDIRECTIONAL_SEQUENCE_RNN:  # gives the forward and the backward sequence
    operands:
      x: T
      forward_weights: T
      forward_recurrence: T
      forward_bias: T
      forward_state: state
      backward_weights: T
      backward_recurrence: T
      backward_bias: T
      backward_state: state
      auxiliary: T
      forward_auxiliary_weights: T
      backward_auxiliary_weights: T
    defaults: {auxiliary: None, forward_auxiliary_weights: None, backward_auxiliary_weights: None}
    options: {time_major: true, activation: TANH}
    types: [f32]
    table: BidirectionalSequenceRNNOptions
    fields: {activation: fused_activation_function}
    requires: rank(x) == 3
    shapes: "[[*shape(x)[:2], shape(weights)[0]] for weights in [forward_weights, backward_weights]]"
    layout: barrier
  UNIDIRECTIONAL_SEQUENCE_LSTM:  # gives the hidden state at each time
    operands:
      {x: T, input_weights: T, forget_weights: T, cell_weights: T, output_weights: T, input_recurrence: T,
       forget_recurrence: T, cell_recurrence: T, output_recurrence: T, input_peephole: T, forget_peephole: T,
       output_peephole: T, input_bias: T, forget_bias: T, cell_bias: T, output_bias: T, projection: T,
       projection_bias: T, hidden_state: state, cell_state: state, input_norm: T, forget_norm: T, cell_norm: T,
       output_norm: T}
    defaults:
      {input_peephole: None, forget_peephole: None, output_peephole: None, projection: None, projection_bias: None,
       input_norm: None, forget_norm: None, cell_norm: None, output_norm: None}
    options: {time_major: true, activation: TANH, cell_clip: 0.0}
    types: [f32]
    table: UnidirectionalSequenceLSTMOptions
    fields: {activation: fused_activation_function}
    requires: rank(x) == 3
    shape: "[*shape(x)[:2], shape(output_weights)[0]]"
    layout: barrier

macros:
  _repeated(x, result, axis):  # only a power of two gives a step that kernels hold exactly
    let: {times: "shape(result)[axis] / shape(x)[axis]"}
    emit: halo(axis, repeats=int(times)) if times in [1, 2, 4, 8, 16] else None
