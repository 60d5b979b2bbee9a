# What ops have in common. An op takes the fields of each of its traits, and its own fields win.
traits:
  unary:
    about: Works on each element of one tensor.
    operands: {x: T}
    shape: shape(x)
    layout: {follows: [x]}
    tiling: {halo: {x: "broadcast_halo(x, result)"}}
  broadcasts:
    about: Works on each pair of elements of two tensors, which broadcast as in numpy.
    operands: {x: T, y: T}
    shape: broadcast(shape(x), shape(y))
    layout: {follows: [x, y]}
    tiling: {halo: {x: "broadcast_halo(x, result)", y: "broadcast_halo(y, result)"}}
    max_rank: 6
  commutative:
    about: Its two operands can be swapped, so a pattern matches them either way round.
  compares:
    about: Compares two tensors. Validation feeds it values near the constants that it compares with.
    dtype: "'bool'"
  ordered:
    about: Depends on the order of values, so unsigned 64-bit data cannot simply be read as signed.
  only_compares:
    about: Only compares its T operands and picks among them, so any type that keeps their order will do.
  reduces:
    about: Combines the elements along some axes. With no axes it changes nothing.
    operands: {x: T, axes: i32}
    options: {keep_dims: false}
    table: ReducerOptions
    shape: reduced_shape(x, axes, keep_dims)
    unchanged_when: count(axes) == 0
    layout: {follows: [x], axis: axes, when: keep_dims and rank(x) > 0}
    tiling: {halo: {x: "halo_except(x, flat(axes)) if keep_dims and fixed(axes) else None"}}
    max_rank: 6
  moves_data:
    about: Only copies elements of its T operands, so it carries sizes, bounds and stored forms along.
    types: [f32, i32, i64, bool, i8, u8, i16]
  slices:
    about: Takes a range of each axis of `x`, from `begin` on.
  crops:
    about: Takes a box out of `x`, from `begin` on and with no steps, as a DMA engine can.
  joins:
    about: Puts its operands side by side along `axis`, as a DMA engine can.
  selects:
    about: Its first result holds only values of its T operands.
  unpacks:
    about: Expands what was stored small, so it is never folded.
  repeats:
    about: Can make a large tensor from a small one, so a large result is not folded.
  cheap:
    about: Costs next to nothing, so a pattern may look through it although other ops use its result.
  aliases:
    about: The runtime keeps its result in the memory of its first operand.
  overwrites:
    about: The runtime writes its result over an operand of the same size that no other op reads.
  fuses_activation:
    about: Can clamp its result for free, to RELU, RELU6 or RELU_N1_TO_1.
    options: {activation: NONE}
    fields: {activation: fused_activation_function}
  windowed:
    about: Slides a window over the height and width of an NHWC tensor.
    options: {padding: VALID, stride: [1, 1]}
    fields: {stride: [stride_h, stride_w]}
    types: [f32]
    layout: fixed
  weighted:
    about: A linear map of `x` by `filter`, plus `bias`, with channels on the last axis.
    facts: {out_axis: 0, in_axis: -1}  # of the filter
    magnitude: "[[x, 1], [filter, 1]]"
    multiplications: count(result) * count(filter) // max(shape(result)[-1], 1)
  multiplies_matrices:
    about: A product of two stacks of matrices.
  pools:
    about: Reduces each window of each channel to one value.
    operands: {x: T}
    options: {window: null}
    fields: {window: [filter_height, filter_width]}
    table: Pool2DOptions
    requires: rank(x) == 4
    shape: "[shape(x)[0], *windows(x, window, stride, [1, 1], padding), shape(x)[3]]"
    tiling: {halo: {x: "[*window_halo(x, window, stride, [1, 1], padding), halo(3)]"}}
  resizes:
    about: Resamples the height and width of an NHWC tensor.
    operands: {x: T, size: i32}
    options: {align_corners: false, half_pixel_centers: false}
    requires: [rank(x) == 4, not (align_corners and half_pixel_centers)]
    shape: "[shape(x)[0], *values(size), shape(x)[3]]"
    layout: fixed
  along_last_axis:
    about: Works on each row along the last axis.
    unchanged_when: count(x) == 0  # the runtime fails on rows without elements
    operands: {x: T}
    types: [f32]
    shape: shape(x)
    layout: {follows: [x], keeps_last: 1}
    tiling: {halo: {x: "halo_except(x, [-1])"}}
    max_rank: 6
  jumps:
    about: A rounding error in a float operand can change its result by a whole step.
  adds:
    about: Adds or subtracts, so two results that share an operand lie a known distance apart.
  proportional:
    about: Its result is about as large as the largest of its T operands, as is that of one that moves, selects or adds.
  periodic:
    about: Depends on the last digits of a large operand.
    magnitude: "[]"
  accumulates:
    about: Gives running totals, which grow far beyond the differences between them.
  reads_cache:
    about: Gives the filled part of a KV cache, along its `axis`.
  random:
    about: Gives another result each time, so it is never folded or merged, nor compared by value.

