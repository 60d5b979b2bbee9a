# Ops that ONNX dropped in opset 10, and ONNX Runtime still runs. Old Core ML, CNTK and PyTorch exports have them.
converters:
  - op: Affine
    emit: times_factor(X, alpha) + beta
    examples: [{X: "f32[n=2, 3]", alpha: 0.5, beta: -2.0, opset: 9}]
  - op: Scale
    emit: times_factor(input, scale)
    examples: [{input: "f32[n=2, 3]", scale: 0.3, opset: 9}]
  - op: ScaledTanh
    emit: named_activation(input, 'ScaledTanh', alpha, beta)
    examples: [{input: "f32[n=2, 3]", alpha: 1.7, beta: 0.6, opset: 9}]
  - op: ParametricSoftplus
    emit: given(alpha, 1) * onnx.Softplus(X * given(beta, 1))
    examples: [{X: "f32[n=2, 7] in -90..90", alpha: 0.2, beta: 5.0, opset: 9}]
  - op: ImageScaler
    emit: plus_optional(times_factor(input, scale), on_axis(like(bias, input), 1, 4) if bias else None)
    examples: [{input: "f32[n=2, 3, h=4, 5] in 0..255", scale: 0.004, bias: [-0.4, -0.5, -0.6], opset: 7}]
  - op: Crop
    let:
      left, top, right, bottom: border
      lengths: scale or [shape(input)[2] - top - bottom, shape(input)[3] - left - right]
    requires: [rank(input) == 4, "top + lengths[0] <= shape(input)[2]", "left + lengths[1] <= shape(input)[3]"]
    emit: SLICE(input, [0, 0, top, left], [*shape(input)[:2], *lengths])
    examples:
      - {input: "f32[n=2, 3, h=6, 7]", border: [1, 2, 3, 0], opset: 9}
      - {input: "f32[1, 2, 6, 7]", border: [1, 2, 0, 0], scale: [3, 4], opset: 9}
  - op: DynamicSlice
    emit: onnx.Slice(data, starts, ends, axes)
    examples:
      - {data: "f32[n=2, 5, 4]", starts: [1, -3], ends: [99, -1], axes: [1, 2], opset: 9}
      - {data: "f32[4, 5]", starts: "i64[1] = [1]", ends: "i64[1] = [3]", opset: 9}
