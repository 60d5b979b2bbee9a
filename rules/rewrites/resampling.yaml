# Layers run on the smaller side of a pool or an upsampling.
macros:
  upsampling(x):
    about: How often a nearest resize repeats each row and each column of x's source. [1, 1] if it does no such thing.
    cases:
      - match: {x: "RESIZE_NEAREST_NEIGHBOR(source, size, half_pixel_centers=is_centered)"}
        let:
          factors: "[_exact_repeats(old, new, is_centered) for old, new in zip(shape(source)[1:3], shape(x)[1:3])]"
        when: not surely(count(x) == 0) and all(factors)
        emit: factors
      - emit: "[1, 1]"
  # The factor, or 0. The kernel finds each source in floats, which for some factors falls short of a whole number.
  _exact_repeats(old, new, is_centered):
    cases:
      - {when: [is_centered, "fixed([old, new])", new % old == 0, new < 4096], emit: new // old}
      - emit: sum([factor for factor in [1, 2, 4, 8, 16, 32] if surely(new == factor * old)])
  _is_doubled(x): all([factor % 2 == 0 for factor in upsampling(x)])
  _half_upsampled(x):
    let:
      source, size: "[operand(x, 'x'), [n // 2 for n in shape(x)[1:3]]]"
    emit: |
      source if surely(size == shape(source)[1:3]) else RESIZE_NEAREST_NEIGHBOR(source, size, half_pixel_centers=True)
  is_pointwise(w, options):
    about: Whether a convolution has a 1x1 filter and a stride of 1.
    emit: shape(w)[1:3] == [1, 1] and options['stride'] == [1, 1]
  # Whether a convolution gains from a doubled input. A window's filter grows by 7/9, so it must be small.
  _gains_from_doubling(w, channels, options):
    let:
      is_small: shape(w)[1:3] == [3, 3] and shape(w)[0] * channels <= 4096
      is_plain: options['padding'] == 'SAME' and options['stride'] == options['dilation'] == [1, 1]
    emit: adjustable(w) and (is_pointwise(w, options) or is_small and is_plain)
  # What each of the four outputs that see one input through a window of three takes from it.
  _spread_taps(w, axis): |
    ADD(*[PAD(flipped(w, axis), replaced([[0, 0]] * 4, axis, pair)) for pair in [[0, 1], [1, 0]]])

rewrites:
  - name: average-before-pointwise
    regroups: true
    match: AVERAGE_POOL_2D(CONV_2D(x, w, b, **options), **pooling)
    when:
      - is_pointwise(w, options) and options['activation'] == 'NONE' and pooling['activation'] == 'NONE'
      - prod(pooling['stride']) > 1 and shape(w)[0] >= 16
    emit: CONV_2D(AVERAGE_POOL_2D(x, **pooling), w, b)
    examples:
      - x: f32[1, 5, 4, 3]
        w: const f32[16, 1, 1, 3]
        graph: AVERAGE_POOL_2D(CONV_2D(x, w) + 1, window=[2, 2], stride=[2, 2], padding='SAME')
  - name: maximum-before-leaky-relu
    stage: restructure
    match: MAX_POOL_2D(LEAKY_RELU(x, alpha=alpha), activation='NONE', **options)
    when: [alpha > 0, "prod(options['stride']) > 1"]
    emit: LEAKY_RELU(MAX_POOL_2D(x, **options), alpha=alpha)
    examples: [{x: "f32[1, 4, 4, 3]", graph: "MAX_POOL_2D(LEAKY_RELU(x, alpha=0.2), window=[2, 2], stride=[2, 2])"}]

  - name: pointwise-before-upsampling
    stage: restructure
    regroups: true
    match: CONV_2D(resizes(x, size, **sampling), w, b, activation=activation, **options)
    let:
      is_nearest: made_by(operand(result, 'x'), 'RESIZE_NEAREST_NEIGHBOR')
    when:
      - is_pointwise(w, options) and shape(w)[0] <= 2 * shape(x)[3]
      - prod(shape(result)[1:3]) >= 2 * prod(shape(x)[1:3])
      - is_nearest or activation == 'NONE'
    emit: resizes(CONV_2D(x, w, b, activation=activation), size, **sampling)
    examples:
      - {x: "f32[1, 2, 3, 4]", w: "const f32[5, 1, 1, 4]", graph: "CONV_2D(RESIZE_BILINEAR(x, [5, 7]), w) + 1"}
      - x: f32[1, 2, 3, 4]
        w: const f32[5, 1, 1, 4]
        graph: RELU(CONV_2D(RESIZE_NEAREST_NEIGHBOR(x, [5, 7]), w))
  - name: pointwise-before-depth-to-space  # which then moves fewer channels
    stage: tune
    match: CONV_2D(DEPTH_TO_SPACE(x, block_size=block), w, b, **options)
    let:
      batch, height, width, channels: shape(x)
      pixels: RESHAPE(x, [batch, height, width * block ** 2, shape(w)[3]])
      blocks: RESHAPE(CONV_2D(pixels, w, b, **options), [batch, height, width, block ** 2 * shape(w)[0]])
    when:
      - is_pointwise(w, options) and fixed([height, width]) and channels == block ** 2 * shape(w)[3]
      - shape(w)[0] < shape(w)[3]
    emit: DEPTH_TO_SPACE(blocks, block_size=block)
    examples:
      - {x: "f32[n=2, 2, 3, 12]", w: "const f32[2, 1, 1, 3]", graph: "CONV_2D(DEPTH_TO_SPACE(x, block_size=2), w) + 1"}
  - name: window-over-doubled  # sees only two by two distinct inputs
    stage: restructure
    regroups: true
    match: CONV_2D(x, w, b, **options)
    when:
      - made_by(x, 'RESIZE_NEAREST_NEIGHBOR') and shape(w)[1:] == [3, 3, shape(x)[3]]
      - _is_doubled(x) and _gains_from_doubling(w, shape(w)[3], options)
    emit: |
      TRANSPOSE_CONV(shape(result), fold(_spread_taps, w, [1, 2]), _half_upsampled(x), b,
                     stride=[2, 2], padding='SAME', activation=options['activation'])
    examples:
      - x: f32[2, 3, 2, 4]
        w: const f32[5, 3, 3, 4]
        graph: RELU(CONV_2D(RESIZE_NEAREST_NEIGHBOR(x, [6, 8]), w, padding='SAME') + 1)
      - x: f32[1, h=3, w=2, 4]
        w: const f32[5, 3, 3, 4]
        graph: CONV_2D(RESIZE_NEAREST_NEIGHBOR(x, [4 * size for size in shape(x)[1:3]]), w, padding='SAME')
  - name: doubled-parts-apart  # so that the two rewrites above reach them
    stage: restructure
    regroups: true
    match: CONV_2D(CONCATENATION(*parts, axis=3), w, b, activation=activation, **options)
    let:
      doubled: "[i for i, x in enumerate(parts) if _is_doubled(x)]"
      others: without(range(len(parts)), doubled)
      widths: "[shape(x)[3] for x in parts]"
      filter_of(chosen): joined([part(w, 3, sum(widths[:i]), widths[i]) for i in chosen], 3)
      coarse: joined([_half_upsampled(x) for x in pick(parts, doubled)], 3)
      fine: RESIZE_NEAREST_NEIGHBOR(coarse, shape(result)[1:3])
      rest: CONV_2D(joined(pick(parts, others), 3), filter_of(others), b, **options)
    when:
      - any([made_by(x, 'RESIZE_NEAREST_NEIGHBOR') for x in parts])
      - doubled and sum(widths) == shape(w)[3] and shape(w)[0] <= 2 * sum(pick(widths, doubled))
      - _gains_from_doubling(w, sum(pick(widths, doubled)), options)
    cases:
      - when: others
        emit: ADD(rest, CONV_2D(fine, filter_of(doubled), **options), activation=activation)
      - emit: CONV_2D(fine, w, b, activation=activation, **options)
    examples:
      - x: f32[1, 2, 1, 2]
        y: f32[1, 8, 4, 3]
        z: f32[1, 4, 2, 1]
        w: const f32[5, 3, 3, 6]
        graph: |
          RELU(CONV_2D(joined([RESIZE_NEAREST_NEIGHBOR(x, [8, 4]), y, RESIZE_NEAREST_NEIGHBOR(z, [8, 4])], 3), w,
                       padding='SAME') + 1)
      - x: f32[1, 2, 2, 2]
        y: f32[1, 1, 1, 3]
        w: const f32[4, 1, 1, 5]
        graph: CONV_2D(joined([RESIZE_NEAREST_NEIGHBOR(x, [4, 4]), RESIZE_NEAREST_NEIGHBOR(y, [4, 4])], 3), w) + 1
  - name: upsampling-in-five-axes  # which no GPU takes
    stage: restructure
    targets: [xnnpack]
    match: &sum_of_upsampled ADD(x, RESIZE_NEAREST_NEIGHBOR(source, size, **options), activation=activation)
    let: &sum_in_blocks
      down, across: upsampling(RESIZE_NEAREST_NEIGHBOR(source, size, **options))
      batch, height, width, channels: shape(source)
      summed(blocks, coarse): RESHAPE(ADD(RESHAPE(x, blocks), coarse, activation=activation), shape(result))
    when: &is_in_blocks
      - down * across > 1 and fixed(shape(x)[1:]) and not will_be_tiled()  # a reshape ends a chain of tiles
      - shape(x) == [batch, height * down, width * across, channels] and channels >= 16
    emit: |
      summed([batch * height, down, width, across, channels], RESHAPE(source, [batch * height, 1, width, 1, channels]))
    examples: &sums
      - {x: "f32[2, 4, 12, 16]", y: "f32[2, 2, 3, 16]", graph: "RELU(RESIZE_NEAREST_NEIGHBOR(y, [4, 12]) + x)"}
  - name: upsampling-by-the-sum  # which broadcasts the rows
    stage: restructure
    match: *sum_of_upsampled
    let: *sum_in_blocks
    when: *is_in_blocks
    emit: |
      summed([batch * height, down, width * across * channels],
             RESHAPE(repeated_runs(source, channels, across), [batch * height, 1, width * across * channels]))
    examples: *sums
