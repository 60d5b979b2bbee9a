# Avoids what float16 cannot hold or cannot add up, where the result in float32 stays the same.
macros:
  # A sum of scores and masks, with each constant in it that `is_mask` cut to -30000. None if there is no such constant.
  _halved_masks(x, is_mask, depth=8):
    let:
      a, b: "[operand(x, 'x'), operand(x, 'y')]"
      inner(y): _halved_masks(y, is_mask, depth - 1)
      first, second: "[inner(a), inner(b)]"
    cases:
      - {when: fixed(x), emit: "MAXIMUM(x, -30000) if count(x) > 0 and is_mask(x) else None"}
      - {when: depth == 0, emit: None}
      - when: made_by(x, 'RESHAPE')
        let: {y: "inner(operand(x, 'x'))"}
        emit: None if y is None else RESHAPE(y, shape(x))
      - {when: "not made_by(x, 'ADD', 'MUL', 'SELECT_V2')", emit: None}
      - {when: "made_by(x, 'MUL') and not (is_number(a) or is_number(b))", emit: None}
      - {when: first is None and second is None, emit: None}
      - {when: "made_by(x, 'SELECT_V2')", emit: "SELECT_V2(operand(x, 'condition'), given(first, a), given(second, b))"}
      - {when: "made_by(x, 'ADD')", emit: "given(first, a) + given(second, b)"}
      # A factor may be cut if it is the huge one. A huge term that is scaled afterwards might not mask any more.
      - {when: "(is_number(a) and first is not None) or (is_number(b) and second is not None)",
         emit: "given(first, a) * given(second, b)"}
      - emit: None

  # x, with a huge negative border that was padded on and then only moved cut to -65504. None if it has no such border.
  _halved_border(x, depth=4):
    let:
      of(name): operand(x, name)
      y: _halved_border(of('x'), depth - 1)
    cases:
      - when: made_by(x, 'PADV2') and overflows_half(of('value')) and scalar(of('value')) < 0
        emit: PADV2(of('x'), of('pads'), -65504)
      - when: depth == 0 or not made_by(x, 'RESHAPE', 'TRANSPOSE', 'SLICE', 'STRIDED_SLICE') or y is None
        emit: None
      - {when: "made_by(x, 'RESHAPE')", emit: "RESHAPE(y, shape(x))"}
      - {when: "made_by(x, 'TRANSPOSE')", emit: "TRANSPOSE(y, of('perm'))"}
      - {when: "made_by(x, 'SLICE')", emit: "SLICE(y, of('begin'), of('size'))"}
      - emit: |
          STRIDED_SLICE(y, of('begin'), of('end'), of('strides'), begin_mask=of('begin_mask'), end_mask=of('end_mask'))

  _squared_factor(y): |
    operand(y, 'x') if made_by(y, 'SQUARE') or made_by(y, 'MUL') and operand(y, 'x') is operand(y, 'y') else None
  # The tensor whose squares `total` adds up, perhaps in steps, and for no other reader. None if there is none.
  _squared_in(total, is_summed=False):
    let:
      inner(sums): _squared_in(operand(total, 'x'), is_summed or sums)
    cases:
      - {when: "uses(total) != 1 or made_by(total, 'MUL') and operand(total, 'activation') != 'NONE'", emit: None}
      - {when: _squared_factor(total) is not None, emit: _squared_factor(total) if is_summed else None}
      - {when: "made_by(total, 'SUM', 'MEAN') and fixed(operand(total, 'axes'))", emit: inner(True)}
      - when: made_by(total, 'RESHAPE', 'TILE') or made_by(total, 'MUL') and fixed(operand(total, 'y'))
        emit: inner(False)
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
  _with_squares_of(total, x):
    let:
      inner: _with_squares_of(operand(total, 'x'), x)
      reduced(op): op(inner, operand(total, 'axes'), keep_dims=operand(total, 'keep_dims'))
    cases:
      - {when: _squared_factor(total) is not None, emit: x * x}
      - {when: "made_by(total, 'RESHAPE')", emit: "RESHAPE(inner, shape(total))"}
      - {when: "made_by(total, 'TILE')", emit: "TILE(inner, [a // b for a, b in zip(shape(total), shape(inner))])"}
      - {when: "made_by(total, 'MUL')", emit: "inner * operand(total, 'y')"}
      - emit: reduced(SUM if made_by(total, 'SUM') else MEAN)
  # The accelerator makes one kernel of a layer norm along the last axis, and computes that in float32.
  _is_row_mean(y): "made_by(y, 'MEAN') and uses(y) == 1 and shape(y) == [*shape(operand(y, 'x'))[:-1], 1]"
  _is_centred(x): |
    made_by(x, 'SUB') and uses(x) == 3 and _is_row_mean(operand(x, 'y')) and
    operand(operand(x, 'y'), 'x') is operand(x, 'x')
  _is_peak(y): |
    made_by(y, 'MAXIMUM') and made_by(operand(y, 'x'), 'REDUCE_MAX') and made_by(operand(operand(y, 'x'), 'x'), 'ABS')
  _is_over_peak(x): made_by(x, 'DIV') and _is_peak(operand(x, 'y'))

rewrites:
  # A huge mask swallows the scores, so that a row which is hidden whole comes out even. The floor keeps that.
  - name: gpu-masks
    targets: [gpu]
    match: SOFTMAX(x)
    let:
      masked: "_halved_masks(x, lambda c: bounds(c)[0] < -65504)"
    when: [uses(result) == 1, masked is not None]  # a second reader may be looking for the NaN of a row of -inf
    emit: SOFTMAX(MAXIMUM(masked, -15000))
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
      low, finite: "[finite_below(-7000), finite_below(-65504)]"
      is_seen: tensor(REDUCE_MAX(masked, [-1], keep_dims=True) > -15000, 'f32')
    when: made_by(shares, 'SOFTMAX') and operand(shares, 'beta') == 1
    cases:
      - {when: [masked is not None, low is None], emit: "SOFTMAX(MAXIMUM(masked, -15000)) * is_seen"}
      - {when: [masked is None, finite is not None], emit: "SOFTMAX(MAXIMUM(finite, -15000))"}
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
      least: max(sqrt(offset), 2.0 ** -14)
      peak: MAXIMUM(REDUCE_MAX(ABS(x), axes, keep_dims=True), least)
      unit: RESHAPE(peak, shape(total) if is_direct else [shape(x)[0], *[1] * (rank(total) - 1)])
      scaled: _with_squares_of(total, x / peak)
      share: (least / unit) * (least / unit)
      level: scaled if offset == 0 else scaled + (share if least > 2.0 ** -14 else share * (offset / least ** 2))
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
    when: _is_peak(peak) and operand(operand(operand(peak, 'x'), 'x'), 'x') is x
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
      is_tiled: |
        window == [3, 3] and options['stride'] == options['dilation'] == [1, 1] and min(outputs, channels) > 60 and
        prod([(n + 3) // 4 for n in shape(result)[1:3]]) >= 32
      counts: "[n for n in ([4, 3, 5, 2] if depth <= 3072 else [8, 6, 5, 4, 3, 2]) if channels % n == 0]"
      size: channels // counts[0]
      terms: |
        [layer(y, part(w, -1, i * size, size), b if i == counts[0] - 1 else None, **options)
         for i, y in enumerate(SPLIT(rank(x) - 1, x, num_splits=counts[0]))]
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
