# The padding of windows, and explicit padding that an op can do itself.
macros:
  window_overhang(size, windows, reach, stride):
    about: How much padding an axis needs in all, to hold this many windows that each span `reach` elements.
    emit: max((windows - 1) * stride + reach - size, 0)
  image_overhang(x, y, reach, stride):
    about: How much padding the height and the width of x need in all, to give those of y.
    emit: "[window_overhang(*axis) for axis in zip(shape(x)[1:3], shape(y)[1:3], reach, stride)]"
  pad_evenly(x, totals):
    about: A channels-last tensor with this many zeros along each spatial axis, the smaller half in front.
    emit: pad_spatial(x, [total // 2 for total in totals], [total - total // 2 for total in totals])
  _pads_as_same(sizes, pads, window, stride, dilation):
    let:
      fits(size, pair, k, s, d):
        let:
          outputs: ceil_div(size, s)
          total: window_overhang(size, outputs, (k - 1) * d + 1, s)
        # Trailing padding may go unread, so there only the number of windows counts.
        emit: pair[0] == total // 2 and ceil_div(size + sum(pair) - (k - 1) * d, s) == outputs
    emit: |
      pads[0] == [0, 0] and pads[-1] == [0, 0]
      and all([fits(*axis) for axis in zip(sizes[1:-1], pads[1:-1], window, stride, dilation)])

rewrites:
  - name: padding-into-same
    match: weighted(x=PAD(x, pads), filter=w, padding='VALID', **others)
    when:
      - made_by(result, 'CONV_2D', 'DEPTHWISE_CONV_2D') and fixed(pads)
      - _pads_as_same(shape(x), values(pads), shape(w)[1:3], others['stride'], others['dilation'])
    shared: true
    emit: weighted(x=x, filter=w, padding='SAME', **others)
    examples:
      - {x: "f32[1, h=5, 6, 2]", w: "const f32[3, 3, 3, 2]", graph: "CONV_2D(pad_spatial(x, [1, 1], [1, 1]), w)"}
      - x: f32[1, 5, 6, 2]
        w: const f32[1, 3, 3, 2]
        graph: DEPTHWISE_CONV_2D(pad_spatial(x, [1, 0], [1, 1]), w, stride=[2, 2])
  - name: zeros-around-relu  # they cannot win a maximum either, and only padding with zeros is delegated
    match: MAX_POOL_2D(PADV2(x, pads, lowest), **options)
    when:
      - made_by(x, 'RELU', 'RELU6') and fixed(lowest) and scalar(lowest) < 0 and fixed(pads)
      - values(pads)[0] == [0, 0] and values(pads)[3] == [0, 0]
      - all([max(pair) < size for pair, size in zip(values(pads)[1:3], options['window'])])
    emit: MAX_POOL_2D(PAD(x, pads), **options)
    examples:
      - x: f32[1, 6, 6, 2]
        graph: MAX_POOL_2D(PADV2(RELU(x), [[0, 0], [1, 1], [1, 1], [0, 0]], -inf), window=[3, 3], stride=[2, 2])
