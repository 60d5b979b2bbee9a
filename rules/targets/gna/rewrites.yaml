# Brings ops into GNA's few layers. The target's `edges` then add the identities, diagonals and copies.
constants:
  _LONGEST_PIECE: GNA_MOST_INPUTS // GNA_BOUNDARY * GNA_BOUNDARY  # so that the next piece starts at a boundary
  _MOST_FILTER_WEIGHTS: 2 ** 25
  _FILTER_BLOCK: 256  # the outputs of one affine filter

macros:
  # Layers read their operands as flat memory, so they can look through reshapes.
  _gna_bare(x): _gna_bare(operand(x, 'x')) if made_by(x, 'RESHAPE') else x
  _gna_reshaped(x, sizes): RESHAPE(_gna_bare(x), sizes)
  _gna_is_wide(x): made_by(_gna_bare(x), 'sums_products')
  _gna_rows(w): zeros_after(RESHAPE(w, [shape(w)[0], -1]), 1, -prod(shape(w)[1:]) % GNA_ROW_MULTIPLE)
  _gna_affine(x, w, bias, sizes): GNA_AFFINE(_gna_bare(x), _gna_rows(w), given(bias, zeros(shape(w)[:1])), sizes=sizes)
  _gna_in_pieces(piece, most, sizes): |
    RESHAPE(CONCATENATION([piece(i, min(most, prod(sizes) - i)) for i in range(0, prod(sizes), most)]), sizes)
  _gna_swapped(x):  # of a matrix
    cases:
      - {when: "1 in shape(x)", emit: "_gna_reshaped(x, reversed(shape(x)))"}
      - {match: {x: "TRANSPOSE(source, _)"}, emit: source}
      - emit: swapped_last(x)

  # An activation belongs right after the layer, so it passes what only rearranges the sums.
  _gna_activated(x, function, *parameters):
    let:
      activated(y): _gna_activated(y, function, *parameters)
      is_long: count(x) > GNA_MOST_INPUTS and not _gna_is_wide(x)  # so no one diagonal can come before it
      piece(start, length): activated(part(RESHAPE(x, [-1]), 0, start, length))
    cases:
      - match: {x: "RESHAPE(source, _)"}
        emit: _gna_reshaped(activated(source), shape(x))
      - match: {x: "TRANSPOSE(source, order)"}
        when: _gna_is_wide(source)
        emit: TRANSPOSE(activated(source), order)
      - match: {x: "CONCATENATION(*parts, axis=axis)"}
        when: is_long and not any([fixed(y) for y in parts])
        emit: CONCATENATION([activated(y) for y in parts], axis=axis)
      - {when: is_long, emit: "_gna_in_pieces(piece, _LONGEST_PIECE, shape(x))"}
      - emit: GNA_PWL(x, function=function, parameters=parameters)

  gna_diagonal(x, w, b, sizes):
    about: x * w + b, each broadcast to `sizes`, in as many layers as its length needs.
    let:
      total: prod(sizes)
      spread(y):
        cases:
          - {when: not is_tensor(y) or fixed(y), emit: "BROADCAST_TO(y, sizes)"}
          - {when: count(y) == total, emit: _gna_bare(y)}
          - emit: "_gna_moved(lambda numbers: BROADCAST_TO(numbers, sizes), y)"
      piece(start, length): |
        GNA_DIAGONAL(*[part(RESHAPE(spread(y), [total]), 0, start, length) for y in [x, w, b]], sizes=[length])
    cases:
      - {when: total <= GNA_MOST_INPUTS, emit: "GNA_DIAGONAL(spread(x), spread(w), spread(b), sizes=sizes)"}
      - emit: _gna_in_pieces(piece, _LONGEST_PIECE, sizes)

  # An affine filter does what `move` does to x, by a matrix of zeros and ones. Numbering x from 1 leaves 0 for padding.
  _gna_numbered(x): RESHAPE(iota(count(x)) + 1, shape(x))
  _gna_selection(numbers, length): ONE_HOT(RESHAPE(numbers, [-1]) - 1, length, 1.0, 0.0)
  _gna_filter_fits(x, result): |
    is_float(x) and 0 < count(x) <= GNA_MOST_INPUTS and 0 < count(x) * count(result) <= _MOST_FILTER_WEIGHTS
  _gna_moved(move, x):
    let:
      moved: move(_gna_numbered(x))
      total: count(moved)
      # Each reads from the boundary before the first element that it picks.
      filter(numbers, sizes):
        let:
          start: (bounds(SELECT_V2(numbers > 0, numbers, count(x)))[0] - 1) // GNA_BOUNDARY * GNA_BOUNDARY
          length: max(bounds(numbers)[1] - start, 1)
          run: x if length == count(x) else part(_gna_reshaped(x, [count(x)]), 0, start, length)
        emit: _gna_affine(run, _gna_selection(numbers - start, length), None, sizes)
      block(start, length): filter(part(RESHAPE(moved, [total]), 0, start, length), [length])
    cases:
      - {when: total <= _FILTER_BLOCK, emit: "filter(moved, shape(moved))"}
      - emit: _gna_in_pieces(block, _FILTER_BLOCK, shape(moved))

  # The padding before and after the height and the width: that of `pads`, and what else the result's size implies.
  _gna_pads_image(pads): pads is None or (fixed(pads) and values(pads)[0] + values(pads)[3] == [0] * 4)
  _gna_edges(x, pads, window, stride, result):
    let:
      explicit: "[[0, 0]] * 2 if pads is None else values(pads)[1:3]"
      needed: image_overhang(x, result, window, stride)
      implied: "[max(total - sum(pair), 0) for total, pair in zip(needed, explicit)]"
    emit: "[[before + n // 2, after + n - n // 2] for (before, after), n in zip(explicit, implied)]"
  _gna_convolved(x, w, bias, stride, edges):
    let:
      window: shape(w)[1:3]
      height, width, channels: shape(x)[1:]
    cases:
      - when: any([before != after or before >= k for (before, after), k in zip(edges, window)])
        let:
          padded: "_gna_moved(lambda numbers: PAD(numbers, [[0, 0], *edges, [0, 0]]), x)"
        emit: _gna_convolved(padded, w, bias, stride, [[0, 0]] * 2)
      - name: one long row  # only one channel may have so wide a kernel, and a signal's channels lie side by side
        when: height == 1 and edges[0] == [0, 0] and window[1] > GNA_WIDEST_KERNEL
        emit: |
          GNA_CONVOLUTION(_gna_reshaped(x, [1, 1, width * channels, 1]), _gna_rows(w), bias,
                          window=[1, window[1] * channels], stride=[1, stride[1] * channels],
                          pads=[0, edges[1][0] * channels])
      - name: channels first  # a signal's channels are as well the rows of an image, and then nothing is transposed
        match: {_gna_bare(x): "TRANSPOSE(source, _)"}
        let:
          image: _gna_reshaped(source, [1, channels, width, 1])
          rows: _gna_rows(TRANSPOSE(w, [0, 3, 2, 1]))
        when:
          - height == 1 and edges[0] == [0, 0]
          - gna_long_axes(source) == [channels, width] and channels <= GNA_LARGEST_WINDOW
        emit: |
          GNA_CONVOLUTION(image, rows, bias, window=[channels, window[1]], stride=[1, stride[1]], pads=[0, edges[1][0]])
      - emit: |
          GNA_CONVOLUTION(_gna_reshaped(x, shape(x)), _gna_rows(w), bias, window=window, stride=stride,
                          pads=[before for before, _ in edges])
  gna_identity(length):
    about: An identity matrix for the GNA.
    emit: _gna_selection(iota(length) + 1, length)

