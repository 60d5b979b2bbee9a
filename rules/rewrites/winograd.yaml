# Winograd's convolution along one axis. The filter and each tile of the input are read as polynomials, and are
# multiplied at a few points. Six points give four outputs of a window of three, which would take twelve products.
macros:
  # The taps that weigh a tile for 0 and infinity (every other input), and for each further point (the inner inputs).
  # The filter is divided by the number beside them.
  winograd_taps(points): |
    [[[-1, 1], -1], [[1, 1], 2], [[-1, 1], 2]] if points == 4 else
    [[[4, -5, 1], 4], [[-4, -4, 1, 1], -6], [[4, -4, -1, 1], -6], [[-2, -1, 2, 1], 24], [[2, -1, -2, 1], 24]]
  winograd_tile(w, axis, points): points + 1 - shape(w)[axis]

  # The time saved, in multiply-adds. The costs of transforms, weights and ops were measured with AVX-512, on which
  # multiplications are cheapest.
  winograd_gain(result, w, axis, points):
    let:
      size, window, tile: "[shape(result)[axis], shape(w)[axis], winograd_tile(w, axis, points)]"
      outputs, inputs: "[shape(w)[0], shape(w)[3]]"
      lines, tiles: "[shape(result)[3 - axis], ceil_div(size, tile)]"
      products: (lines * (size * window - tiles * points) - 16 * (points - window)) * count(w) // window
      passes: lines * (tiles * points * (30 * inputs + 40 * outputs) + (size % tile > 0) * size * 15 * outputs)
    emit: products - passes - points * 2 ** 16 if tile > 1 else -inf

  winograd(x, w, b, axis, points, length, padding, activation, options):
    let:
      window, tile, channels: "[shape(w)[axis], winograd_tile(w, axis, points), shape(x)[3]]"
      along(n): replaced([1, 1], axis - 1, n)
      ends, end_divisor: winograd_taps(points)[0]
      product(taps, gap, powers, bias=None):
        let:
          filter: BROADCAST_TO(on_axis(tensor(taps, 'f32'), axis, 4), [1, *along(len(taps)), channels])
          tiles: DEPTHWISE_CONV_2D(x, filter, stride=along(tile), dilation=along(gap), padding='SAME')
          value: BATCH_MATMUL([powers], RESHAPE(w, [prod(shape(w)[:axis]), window, -1]))
        emit: CONV_2D(tiles, RESHAPE(value, replaced(shape(w), axis, 1)), bias, padding=padding, **options)
      # SAME centres each window on its tile, so a zero tap moves the end windows to where they belong.
      missing: same_padding(shape(x)[axis], points, tile)
      first: product(ends + [0] * (1 - missing % 2), 2, [1 / end_divisor, *[0.0] * (window - 1)])
      last: product([0] * (missing % 2) + ends, 2, [*[0.0] * (window - 1), 1.0])
      others: |
        [product(taps, 1, [[1, -1, 2, -2][i] ** k / divisor for k in range(window)], None if i else b)
         for i, (taps, divisor) in enumerate(winograd_taps(points)[1:])]
      output(j):
        let:
          pair(i): SUB(*others[i:i + 2]) if j % 2 else ADD(*others[i:i + 2])
          terms: |
            [pair(0), *([] if points == 4 else [MUL(pair(2), 2 ** j) if j else pair(2)]),
             *([first] if j == 0 else [last] if j == tile - 1 else [])]
        emit: ADD(added_up(terms[:-1]), terms[-1], activation=activation)
      tiled: CONCATENATION([output(j) for j in range(tile)], axis=axis + 1)
      whole: RESHAPE(tiled, replaced(shape(first), axis, shape(first)[axis] * tile))
    emit: part(whole, axis, missing // 2 - ((window - 1) // 2 if padding == 'SAME' else 0), length)

rewrites:
  - name: fewer-multiplications
    stage: tune
    match: CONV_2D(x, w, b, padding=padding, activation=activation, **options)
    let:
      axis: 1 if shape(w)[1] > 1 else 2
      growth(points): 4 * count(w) * (points - shape(w)[axis]) // shape(w)[axis]
      # Each byte that the file gains must save some work.
      worth(points): winograd_gain(result, w, axis, points) - 16 * growth(points)
      points: 4 if worth(4) > worth(6) else 6
      lowest, highest: bounds(w)
    when:
      - 3 <= shape(w)[axis] <= 5 and fixed(shape(x)[1:]) and shape(x)[3] == shape(w)[3]
      - options['stride'][axis - 1] == 1 and options['dilation'][axis - 1] == 1
      - axis == 1 or not made_by(x, 'DEPTHWISE_CONV_2D')  # as after this rewrite
      - adjustable(w) and worth(points) > max(2 ** 21, count(w) * prod(shape(result)[1:3]) / 16)
      # A filter that counts or averages may be relied on to give exact results.
      - -1e6 < lowest < 0 < highest < 1e6 and lowest != round(lowest)
    grows: growth(points)
    emit: winograd(x, w, b, axis, points, shape(result)[axis], padding, activation, options)
    examples:
      - {x: "f32[1, 24, 24, 64]", w: "const f32[64, 3, 3, 64]", graph: "RELU(CONV_2D(x, w, padding='SAME') + 1)"}
