macros:
  # How many windows an axis has. In ceil mode the last may hang over the padding, but not start in it.
  _pool_length(size, reach, stride, before, after, ceil_mode):
    let:
      room: size + before + after - reach
    cases:
      - {when: ceil_mode, emit: "min(ceil_div(room, stride) + 1, ceil_div(size + before, stride))"}
      - {when: -stride < room < 0, emit: "1"}  # ONNX's shape inference and its runtime round toward zero
      - emit: room // stride + 1
  # The padding that the last window needs.
  _pool_tail(size, reach, stride, before, after, ceil_mode):
    let:
      needed(n): max((_pool_length(n, reach, stride, before, after, ceil_mode) - 1) * stride + reach - n - before, 0)
    cases:
      - {when: [not ceil_mode, not fixed(size)], emit: after}
      # More does no harm, as long as it makes no room for another window.
      - {when: [not fixed(size), after + stride <= reach], emit: after + stride - 1}
      - emit: needed(size)
  # Where the windows lie. Each spatial axis is a row of `axes`, as the two macros above take it.
  _pool_plan(X, window, strides, dilations, auto_pad, pads, ceil_mode):
    let:
      stride: strides or [1] * len(window)
      dilation: dilations or [1] * len(window)
      before, after: window_pads(X, window, stride, dilation, auto_pad, pads)
      rounds_up: ceil_mode and auto_pad not in ['SAME_UPPER', 'SAME_LOWER']
      axes: zip(shape(X)[2:], window_reach(window, dilation), stride, before, after, [rounds_up] * len(window))
    emit: "[stride, dilation, before, [_pool_tail(*axis) for axis in axes], axes]"
  # Whether the windows of an axis are the first of those that SAME places, at every size.
  _pool_starts_like_same(size, reach, stride, before, after, ceil_mode): |
    all([same_padding(n, reach, stride) // 2 == before and
         _pool_length(n, reach, stride, before, after, ceil_mode) <= ceil_div(n, stride)
         for n in telling_sizes(size, reach, stride)])
  # Whether SAME, which leaves its padding out of each window, can stand in for the padding.
  _pools_like_same(plan, auto_pad):
    let:
      stride, dilation, before, tail, axes: plan
    emit: |
      len(axes) <= 3 and max(dilation) == 1 and not surely(before + tail == [0] * 2 * len(axes)) and
      (auto_pad == 'SAME_UPPER' or surely(all([_pool_starts_like_same(*axis) for axis in axes])))
  _same_pool(POOL, X, window, plan, auto_pad):
    let:
      stride, dilation, before, tail, axes: plan
      y: channels_first(_builtin_pool(POOL, channels_last(X), window, stride, 'SAME'))
    emit: |
      y if auto_pad == 'SAME_UPPER' else SLICE(y, [0] * rank(X), [*shape(X)[:2], *[_pool_length(*a) for a in axes]])

  # Pools a channels-last x of any rank: its last two spatial axes, and then those before them.
  # `padding` is the builtin's, or pairs of widths to fill with -inf. Rewrites need such a pad right before its pool.
  _builtin_pool(POOL, x, window, stride, padding):
    let:
      is_listed: is_list(padding)
      widths: padding if is_listed else []
      inner(x, window, stride, pairs): _builtin_pool(POOL, x, window, stride, pairs if is_listed else padding)
      outer: shape(x)[:-3]
      planes: inner(RESHAPE(x, [prod(outer), *shape(x)[-3:]]), window[-2:], stride[-2:], widths[-2:])
      rows: RESHAPE(planes, [*outer, prod(shape(planes)[1:3]), shape(x)[-1]])
      y: inner(rows, [*window[:-2], 1], [*stride[:-2], 1], [*widths[:-2], [0, 0]])
    cases:
      - when: len(window) == 1
        emit: squeezed(inner(unsqueezed(x, 1), [1, *window], [1, *stride], [[0, 0], *widths]), 1)
      - when: len(window) == 2 and is_listed
        emit: POOL(PADV2(x, [[0, 0], *widths, [0, 0]], -inf), window=window, stride=stride, padding='VALID')
      - {when: len(window) == 2, emit: "POOL(x, window=window, stride=stride, padding=padding)"}
      - emit: RESHAPE(y, [*shape(y)[:-2], *shape(planes)[1:]])
  # What each tap of the windows along `axis` reads.
  _pool_taps(x, axis, taps, stride, dilation): |
    [window_tap(x, axis, i * dilation, (shape(x)[axis] - (taps - 1) * dilation - 1) // stride + 1, stride)
     for i in range(taps)]
  # Pools a padded, channels-last x. The builtins have no dilation: then `merge` gets the taps of one axis at a time.
  _valid_pool(POOL, merge, x, window, stride, dilation):
    let:
      step(y, i): merge(_pool_taps(y, i + 1, window[i], stride[i], dilation[i]))
    emit: |
      _builtin_pool(POOL, x, window, stride, 'VALID') if max(dilation) == 1 else fold(step, x, range(len(window)))
  # The mean of each window, with zeros for padding.
  _padded_mean_pool(X, window, plan):
    let:
      stride, dilation, before, tail, axes: plan
      mean(taps): added_up(taps) / len(taps)
      x: pad_spatial(channels_last(X), before, tail)
    emit: channels_first(_valid_pool(AVERAGE_POOL_2D, mean, x, window, stride, dilation))
  _lp_power(x, p): ABS(x) if p == 1 else x * x if p == 2 else POW(ABS(x), float(p))
  _lp_root(x, p): x if p == 1 else SQRT(x) if p == 2 else POW(x, 1 / p)

converters:
  - {op: GlobalAveragePool, emit: "MEAN(X, range(2, rank(X)), keep_dims=True)", examples: [{X: "f32[n=2, 3, h=4, 5]"}]}
  - {op: GlobalMaxPool, emit: "REDUCE_MAX(X, range(2, rank(X)), keep_dims=True)", examples: [{X: "f32[2, 3, w=4]"}]}
  - op: GlobalLpPool
    emit: _lp_root(SUM(_lp_power(X, p), range(2, rank(X)), keep_dims=True), p)
    examples: [{X: "f32[2, 3, h=4, 5]", opset: 21}, {X: "f32[2, 3, 4]", p: 3, opset: 21}]

  - op: MaxPool
    let:
      plan: _pool_plan(X, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
      stride, dilation, before, tail, axes: plan
      # Codes are pooled as what they stand for, so that the pool stays between two quantizations.
      grid: "[operand(X, name) for name in ['scale', 'zero_point']] if made_by(X, 'ENCODE') else None"
      real: DECODE(X, scale=grid[0], zero_point=grid[1]) if grid else tensor(X, 'f32')
      stored(y): ENCODE(y, scale=grid[0], zero_point=grid[1], to=dtype(X)) if grid else like(y, X)
      padded: PADV2(channels_last(real), [[0, 0], *zip(before, tail), [0, 0]], -inf)
      largest(taps): fold(MAXIMUM, taps[0], taps[1:])
      pooled: |
        _builtin_pool(MAX_POOL_2D, channels_last(real), kernel_shape, stride, zip(before, tail)) if max(dilation) == 1
        else _valid_pool(MAX_POOL_2D, largest, padded, kernel_shape, stride, dilation)
      # Each element's place travels with it. Later axes go first, so that the first of equal elements wins.
      places: |
        TRANSPOSE(RESHAPE(iota(count(X)), [*shape(X)[:2], *reversed(shape(X)[2:])]), [0, 1, *range(rank(X) - 1, 1, -1)])
        if storage_order else RESHAPE(iota(count(X)), shape(X))
      better(a, b): "[MAXIMUM(a[0], b[0]), SELECT_V2(b[0] > a[0], b[1], a[1])]"
      best(taps): fold(better, taps[0], taps[1:])
      search(pair, i): best(zip(*[_pool_taps(x, i + 1, kernel_shape[i], stride[i], dilation[i]) for x in pair]))
      found: fold(search, [padded, pad_spatial(channels_last(places), before, tail)], reversed(range(len(axes))))
    emit:
      Y: |
        stored(_same_pool(MAX_POOL_2D, real, kernel_shape, plan, auto_pad) if _pools_like_same(plan, auto_pad) else
               channels_first(pooled))
      Indices: tensor(channels_first(found[1]), 'i64')
    examples:
      - {X: "f32[n=2, 3, h=8, w=7] in -9..-1", kernel_shape: [3, 3], strides: [2, 2], pads: [1, 1, 1, 1]}
      - {X: "f32[1, 2, h=5, w=6] in -9..-1", kernel_shape: [2, 2], strides: [2, 2], ceil_mode: 1}
      - {X: "f32[1, 2, h=5, w=6]", kernel_shape: [1, 3], strides: [3, 2], ceil_mode: 1}
      - {X: "f32[1, 2, 3, 5] in -9..-1", kernel_shape: [4, 4], strides: [3, 3]}
      - {X: "f32[1, 2, 6]", kernel_shape: [3], strides: [2], pads: [1, 1]}
      - {X: "f32[1, 2, 6, h=4, 5]", kernel_shape: [3, 3, 2], strides: [2, 2, 1], pads: [1, 2, 0, 0, 1, 1]}
      - {X: "i8[1, 2, w=9]", kernel_shape: [3], dilations: [2], pads: [2, 1]}
      - {X: "f32[2, 2, d=5, 4, 5]", kernel_shape: [2, 3, 2], strides: [2, 1, 2], auto_pad: SAME_UPPER}
      - {X: "u8[2, 2, h=5, 6] in 1..3", kernel_shape: [3, 2], pads: [1, 1, 1, 0], output_count: 2}
      - {X: "f32[2, 2, 5, 6]", kernel_shape: [2, 2], strides: [2, 2], storage_order: 1, output_count: 2}

  - op: AveragePool
    let:
      plan: _pool_plan(X, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
      stride, dilation, before, tail, axes: plan
      # The stretch of a padded axis that counts. What ceil mode adds never does.
      counted: |
        [[0, a + size + b] if count_include_pad else [a, a + size] for size, _, _, a, b, _ in axes]
      is_partial(i): not surely(counted[i][0] == 0 and counted[i][1] >= before[i] + shape(X)[i + 2] + tail[i])
      mean: _padded_mean_pool(X, kernel_shape, plan)
      taps_inside(i):
        let:
          taps: unsqueezed(iota(shape(mean)[i + 2]) * stride[i], 1) + iota(kernel_shape[i]) * dilation[i]
          inside: SUM(tensor((taps >= counted[i][0]) & (taps < counted[i][1]), 'f32'), [1])
        emit: on_axis(MAXIMUM(inside, 1), i + 2, rank(X))
      partial: "[i for i in range(len(axes)) if is_partial(i)]"
      # Rounded as the mean of ones is, so that the quotient of the two is 1.
      covered: fold(MUL, prod(without(kernel_shape, partial)), [taps_inside(i) for i in partial]) / prod(kernel_shape)
    cases:
      - name: same
        when:
          - not count_include_pad or all([a == 0 and b == 0 for _, _, _, a, b, _ in axes])
          - _pools_like_same(plan, auto_pad)
        emit: _same_pool(AVERAGE_POOL_2D, X, kernel_shape, plan, auto_pad)
      - {name: whole-windows, when: len(partial) == 0, emit: mean}
      - {name: corrected, emit: mean / covered}
    examples:
      - {X: "f32[n=2, 3, h=5, w=6]", kernel_shape: [3, 3], pads: [1, 1, 1, 1]}
      - {X: "f32[n=2, 3, h=5, w=6]", kernel_shape: [3, 3], pads: [1, 1, 1, 1], count_include_pad: 1}
      - {X: "f32[1, 2, h=6, w=7]", kernel_shape: [3, 3], strides: [2, 2], pads: [1, 1, 1, 1]}
      - {X: "f32[1, 2, w=6]", kernel_shape: [3], strides: [2], pads: [1, 1], ceil_mode: 1, count_include_pad: 1}
      - {X: "f32[1, 2, 5, h=6, 7]", kernel_shape: [2, 2, 3], dilations: [2, 1, 2], strides: [2, 2, 3], ceil_mode: 1}

  - op: LpPool
    let:
      plan: _pool_plan(X, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode)
    emit: _lp_root(_padded_mean_pool(_lp_power(X, p), kernel_shape, plan) * prod(kernel_shape), p)
    examples:
      - {X: "f32[1, 2, h=5, w=6]", kernel_shape: [2, 3], strides: [2, 2], auto_pad: SAME_LOWER}
      - {X: "f32[1, 2, 7]", kernel_shape: [2], dilations: [2], strides: [3], ceil_mode: 1, p: 3}
      - {X: "f32[1, 2, 3, 4, 5]", kernel_shape: [2, 2, 2], p: 1}

  - op: MaxUnpool
    let:
      spatial: rank(X) - 2
      listed: pads or [0] * 2 * spatial
      natural: |
        [(size - 1) * s + k - a - b for size, s, k, a, b in
         zip(shape(X)[2:], strides or [1] * spatial, kernel_shape, listed[:spatial], listed[spatial:])]
      sizes: "[*shape(X)[:2], *natural] if output_shape is None else [max(n, 0) for n in flat(output_shape)]"
      # Windows that overlap can name one place twice. The last wins, where a scatter would add them.
      writers: UNSORTED_SEGMENT_MAX(iota(count(X)) + 1, tensor(RESHAPE(I, [count(X)]), 'i32'), prod(sizes))
    emit: RESHAPE(GATHER(PAD(RESHAPE(X, [count(X)]), [[1, 0]]), MAXIMUM(writers, 0)), sizes)
    examples:
      - {X: "f32[n=2, 2, h=2, 3]", I: "i64[n=2, 2, h=2, 3] in 0..9", kernel_shape: [2, 2], strides: [2, 2]}
      - {X: "f32[1, 2, 3]", I: "i64[1, 2, 3] in 0..13", output_shape: "i64[3] = [1, 2, 7]", kernel_shape: [2]}