rewrites:
  - name: gna-spelled-leaky-relu
    targets: [gna]
    match: [RELU(x) - RELU(-x or x * -1) * slope, RELU(x) + RELU(-x or x * -1) * negated]
    when: is_number(given(slope, negated))
    emit: LEAKY_RELU(x, alpha=scalar(slope) if negated is None else -scalar(negated))
    examples: [{x: "f32[2, 7]", graph: RELU(x) - RELU(-x) * 0.2}]
  - name: gna-softplus  # in steps, its exponential would outgrow 16 bits
    targets: [gna]
    match:
      - MAXIMUM(MINIMUM(MAXIMUM(LOG(1 + EXP(MINIMUM(x, 20))), LOGISTIC(x)), EXP(MINIMUM(x, 20))), x)
      - LOG(1 + EXP(x))
    emit: _gna_activated(x, 'softplus')
    examples: [{x: "f32[2, 7] in -9..9", graph: onnx.Softplus(x)}]

  - name: gna-affine  # a batch is interleaved, and stays so from one layer to the next
    targets: [gna]
    stage: refused
    match: FULLY_CONNECTED(x, w, b, keep_num_dims=keeps)
    let:
      batch: count(x) // shape(w)[1]
      rows: _gna_reshaped(x, [batch, shape(w)[1]])
    when: [fixed(w), b is None or fixed(b), not fixed(x), count(result) > 0]
    cases:
      - when: batch <= GNA_MOST_BATCH
        emit: _gna_reshaped(_gna_swapped(_gna_affine(_gna_swapped(rows), w, b, [shape(w)[0], batch])), shape(result))
      - when: rank(x) != 2 or not keeps
        emit: RESHAPE(FULLY_CONNECTED(rows, w, b), shape(result))
    examples:
      - {x: "f32[3, 5]", w: "const f32[4, 5]", graph: "FULLY_CONNECTED(x, w)"}
      - {x: "f32[2, 5, 8]", w: "const f32[16, 8]", graph: "FULLY_CONNECTED(x, w)"}
  - name: gna-reduction
    targets: [gna]
    stage: refused
    match: ["MEAN(x, axes, **options)", "SUM(x, axes, **options)"]
    let:
      goals: BROADCAST_TO(RESHAPE(_gna_numbered(result), reduced_shape(x, axes, True)), shape(x))
      share: count(result) / count(x) if made_by(result, 'MEAN') else 1
    when: ["_gna_filter_fits(x, result)", fixed(axes)]
    emit: _gna_affine(x, swapped_last(_gna_selection(goals, count(result))) * share, None, shape(result))
    examples: [{x: "f32[2, 3, 4]", graph: "MEAN(x, [1]) + SUM(x, [-2])"}]
  - name: gna-averaging  # its matrix is what it makes of each unit vector
    targets: [gna]
    stage: refused
    match: AVERAGE_POOL_2D(x, activation='NONE', **options)
    let:
      images: AVERAGE_POOL_2D(RESHAPE(gna_identity(count(x)), [-1, *shape(x)[1:]]), **options)
    when: _gna_filter_fits(x, x)
    emit: _gna_affine(x, swapped_last(RESHAPE(images, [count(x), count(result)])), None, shape(result))
    examples: [{x: "f32[2, 1, 6, 2]", graph: "AVERAGE_POOL_2D(x, window=[1, 3], stride=[1, 2], padding='SAME')"}]
  - name: gna-largest
    targets: [gna]
    stage: refused
    match: REDUCE_MAX(x, axes, **options)
    let:
      places: sorted([axis % rank(x) for axis in flat(axes)])
      length: prod(pick(shape(x), places))
      image: _gna_reshaped(x, [1, prod(shape(x)[:places[0]]), length, -1])
    when: [is_float(x), fixed(axes), "places == range(places[0], places[-1] + 1)", 0 < length <= GNA_LARGEST_WINDOW]
    emit: RESHAPE(MAX_POOL_2D(image, window=[1, length]), shape(result))
    examples: [{x: "f32[2, 3, 4]", axes: [1], options: {}}]

  - name: gna-convolution  # groups and dilation become zeros in a dense filter
    targets: [gna]
    stage: refused
    match:
      - CONV_2D(PAD(x, pads) or x, w, b, padding=padding, stride=stride, dilation=dilation)
      - |
        DEPTHWISE_CONV_2D(PAD(x, pads) or x, w, b, padding=padding, stride=stride, dilation=dilation,
                          depth_multiplier=multiplier)
    let:
      grouped: w if multiplier is None else TRANSPOSE(w, [3, 1, 2, 0])
      filters, height, width, depth: shape(grouped)
      groups: shape(x)[3] // depth
      own: iota(filters)[:, None, None, None] // (filters // groups) == iota(shape(x)[3]) // depth
      dense: grouped if groups == 1 else TILE(grouped, [1, 1, 1, groups]) * tensor(own, 'f32')
      spaced(y, axis, step):
        let:
          with_gaps: RESHAPE(zeros_after(unsqueezed(y, axis + 1), axis + 1, step - 1), replaced(shape(y), axis, -1))
        emit: part(with_gaps, axis, 0, (shape(y)[axis] - 1) * step + 1)
      filter: spaced(spaced(dense, 1, dilation[0]), 2, dilation[1])
      # A stride may not be larger than the kernel, so zeros lengthen that, and the input if need be.
      window: "[max(pair) for pair in zip(shape(filter)[1:3], stride)]"
      whole: PAD(filter, [[0, 0], *[[0, k - own] for k, own in zip(window, shape(filter)[1:3])], [0, 0]])
      own_edges: _gna_edges(x, pads, shape(filter)[1:3], stride, result)
      needed: image_overhang(x, result, window, stride)
      edges: "[[before, max(after, total - before)] for (before, after), total in zip(own_edges, needed)]"
    when:
      - fixed([w, b]) and not fixed(x) and shape(x)[0] == 1
      - _gna_pads_image(pads)
      - all([before == after for before, after in edges]) or count(x) <= GNA_MOST_INPUTS
    emit: _gna_convolved(x, whole, b, stride, edges)
    examples:
      - {x: "f32[1, 3, 9]", w: "const f32[4, 3, 3]", graph: "onnx.Conv(x, w, pads=[1, 1])"}
      - {x: "f32[2, 4, 9]", w: "const f32[6, 2, 3]", graph: "onnx.Conv(x, w, pads=[4, 0], dilations=[2], group=2)"}
      - {x: "f32[1, 2, 300]", w: "const f32[2, 2, 260]", graph: "onnx.Conv(x, w, pads=[3, 3], strides=[9])"}
      - {x: "f32[1, 3, 9]", w: "const f32[4, 3, 1]", graph: "onnx.Conv(x, w, strides=[2])"}
      - x: f32[1, 6, 7, 2]
        w: const f32[1, 3, 3, 4]
        graph: DEPTHWISE_CONV_2D(x, w, padding='SAME', stride=[2, 2], depth_multiplier=2)
  - name: gna-padded-pooling  # a window that reaches the padding holds the edge too, so repeating that changes nothing
    targets: [gna]
    stage: refused
    match: MAX_POOL_2D(PADV2(x, pads, value) or x, window=window, stride=stride, padding=padding)
    let:
      edges: _gna_edges(x, pads, window, stride, result)
      repeated(y, axis): |
        GATHER(y, [clamp(i - edges[axis - 1][0], 0, shape(x)[axis] - 1)
                   for i in range(shape(x)[axis] + sum(edges[axis - 1]))], axis=axis)
      padded: "_gna_moved(lambda numbers: repeated(repeated(numbers, 1), 2), x)"
    when:
      - _gna_pads_image(pads) and (value is None or (is_number(value) and scalar(value) < -3e38))
      - 0 < max(edges[0] + edges[1]) and all([max(pair) < k for pair, k in zip(edges, window)])
      - _gna_filter_fits(x, x)
    emit: MAX_POOL_2D(padded, window=window, stride=stride)
    examples:
      - {x: "f32[1, 2, 7]", graph: "onnx.MaxPool(x, kernel_shape=[3], pads=[1, 1])"}
      - {x: "f32[1, 2, 5, 6]", graph: "onnx.MaxPool(x, kernel_shape=[3, 3], pads=[2, 0, 1, 2])"}
  - name: gna-skipping-pooling  # a stride may not be larger than the window, so a filter drops what it skips
    targets: [gna]
    stage: refused
    match: MAX_POOL_2D(x, window=window, stride=stride, padding=padding)
    let:
      steps: "[min(pair) for pair in zip(stride, window)]"
      skipping: "[i for i in range(2) if stride[i] > window[i] and shape(result)[i + 1] > 1]"
      kept(y, i): |
        GATHER(y, [n * stride[i] + k for n in range(shape(result)[i + 1]) for k in range(window[i])], axis=i + 1)
      first(y, i): part(y, i + 1, 0, (shape(result)[i + 1] - 1) * steps[i] + window[i])
      dense(y): fold(first, fold(kept, y, skipping), range(2))
    when:
      - steps != stride and not made_by(x, 'PADV2') and image_overhang(x, result, window, stride) == [0, 0]
      - _gna_filter_fits(x, x)
    emit: MAX_POOL_2D(_gna_moved(dense, x), window=window, stride=steps)
    examples:
      - {x: "f32[1, 1, 11, 2]", graph: "MAX_POOL_2D(x, window=[1, 2], stride=[1, 3])"}
      - {x: "f32[1, 4, 7, 2]", graph: "MAX_POOL_2D(x, window=[2, 2], stride=[3, 1])"}
  - name: gna-pooling  # only a convolution can pool, and it does so before its activation
    targets: [gna]
    stage: refused
    match: MAX_POOL_2D(x, window=window, stride=stride, padding=padding)
    let:
      last: _gna_bare(x)
      function, parameters: "[operand(last, 'function'), operand(last, 'parameters')]"
      rises: made_by(last, 'GNA_PWL') and GNA_CURVES[function].rises(*parameters)
      layer: operand(last, 'x') if rises else last
    when:
      - shape(x)[0] == 1 and max(window) <= GNA_LARGEST_WINDOW and not made_by(x, 'PADV2')
      - image_overhang(x, result, window, stride) == [0, 0] and stride[0] <= window[0] and stride[1] <= window[1]
    cases:
      - match: {layer: "GNA_CONVOLUTION(image, filter, bias, pool=[1, 1], pool_stride=[1, 1], **options)"}
        let:
          pooled: GNA_CONVOLUTION(image, filter, bias, pool=window, pool_stride=stride, **options)
        when: shape(layer) == shape(x)
        emit: _gna_activated(pooled, function, *parameters) if rises else pooled
      - emit: |
          GNA_CONVOLUTION(x, _gna_rows(gna_identity(shape(x)[3])), zeros(shape(x)[3:]), window=[1, 1], pool=window,
                          pool_stride=stride)
    examples:
      - {x: "f32[1, 1, 9, 2]", w: "const f32[3, 1, 2, 2]", graph: "MAX_POOL_2D(TANH(CONV_2D(x, w)), window=[1, 3])"}
      - {x: "f32[1, 4, 4, 2]", graph: "MAX_POOL_2D(ABS(x), window=[2, 2], stride=[2, 2])"}

  - name: gna-sum  # the bias is the operand that has 32 bits, or is constant
    targets: [gna]
    stage: refused
    match: [x + y, x - y]
    let:
      sign: 1.0 if made_by(result, 'ADD') else -1.0
      sum_of(a, w, b): gna_diagonal(a, w, b, shape(result))
    when: [is_float(x), count(result) > 0]
    cases:
      - {when: fixed(y), emit: "sum_of(x, 1.0, y * sign)"}
      - {when: x is y, emit: "sum_of(x, 1 + sign, 0.0)"}
      - {when: sign < 0 or fixed(x) or (_gna_is_wide(x) and not _gna_is_wide(y)), emit: "sum_of(y, sign, x)"}
      - emit: sum_of(x, 1.0, y)
    examples:
      - {x: "f32[2, 7]", y: "f32[7]", graph: "(x + x) - y + (x - 2)"}
      - {x: "f32[70000]", y: "f32[70000]"}
  - name: gna-product
    targets: [gna]
    stage: refused
    match: [x * y, SQUARE(x)]
    let:
      narrow: _gna_activated(x, 'identity') if _gna_is_wide(x) else x
      factors: "[narrow, narrow] if y is None or x is y else [y, x] if fixed(x) else [x, y]"
    when: [is_float(x), count(result) > 0]
    emit: gna_diagonal(*factors, 0.0, shape(result))
    examples: [{x: "f32[2, 7]", y: "f32[2, 1]", graph: "SQUARE(x * y) * 3"}]
  - name: gna-scale-and-shift
    targets: [gna]
    stage: finish
    match: GNA_DIAGONAL(GNA_DIAGONAL(x, w, b, sizes=inner), gain, shift, sizes=sizes)
    when: [all_equal(b, 0), "all_equal(gain, 1)", fixed(w) or fixed(shift)]
    emit: GNA_DIAGONAL(x, w, shift, sizes=sizes)
    examples: [{x: "f32[2, 7]", c: "const f32[7]", graph: x * c + c}]
  - name: gna-arithmetic
    targets: [gna]
    stage: refused
    regroups: true
    match: [-x, x / y, "SQUARED_DIFFERENCE(x, y)", "PRELU(x, y)"]
    when: is_float(x)
    cases:
      - {when: "made_by(result, 'NEG')", emit: x * -1}
      - {when: "made_by(result, 'SQUARED_DIFFERENCE')", emit: SQUARE(x - y)}
      - {when: "made_by(result, 'PRELU')", emit: "RELU(x) + MINIMUM(x, 0) * y"}
      - emit: x * (1 / y if fixed(y) else _gna_activated(y, 'power', -1.0))
    examples: [{x: "f32[2, 7]", y: "f32[7] in 1..2", graph: "SQUARED_DIFFERENCE(-x / y, PRELU(x, y))"}]

  - name: gna-activation
    targets: [gna]
    stage: refused
    match: ["unary(x, **options)", "MINIMUM(x, c)", "MAXIMUM(x, c)", x ** c]
    let:
      number: scalar(c) if c is not None else None
      found: "[name for name, curve in items(GNA_CURVES) if made_by(result, *curve.ops)]"
      function: found[0]
      parameters: GNA_CURVES[function].parameters(result, number)
    when: [is_float(x), c is None or is_number(c), found]
    emit: _gna_reshaped(_gna_activated(x, function, *parameters), shape(result))
    examples:
      - {x: "f32[2, 7]", graph: "MINIMUM(LEAKY_RELU(GELU(x), alpha=3), 1)"}
      - {x: "f32[2, 7] in 1..2", graph: "RSQRT(LOGISTIC(x))"}
  - name: gna-extreme
    targets: [gna]
    stage: refused
    match: ["MAXIMUM(x, y)", "MINIMUM(x, y)"]
    when: is_float(x)
    emit: y + RELU(x - y) if made_by(result, 'MAXIMUM') else x - RELU(x - y)
    examples: [{x: "f32[2, 7]", y: "f32[7]", graph: "MAXIMUM(x, y) * MINIMUM(x, y)"}]

  - name: gna-crop-filter
    targets: [gna]
    stage: refused
    match: SLICE(x, begin, size)
    when: [fixed(begin), "_gna_filter_fits(x, result)"]
    emit: "_gna_moved(lambda numbers: SLICE(numbers, begin, size), x)"
    examples: [{x: "f32[1, 400]", graph: "x[:, 37:390]"}]
  - name: gna-concat-filter  # each part is moved to its place, and added to those before it
    targets: [gna]
    stage: refused
    match: CONCATENATION(*parts, axis=axis)
    let:
      alone(i): |
        CONCATENATION([_gna_numbered(x) if j == i else zeros(shape(x), 'i32') for j, x in enumerate(parts)], axis=axis)
      constants: CONCATENATION([x if fixed(x) else zeros(shape(x)) for x in parts], axis=axis)
      added(sums, i): _gna_affine(parts[i], _gna_selection(alone(i), count(parts[i])), sums, shape(result))
    when: _gna_filter_fits(result, result)
    emit: fold(added, constants, [i for i, x in enumerate(parts) if not fixed(x)])
    examples: [{x: "f32[2, 3]", c: "const f32[2, 2]", graph: "CONCATENATION(x, c, TANH(x), axis=1)"}]
  - name: gna-moving-filter  # late, since a layer may yet do without the op
    targets: [gna]
    stage: finish
    match: moves_data(x, *others, **options)
    when:
      - |
        made_by(result, 'TRANSPOSE', 'PAD', 'MIRROR_PAD', 'STRIDED_SLICE', 'GATHER', 'TILE', 'BROADCAST_TO',
                'REVERSE_V2')
      - not (made_by(result, 'TRANSPOSE') and gna_interleaves(x))
      - fixed(others) and _gna_filter_fits(x, result)
    emit: "_gna_moved(lambda numbers: moves_data(numbers, *others, **options), x)"
    examples: [{x: "f32[3, 5]", graph: "PAD(swapped_last(x), [[1, 0], [0, 2]])"}]
