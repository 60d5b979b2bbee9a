converters:
  - op: GlobalAveragePool
    emit: MEAN(X, range(2, rank(X)), keep_dims=True)
  - op: MaxPool
    when: [rank(X) == 4, not ceil_mode, "given(dilations, [1, 1]) == [1, 1]"]
    let:
      stride: strides or [1, 1]
      before, after: window_pads(X, kernel_shape, stride, [1, 1], auto_pad, pads)
      x: PADV2(channels_last(X), [[0, 0], *zip(before, after), [0, 0]], -inf)
    emit:
      Y: channels_first(MAX_POOL_2D(x, window=kernel_shape, stride=stride))
