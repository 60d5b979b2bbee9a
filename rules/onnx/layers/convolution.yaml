# Convolutions, and the padding of windows.
constants:
  _MOST_GROUPS: 4  # of a transposed convolution that is split into one builtin for each

macros:
  pad_spatial(x, before, after):
    about: A channels-last tensor with zeros around its spatial axes.
    emit: PAD(x, [[0, 0], *zip(before, after), [0, 0]])
  window_reach(window, dilation):
    about: How many elements a dilated window spans along each axis.
    emit: "[(k - 1) * d + 1 for k, d in zip(window, dilation)]"
  # The smaller half goes in front.
  same_padding(size, reach, stride):
    about: How much SAME pads an axis in all.
    emit: max((ceil_div(size, stride) - 1) * stride + reach - size, 0)
  # Padding depends only on a size's remainder by the stride, so these few sizes stand for all that it can be.
  telling_sizes(size, reach, stride):
    about: A few sizes that stand for all that `size` can be, as far as SAME padding goes.
    emit: "[size] if fixed(size) else [reach * stride + i for i in range(stride)]"
  window_pads(X, window, stride, dilation, auto_pad, pads):
    about: The padding before and after each spatial axis of a channels-first X.
    let:
      totals: "[same_padding(*axis) for axis in zip(shape(X)[2:], window_reach(window, dilation), stride)]"
      halves: "[[total // 2 for total in totals], [total - total // 2 for total in totals]]"
      listed: pads or [0] * (2 * len(window))
    cases:
      - {when: auto_pad == 'SAME_UPPER', emit: halves}
      - {when: auto_pad == 'SAME_LOWER', emit: reversed(halves)}
      - emit: "[listed[:len(window)], listed[len(window):]]"
  # Whether SAME puts the same windows on an axis as these pads, whatever its size.
  _pads_like_same(size, reach, stride, before, after):
    let:
      starts_alike(n): same_padding(n, reach, stride) // 2 == before
      counts_alike(n): (n + before + after - reach) // stride == (n - 1) // stride
    emit: all([starts_alike(n) and counts_alike(n) for n in telling_sizes(size, reach, stride)])
  window_tap(x, axis, start, length, stride):
    about: The elements along `axis` that one tap of `length` windows reads.
    let:
      firsts: replaced([0] * rank(x), axis, start)
      stops: replaced(shape(x), axis, start + (length - 1) * stride + 1)
    cases:
      - {when: stride == 1, emit: "part(x, axis, start, length)"}
      - emit: RESHAPE(STRIDED_SLICE(x, firsts, stops, replaced([1] * rank(x), axis, stride)),
                      replaced(shape(x), axis, length))
  # Puts `step - 1` zeros after each element along `axis`.
  _spaced_out(x, axis, step):
    let:
      cells: PAD(unsqueezed(x, axis + 1), inserted([[0, 0]] * rank(x), axis + 1, [0, step - 1]))
    emit: x if step == 1 else RESHAPE(cells, replaced(shape(x), axis, shape(x)[axis] * step))
  # Spaces out the spatial axes of a channels-first x, and cuts or pads them with zeros to `sizes` from `starts` on.
  _spaced_frame(x, steps, starts, sizes):
    let:
      spaced: "fold(lambda y, i: _spaced_out(y, i + 2, steps[i]), x, range(len(steps)))"
      pads: "[[max(-a, 0), max(a + n - size, 0)] for a, n, size in zip(starts, sizes, shape(spaced)[2:])]"
    emit: |
      SLICE(PAD(spaced, [[0, 0], [0, 0], *pads]), [0, 0, *[max(a, 0) for a in starts]], [*shape(x)[:2], *sizes])

  # A transposed convolution of one group, of which `sizes` elements from `before` on are kept.
  _transposed_conv(X, W, B, stride, before, sizes):
    let:
      spatial: rank(X) - 2
      window: shape(W)[2:]
      filter: TRANSPOSE(W, [1, 2, 3, 0] if spatial == 2 else [2, 3, 4, 1, 0])
      natural: "[(size - 1) * s + k for size, s, k in zip(shape(X)[2:], stride, window)]"
      whole: "[max(full, a + n) for full, a, n in zip(natural, before, sizes)]"
      run(CONV, target, padding): |
        channels_first(CONV([shape(X)[0], *target, shape(W)[1]], filter, channels_last(X), B,
                            stride=stride, padding=padding))
      convolved(target, padding): run(TRANSPOSE_CONV if spatial == 2 else CONV_3D_TRANSPOSE, target, padding)
    cases:
      - when: spatial == 1
        emit: |
          squeezed(_transposed_conv(unsqueezed(X, 2), unsqueezed(W, 2), B, [1, *stride], [0, *before], [1, *sizes]), 2)
      - when:
          - not surely(whole == sizes)
          - "[ceil_div(n, s) for n, s in zip(sizes, stride)] == shape(X)[2:]"
          - "[max(full - n, 0) // 2 for full, n in zip(natural, sizes)] == before"
        emit: convolved(sizes, 'SAME')
      - emit: SLICE(convolved(whole, 'VALID'), [0, 0, *before], [shape(X)[0], shape(W)[1], *sizes])

