# Equal forms that reach XNNPACK's faster float kernels, or keep their data in the cache.
constants:
  _WIDEST_KERNEL: 32  # the output channels that a kernel gives at a time
  _NARROWEST_KERNEL: 16
  _MOST_DEPTHWISE_TAPS: 25

macros:
  # A filter for blocks of outputs, one block for each phase of a transposed convolution's stride.
  _phase_filters(w, stride, taps):
    let:
      outputs, height, width, inputs: shape(w)
      filled: PAD(w, [[0, 0], [0, taps[0] * stride[0] - height], [0, taps[1] * stride[1] - width], [0, 0]])
      phases: RESHAPE(filled, [outputs, taps[0], stride[0], taps[1], stride[1], inputs])
      blocks: RESHAPE(TRANSPOSE(phases, [2, 4, 0, 1, 3, 5]), [prod(stride) * outputs, *taps, inputs])
    emit: fold(flipped, blocks, [axis for axis in [1, 2] if taps[axis - 1] > 1])
  # Phases with fewer taps get a tap of zeros, or with `apart` a convolution of their own.
  phase_blocks(x, w, b, stride, sizes, activation, apart=False):
    about: >-
      A transposed convolution as a plain one whose channels are the phases, and where its result starts once they are
      spread out; or None.
    let:
      outputs, window: "[shape(w)[0], shape(w)[1:3]]"
      taps: "[ceil_div(k, s) for k, s in zip(window, stride)]"
      crop: "[window_overhang(*axis) // 2 for axis in zip(sizes, shape(x)[1:3], window, stride)]"
      before: "[t - 1 - c // s for t, c, s in zip(taps, crop, stride)]"
      offset: "[c % s for c, s in zip(crop, stride)]"
      steps: "[ceil_div(size + skip, s) for size, skip, s in zip(sizes, offset, stride)]"
      after: "[m + t - 1 - p - n for m, t, p, n in zip(steps, taps, before, shape(x)[1:3])]"
      full: "[k - (t - 1) * s for k, t, s in zip(window, taps, stride)]"  # how many phases have all the taps
      # `number` phases from `first` on, without the leading taps that they lack along each axis.
      phases(first, number, lacking):
        let:
          filter: part(_phase_filters(w, stride, taps), 0, first * outputs, number * outputs)
          pads: "[p - n for p, n in zip(before, lacking)]"
          seen: x[:, max(-pads[0], 0):, max(-pads[1], 0):]
          padded: pad_spatial(seen, [max(p, 0) for p in pads], after)
          bias: None if b is None else TILE(b, [number])
        emit: CONV_2D(padded, filter[:, lacking[0]:, lacking[1]:], bias, activation=activation)
      # In each row of phases, those with all the taps come first, and then those that lack one.
      column_runs: "[[0, full[1]], [full[1], stride[1] - full[1]]]"
      run(row, column, number): phases(row * stride[1] + column, number, [int(row >= full[0]), int(column > 0)])
      runs: "[run(row, column, number) for row in range(stride[0]) for column, number in column_runs if number > 0]"
      blocks: joined_by_fives(runs, 3) if apart and full != stride else phases(0, prod(stride), [0, 0])
    emit: "[blocks if fixed([*before, *after, *offset]) and min([*before, *after]) >= 0 else None, offset]"
  _as_rows(x): RESHAPE(x, [*shape(x)[:-2], prod(shape(x)[-2:])])
  some_biases(b, first, n):
    about: "`n` biases from `first` on, or None for None."
    emit: None if b is None else part(b, -1, first, n)
  # n channels of x. Where nothing else needs the others, the layer that makes x gives only these, and none is copied.
  _some_channels(x, first, n, readers=1):
    let:
      some(y, readers=1): _some_channels(y, first, n, readers)
    cases:
      - {when: fixed(x) or uses(x) != readers, emit: "part(x, -1, first, n)"}
      - match: {x: HARD_SWISH(inner)}
        emit: HARD_SWISH(some(inner))
      - match: {x: "ADD(inner, shift, activation=activation)"}
        when: [is_number(shift), "shift is operand(x, 'y')"]
        emit: ADD(some(inner), shift, activation=activation)
      - match: {x: "MUL(inner, gate, activation=activation)", gate: LOGISTIC(inner)}
        when: [uses(gate) == 1, "gate is operand(x, 'y')"]
        emit: MUL(some(inner, 2), LOGISTIC(some(inner, 2)), activation=activation)
      - match: {x: "CONV_2D(inner, filter, bias, stride=[1, 1], activation=activation, **_)"}
        when: shape(filter)[1:] == [1, 1, shape(inner)[3]] and adjustable(filter) and adjustable(bias)
        emit: CONV_2D(inner, part(filter, 0, first, n), part(bias, 0, first, n), activation=activation)
      - emit: part(x, -1, first, n)
  # Whether a layer is a matrix product that is deep enough to pay for a copy of its result.
  _is_deep_product(result, x, w, b):
    let:
      is_product: made_by(result, 'CONV_2D', 'FULLY_CONNECTED') and shape(x)[-1] == shape(w)[-1]
      depth: prod(shape(w)[1:])
      is_deep: depth >= 72 and not surely(count(result) * depth < 2 ** 17)
    emit: is_product and is_deep and adjustable(w) and adjustable(b)

