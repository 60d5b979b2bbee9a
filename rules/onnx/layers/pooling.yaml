# Pooling. A plan says where the windows lie, and has a record for each spatial axis in `axes`:
#   size, reach, stride  of the input, of a dilated window, and between two windows
#   before, after        the node's padding
#   ceil_mode            whether the last window may hang over the padding
macros:
  _pool_plan(X, window, strides, dilations, auto_pad, pads, ceil_mode):
    let:
      stride: strides or [1] * len(window)
      dilation: dilations or [1] * len(window)
      before, after: window_pads(X, window, stride, dilation, auto_pad, pads)
      rounds_up: ceil_mode and auto_pad not in ['SAME_UPPER', 'SAME_LOWER']
      axis(size, reach, stride, before, after): |
        record(size=size, reach=reach, stride=stride, before=before, after=after, ceil_mode=rounds_up)
      axes: "[axis(*each) for each in zip(shape(X)[2:], window_reach(window, dilation), stride, before, after)]"
    emit: record(axes=axes, stride=stride, dilation=dilation, before=before, tail=[_pool_tail(each) for each in axes])
  # How many windows an axis has. In ceil mode the last may not start in the padding.
  _pool_length(axis):
    let:
      room: axis.size + axis.before + axis.after - axis.reach
    cases:
      - when: axis.ceil_mode
        emit: min(ceil_div(room, axis.stride) + 1, ceil_div(axis.size + axis.before, axis.stride))
      - {when: -axis.stride < room < 0, emit: "1"}  # ONNX's shape inference and its runtime round toward zero
      - emit: room // axis.stride + 1
  # The padding that the last window needs.
  _pool_tail(axis):
    cases:
      - {when: [not axis.ceil_mode, not fixed(axis.size)], emit: axis.after}
      # More does no harm, as long as it makes no room for another window.
      - {when: [not fixed(axis.size), axis.after + axis.stride <= axis.reach], emit: axis.after + axis.stride - 1}
      - emit: max((_pool_length(axis) - 1) * axis.stride + axis.reach - axis.size - axis.before, 0)
  # Whether the windows of an axis are the first of those that SAME places, at every size.
  _pool_starts_like_same(axis):
    let:
      starts_alike(n): same_padding(n, axis.reach, axis.stride) // 2 == axis.before
      has_enough(n): _pool_length(record(axis, size=n)) <= ceil_div(n, axis.stride)
    emit: all([starts_alike(n) and has_enough(n) for n in telling_sizes(axis.size, axis.reach, axis.stride)])
  # Whether SAME, which leaves its padding out of each window, can stand in for the padding.
  _pools_like_same(plan, auto_pad):
    let:
      is_padded: not surely(plan.before + plan.tail == [0] * 2 * len(plan.axes))
      is_placed_alike: auto_pad == 'SAME_UPPER' or surely(all([_pool_starts_like_same(axis) for axis in plan.axes]))
    emit: len(plan.axes) <= 3 and max(plan.dilation) == 1 and is_padded and is_placed_alike
  _same_pool(POOL, X, window, plan, auto_pad):
    let:
      y: channels_first(_builtin_pool(POOL, channels_last(X), window, plan.stride, 'SAME'))
      lengths: "[_pool_length(axis) for axis in plan.axes]"
    emit: y if auto_pad == 'SAME_UPPER' else SLICE(y, [0] * rank(X), [*shape(X)[:2], *lengths])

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
      mean(taps): added_up(taps) / len(taps)
      x: pad_spatial(channels_last(X), plan.before, plan.tail)
    emit: channels_first(_valid_pool(AVERAGE_POOL_2D, mean, x, window, plan.stride, plan.dilation))
  # The scale and the zero point with which x has just been quantized, or None.
  _quantization_of(x):
    cases:
      - match: {x: "ENCODE(real, scale=scale, zero_point=zero_point, to=type)"}
        emit: record(scale=scale, zero_point=zero_point)
      - emit: None
  # ONNX's flat index of each element.
  _flat_indices(X, is_column_major):
    let:
      mirrored: RESHAPE(iota(count(X)), [*shape(X)[:2], *reversed(shape(X)[2:])])
    cases:
      - {when: is_column_major, emit: "TRANSPOSE(mirrored, [0, 1, *range(rank(X) - 1, 1, -1)])"}
      - emit: RESHAPE(iota(count(X)), shape(X))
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
      # Quantized values are pooled as what they stand for, so that the pool stays between two quantizations.
      q: _quantization_of(X)
      real: tensor(X, 'f32') if q is None else DECODE(X, scale=q.scale, zero_point=q.zero_point)
      stored(y): like(y, X) if q is None else ENCODE(y, scale=q.scale, zero_point=q.zero_point, to=dtype(X))
      widths: zip(plan.before, plan.tail)
      padded: PADV2(channels_last(real), [[0, 0], *widths, [0, 0]], -inf)
      largest(taps): fold(MAXIMUM, taps[0], taps[1:])
      pooled:
        cases:
          - when: _pools_like_same(plan, auto_pad)
            emit: _same_pool(MAX_POOL_2D, real, kernel_shape, plan, auto_pad)
          - when: max(plan.dilation) == 1
            emit: channels_first(_builtin_pool(MAX_POOL_2D, channels_last(real), kernel_shape, plan.stride, widths))
          - emit: channels_first(_valid_pool(MAX_POOL_2D, largest, padded, kernel_shape, plan.stride, plan.dilation))

      # Each element's index travels with it. Later axes go first, so that the first of equal elements wins.
      indices: pad_spatial(channels_last(_flat_indices(X, storage_order)), plan.before, plan.tail)
      better(a, b): record(value=MAXIMUM(a.value, b.value), index=SELECT_V2(b.value > a.value, b.index, a.index))
      best_along(so_far, i):
        let:
          taps_of(x): _pool_taps(x, i + 1, kernel_shape[i], plan.stride[i], plan.dilation[i])
          taps: "[record(value=x, index=at) for x, at in zip(taps_of(so_far.value), taps_of(so_far.index))]"
        emit: fold(better, taps[0], taps[1:])
      best: fold(best_along, record(value=padded, index=indices), reversed(range(len(plan.axes))))
    emit:
      Y: stored(pooled)
      Indices: tensor(channels_first(best.index), 'i64')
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
      # The stretch of a padded axis that counts. What ceil mode adds never does.
      stretch(axis): |
        record(start=0, stop=axis.before + axis.size + axis.after) if count_include_pad else
        record(start=axis.before, stop=axis.before + axis.size)
      counted: "[stretch(axis) for axis in plan.axes]"
      padded_size(i): plan.before[i] + shape(X)[i + 2] + plan.tail[i]
      is_partial(i): not surely(counted[i].start == 0 and counted[i].stop >= padded_size(i))
      mean: _padded_mean_pool(X, kernel_shape, plan)
      taps_inside(i):
        let:
          taps: unsqueezed(iota(shape(mean)[i + 2]) * plan.stride[i], 1) + iota(kernel_shape[i]) * plan.dilation[i]
          inside: SUM(tensor((taps >= counted[i].start) & (taps < counted[i].stop), 'f32'), [1])
        emit: on_axis(MAXIMUM(inside, 1), i + 2, rank(X))
      partial: "[i for i in range(len(plan.axes)) if is_partial(i)]"
      # Rounded as the mean of ones is, so that the quotient of the two is 1.
      covered: fold(MUL, prod(without(kernel_shape, partial)), [taps_inside(i) for i in partial]) / prod(kernel_shape)
    cases:
      - name: same
        when:
          - not count_include_pad or all([axis.before == 0 and axis.after == 0 for axis in plan.axes])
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
