# ONNX Runtime's own ops on tensors and images. Most came before a standard op that does the same.
converters:
  - op: com.microsoft.GridSample
    emit: onnx.GridSample(X, Grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    examples:
      - {X: "f32[n=2, 3, 4, 5]", Grid: "f32[n=2, 3, 4, 2] in -1.5..1.5"}
      - {X: "f32[1, 2, 4, 5]", Grid: "f32[1, 3, 4, 2] in -2..2", mode: nearest, padding_mode: border, align_corners: 1}
  - op: com.microsoft.Trilu
    emit: onnx.Trilu(X, k, upper=upper)
    examples: [{X: "f32[n=2, 3, 4]"}, {X: "f32[4, 3]", k: -1, upper: 0}]
  - op: com.microsoft.GatherND
    emit: onnx.GatherND(data, tensor(indices, 'i64'))
    examples: [{data: "f32[3, 4, 2]", indices: "i32[n=5, 2] in -3..2"}]
  - op: com.microsoft.ExpandDims
    emit: unsqueezed(X, scalar(axis))
    examples: [{X: "f32[n=2, 3]", axis: -2}]
  - op: com.microsoft.Range
    emit: onnx.Range(*[RESHAPE(x, []) for x in [start, limit, given(delta, like(1, start))]])
    examples: [{start: "i32[] = [2]", limit: "i32[] = [9]"}, {start: "f32[1] = [5]", limit: [1], delta: [-1.5]}]
  - op: com.microsoft.Pad
    emit: onnx.Pad(data, RESHAPE(pads, [count(pads)]), None if value is None else RESHAPE(value, []), mode=mode)
    examples:
      - {data: "f32[n=2, 3]", pads: [0, 1, 1, 2], value: [1.5]}
      - {data: "f32[3, 4]", pads: [1, 2, 0, 1], mode: reflect}
  - op: com.microsoft.UnfoldTensor
    let:
      axis: dim % rank(input)
      places: iota((shape(input)[axis] - size) // step + 1)[:, None] * step + iota(size)
    requires: shape(input)[axis] >= size
    emit: moved_axis(GATHER(input, places, axis=axis), axis + 1, -1)
    examples: [{input: "f32[2, t=9, 3]", dim: 1, size: 4, step: 2}, {input: "f32[5]", size: 2}]

  - op: com.microsoft.TransposeMatMul
    emit: com.microsoft.FusedMatMul(A, B, alpha=alpha, transA=transA, transB=transB)
    examples: [{A: "f32[n=2, 4, 3]", B: "f32[5, 4]", transA: 1, transB: 1, alpha: 0.5}]
  - op: com.microsoft.MatMulInteger16
    emit: tensor(A, 'i32') @ tensor(B, 'i32')
    examples: [{A: "i16[n=2, 3] in -20000..20000", B: "i16[3, 4] in -20000..20000"}]
  - op: com.microsoft.CDist  # from the differences, since the expanded square would cancel in float32
    when: metric in ['euclidean', 'sqeuclidean']
    let:
      squares: SUM(SQUARED_DIFFERENCE(A[:, None], B[None]), [2])
    emit: SQRT(squares) if metric == 'euclidean' else squares
    examples: [{A: "f32[n=2, 3]", B: "const f32[4, 3]"}, {A: "f32[2, 3]", B: "f32[4, 3]", metric: euclidean}]
  - op: com.microsoft.Inverse  # Gauss-Jordan elimination, with the largest pivot of each column
    let:
      n: shape(X)[-1]
      matrices: RESHAPE(X, [prod(shape(X)[:-2]), n, n])
      rows: iota(n)[:, None]
      identity: BROADCAST_TO(tensor(rows == iota(n), 'f32'), shape(matrices))
      eliminate(state, k):
        let:
          column(x): GATHER(x, k[None], axis=2)
          pivot: ARG_MAX(SELECT_V2(rows >= k, ABS(column(state[0])), -1.0), 1, output_type='i32')
          row: GATHER(state[0], pivot, axis=1, batch_dims=1)
          unit: row / column(row)
          swapped: SELECT_V2(rows == pivot[:, None], GATHER(state[0], k[None], axis=1), state[0])
        emit: "[SELECT_V2(rows == k, unit, swapped - column(swapped) * unit)]"
    requires: [rank(X) >= 2, "shape(X)[-2] == n"]
    emit: RESHAPE(part(repeated(n, eliminate, [joined([matrices, identity], 2)])[0], 2, n, n), shape(X))
    examples: [{X: "f32[n=2, 3, 3]"}, {X: "f32[2, 2] = [0, 2, 4, 1]"}, {X: "f32[17, 17]"}]

  - op: com.microsoft.ConvTransposeWithDynamicPads
    when: Pads is None or fixed(Pads)
    emit: |
      onnx.ConvTranspose(X, W, B, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape,
                         output_padding=output_padding, pads=None if Pads is None else flat(Pads), strides=strides)
    examples: [{X: "f32[1, 2, 3, 4]", W: "const f32[2, 3, 3, 3]", Pads: [1, 0, 1, 1], strides: [2, 2]}]
  - op: com.microsoft.NhwcMaxPool
    emit: |
      channels_last(onnx.MaxPool(channels_first(x), auto_pad=auto_pad, ceil_mode=ceil_mode, dilations=dilations,
                                 kernel_shape=kernel_shape, pads=pads, strides=strides))
    examples: [{x: "u8[1, 5, 6, 3] in 0..255", kernel_shape: [3, 3], strides: [2, 2], pads: [1, 1, 1, 1]}]