converters:
  - op: Conv
    ignores: kernel_shape
    requires:
      - shape(X)[1] == group * shape(W)[1]
      - all([size + a + b > k - 1 for size, a, b, k in zip(shape(X)[2:], before, after, reach)])
    let:
      spatial: rank(X) - 2
      stride: strides or [1] * spatial
      dilation: dilations or [1] * spatial
      reach: window_reach(shape(W)[2:], dilation)
      before, after: window_pads(X, shape(W)[2:], stride, dilation, auto_pad, pads)
      is_padded: not surely(before + after == [0] * 2 * spatial)
      pads_like_same: surely(all([_pads_like_same(*axis) for axis in zip(shape(X)[2:], reach, stride, before, after)]))
      is_same: is_padded and (auto_pad == 'SAME_UPPER' or fixed(reach) and pads_like_same)
      padded: pad_spatial(channels_last(X), before, after)
      x, padding: "[channels_last(X), 'SAME'] if is_same else [padded, 'VALID']"
      convolved(CONV, filter): channels_first(CONV(x, filter, B, stride=stride, dilation=dilation, padding=padding))
    cases:
      - name: 1d
        when: spatial == 1
        emit: |
          squeezed(onnx.Conv(unsqueezed(X, 2), unsqueezed(W, 2), B, group=group, strides=[1, *stride],
                             dilations=[1, *dilation], auto_pad=auto_pad, pads=pads and [0, pads[0], 0, pads[1]]), 2)
      - name: depthwise
        when: [spatial == 2, group > 1, "shape(W)[1] == 1"]
        emit: |
          channels_first(DEPTHWISE_CONV_2D(x, TRANSPOSE(W, [1, 2, 3, 0]), B, stride=stride, dilation=dilation,
                                           padding=padding, depth_multiplier=shape(W)[0] // group))
      - name: 2d
        when: spatial == 2
        emit: convolved(CONV_2D, channels_last(W))
      - name: 3d
        when: [spatial == 3, group == 1]
        emit: convolved(CONV_3D, TRANSPOSE(W, [2, 3, 4, 1, 0]))
      - name: by-planes  # the first spatial axis joins the batch, once for each of its taps
        let:
          batch, depth: shape(padded)[:2]
          length: (depth - reach[0]) // stride[0] + 1
          planes(i): |
            RESHAPE(window_tap(padded, 1, i * dilation[0], length, stride[0]), [batch * length, *shape(padded)[2:]])
          terms: |
            [onnx.Conv(channels_first(planes(i)), W[:, :, i], None if i else B, group=group, strides=stride[1:],
                       dilations=dilation[1:]) for i in range(shape(W)[2])]
          total: channels_last(added_up(terms))
        emit: channels_first(RESHAPE(total, [batch, length, *shape(total)[1:]]))
    examples:
      - {X: "f32[n=2, 3, w=9]", W: "const f32[4, 3, 3]", B: "const f32[4]", pads: [2, 0], dilations: [2]}
      - {X: "f32[1, 3, h=7, w=8]", W: "const f32[6, 1, 3, 3]", group: 3, strides: [2, 2], auto_pad: SAME_UPPER}
      - {X: "f32[1, 4, h=7, w=8]", W: "f32[6, 2, 2, 3]", B: "f32[6]", group: 2, strides: [2, 3], auto_pad: SAME_LOWER}
      - {X: "f32[1, 2, h=6, w=8]", W: "const f32[3, 2, 3, 3]", strides: [2, 2], pads: [1, 1, 1, 1]}
      - {X: "f32[1, 2, h=6, w=8]", W: "const f32[3, 2, 3, 3]", dilations: [2, 1], pads: [2, 1, 2, 1], opset: 6}
      - {X: "f32[1, 2, h=6, w=8]", W: "f32[3, 2, a=3, b=2]", pads: [1, 0, 1, 0]}
      - {X: "f32[n=2, 2, 4, h=5, 6]", W: "const f32[3, 2, 2, 3, 2]", B: "const f32[3]", pads: [1, 0, 1, 0, 1, 1]}
      - {X: "f32[n=2, 4, d=6, 5, 4]", W: "const f32[4, 2, 3, 2, 2]", B: "const f32[4]", group: 2, strides: [2, 1, 2]}

  - op: ConvTranspose
    ignores: kernel_shape
    requires: shape(X)[1] == shape(W)[0]
    let:
      spatial: rank(X) - 2
      stride: strides or [1] * spatial
      dilation: dilations or [1] * spatial
      reach: window_reach(shape(W)[2:], dilation)
      full: |
        [(size - 1) * s + k + extra
         for size, s, k, extra in zip(shape(X)[2:], stride, reach, output_padding or [0] * spatial)]
      listed: pads or [0] * 2 * spatial
      is_same: auto_pad in ['SAME_UPPER', 'SAME_LOWER']
      same_sizes: "[min(size * s, n) for size, s, n in zip(shape(X)[2:], stride, full)]"
      cropped_sizes: "[n - a - b for n, a, b in zip(full, listed[:spatial], listed[spatial:])]"
      sizes: output_shape[-spatial:] if output_shape else same_sizes if is_same else cropped_sizes
      before: |
        [(max(n - size, 0) + (0 if auto_pad == 'SAME_UPPER' else 1)) // 2 for n, size in zip(full, sizes)]
        if output_shape or is_same else listed[:spatial]
      inputs, outputs: "[shape(W)[0] // group, shape(W)[1]]"
    cases:
      - name: builtin
        when:
          - spatial <= 3 and (group == 1 or group <= _MOST_GROUPS and inputs > 1)
          # It has no dilation, and adds less than a stride at the end. Zero taps would spread a NaN.
          - reach == shape(W)[2:]
          - all([a + n - size * s < k for k, a, n, size, s in zip(reach, before, sizes, shape(X)[2:], stride)])
        let:
          bias(i): None if B is None else part(B, 0, i * outputs, outputs)
          of_group(i): |
            _transposed_conv(part(X, 1, i * inputs, inputs), part(W, 0, i * inputs, inputs), bias(i),
                             stride, before, sizes)
        emit: joined([of_group(i) for i in range(group)], 1)
      - name: as-conv  # of the input with zeros between its elements, by the mirrored filter
        let:
          x: |
            _spaced_frame(X, stride, [a + 1 - k for a, k in zip(before, reach)],
                         [n + k - 1 for n, k in zip(sizes, reach)])
          mirrored: REVERSE_V2(RESHAPE(W, [group, inputs, outputs, prod(shape(W)[2:])]), [3])
          filter: RESHAPE(TRANSPOSE(mirrored, [0, 2, 1, 3]), [group * outputs, inputs, *shape(W)[2:]])
        emit: onnx.Conv(x, filter, B, group=group, dilations=dilation)
    examples:
      - {X: "f32[n=2, 3, h=4, w=5]", W: "const f32[3, 2, 4, 4]", B: "const f32[2]", strides: [2, 2], pads: [1, 1, 1, 1]}
      - {X: "f32[1, 3, h=4, 5]", W: "f32[3, 2, 3, 3]", strides: [2, 2], pads: [1, 1, 1, 1], output_padding: [1, 1]}
      - {X: "f32[1, 4, w=5]", W: "const f32[4, 3, 3]", B: "const f32[6]", group: 2, strides: [3], dilations: [2]}
      - {X: "f32[1, 1, 3, 3]", W: "const f32[1, 2, 3, 3]", strides: [3, 2], output_shape: [10, 6]}
      - {X: "f32[1, 3, h=4, w=3]", W: "const f32[3, 2, 3, 4]", group: 3, strides: [2, 2], auto_pad: SAME_LOWER}
      - {X: "f32[1, 2, d=3, 2, 3]", W: "const f32[2, 3, 2, 2, 3]", B: "const f32[3]", strides: [2, 1, 2],
         pads: [0, 0, 3, 1, 0, 0]}

  - op: CausalConvWithState
    when: activation in ['none', 'silu', 'swish']
    let:
      history: (shape(weight)[2] - 1) * dilation
      whole: PAD(input, [[0, 0], [0, 0], [history, 0]]) if past_state is None else joined([past_state, input], 2)
      z: onnx.Conv(whole, weight, bias, group=shape(weight)[0], dilations=[dilation])
    emit:
      output: input if surely(count(input) == 0) else z if activation == 'none' else z * LOGISTIC(z)
      present_state: part(whole, 2, shape(input)[2], history)
    examples:
      - {input: "f32[n=2, 3, t=5]", weight: "const f32[3, 1, 4]", bias: "const f32[3]", activation: silu}
      - {input: "f32[2, 3, t=1]", weight: "f32[3, 1, 3]", past_state: "f32[2, 3, 4]", dilation: 2, opset: 29}
      - {input: "f32[1, 2, 3]", weight: "const f32[2, 1, 1]"}
      - {input: "f32[1, 2, 0]", weight: "const f32[2, 1, 3]", past_state: "f32[1, 2, 2]"}
