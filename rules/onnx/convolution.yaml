macros:
  pad_spatial(x, before, after): PAD(x, [[0, 0], *zip(before, after), [0, 0]])
  # The padding before and after each spatial axis of a channels-first X.
  window_pads(X, window, stride, dilation, auto_pad, pads):
    let:
      totals: |
        [max((ceil_div(size, s) - 1) * s + (k - 1) * d + 1 - size, 0)
         for size, k, s, d in zip(shape(X)[2:], window, stride, dilation)]
      halves: "[[total // 2 for total in totals], [total - total // 2 for total in totals]]"
      listed: pads or [0] * (2 * len(window))
    cases:
      - {when: auto_pad == 'SAME_UPPER', emit: halves}
      - {when: auto_pad == 'SAME_LOWER', emit: reversed(halves)}
      - emit: "[listed[:len(window)], listed[len(window):]]"

converters:
  - op: Conv
    ignores: kernel_shape
    let:
      spatial: rank(X) - 2
      stride: strides or [1] * spatial
      dilation: dilations or [1] * spatial
      before, after: window_pads(X, shape(W)[2:], stride, dilation, auto_pad, pads)
      x: pad_spatial(channels_last(X), before, after)
    cases:
      - name: 1d
        when: spatial == 1
        emit: |
          squeezed(onnx.Conv(unsqueezed(X, 2), unsqueezed(W, 2), B, group=group, strides=[1, *stride],
                             dilations=[1, *dilation], pads=[0, *before, 0, *after]), 2)
      - name: depthwise
        when: [spatial == 2, group > 1, "shape(W)[1] == 1"]
        emit: |
          channels_first(DEPTHWISE_CONV_2D(x, TRANSPOSE(W, [1, 2, 3, 0]), B, stride=stride, dilation=dilation,
                                           depth_multiplier=shape(W)[0] // group))
      - name: 2d
        when: spatial == 2
        requires: shape(X)[1] == group * shape(W)[1]
        emit: channels_first(CONV_2D(x, channels_last(W), B, stride=stride, dilation=dilation))
