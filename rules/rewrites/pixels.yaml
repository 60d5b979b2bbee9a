# A picture's normalisation, and another order of its channels, move into the first layer.
macros:
  # Integers would round each step on the way far more than moving it does.
  _is_picture_for_integers(x): |
    integer_activations() and is_float(x) and rank(x) == 4 and shape(x)[3] in [1, 3, 4] and _is_as_given(x)
  _is_as_given(x): _is_as_given(operand(x, 'x')) if made_by(x, 'TRANSPOSE', 'RESHAPE') else is_input(x)
  _takes_shift(x, c, w, b): |
    _is_picture_for_integers(x) and by_channel(c) and rank(c) <= 4 and count(c) in [1, shape(x)[3]]
    and magnitude_limit(c) <= 255 and fixed(w) and adjustable(b) and reads_channels(x, w, -1)
  _bias_with_shift(c, w, b): RESHAPE(CONV_2D(BROADCAST_TO(RESHAPE(c, [-1]), [1, *shape(w)[1:]]), w, b), [-1])
  _framed(x, axis, pads, colour):
    let:
      front, back: "[precomputed(lambda: BROADCAST_TO(colour, replaced(shape(x), axis, n))) for n in pads[axis]]"
    emit: joined([front, x, back], axis)
  _reorders_channels(x, order, axis): |
    axis == rank(x) - 1 and fixed(order) and shape(order) == shape(x)[-1:] and count(order) <= 4
    and sorted(flat(order)) == [i for i in range(count(order))]

rewrites:
  - name: channel-order-into-weights
    regroups: true
    match:
      - weighted(x=GATHER(x, order, axis=axis), filter=w, **others)
      - weighted(x=PAD(GATHER(x, order, axis=axis), pads), filter=w, **others)
    shared: true
    when:
      - _reorders_channels(x, order, axis) and adjustable(w)
      - reads_channels(x, w, in_axis) and in_axis % rank(w) != out_axis % rank(w)
      - pads is None or values(pads)[-1] == [0, 0]
    emit: |
      weighted(x=x if pads is None else PAD(x, pads), filter=GATHER(w, inverse(flat(order)), axis=in_axis % rank(w)),
               **others)
    examples:
      - {x: "f32[2, 3]", w: "const f32[4, 3]", graph: "FULLY_CONNECTED(GATHER(x, [1, 2, 0], axis=1), w)"}
      - x: f32[1, 4, 4, 3]
        w: const f32[2, 3, 3, 3]
        graph: CONV_2D(PAD(GATHER(x, [2, 1, 0], axis=3), [[0, 0], [1, 0], [1, 0], [0, 0]]), w)
  - name: channel-order-after-constants  # as those of a model's own normalisation
    match: broadcasts(GATHER(x, order, axis=axis), c, **options)
    let:
      moved: c if count(c) == 1 else GATHER(RESHAPE(c, [-1]), inverse(flat(order)))
    when: [is_float(result), "_reorders_channels(x, order, axis)", by_channel(c), rank(c) <= rank(x)]
    emit: GATHER(broadcasts(x, moved, **options), order, axis=axis)
    examples:
      - {x: "f32[2, 3]", c: "const f32[1, 3]", graph: "(GATHER(x, [1, 2, 0], axis=1) - c) / 3"}

  - name: picture-shift-first  # so that the scale can go into the weights
    regroups: true
    match: [x * a + b, x / divisor + b]
    let:
      factor: 1 / divisor if a is None else a
    when:
      - _is_picture_for_integers(x) and by_channel(given(a, divisor)) and by_channel(b) and shape(x) == shape(result)
      - 1e-3 < bounds(ABS(factor))[0] and magnitude_limit(factor) < 1e3 and magnitude_limit(b / factor) <= 255
    emit: (x + b / factor) * factor
    examples: [{x: "f32[1, 4, 4, 3]", graph: "x / 255 + [-0.4, -0.5, -0.6]", integers: i8}]
  - name: picture-shift-into-bias
    stage: finish
    regroups: true
    match: CONV_2D(x + c, w, b, padding='VALID', **others)
    when: _takes_shift(x, c, w, b)
    emit: CONV_2D(x, w, _bias_with_shift(c, w, b), **others)
    examples:
      - {x: "f32[1, 4, 4, 3]", w: "const f32[2, 2, 2, 3]", graph: "RELU(CONV_2D(x - [1, 2, 3], w))", integers: i8}
  - name: picture-in-a-frame  # of its mean colour, which is what the zeros around the shifted picture stand for
    targets: [tflite, micro]  # an accelerator pads with zeros for free
    stage: finish
    regroups: true
    match:
      - CONV_2D(PAD(x + c, pads), w, b, stride=stride, dilation=dilation, activation=activation)
      - CONV_2D(x + c, w, b, padding='SAME', stride=stride, dilation=dilation, activation=activation)
    let:
      missing: image_overhang(x, result, window_reach(shape(w)[1:3], dilation), stride)
      margins: "[[0, 0], *[[n // 2, n - n // 2] for n in missing], [0, 0]] if pads is None else values(pads)"
      framed: fold(_framed, x, [2, 1], margins, -channel_vector(c, shape(x)[3]))
    when:
      - _takes_shift(x, c, w, b) and fixed(shape(x)) and not will_be_tiled()
      - (pads is None or fixed(pads)) and margins[0] == [0, 0] and margins[3] == [0, 0]
    emit: CONV_2D(framed, w, _bias_with_shift(c, w, b), stride=stride, dilation=dilation, activation=activation)
    examples:
      - x: f32[1, 6, 5, 3]
        w: const f32[2, 3, 3, 3]
        graph: RELU(CONV_2D(pad_spatial(x - [1, 2, 3], [1, 2], [1, 0]), w, [1, 2], stride=[2, 2]))
        integers: i8
      - x: f32[2, 6, 5, 1]
        w: const f32[2, 4, 3, 1]
        graph: CONV_2D(x - 2, w, padding='SAME', dilation=[1, 2])
        integers: i8