macros:
  reduced_shape(x, axes, keep_dims):
    about: The shape of x after a reduction along `axes`.
    let:
      gone: "[axis % max(rank(x), 1) for axis in flat(axes)]"
    cases:
      - when: known(axes)
        emit: "[1 if i in gone else size for i, size in enumerate(shape(x)) if keep_dims or i not in gone]"
      - emit: "[unknown() for i in range(rank(x) - (0 if keep_dims else count(axes)))]"

  reduced_count(x, axes):
    about: How many elements of x go into each result of a reduction along `axes`.
    emit: prod(pick(shape(x), flat(axes))) if fixed(axes) and rank(x) > 0 else count(x)

  windows(x, window, stride, dilation, padding):
    about: How many windows fit along each spatial axis of a channels-last tensor.
    emit: |
      [ceil_div(size if padding == 'SAME' else size - (k - 1) * d, s)
       for size, k, s, d in zip(shape(x)[1:-1], window, stride, dilation)]

  halo(axis, window=1, stride=1, before=0, repeats=1):
    about: Element i of an axis of a result reads `window` elements of an operand's `axis`, from i * stride - before on.
    emit: record(axis=axis, window=window, stride=stride, before=before, repeats=repeats)

  window_halo(x, window, stride, dilation, padding):
    about: The halos of the batch and the spatial axes of a channels-last tensor under a sliding window.
    let:
      reaches: "[(k - 1) * d + 1 for k, d in zip(window, dilation)]"
      counts: windows(x, window, stride, dilation, padding)
      missing(i): max((counts[i] - 1) * stride[i] + reaches[i] - shape(x)[i + 1], 0)
    emit: "[halo(0), *[halo(i + 1, reach, stride[i], missing(i) // 2) for i, reach in enumerate(reaches)]]"

  broadcast_halo(x, result):
    about: The halos of an operand that is read element by element, and may be broadcast.
    let: {added: rank(result) - rank(x)}
    emit: "[halo(i - added if i >= added and shape(x)[i - added] > 1 else None) for i in range(rank(result))]"

  halo_except(x, axes):
    about: The halos of an op that needs the whole of these axes, and keeps the others as they are.
    emit: "[None if i in axes or i - rank(x) in axes else halo(i) for i in range(rank(x))]"

  channel_halo(result, axis):
    about: The halos of weights that hold the result's channels along `axis`.
    emit: "[*[halo(None)] * (rank(result) - 1), halo(axis)]"

  reshape_halo(x, result):
    about: The halos of a reshape, which can be split along the axes that it neither merges nor divides.
    let:
      places(t): "[[prod(shape(t)[:i]), size] for i, size in enumerate(shape(t))]"
    emit: "[halo(index(places(x), place)) if place in places(x) else None for place in places(result)]"

  strided_length(size, begin, end, step, from_start, to_end):
    about: How many elements a strided slice takes from an axis.
    let:
      low, high: "[0, size] if step > 0 else [-1, size - 1]"
      first: (low if step > 0 else high) if from_start else clamp(wrapped(begin, size), low, high)
      stop: (high if step > 0 else low) if to_end else clamp(wrapped(end, size), low, high)
    emit: max(ceil_div(stop - first, step), 0)

  reshaped(x, target):
    about: The shape that a reshape to `target` gives, with a size of -1 worked out.
    let:
      given: prod([size for size in target if not surely(size == -1)])
      filled(sizes): prod([size for size in sizes if not surely(size == 0 or size == -1)])
      open: filled(shape(x)) // filled(target) if surely(given == 0) else count(x) // given
      sizes: "[open if surely(size == -1) else size for size in target]"
    cases:
      - when: all([surely(size >= 0) or surely(size == -1) for size in target])
        emit: sizes if same(prod(sizes), count(x)) is not None else None
      - emit: "[size if surely(size >= 0) else unknown() for size in target]"