rewrites:
  - &by_phases
    name: transposed-as-convolution  # XNNPACK's own kernel is about three times slower
    stage: tune
    match: TRANSPOSE_CONV(target, w, x, b, stride=stride, padding=padding, activation=activation)
    let:
      blocks, offset: phase_blocks(x, w, b, stride, shape(result)[1:3], activation, apart=True)
      whole: "[shape(x)[0], shape(blocks)[1] * stride[0], shape(blocks)[2] * stride[1], shape(w)[0]]"
      spread: RESHAPE(blocks, whole) if stride[0] == 1 else DEPTH_TO_SPACE(blocks, block_size=stride[0])
      can_spread: stride[0] in [1, stride[1]] and stride[0] <= 8
      has_no_gaps: all([k >= s for k, s in zip(shape(w)[1:3], stride)])
    when:
      - &has_phases adjustable(w) and adjustable(b) and can_spread and has_no_gaps and blocks is not None
    emit: SLICE(spread, [0, *offset, 0], shape(result))
    examples:
      - x: f32[1, 3, 2, 4]
        w: const f32[5, 2, 2, 4]
        graph: RELU(TRANSPOSE_CONV([1, 6, 4, 5], w, x, [1, 2, 3, 4, 5], stride=[2, 2]))
      - x: f32[2, 3, 2, 4]
        w: const f32[3, 4, 3, 4]
        graph: TRANSPOSE_CONV([2, 6, 4, 3], w, x, stride=[2, 2], padding='SAME')
      - {x: "f32[1, 2, 3, 2]", w: "const f32[3, 2, 7, 2]", graph: "TRANSPOSE_CONV([1, 3, 15, 3], w, x, stride=[1, 3])"}
      - {x: "f32[1, 2, 3, 2]", w: "const f32[3, 4, 5, 2]", graph: "TRANSPOSE_CONV([1, 7, 11, 3], w, x, stride=[3, 3])"}
  - <<: *by_phases
    name: open-transposed-as-convolution  # the builtin gives its result an open size only when it runs
    stage: finish
    when: [not fixed(target), *has_phases]
    examples:
      - x: f32[1, h=3, w=2, 4]
        w: const f32[3, 3, 3, 4]
        graph: TRANSPOSE_CONV([1, *[2 * n for n in shape(x)[1:3]], 3], w, x, stride=[2, 2], padding='SAME')

  # The widest kernels give 32 channels at a time. A layer that does not fill them runs in narrower, slower ones.
  - name: odd-channels-apart
    stage: tune
    match: weighted(x=x, filter=w, bias=b, **others)
    let:
      channels: shape(w)[0]
      odd: channels % _WIDEST_KERNEL
      layer(first, n): weighted(x=x, filter=part(w, 0, first, n), bias=some_biases(b, first, n), **others)
    when:
      - 0 < odd <= _NARROWEST_KERNEL and _WIDEST_KERNEL < channels < (3200 if prod(shape(w)[1:-1]) == 1 else 128)
      - _is_deep_product(result, x, w, b)
    emit: joined([layer(0, channels - odd), layer(channels - odd, odd)], -1)
    examples:
      - {x: "f32[40, 96]", w: "const f32[40, 96]", b: "const f32[40]", graph: "RELU(FULLY_CONNECTED(x, w, b))"}
      - {x: "f32[1, 8, 8, 8]", w: "const f32[48, 3, 3, 8]", graph: "CONV_2D(x, w, padding='SAME')"}
  - name: channels-filled-up
    stage: tune
    match: weighted(x=x, filter=w, bias=b, **others)
    let:
      missing: _WIDEST_KERNEL - shape(w)[0]
      filled(c): None if c is None else PAD(c, replaced([[0, 0]] * rank(c), 0, [0, missing]))
    when: ["_NARROWEST_KERNEL < shape(w)[0] < _WIDEST_KERNEL", "_is_deep_product(result, x, w, b)"]
    emit: part(weighted(x=x, filter=filled(w), bias=filled(b), **others), -1, 0, shape(w)[0])
    examples: [{x: "f32[1, 9, 9, 8]", w: "const f32[24, 3, 3, 8]", graph: "CONV_2D(x, w, padding='SAME') + 1"}]

  - name: few-outputs-side-by-side  # the narrowest kernels give 16 channels, and neighbours share most of their inputs
    stage: tune
    targets: [xnnpack]
    match: CONV_2D(x, w, b, padding=padding, activation=activation, stride=stride, dilation=[1, 1])
    let:
      outputs, height, width, inputs: shape(w)
      growth(n): 4 * outputs * height * inputs * (n * (width + n - 1) - width)
      most: _NARROWEST_KERNEL // outputs
      each: max([n for n in range(1, most + 1) if shape(result)[2] % n == 0 and growth(n) <= 2 ** 18])
      shifted: "[PAD(w, [[0, 0], [0, 0], [i, each - 1 - i], [0, 0]]) for i in range(each)]"
      blocks: |
        CONV_2D(x, joined(shifted, 0), TILE(b, [each]), padding=padding, activation=activation,
                stride=[stride[0], each])
    when:
      - 0 < shape(w)[0] <= 4 and shape(w)[2] > 1 and stride[1] == 1 and fixed(shape(x)[1:]) and shape(x)[3] == inputs
      - inputs >= 8
      - each > 1 and adjustable(w) and adjustable(b) and prod(shape(result)[1:3]) * count(w) >= 2 ** 17 * outputs // 8
    grows: growth(each)
    emit: RESHAPE(blocks, shape(result))
    examples:
      - {x: "f32[n=2, 16, 20, 8]", w: "const f32[3, 3, 3, 8]", graph: "RELU(CONV_2D(x, w, padding='SAME') + 1)"}
      - {x: "f32[1, 40, 19, 8]", w: "const f32[1, 2, 4, 8]", graph: "CONV_2D(x, w, stride=[2, 1])"}
      - {x: "f32[1, 16, 20, 8]", w: "const f32[4, 2, 4, 8]", graph: "CONV_2D(x, w, padding='SAME')"}

  - name: multiplier-apart  # the depthwise kernels give one output for each input, and what serves for more is slow
    stage: tune
    match: |
      DEPTHWISE_CONV_2D(x, w, b, depth_multiplier=n, padding=padding, stride=stride, dilation=dilation,
                        activation=activation)
    let:
      channels: shape(x)[3]
      nth(c, i): RESHAPE(part(RESHAPE(c, [-1, n]), 1, i, 1), replaced(shape(c), -1, channels))
      layer(i): |
        DEPTHWISE_CONV_2D(x, nth(w, i), nth(b, i), padding=padding, stride=stride, dilation=dilation,
                          activation=activation)
      layers: joined([RESHAPE(layer(i), [1, -1]) for i in range(n)], 0)
    when:
      - 2 <= n <= 4 and fixed(shape(x)[1:]) and channels >= 16 and min(shape(w)[1:3]) >= 3
      - adjustable(w) and adjustable(b) and prod(shape(result)[1:]) >= 2048
    emit: RESHAPE(swapped_last(layers), shape(result))
    examples:
      - x: f32[n=2, 13, 15, 24]
        w: const f32[1, 3, 3, 72]
        b: const f32[72]
        graph: RELU(DEPTHWISE_CONV_2D(x, w, b, depth_multiplier=3, padding='SAME', stride=[2, 2]))
  - name: large-window-in-strips  # the depthwise kernels take 25 taps, and what serves for more is ten times slower
    targets: [xnnpack]
    stage: tune
    regroups: true
    match: DEPTHWISE_CONV_2D(x, w, b, padding=padding, stride=stride, dilation=dilation, activation=activation)
    let:
      window: shape(w)[1:3]
      axis: 1 if window[0] > 1 else 2
      length: shape(w)[axis]
      each: max(_MOST_DEPTHWISE_TAPS * length // prod(window), 1)
      missing: image_overhang(x, result, window_reach(window, dilation), stride) if padding == 'SAME' else [0, 0]
      padded: pad_evenly(x, missing)
      strip(first):
        let:
          taps: min(each, length - first)
          gap: dilation[axis - 1]
          seen: part(padded, axis, first * gap, shape(padded)[axis] - (length - taps) * gap)
        emit: |
          DEPTHWISE_CONV_2D(seen, part(w, axis, first, taps), None if first else b, stride=stride, dilation=dilation)
      strips: "[strip(first) for first in range(0, length, each)]"
    when: [_MOST_DEPTHWISE_TAPS < prod(window) <= 1024, adjustable(w), fixed(missing)]
    emit: ADD(fold(ADD, strips[0], strips[1:-1]), strips[-1], activation=activation)
    examples:
      - {x: "f32[n=2, 8, 9, 3]", w: "const f32[1, 7, 7, 3]", graph: "RELU(DEPTHWISE_CONV_2D(x, w, padding='SAME') + 1)"}
      - x: f32[1, 8, 9, 2]
        w: const f32[1, 2, 31, 2]
        graph: DEPTHWISE_CONV_2D(x, w, [1, 2], padding='SAME', stride=[2, 3], dilation=[3, 2])
      - {x: "f32[1, 1, n=40, 2]", w: "const f32[1, 1, 31, 2]", graph: "DEPTHWISE_CONV_2D(x, w, stride=[1, 2])"}
  - name: wide-window-in-groups  # so that the filter and the inputs of one window stay in the first cache
    stage: tune
    match: DEPTHWISE_CONV_2D(PAD(x, pads) or x, w, b, depth_multiplier=1, **options)
    let:
      channels: shape(w)[3]
      each: 32 * ceil_div(channels, 32 * ceil_div(channels, 192))
      group(first):
        let:
          some(y): _some_channels(y, first, min(each, channels - first))
        emit: DEPTHWISE_CONV_2D(some(x) if pads is None else PAD(some(x), pads), some(w), some(b), **options)
    when:
      - channels > 256 and 9 < prod(shape(w)[1:3]) <= _MOST_DEPTHWISE_TAPS
      - fixed(shape(x)) and shape(x)[3] == channels and adjustable(w) and adjustable(b)
      - prod(shape(result)[:3]) >= 32
    emit: joined_by_fives([group(first) for first in range(0, channels, each)], 3)
    examples:
      - {x: "f32[1, 6, 6, 264]", w: "const f32[1, 5, 5, 264]", graph: "DEPTHWISE_CONV_2D(x, w, padding='SAME') + 1"}
      - x: f32[1, 6, 6, 3]
        v: const f32[288, 1, 1, 3]
        w: const f32[1, 5, 5, 288]
        graph: DEPTHWISE_CONV_2D(HARD_SWISH(onnx.Swish(CONV_2D(x, v) + 1)) + 2, w, padding='SAME')
      - x: f32[1, 12, 12, 272]
        w: const f32[1, 5, 5, 272]
        graph: DEPTHWISE_CONV_2D(pad_spatial(x, [2, 2], [2, 2]), w, stride=[2, 2])

  - name: affine-in-one-pass
    targets: [xnnpack]  # the kernel's spare taps spread a NaN
    stage: restructure
    regroups: true
    match: ADD(x * a, b, activation=activation)
    let:
      channels: shape(x)[3]
    when:
      - rank(x) == 4 and is_float(x) and fixed(shape(x)) and shape(x) == shape(result)
      - channels >= 16 and count(x) >= 4096 and by_channel(a) and by_channel(b) and adjustable(a) and adjustable(b)
      - shift_may_move(x, b, 1)  # the kernel does not round the product
    emit: |
      DEPTHWISE_CONV_2D(x, RESHAPE(channel_vector(a, channels), [1, 1, 1, channels]), channel_vector(b, channels),
                        activation=activation)
    examples:
      - x: f32[1, 16, 16, 2]
        w: const f32[16, 1, 1, 2]
        a: const f32[16]
        b: const f32[1, 16]
        graph: RELU(TANH(CONV_2D(x, w)) * a + b)
  - name: floor-before-leaky-relu  # XNNPACK merges it into the layer before
    stage: restructure
    regroups: true
    match: MAXIMUM(LEAKY_RELU(x, alpha=alpha), floor)
    when: [is_number(floor), alpha > 1e-6, -1e30 < scalar(floor) < 0]
    emit: LEAKY_RELU(MAXIMUM(x, scalar(floor) / alpha), alpha=alpha)
    examples: [{x: "f32[2, 9] in -5..5", alpha: 0.2, floor: -0.4}]

  - name: attention-by-heads  # the scores of all heads together would not stay in the cache
    stage: restructure
    match: |
      BATCH_MATMUL(SOFTMAX(BATCH_MATMUL(q, k, **scoring) or BATCH_MATMUL(q, k, **scoring) + mask), v, **mixing)
    let:
      scores: shape(operand(result, 'x'))
      heads: scores[-3]
      each: max(2 ** 18 * heads // prod(scores), ceil_div(heads, 16))
      some(x, first): x if rank(x) < 3 or shape(x)[-3] == 1 else part(x, -3, first, min(each, heads - first))
      attend(first):
        let:
          product: BATCH_MATMUL(some(q, first), some(k, first), **scoring)
        emit: BATCH_MATMUL(SOFTMAX(product if mask is None else product + some(mask, first)), some(v, first), **mixing)
    when:
      - len(scores) >= 3 and fixed([*scores, *shape(q), *shape(k), *shape(v), *shape(given(mask, q))])
      - heads > 1 and prod(scores) >= 2 ** 21 and min(scores[-2:]) >= 256
    emit: joined_by_fives([attend(first) for first in range(0, heads, each)], rank(result) - 3)
    examples:
      - {q: "f32[1, 8, 512, 2]", k: "f32[1, 8, 2, 512]", v: "f32[1, 8, 512, 3]", graph: SOFTMAX(q @ k) @ v}
      - q: f32[3, 900, 2]
        k: f32[1, 2, 900]
        mask: f32[3, 1, 900]
        graph: SOFTMAX(q @ k + mask) @ swapped_last(k)

  # XNNPACK calls a kernel for each run of elements that it treats alike, so runs of a few channels are slow.
  - name: padding-by-rows  # a convolution takes the padding in, but a pool does not
    stage: tune
    match: pools(PAD(x, pads), **options)
    let:
      batch, rows, columns, channels: values(pads)
      padded: PAD(_as_rows(x), [batch, rows, [n * shape(x)[3] for n in columns]])
    when: ["fixed([pads, *shape(x)[1:]])", "channels == [0, 0]", any(columns), "prod(shape(x)[1:]) > 0"]
    emit: pools(RESHAPE(padded, shape(operand(result, 'x'))), **options)
    examples:
      - {x: "f32[n=2, 6, 4, 3]", graph: "MAX_POOL_2D(pad_spatial(x, [1, 2], [0, 1]), window=[3, 3], stride=[2, 2])"}
  - name: columns-by-transpose  # as for the even and the odd channels. All slices of x share the one transpose
    stage: tune
    match: [SLICE(x, begin, size), "STRIDED_SLICE(x, begin, end, steps)"]
    let:
      columns: shape(x)[-1] if steps is None else flat(steps)[-1]
      first: flat(begin)[-1]
      rows: swapped_last(RESHAPE(x, [-1, columns]))
    when:
      - is_float(x) and rank(x) > 1 and fixed([begin, given(steps, 1), *shape(x)]) and count(result) >= 1024
      - 0 <= first < columns <= 4 and shape(x)[:-1] == shape(result)[:-1]
      - columns * shape(result)[-1] == shape(x)[-1]
      - steps is None or all_equal(steps[:-1], 1)
    emit: RESHAPE(part(rows, 0, first, 1), shape(result))
    examples:
      - {x: "f32[32, 33, 2]", graph: "[x[:, :, :1], x[:, :, 1:]]"}
      - {x: "f32[128, 24]", graph: "x[:, 1::3]"}
  - name: large-maximum-by-axes
    stage: tune
    match: MAX_POOL_2D(x, window=window, stride=[1, 1], padding=padding, activation=activation)
    when: prod(window) > 2 * sum(window)
    emit: |
      MAX_POOL_2D(MAX_POOL_2D(x, window=[window[0], 1], padding=padding), window=[1, window[1]], padding=padding,
                  activation=activation)
    examples: [{x: "f32[n=2, 7, 8, 3]", graph: "MAX_POOL_2D(x, window=[5, 6], padding='SAME')"}]
  - name: short-softmax-in-steps  # the exponential then runs over all rows at once
    stage: tune
    regroups: true
    match: SOFTMAX(x)
    let:
      length, axes: "[shape(x)[-1], [rank(x) - 1]]"
      powers: EXP(x - REDUCE_MAX(x, axes, keep_dims=True))
    when:
      - fixed(length) and (1 < length <= 16 or 16 < length < 64 and length % 16 > 0)
      - not surely(count(x) < 128 * length)
      - uses(result) == 1  # a guard against NaN reads it again, and must find it whole
    emit: powers / SUM(powers, axes, keep_dims=True)
    examples: [{x: "f32[200, 3] in -200..200"}, {x: "f32[n=2, 2] = [-inf, 0, -3e38, 1]"}]
  - name: few-channels-by-rows
    stage: tune
    match: broadcasts(x, y, **options)
    let:
      is_image_first: surely(count(y) <= 16)
      image, vector: "[x, y] if is_image_first else [y, x]"
      width, channels: shape(image)[-2:]
      row: RESHAPE(repeated_runs(vector, channels, width), [width * channels])
    when:
      - rank(result) >= 3 and 1 < shape(result)[-1] <= 16 and dtype(x) == 'f32' and shape(image) == shape(result)
      - made_by(result, 'ADD', 'SUB', 'MUL', 'DIV') and fixed(shape(image)[1:]) and shape(vector)[-1:] == [channels]
      - channels == count(vector) and 16 <= width <= 2048 and prod(shape(image)[-3:-1]) >= 2048
    emit: |
      RESHAPE(broadcasts(_as_rows(x), row, **options) if is_image_first else broadcasts(row, _as_rows(y), **options),
              shape(result))
    examples:
      - {x: "f32[n=2, 64, 32, 3]", y: "const f32[3]", graph: "RELU(x - y)"}
      - {x: "f32[64, 32, 3]", y: "f32[1, 1, 3]", graph: "y - x"}
