# Forms that an Ethos-U runs in fewer cycles. Costs are Vela's for the U55-128, in cycles for each element written:
# a layer 0.5 or a 128th of its products, a maximum 0.5, a product 0.75, a table or a copy 1, a sum 1.5.
macros:
  _ethos_divisor(n, most): max([d for d in range(1, min(n, most) + 1) if n % d == 0])
  _ethos_as_image(x): x if rank(x) == 4 else RESHAPE(x, [1, *_ethos_square(count(x) // shape(x)[-1]), shape(x)[-1]])
  _ethos_square(n): "[_ethos_divisor(n, floor(sqrt(n))), n // _ethos_divisor(n, floor(sqrt(n)))]"
  # Whether c holds a moderate number for each channel of x, which has enough rows to read it many times.
  _ethos_by_channel(x, c):
    let:
      is_per_channel: is_float(x) and by_channel(c) and not fixed(x) and rank(x) > 1 and 1 < count(c) == shape(x)[-1]
    emit: is_per_channel and count(x) >= 16 * count(c) and bounds(ABS(c))[1] < 4096
  ethos_restored(x, factors):
    about: Each channel of x times its factor, by one op that the Ethos-U takes.
    emit: |
      DEPTHWISE_CONV_2D(x, [[[flat(factors)]]], [0.0] * count(factors)) if rank(x) == 4 else MUL(x, factors)
  # A mean or a sum over neighbouring axes, as the sizes before them, of them and after them.
  _ethos_reduced(x, axes):
    let:
      gone: sorted([axis % rank(x) for axis in flat(axes)])
    cases:
      - when: [is_float(x), fixed(axes), count(x) > 0, "gone == range(gone[0], gone[-1] + 1)"]
        emit: "[prod(shape(x)[:gone[0]]), prod(pick(shape(x), gone)), prod(shape(x)[gone[-1] + 1:])]"
      - emit: "[0, 0, 0]"
  # Some channels of x, taken from before the concatenations that joined them; or None if there are none.
  _ethos_channels(x, start, length):
    cases:
      - match: {x: "CONCATENATION(*parts, axis=axis)"}
        let:
          starts: "[sum([shape(y)[-1] for y in parts[:i]]) for i in range(len(parts))]"
          found: "[y for y, first in zip(parts, starts) if [first, shape(y)[-1]] == [start, length]]"
          of_each: "[_ethos_channels(y, start, length) for y in parts]"
        cases:
          - {when: axis % rank(x) == rank(x) - 1, emit: "found[0] if found else None"}
          - {when: "all([y is not None for y in of_each])", emit: "CONCATENATION(of_each, axis=axis)"}
      - match: {x: "RESHAPE(source, _)"}
        let:
          found: _ethos_channels(source, start, length)
        when: shape(source)[-1:] == shape(x)[-1:] and found is not None
        emit: RESHAPE(found, [*shape(x)[:-1], length])
      - emit: None

rewrites:
  # The array reads 8 channels at a time, and takes a stride above 3 one result at a time. So the pixels that one
  # step passes become channels of one pixel.
  - name: ethos-pixels-as-channels
    targets: [ethos]
    stage: finish
    match:
      - CONV_2D(PAD(x, pads), w, b, stride=stride, padding='VALID', activation=activation)
      - CONV_2D(x, w, b, stride=stride, padding=padding, activation=activation)
    let:
      width, depth: shape(x)[2:]
      window: shape(w)[1:3]
      is_thin: depth * stride[1] <= 8 and width % stride[1] == 0
      down: stride[0] if stride[0] > ETHOS_LONGEST_STRIDE else 1
      across: stride[1] if stride[1] > ETHOS_LONGEST_STRIDE or is_thin else 1
      joins: "[down, across]"
      steps: "[s // j for s, j in zip(stride, joins)]"
      before: |
        [total // 2 for total in ethos_overhang(x, result, window, stride)] if pads is None else
        [pair[0] for pair in values(pads)[1:3]]
      leads: "[-n % j for n, j in zip(before, joins)]"  # zero taps, so that a window starts at a joined pixel
      taps: "[ceil_div(lead + k, j) for lead, k, j in zip(leads, window, joins)]"
      as_channels(y, lead):
        let:
          rows, columns: "[ceil_div(a + n, j) for a, n, j in zip(lead, shape(y)[1:3], joins)]"
          whole: pad_spatial(y, lead, [-(a + n) % j for a, n, j in zip(lead, shape(y)[1:3], joins)])
          blocks: RESHAPE(whole, [shape(y)[0] * rows, down, columns, across * depth])
        emit: |
          RESHAPE(TRANSPOSE(blocks, [0, 2, 1, 3]) if down > 1 else whole,
                  [shape(y)[0], rows, columns, down * across * depth])
      image: as_channels(x, [0, 0])
      first: "[ceil_div(n, j) for n, j in zip(before, joins)]"
      last: "[max(total - n, 0) for total, n in zip(ethos_overhang(image, result, taps, steps), first)]"
      dense: CONV_2D(pad_spatial(image, first, last), as_channels(w, leads), b, stride=steps, activation=activation)
    when:
      - integers and fixed(w) and shape(w)[3] == depth and joins != [1, 1] and shape(result)[1:3] != [1, 1]
      - pads is None or (fixed(pads) and values(pads)[0] == values(pads)[3] == [0, 0])
    emit: SLICE(dense, [0, 0, 0, 0], shape(result))
    examples:
      - {x: "f32[1, 8, 8, 3]", w: "const f32[4, 7, 7, 3]", integers: i8, target: ethos-u55,
         graph: "CONV_2D(pad_spatial(x, [3, 3], [3, 3]), w, stride=[2, 2])"}
      - {x: "f32[1, 7, 6, 1]", w: "const f32[4, 3, 5, 1]", integers: i8, target: ethos-u55,
         graph: "CONV_2D(x, w, stride=[2, 2], padding='SAME')"}
      - {x: "f32[2, 14, 17, 3]", w: "const f32[4, 7, 3, 3]", integers: i8, target: ethos-u55,
         graph: "CONV_2D(pad_spatial(x, [3, 1], [2, 0]), w, stride=[4, 5])"}
  # Vela fills the gaps of a dilation above 2 with zero weights, and multiplies by them all.
  - name: ethos-taps-as-channels
    targets: [ethos]
    stage: finish
    match: CONV_2D(x, w, b, dilation=dilation, padding=padding, activation=activation)
    let:
      units, rows, columns, depth: shape(w)
      results: shape(result)[1:3]
      before: "[total // 2 for total in ethos_overhang(x, result, window_reach([rows, columns], dilation), [1, 1])]"
      offsets(i, j): "[i * dilation[0] - before[0], j * dilation[1] - before[1]]"
      is_read(i, j): all([-n < at < size for at, n, size in zip(offsets(i, j), results, shape(x)[1:3])])
      taps: "[[i, j] for i in range(rows) for j in range(columns) if is_read(i, j)]"
      shifted(at):
        let:
          stops: "[min(a + n, size) for a, n, size in zip(at, results, shape(x)[1:3])]"
          seen: sliced(x, [1, 2], [max(a, 0) for a in at], stops, [1, 1])
        emit: pad_spatial(seen, [max(-a, 0) for a in at], [a + n - stop for a, n, stop in zip(at, results, stops)])
      inputs: joined([shifted(offsets(i, j)) for i, j in taps], 3)
      filter: joined([w[:, i:i + 1, j:j + 1] for i, j in taps], 3)
      filled: prod([(k - 1) * (d if d % 2 else d // 2) + 1 for k, d in zip([rows, columns], dilation)])
    when:
      - integers and fixed(w) and depth == shape(x)[3] and max(dilation) > 2 and rows * columns <= 32
      - taps and len(taps) * (units + 384) < filled * units  # a padded copy costs as much as 384 filters
    emit: CONV_2D(inputs, filter, b, activation=activation)
    examples:
      - {x: "f32[1, 5, 14, 2]", w: "const f32[16, 3, 3, 2]", integers: i8, target: ethos-u55,
         graph: "CONV_2D(x, w, dilation=[11, 7], padding='SAME')"}
      - {x: "f32[1, 1, 90, 2]", w: "const f32[64, 1, 3, 2]", integers: i8, target: ethos-u55,
         graph: "CONV_2D(x, w, dilation=[1, 32])"}
  # Vela writes the results of a depth multiplier channel by channel, and aborts if they are joined or padded.
  - name: ethos-repeated-channels
    targets: [ethos]
    stage: finish
    match:
      - DEPTHWISE_CONV_2D(PAD(x, pads), w, b, depth_multiplier=times, **options)
      - DEPTHWISE_CONV_2D(x, w, b, depth_multiplier=times, **options)
    let:
      matrix: GATHER(ethos_identity(shape(x)[3]), [i // times for i in range(shape(w)[3])])
      repeated: FULLY_CONNECTED(x, matrix)
    when:
      - integers and times > 1 and 1 < shape(x)[3] == shape(w)[3] // times and fixed(matrix)
    emit: DEPTHWISE_CONV_2D(repeated if pads is None else PAD(repeated, pads), w, b, **options)
    examples:
      - {x: "f32[1, 4, 5, 2]", w: "const f32[1, 3, 3, 6]", integers: i8, target: ethos-u55,
         graph: "DEPTHWISE_CONV_2D(pad_spatial(x, [2, 0], [0, 1]), w, depth_multiplier=3)"}

  # A constant operand is read from flash for every pixel, at 6 cycles an element. A filter is read once.
  - name: ethos-affine-as-layer
    targets: [ethos]
    stage: finish
    match:
      - ADD(DEPTHWISE_CONV_2D(image, w, b) or RESHAPE(DEPTHWISE_CONV_2D(image, w, b), _), shift, activation=activation)
      - ADD(x, shift, activation=activation)
      - MUL(x, scale, activation=activation)
    let:
      channels: shape(result)[-1]
      filter: RESHAPE(channel_vector(like(given(scale, 1), result), channels), [1, 1, 1, channels])
      bias: channel_vector(like(given(shift, 0), result), channels)
      layer: |
        DEPTHWISE_CONV_2D(_ethos_as_image(x), filter, bias, activation=activation) if image is None else
        DEPTHWISE_CONV_2D(image, w, b + bias, activation=activation)
    when:
      - integers and _ethos_by_channel(result, given(scale, shift))
      - shape(x) == shape(result) if image is None else fixed(b) and count(b) == channels
    emit: RESHAPE(layer, shape(result))
    examples:
      - {x: "f32[1, 4, 4, 3]", a: "const f32[3]", c: "const f32[3]", graph: RELU(x * a + c), integers: i8,
         target: ethos-u55}
      - {x: "f32[2, 9, 3]", a: "const f32[3]", c: "const f32[3]", graph: x * a + c, integers: i8, target: ethos-u55}
  - name: ethos-slopes-as-layer
    targets: [ethos]
    stage: finish
    match: PRELU(x, slope)
    when: ["integers and _ethos_by_channel(x, slope)", "bounds(slope)[1] <= 1"]
    emit: MAXIMUM(x, x * slope)
    examples: [{x: "f32[1, 4, 4, 3]", slope: "const f32[3] in -1..1", integers: i8, target: ethos-u55}]

  # Vela sums into one place at a time, which leaves most of the array idle. A layer sums many side by side.
  - name: ethos-sums-of-rows
    targets: [ethos]
    stage: finish
    match: reduces(x, axes, keep_dims=_)
    let:
      outer, length, inner: _ethos_reduced(x, axes)
      # A reshape may cost a copy.
      run: shape(x)[-1] if 8 <= shape(x)[-1] <= ETHOS_LONGEST_SUM else _ethos_divisor(length, ETHOS_LONGEST_SUM)
      weights: FILL([1, run], 1 / run if made_by(result, 'MEAN') else 1.0)
      sums: FULLY_CONNECTED(x if run == shape(x)[-1] else RESHAPE(x, [count(x) // run, run]), weights)
      rest: RESHAPE(sums, [outer, length // run])
    when: integers and made_by(result, 'MEAN', 'SUM') and inner == 1 and run > 1 and count(x) >= 256
    emit: RESHAPE(sums if run == length else reduces(rest, [1]), shape(result))
    examples:
      - {x: "f32[2, 9, 16]", graph: "MEAN(x, [2])", integers: i8, target: ethos-u55}
      - {x: "f32[2, 5000]", graph: "SUM(x, [1])", integers: i8, target: ethos-u55}
  - name: ethos-sums-of-columns
    targets: [ethos]
    stage: finish
    match: reduces(x, axes, keep_dims=_)
    let:
      outer, length, inner: _ethos_reduced(x, axes)
      is_image: rank(x) == 4 and [outer, inner] == [shape(x)[0], shape(x)[3]] and 4 <= shape(x)[1] <= 1024
      rows: shape(x)[1] if is_image else _ethos_divisor(length, 64)
      depth: shape(x)[-1] if shape(x)[-1] > 1 else inner
      weights: FILL([1, rows, 1, depth], 1 / rows if made_by(result, 'MEAN') else 1.0)
      sums: DEPTHWISE_CONV_2D(RESHAPE(x, [outer, rows, length // rows * inner // depth, depth]), weights)
      rest: RESHAPE(sums, [1, outer, length // rows, inner])
    when:
      - integers and made_by(result, 'MEAN', 'SUM') and inner > 1 and rows > 1 and fixed(weights)
      - length // rows * inner // depth >= 4 or length > 64
    emit: RESHAPE(sums if rows == length else reduces(rest, [2], keep_dims=True), shape(result))
    examples:
      - {x: "f32[1, 7, 5, 3]", graph: "MEAN(x, [1, 2])", integers: i8, target: ethos-u55}
      - {x: "f32[2, 70, 66, 2]", graph: "MEAN(x, [1, 2])", integers: i8, target: ethos-u55}
      - {x: "f32[1, 2, 5, 3]", graph: "SUM(x, [1])", integers: i8, target: ethos-u55}
  - name: ethos-window-by-axes  # a pool takes a quarter of a cycle for each tap, and at least one
    targets: [ethos]
    stage: finish
    match: MAX_POOL_2D(x, window=window, stride=stride, padding=padding, activation=activation)
    let:
      columns: MAX_POOL_2D(x, window=[window[0], 1], stride=[stride[0], 1], padding=padding)
    when: integers and 4 * (max(window[0], 4) * stride[1] + max(window[1], 4)) <= 3 * prod(window)
    emit: MAX_POOL_2D(columns, window=[1, window[1]], stride=[1, stride[1]], padding=padding, activation=activation)
    examples:
      - {x: "f32[1, 7, 8, 2]", graph: "MAX_POOL_2D(x, window=[5, 6], stride=[2, 1], padding='SAME')", integers: i8,
         target: ethos-u55}

  # Vela's own softmax takes 20 cycles an element, in 32 bits. This one stays in 16 from the difference on.
  - name: ethos-short-softmax
    targets: [ethos-u55]
    stage: finish
    match: SOFTMAX(x)
    let:
      length: shape(x)[-1]
      rows: count(x) // length
      image: RESHAPE(x, [1, *_ethos_square(rows), length])
      largest: MAX_POOL_2D(swapped_last(image), window=[1, length])
      powers: EXP(MAXIMUM(image - RESHAPE(largest, [*shape(image)[:3], 1]), -14))  # keeps the table fine
      root: RSQRT(FULLY_CONNECTED(powers, FILL([1, length], 1.0)))
    when:
      - integers == 'i8' and 8 <= length <= 32  # longer sums outgrow the table of RSQRT
      - 256 <= rows <= ETHOS_LONGEST_AXIS
      - not made_by(x, 'ADD', 'SELECT_V2')  # masked scores keep more in the stock op
    emit: RESHAPE(powers * (root * root), shape(x))
    examples: [{x: "f32[1, 64, 4, 16] in -9..9", integers: i8}]

  - name: ethos-channels-before-joining  # as in a detector's head, whose parts also keep their own scales that way
    targets: [ethos]
    match: SLICE(x, begin, size)
    let:
      found: _ethos_channels(x, flat(begin)[-1], shape(result)[-1])
    when: [integers, fixed(begin), "shape(result)[:-1] == shape(x)[:-1]", found is not None]
    emit: found
    examples:
      - {x: "f32[1, 2, 2, 3]", y: "f32[1, 2, 2, 2]", integers: i8, target: ethos-u55,
         graph: "joined([RESHAPE(joined([x, y], 3), [1, 4, 5]), RESHAPE(joined([-x, -y], 3), [1, 4, 5])], 1)[:, :, 3:]"}
