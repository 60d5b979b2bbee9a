# Winograd's convolution along one axis. The filter and each tile of the input are read as polynomials, and are
# multiplied at a few points. Six points give four outputs of a window of three, which would take twelve products.
constants:
  # For each number of points, the `taps` that weigh a tile of the input, and the `divisor` of the filter.
  # The points 0 and infinity share theirs, and read every other input.
  _END_POINTS:
    4: record(taps=[-1, 1], divisor=-1)
    6: record(taps=[4, -5, 1], divisor=4)
  # The other points come in pairs of opposite sign, and read the inner inputs.
  _INNER_POINTS:
    4:
      - record(at=1, taps=[1, 1], divisor=2)
      - record(at=-1, taps=[-1, 1], divisor=2)
    6:
      - record(at=1, taps=[-4, -4, 1, 1], divisor=-6)
      - record(at=-1, taps=[4, -4, -1, 1], divisor=-6)
      - record(at=2, taps=[-2, -1, 2, 1], divisor=24)
      - record(at=-2, taps=[2, -1, -2, 1], divisor=24)
  # In multiply-adds, as measured with AVX-512, on which multiplications are cheapest.
  _COSTS: record(input_transform=3.5, output_transform=4.5, crop=9, added_weight=32, op=2 ** 15)
  _WASTED_ROWS: 3  # of each matrix product

macros:
  # The time saved, in multiply-adds. Each byte that the file gains must save some work.
  _gain(layer, points):
    let:
      tile: points + 1 - layer.window
      pixels: layer.lines * layer.size
      tiles: layer.lines * ceil_div(layer.size, tile)
      saved_rows: (pixels + _WASTED_ROWS) * layer.window - (tiles + _WASTED_ROWS) * points
      products: (saved_rows - _COSTS.added_weight * (points - layer.window)) * (layer.weights // layer.window)
      transforms: _COSTS.input_transform * layer.inputs + _COSTS.output_transform * layer.outputs
      crop: pixels * _COSTS.crop * layer.outputs if layer.size % tile > 0 else 0
    emit: products - tiles * points ** 2 * transforms - crop - _COSTS.op * points ** 2 if tile > 1 else 0

  # The value of each tile's polynomial at one point: the sum of `taps` times its inputs, which lie `gap` apart.
  _input_transform(x, axis, tile, taps, gap):
    let:
      along(n): replaced([1, 1], axis - 1, n)
      filter: BROADCAST_TO(on_axis(tensor(taps, 'f32'), axis, 4), [1, *along(len(taps)), shape(x)[3]])
    emit: DEPTHWISE_CONV_2D(x, filter, stride=along(tile), dilation=along(gap), padding='SAME')
  # The value of the filter's polynomial at one point: the sum of `powers` times its taps along the axis.
  _filter_transform(w, axis, powers):
    let:
      lines: RESHAPE(w, [prod(shape(w)[:axis]), shape(w)[axis], -1])
    emit: RESHAPE(BATCH_MATMUL([powers], lines), replaced(shape(w), axis, 1))

  winograd(x, w, b, axis, points, length, padding, activation, options):
    about: A convolution along one axis by Winograd's algorithm, with this many points.
    let:
      window: shape(w)[axis]
      tile: points + 1 - window
      product(taps, gap, powers, bias=None):
        let:
          tiles: _input_transform(x, axis, tile, taps, gap)
        emit: CONV_2D(tiles, _filter_transform(w, axis, powers), bias, padding=padding, **options)
      # SAME centres each window on its tile, so a zero tap moves the end windows to where they belong.
      missing: same_padding(shape(x)[axis], points, tile)
      ends: _END_POINTS[points]
      at_zero: product(ends.taps + [0] * (1 - missing % 2), 2, [1 / ends.divisor, *[0.0] * (window - 1)])
      at_infinity: product([0] * (missing % 2) + ends.taps, 2, [*[0.0] * (window - 1), 1.0])
      powers_of(point): "[point.at ** k / point.divisor for k in range(window)]"
      # Every output takes the product at 1 once, so that one holds the bias.
      inner: "[product(p.taps, 1, powers_of(p), b if p.at == 1 else None) for p in _INNER_POINTS[points]]"
      pairs(join): "[join(*inner[i:i + 2]) for i in range(0, points - 2, 2)]"
      sums, differences: "[pairs(ADD), pairs(SUB)]"
      # The output transform. Output j of a tile weighs each product by the j-th power of its point.
      output(j):
        let:
          paired: "[MUL(y, 2 ** j) if i * j else y for i, y in enumerate(differences if j % 2 else sums)]"
          terms: paired + ([at_zero] if j == 0 else [at_infinity] if j == tile - 1 else [])
        emit: ADD(added_up(terms[:-1]), terms[-1], activation=activation)
      tiled: CONCATENATION([output(j) for j in range(tile)], axis=axis + 1)
      whole: RESHAPE(tiled, replaced(shape(at_zero), axis, shape(at_zero)[axis] * tile))
    emit: part(whole, axis, missing // 2 - ((window - 1) // 2 if padding == 'SAME' else 0), length)

rewrites:
  - name: fewer-multiplications  # along the height, and then along the width of what that leaves
    stage: tune
    targets: [xnnpack]
    regroups: true
    match: CONV_2D(x, w, b, padding=padding, activation=activation, **options)
    let:
      axis: 1 if shape(w)[1] > 1 else 2
      size, lines, window: "[shape(result)[axis], shape(result)[3 - axis], shape(w)[axis]]"
      # The rounding errors of the two axes multiply, so only one of them may have six points.
      has_six: axis == 2 and made_by(x, 'DEPTHWISE_CONV_2D') and operand(x, 'stride')[0] + window > 5
      choices: "[4] if has_six else [4, 6]"
      layer: record(size=size, lines=lines, window=window, inputs=shape(x)[3], outputs=shape(w)[0], weights=count(w))
      gains: "[_gain(layer, n) for n in choices]"
      points: choices[index(gains, max(gains))]
      lowest, highest: bounds(w)
    when:
      - 3 <= shape(w)[axis] <= 5 and shape(w)[0] * shape(w)[3] >= 512 and fixed(shape(x)[1:])
      - options['stride'][axis - 1] == 1 and options['dilation'][axis - 1] == 1
      - adjustable(w) and max(gains) > max(2 ** 19, count(w) * size * lines / 20)
      # A filter that counts or averages may be relied on to give exact results.
      - -1e6 < lowest < 0 < highest < 1e6 and lowest != round(lowest)
    grows: 4 * count(w) * (points - window) // window
    emit: winograd(x, w, b, axis, points, size, padding, activation, options)
    examples:
      - {x: "f32[1, 24, 24, 64]", w: "const f32[64, 3, 3, 64]", graph: "RELU(CONV_2D(x, w, padding='SAME') + 1)"}
      - {x: "f32[1, 16, 16, 192]", w: "const f32[192, 3, 3, 96]", graph: "CONV_2D(x, w)"}
