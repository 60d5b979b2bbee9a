# The ops that mmdeploy and mmcv export for ONNX Runtime and TensorRT. Their NMS is in suppression.yaml.
macros:
  # Regions are rows of an image's index, x1, y1, x2 and y2.
  _aligned_regions(x, images, corners, height, width, scale, samples, aligned): |
    onnx.RoiAlign(x, corners, tensor(images, 'i64'), output_height=height, output_width=width, spatial_scale=scale,
                  sampling_ratio=samples, coordinate_transformation_mode=_CENTRES[aligned])
  # The operands are those of Deformable DETR. Gives [batch, queries, heads, width].
  _deformable_attention(value, level_shapes, level_starts, locations, weights):
    let:
      batch, _, heads, width: shape(value)
      queries, levels, points: pick(shape(locations), [1, 3, 4])
      per_head(x, sizes): RESHAPE(moved_axis(x, 2, 1), [batch * heads, *sizes])
      level(i):
        let:
          rows, columns: "[max(n, 0) for n in values(level_shapes)[i]]"
          pixels: per_head(part(value, 1, flat(level_starts)[i], rows * columns), [rows, columns, width])
          grid: per_head(locations[:, :, :, i], [queries, points, 2]) * 2 - 1
          samples: channels_last(onnx.GridSample(channels_first(pixels), grid))
        emit: SUM(samples * per_head(weights[:, :, :, i], [queries, points, 1]), [2])
    emit: moved_axis(RESHAPE(added_up([level(i) for i in range(levels)]), [batch, heads, queries, width]), 1, 2)

constants:
  _CENTRES: ["'output_half_pixel'", "'half_pixel'"]

