# Winograd's convolution along one axis. The filter and each tile of the input are read as polynomials, and are
# multiplied at a few points. Six points give four outputs of a window of three, which would take twelve products.
macros:
  # The taps that weigh a tile for 0 and infinity (every other input), and for each further point (the inner inputs).
  # The filter is divided by the number beside them.
  _winograd_taps(points): |
    [[[-1, 1], -1], [[1, 1], 2], [[-1, 1], 2]] if points == 4 else
    [[[4, -5, 1], 4], [[-4, -4, 1, 1], -6], [[4, -4, -1, 1], -6], [[-2, -1, 2, 1], 24], [[2, -1, -2, 1], 24]]

  # The time saved, in multiply-adds. The costs of transforms, weights and ops were measured with AVX-512, on which
  # multiplications are cheapest. A product wastes three rows, and each byte that the file gains must save some work.
  _winograd_gain(size, lines, window, inputs, outputs, weights, points):
    let:
      tile: points + 1 - window
      rows: lines * ceil_div(size, tile)
      products: ((lines * size + 3) * window - (rows + 3) * points - 32 * (points - window)) * (weights // window)
      passes: rows * points * points * (3.5 * inputs + 4.5 * outputs)
    emit: products - passes - (size % tile > 0) * lines * size * 9 * outputs - 2 ** 15 * points ** 2 if tile > 1 else 0

  winograd(x, w, b, axis, points, length, padding, activation, options):
    about: A convolution along one axis by Winograd's algorithm, with this many points.
    let:
      window: shape(w)[axis]
      tile: points + 1 - window
      along(n): replaced([1, 1], axis - 1, n)
      weighing: _winograd_taps(points)
      ends, end_divisor: weighing[0]
      lines: RESHAPE(w, [prod(shape(w)[:axis]), window, -1])
      one_line: replaced(shape(w), axis, 1)
      product(taps, gap, powers, bias=None):
        let:
          filter: BROADCAST_TO(on_axis(tensor(taps, 'f32'), axis, 4), [1, *along(len(taps)), shape(x)[3]])
          tiles: DEPTHWISE_CONV_2D(x, filter, stride=along(tile), dilation=along(gap), padding='SAME')
        emit: CONV_2D(tiles, RESHAPE(BATCH_MATMUL([powers], lines), one_line), bias, padding=padding, **options)
      # SAME centres each window on its tile, so a zero tap moves the end windows to where they belong.
      missing: same_padding(shape(x)[axis], points, tile)
      first: product(ends + [0] * (1 - missing % 2), 2, [1 / end_divisor, *[0.0] * (window - 1)])
      last: product([0] * (missing % 2) + ends, 2, [*[0.0] * (window - 1), 1.0])
      others: |
        [product(taps, 1, [[1, -1, 2, -2][i] ** k / divisor for k in range(window)], None if i else b)
         for i, (taps, divisor) in enumerate(weighing[1:])]
      pairs(join): "[join(*others[i:i + 2]) for i in range(0, points - 2, 2)]"
      sums, differences: "[pairs(ADD), pairs(SUB)]"
      output(j):
        let:
          terms: |
            [*[MUL(y, 2 ** j) if i * j else y for i, y in enumerate(differences if j % 2 else sums)],
             *([first] if j == 0 else [last] if j == tile - 1 else [])]
        emit: ADD(added_up(terms[:-1]), terms[-1], activation=activation)
      tiled: CONCATENATION([output(j) for j in range(tile)], axis=axis + 1)
      whole: RESHAPE(tiled, replaced(shape(first), axis, shape(first)[axis] * tile))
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
      gains: "[_winograd_gain(size, lines, window, shape(x)[3], shape(w)[0], count(w), n) for n in choices]"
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
