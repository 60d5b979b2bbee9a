# Avoids what float16 cannot hold or cannot add up, where the result in float32 stays the same.
constants:
  _MASK: -30000  # two such masks still add up to a finite float16
  _HIDDEN: _MASK // 2  # a score below this is a masked one
  _SMALLEST_HALF: 2.0 ** -14  # the smallest normal float16

macros:
  # A sum of scores and masks, with each constant in it that `is_mask` cut to _MASK. None if there is no such constant.
  _halved_masks(x, is_mask, depth=8):
    let:
      halved(y): _halved_masks(y, is_mask, depth - 1)
    cases:
      - {when: fixed(x), emit: "MAXIMUM(x, _MASK) if count(x) > 0 and is_mask(x) else None"}
      - {when: depth == 0, emit: None}
      - match: {x: "RESHAPE(source, _)"}
        let: {y: halved(source)}
        emit: None if y is None else RESHAPE(y, shape(x))
      - match: {x: [a + b, a * b, "SELECT_V2(condition, a, b)"]}
        let:
          first, second: "[halved(a), halved(b)]"
          terms: "[given(first, a), given(second, b)]"
        cases:
          - {when: "made_by(x, 'MUL') and not (is_number(a) or is_number(b))", emit: None}
          - {when: first is None and second is None, emit: None}
          - {when: condition is not None, emit: "SELECT_V2(condition, *terms)"}
          - {when: "made_by(x, 'ADD')", emit: "terms[0] + terms[1]"}
          # A factor may be cut if it is the huge one. A huge term that is scaled afterwards might not mask any more.
          - when: (is_number(a) and first is not None) or (is_number(b) and second is not None)
            emit: terms[0] * terms[1]
          - emit: None
      - emit: None

  # x, with a huge negative border that was padded on and then only moved cut to fit. None if it has no such border.
  _halved_border(x, depth=4):
    cases:
      - match: {x: "PADV2(source, pads, value)"}
        when: overflows_half(value) and scalar(value) < 0
        emit: PADV2(source, pads, -LARGEST_HALF)
      - match: {x: "moves_data(source, *layout, **options)"}
        let:
          halved: _halved_border(source, depth - 1)
        when: depth > 0 and made_by(x, 'RESHAPE', 'TRANSPOSE', 'slices') and halved is not None
        emit: RESHAPE(halved, shape(x)) if made_by(x, 'RESHAPE') else moves_data(halved, *layout, **options)
      - emit: None

  _squared_factor(y):
    cases:
      - {match: {y: [SQUARE(x), "MUL(x, x, activation=_)"]}, emit: x}
      - emit: None
  # The tensor whose squares `total` adds up, perhaps in steps, and for no other reader. None if there is none.
  _squared_in(total, is_summed=False):
    cases:
      - {when: uses(total) != 1, emit: None}
      - match: {total: [SQUARE(x), x * x]}
        emit: x if is_summed else None
      - match: {total: ["SUM(terms, axes, keep_dims=_)", "MEAN(terms, axes, keep_dims=_)"]}
        when: fixed(axes)
        emit: _squared_in(terms, True)
      - match: {total: ["RESHAPE(source, _)", "TILE(source, _)", source * factor]}
        emit: _squared_in(source, is_summed) if factor is None or fixed(factor) else None
      - emit: None
  # Whether each step of such a total keeps the first axis apart.
  _sums_each_sample(total):
    let:
      x: operand(total, 'x')
    cases:
      - {when: _squared_factor(total) is not None, emit: rank(total) > 1}
      - {when: "made_by(total, 'MUL') and rank(x) != rank(total)", emit: false}
      - {when: "made_by(total, 'SUM', 'MEAN') and 0 in summed_axes(x, operand(total, 'axes'))", emit: false}
      - emit: shape(x)[:1] == shape(total)[:1] and _sums_each_sample(x)
  # Such a total, of the squares of x instead.
  _with_squares_of(total, x):
    cases:
      - {when: _squared_factor(total) is not None, emit: x * x}
      - match: {total: "RESHAPE(source, _)"}
        emit: RESHAPE(_with_squares_of(source, x), shape(total))
      - match: {total: "TILE(source, _)"}
        emit: TILE(_with_squares_of(source, x), [a // b for a, b in zip(shape(total), shape(source))])
      - match: {total: source * factor}
        emit: _with_squares_of(source, x) * factor
      - match: {total: "reduces(terms, axes, **options)"}
        emit: reduces(_with_squares_of(terms, x), axes, **options)
  # The accelerator makes one kernel of a layer norm along the last axis, and computes that in float32.
  _is_row_mean(y): "made_by(y, 'MEAN') and uses(y) == 1 and shape(y) == [*shape(operand(y, 'x'))[:-1], 1]"
  _is_centred(x):
    cases:
      - match: {x: "SUB(source, mean, activation=_)", mean: "MEAN(source, axes, **options)"}
        emit: uses(x) == 3 and _is_row_mean(mean)
      - emit: false
  # The tensor whose peak `gpu-scaled-squares` has taken as y, or None.
  _peak_source(y):
    cases:
      - match: {y: "MAXIMUM(largest, least)", largest: "REDUCE_MAX(ABS(x), axes, **options)"}
        when: largest is operand(y, 'x')
        emit: x
      - emit: None
  _is_over_peak(x): made_by(x, 'DIV') and _peak_source(operand(x, 'y')) is not None

rewrites:
  # A huge mask swallows the scores, so that a row which is hidden whole comes out even. The floor keeps that.
  - name: gpu-masks
    targets: [gpu]
    match: SOFTMAX(x)
    let:
      masked: "_halved_masks(x, lambda c: bounds(c)[0] < -LARGEST_HALF)"
    when: [uses(result) == 1, masked is not None]  # a second reader may be looking for the NaN of a row of -inf
    emit: SOFTMAX(MAXIMUM(masked, _HIDDEN))
    examples:
      - {x: "f32[1, 2, 3, 3]", mask: "const f32[3] = [0, -inf, 0]", graph: SOFTMAX(x + mask)}
      - {x: "f32[2, 3]", hidden: "f32[2, 3] = [0, 1, 0, 1, 1, 1]", graph: "SOFTMAX(x + hidden * -3e38)"}
      - {x: "f32[2, 3]", y: "f32[3]", graph: "SOFTMAX(SELECT_V2(y > 0, x, -1e9))"}
  - name: gpu-masks-of-hidden-rows  # as PyTorch's attention, in which a row of -inf gives zeros
    targets: [gpu]
    match: SELECT_V2(shares != shares, 0, shares)
    let:
      x: operand(shares, 'x')
      masked: "_halved_masks(x, lambda c: bounds(c)[0] == -inf)"
      finite_below(limit): "_halved_masks(x, lambda c: bounds(SELECT_V2(c == -inf, 0.0, c))[0] < limit)"
      low, finite: "[finite_below(-7000), finite_below(-LARGEST_HALF)]"
      is_seen: tensor(REDUCE_MAX(masked, [-1], keep_dims=True) > _HIDDEN, 'f32')
    when: made_by(shares, 'SOFTMAX') and operand(shares, 'beta') == 1
    cases:
      - {when: [masked is not None, low is None], emit: "SOFTMAX(MAXIMUM(masked, _HIDDEN)) * is_seen"}
      - {when: [masked is None, finite is not None], emit: "SOFTMAX(MAXIMUM(finite, _HIDDEN))"}
    examples:
      - {x: "f32[2, 2]", mask: "const f32[2, 2] = [0, -inf, -inf, -inf]",
         graph: &guarded "[SELECT_V2(p != p, 0, p) for p in [SOFTMAX(x + mask)]]"}
      - {x: "f32[2, 2]", mask: "const f32[2, 2] = [0, -3e38, -3e38, -3e38]", graph: *guarded}
  - name: gpu-open-bound
    targets: [gpu]
    match: ["MINIMUM(x, high)", "MAXIMUM(x, low)"]
    when: all_equal(high, inf) if low is None else all_equal(low, -inf)
    emit: x
    examples: [{x: "f32[3]", high: "const f32[] = [inf]"}]
  - name: gpu-border-of-maximum  # no value that float16 holds lies below this border
    targets: [gpu]
    match: ["MAX_POOL_2D(x, **options)", "MAXIMUM(x, y)"]  # the second is what a dilated pool becomes
    when: _halved_border(x) is not None
    emit: MAX_POOL_2D(_halved_border(x), **options) if y is None else MAXIMUM(_halved_border(x), y)
    examples:
      - {x: "f32[1, 6, 6, 2]", graph: "MAX_POOL_2D(PADV2(x, [[0, 0], [1, 1], [1, 1], [0, 0]], -inf), window=[3, 3])"}
      - {x: "f32[1, 6]", graph: "MAXIMUM(PADV2(x, [[0, 0], [1, 1]], -inf)[:, ::2], x[:, :4])"}
      - {x: "f32[2, 3]", graph: "MAXIMUM(x[0], swapped_last(PADV2(x, [[0, 1], [0, 0]], -inf))[1])"}

  # A square overflows from 256 on, and a small one or an epsilon vanishes. So a norm is taken of x over its peak.
  # It is not marked `regroups`, which would skip every norm that is divided by, to keep a last bit that float16 loses.
  - name: gpu-scaled-squares
    targets: [gpu]
    stage: finish
    match: ["RSQRT(total + epsilon)", "SQRT(total + epsilon)", "SQRT(total)"]
    let:
      x: _squared_in(total)
      offset: 0 if epsilon is None else scalar(epsilon)
      is_direct: made_by(total, 'SUM', 'MEAN') and _squared_factor(operand(total, 'x')) is not None
      axes: flat(operand(total, 'axes')) if is_direct else range(1, rank(x))
      least: max(sqrt(offset), _SMALLEST_HALF)
      peak: MAXIMUM(REDUCE_MAX(ABS(x), axes, keep_dims=True), least)
      unit: RESHAPE(peak, shape(total) if is_direct else [shape(x)[0], *[1] * (rank(total) - 1)])
      scaled: _with_squares_of(total, x / peak)
      share: (least / unit) * (least / unit)
      level: scaled if offset == 0 else scaled + (share if least > _SMALLEST_HALF else share * (offset / least ** 2))
    when:
      - not integers and (epsilon is None or is_number(epsilon) and 0 <= scalar(epsilon) < 1e6)
      - x is not None and not _is_over_peak(x) and count(x) > 0
      - shape(total)[:1] == shape(x)[:1] and (is_direct or _sums_each_sample(total))
      - not (made_by(result, 'RSQRT') and uses(result) == 1 and is_direct and _is_row_mean(total) and _is_centred(x))
    emit: RSQRT(level) / unit if made_by(result, 'RSQRT') else SQRT(level) * unit
    examples:
      - {x: "f32[2, 3, 8] in -900..900", graph: "RSQRT(MEAN(x * x, [2], keep_dims=True) + 1e-5)"}
      - {x: "f32[2, 3] = [0, 0, 0, 1e-6, 2e-6, 0]", graph: "SQRT(MEAN(x * x, [1]) + 1e-12) * 1e6"}
      - {x: "f32[2, 3] = [0, 0, 0, 300, -400, 0]", graph: "SQRT(SUM(SQUARE(x), [1]))"}
      - {x: "f32[2, 6, 5] in -900..900", graph: "RSQRT(group_mean(x * x, 2) + 1e-5)"}
  - name: gpu-scaled-norm  # the factor of a row of zeros could overflow, where its product does not
    targets: [gpu]
    stage: finish
    match: ["x * (RSQRT(level) / peak)", "x / (SQRT(level) * peak)"]
    when: _peak_source(peak) is x
    emit: (x / peak) * RSQRT(level) if made_by(result, 'MUL') else (x / peak) / SQRT(level)
    examples:
      - {x: "f32[2, 3] = [0, 0, 0, 300, -400, 0]", graph: "x * RSQRT(MEAN(x * x, [1], keep_dims=True) + 1e-12)"}
      - {x: "f32[2, 8]", graph: "x / SQRT(SUM(x * x, [1], keep_dims=True))"}

  # A product rounds its running sum after every term, and at last loses whole terms. SUM adds in float32.
  - name: gpu-product-in-blocks
    targets: [gpu]
    stage: finish
    regroups: true
    match: BATCH_MATMUL(x, y)
    let:
      first, heads, rows, depth: "[shape(x)[0], prod(shape(x)[1:-2]), *shape(x)[-2:]]"
      even: "[n for n in range(128, 63, -1) if depth % n == 0]"
      size: even[0] if even else 128
      blocks: -(-depth // size)
      filled(z, axis): zeros_after(RESHAPE(z, [first, heads, *shape(z)[-2:]]), axis, blocks * size - depth)
      stacked(z, lead, sides): |
        RESHAPE(TRANSPOSE(RESHAPE(z, [first, lead, blocks, -1]), [0, 2, 1, 3]), [first, blocks * heads, *sides])
      parts: |
        BATCH_MATMUL(stacked(filled(x, 3), heads * rows, [rows, size]), stacked(filled(y, 2), heads, [size, -1]))
    when:
      - is_float(x) and not integers and rank(x) in [3, 4] and shape(x)[:-2] == shape(y)[:-2]
      - depth > 256 and count(result) > 0 and not (gpu_stored(x) or gpu_stored(y))
    emit: RESHAPE(SUM(RESHAPE(parts, [first, blocks, heads * rows, -1]), [1], keep_dims=True), shape(result))
    examples:
      - {x: "f32[2, 3, 2, 300]", y: "f32[2, 3, 300, 5]"}
      - {x: "f32[1, 2, 257]", y: "f32[1, 257, 3]"}
  - name: gpu-layer-in-parts  # of the input channels. As one grouped convolution it would not suit 8-bit weights
    targets: [gpu]
    stage: finish
    regroups: true
    match:
      - CONV_2D(x, w, b, activation=activation, **options)
      - FULLY_CONNECTED(x, w, b, activation=activation, **options)
    let:
      layer: CONV_2D if made_by(result, 'CONV_2D') else FULLY_CONNECTED
      outputs, window, channels: "[shape(w)[0], shape(w)[1:-1], shape(w)[-1]]"
      depth: prod(window) * channels
      # The accelerator shortens two kinds of sums itself: those for a few rows, and those for Winograd's tiles.
      is_long: depth > (6144 if count(result) <= 16 * outputs and prod(window) == 1 else 768)
      is_plain: window == [3, 3] and options['stride'] == options['dilation'] == [1, 1]
      tiles: prod([ceil_div(n, 4) for n in shape(result)[1:3]])
      is_tiled: is_plain and min(outputs, channels) > 60 and tiles >= 32
      counts: "[n for n in ([4, 3, 5, 2] if depth <= 3072 else [8, 6, 5, 4, 3, 2]) if channels % n == 0]"
      size: channels // counts[0]
      term(i, y): layer(y, part(w, -1, i * size, size), b if i == counts[0] - 1 else None, **options)
      terms: "[term(i, y) for i, y in enumerate(SPLIT(rank(x) - 1, x, num_splits=counts[0]))]"
    when:
      - is_float(x) and not integers and adjustable(w) and (b is None or fixed(b))
      - 1 < rank(x) <= 4 and shape(x)[-1] == channels and shape(result)[0] == shape(x)[0]
      - is_long and not is_tiled and counts and size >= 4
    emit: ADD(added_up(terms[:-1]), terms[-1], activation=activation)
    examples:
      - x: f32[2, 5, 4, 96]
        w: const f32[8, 3, 3, 96]
        b: const f32[8]
        graph: CONV_2D(x, w, b, stride=[2, 1], padding='SAME', activation='RELU')
      - {x: "f32[2, 9, 1024]", w: "const f32[3, 1024]", graph: "FULLY_CONNECTED(x, w)"}