converters:
  - op: mmdeploy.grid_sampler
    aliases: [mmcv.grid_sampler]
    inputs: [input, grid]
    attributes: {interpolation_mode: 0, padding_mode: 0, align_corners: 0}
    requires: [interpolation_mode in range(3), padding_mode in range(3)]
    emit: |
      onnx.GridSample(input, grid, mode=['linear', 'nearest', 'cubic'][interpolation_mode],
                      padding_mode=['zeros', 'border', 'reflection'][padding_mode], align_corners=align_corners)
    examples:
      - {input: "f32[1, 1, 1, 2] = [2, 6]", grid: "f32[1, 1, 2, 2] = [0, 0, 1, 0]", Y: "f32[1, 1, 1, 2] = [4, 3]"}
      - {input: "f32[1, 1, 1, 2] = [2, 6]", grid: "f32[1, 1, 2, 2] = [-0.2, 0, 5, 0]", interpolation_mode: 1,
         padding_mode: 1, align_corners: 1, Y: "f32[1, 1, 1, 2] = [2, 6]"}

  - op: mmdeploy.MMCVModulatedDeformConv2d
    aliases: [mmcv.MMCVModulatedDeformConv2d]
    inputs: [input, offset, mask, weight, bias]
    attributes: {stride: [1, 1], padding: [0, 0], dilation: [1, 1], groups: 1, deform_groups: 1}
    emit: |
      onnx.DeformConv(input, weight, offset, bias, mask, strides=stride, pads=padding * 2, dilations=dilation,
                      group=groups, offset_group=deform_groups)
    examples:
      - {input: "f32[1, 1, 1, 2] = [2, 6]", offset: "f32[1, 2, 1, 2] = [0, 0.5, 0.5, 0]", weight: [[[[10.0]]]],
         mask: "f32[1, 1, 1, 2] = [1, 0.5]", bias: [1.0], Y: "f32[1, 1, 1, 2] = [41, 16]"}
  - op: mmdeploy.MMCVDeformConv2d
    aliases: [mmcv.MMCVDeformConv2d]
    inputs: [input, offset, weight]
    attributes: {stride: [1, 1], padding: [0, 0], dilation: [1, 1], groups: 1, deform_groups: 1, bias: 0,
                 im2col_step: 32}
    ignores: im2col_step
    when: not bias
    let:
      sides: padding[::2] if len(padding) == 4 else padding  # mmdeploy writes each amount twice
    emit: |
      onnx.DeformConv(input, weight, offset, strides=stride, pads=sides * 2, dilations=dilation, group=groups,
                      offset_group=deform_groups)
    examples:
      - {input: "f32[1, 1, 1, 1] = [2]", offset: "f32[1, 2, 1, 3] = [0, 0, 0, 0.5, 0, 0]", weight: [[[[10.0]]]],
         padding: [0, 0, 1, 1], Y: "f32[1, 1, 1, 3] = [10, 20, 0]"}

  - op: mmcv.MMCVRoiAlign
    inputs: [input, rois]
    attributes: {output_height: 1, output_width: 1, spatial_scale: 1.0, sampling_ratio: 0, mode: avg, aligned: 1}
    when: mode == 'avg'  # ONNX's maximum is another one
    emit: |
      _aligned_regions(input, rois[:, 0], rois[:, 1:], output_height, output_width, spatial_scale, sampling_ratio,
                       aligned)
    examples:
      - {input: "f32[2, 1, 1, 4] = [0, 0, 0, 0, 1, 3, 5, 9]", rois: "f32[1, 5] = [1, 0, 0, 8, 2]", output_width: 2,
         spatial_scale: 0.5, Y: "f32[1, 1, 1, 2] = [2, 7]"}
  - op: mmdeploy.MMCVMultiLevelRoiAlign
    inputs: [rois, features...]
    attributes: {output_height: 7, output_width: 7, pool_mode: 0, sampling_ratio: 2, roi_scale_factor: -1.0,
                 finest_scale: 56, featmap_strides: null, aligned: 0}
    when: pool_mode == 1  # the mean
    requires: len(features) == len(featmap_strides)
    let:
      near, far: "[rois[:, 1:3], rois[:, 3:]]"
      sides: far - near
      size: SQRT(RELU(sides[:, :1] * sides[:, 1:])) / finest_scale + 1e-6
      level: added_up([zeros(shape(size)), *[tensor(size >= 2 ** i, 'f32') for i in range(1, len(features))]])
      reach: (sides + 1) * (roi_scale_factor * 0.5) - 0.5
      corners: |
        joined([(near + far) * 0.5 - reach, (near + far) * 0.5 + reach], 1) if roi_scale_factor > 0 else rois[:, 1:]
      # A region is emptied on the levels that are not its own, so that it asks for no samples there.
      pooled(i): |
        _aligned_regions(features[i], rois[:, 0], SELECT_V2(level == i, corners, 0.0), output_height, output_width,
                         1 / featmap_strides[i], sampling_ratio, aligned)
      with_level(others, i): SELECT_V2(on_axis(level, 0, 4) == i, pooled(i), others)
    emit: fold(with_level, pooled(0), range(1, len(features)))
    examples:
      - {rois: "f32[2, 5] = [0, 0, 0, 2, 2, 0, 0, 0, 4, 4]", featmap_strides: [2.0, 4.0], finest_scale: 2,
         features: ["f32[1, 1, 2, 2] = [1, 2, 3, 4]", "f32[1, 1, 1, 1] = [9]"], output_height: 1, output_width: 1,
         sampling_ratio: 0, pool_mode: 1, aligned: 1, Y: "f32[2, 1, 1, 1] = [1, 9]"}

  - op: mmdeploy.MMCVMultiScaleDeformableAttention
    inputs: [value, spatial_shapes, level_start_index, sampling_locations, attention_weights]
    attributes: [im2col_step]
    ignores: im2col_step
    emit: |
      ungrouped(_deformable_attention(value, spatial_shapes, level_start_index, sampling_locations, attention_weights))
    examples:
      - {value: "f32[1, 3, 1, 1] = [2, 6, 10]", spatial_shapes: [[1, 2], [1, 1]], level_start_index: [0, 2],
         sampling_locations: "f32[1, 1, 1, 2, 1, 2] = [0.5, 0.5, 1, 0.5]",
         attention_weights: "f32[1, 1, 1, 2, 1] = [1, 0.5]", Y: "f32[1, 1, 1] = [6.5]"}
  - op: MultiscaleDeformableAttnPlugin_TRT  # NVIDIA's form of it keeps the heads apart
    aliases: [TRT.MultiscaleDeformableAttnPlugin_TRT, nvinfer1.MultiscaleDeformableAttnPlugin_TRT]
    inputs: [value, spatial_shapes, level_start_index, sampling_locations, attention_weights]
    attributes: [plugin_version, plugin_namespace]
    ignores: [plugin_version, plugin_namespace]
    emit: _deformable_attention(value, spatial_shapes, level_start_index, sampling_locations, attention_weights)
    examples:
      - {value: "f32[1, 2, 2, 1] = [2, 10, 6, 20]", spatial_shapes: [[1, 2]], level_start_index: [0],
         sampling_locations: "f32[1, 1, 2, 1, 1, 2] = [0.5, 0.5, 0.75, 0.5]",
         attention_weights: "f32[1, 1, 2, 1, 1] = [1, 0.5]", Y: "f32[1, 1, 2, 1] = [4, 10]"}

  - op: mmdeploy.GatherTopk
    inputs: [x, indices]
    emit: GATHER(x, indices, axis=rank(indices) - 1, batch_dims=rank(indices) - 1)
    examples: [{x: "f32[2, 2, 1] = [1, 2, 3, 4]", indices: "i64[2, 1] = [1, 0]", Y: "f32[2, 1, 1] = [2, 3]"}]
  - op: mmdeploy.TRTInstanceNormalization
    inputs: [input, scale, bias]
    attributes: {epsilon: 0.00001}
    emit: onnx.InstanceNormalization(input, scale, bias, epsilon=epsilon)
    examples: [{input: "f32[1, 1, 1, 2] = [1, 5]", scale: [2.0], bias: [1.0], Y: "f32[1, 1, 1, 2] = [-1, 3]"}]
  - op: mmdeploy.TRTBicubicInterpolate
    inputs: [input]
    attributes: {scale_factor: null, align_corners: 0}
    when: all(factor % 1 == 0 for factor in scale_factor)
    emit: |
      onnx.Resize(input, None, [1.0, 1.0, *scale_factor], mode='cubic',
                  coordinate_transformation_mode='align_corners' if align_corners else 'half_pixel')
    examples:
      - {input: "f32[1, 1, 1, 2] = [0, 1]", scale_factor: [1.0, 2.0],
         Y: "f32[1, 1, 1, 4] = [-0.105469, 0.226563, 0.773438, 1.105469]"}
  - op: mmdeploy.Mark  # names a tensor, as a place to cut the model
    inputs: [x]
    attributes: [dtype, shape, func, func_id, type, name, id]
    ignores: [dtype, shape, func, func_id, type, name, id]
    emit: x
    examples: [{x: "f32[2] = [1, 2]", func: detector, type: input, Y: "f32[2] = [1, 2]"}]
