# Forms that XNNPACK takes, in place of equal ones that would split its partition.
macros:
  joined_by_fives(parts, axis):
    about: Tensors concatenated by ops that have at most five operands each.
    let:
      each: ceil_div(len(parts), min(ceil_div(len(parts), 5), 5))
      groups: "[joined_by_fives(parts[i:i + each], axis) for i in range(0, len(parts), each)]"
    emit: CONCATENATION(parts if len(parts) <= 5 else groups, axis=axis)
  repeated_runs(x, size, times):
    about: Each run of `size` elements, several times in a row.
    emit: MUL(RESHAPE(x, [-1, 1, size]), FILL([times, 1], 1.0))
  _mirrored(x, axis, pads, skip):
    let:
      before, after: pads[axis]
      last: shape(x)[axis] - 1
      lines(places): "[part(x, axis, place, 1) for place in places]"
      front: lines(reversed(range(skip, skip + before)))
    emit: joined_by_fives([*front, x, *lines([last - skip - i for i in range(after)])], axis)
  _bordered(x, axis, pads, value):
    let:
      front, back: "[FILL(replaced(shape(x), axis, length), value) for length in pads[axis]]"
    emit: joined([front, x, back], axis)
  _every_nth(x, axis, first, steps, lengths):
    let:
      step, length: "[steps[axis], lengths[axis]]"
      filled: PAD(x, replaced([[0, 0]] * rank(x), axis, [0, max(step * length - shape(x)[axis], 0)]))
      start: min(first[axis], shape(filled)[axis] - step * length)  # of whole groups that hold the wanted elements
      groups: RESHAPE(part(filled, axis, start, step * length), [-1, step, prod(shape(x)[axis + 1:])])
    cases:
      - {when: step == 1, emit: "part(x, axis, first[axis], length)"}
      - emit: RESHAPE(part(groups, 1, first[axis] - start, 1), replaced(shape(x), axis, length))

rewrites:
  - name: nested-concatenation
    stage: finish
    match: CONCATENATION(*parts, axis=axis)
    when: [len(parts) > 5, is_float(result)]
    emit: joined_by_fives(parts, axis)
    examples: [{x: "f32[2, 3]", graph: "CONCATENATION([x * i for i in range(2, 9)], axis=1)"}]
  - name: broadcast-as-product
    stage: finish
    regroups: true  # outside XNNPACK a product stops short of infinity
    match: BROADCAST_TO(x, target)
    let:
      repeats: "[wanted if surely(size != wanted) else 1 for size, wanted in zip(shape(x), shape(result))]"
    when:
      - dtype(x) == 'f32' and not fixed(x) and rank(x) == rank(result)
      - fixed(repeats) and 1 < prod(repeats) <= 4096 and broadcast(shape(x), repeats) == shape(result)
    emit: MUL(x, FILL(repeats, 1.0))
    examples: [{x: "f32[2, 1, 3]", target: [2, 4, 3]}]

  - name: volume-as-images
    stage: restructure
    match: CONV_3D(x, w, b, padding=padding, stride=stride, dilation=dilation, activation=activation)
    let:
      batch, depth, height, width, channels: shape(x)
      window, outputs, layers: "[shape(w)[:3], shape(w)[4], shape(result)[1]]"
      missing: same_padding(depth, window_reach(window, dilation)[0], stride[0]) if padding == 'SAME' else 0
      padded: PAD(x, replaced([[0, 0]] * 5, 1, [missing // 2, missing - missing // 2]))
      taps: joined_by_fives([window_tap(padded, 1, i * dilation[0], layers, stride[0]) for i in range(window[0])], 4)
      filter(axes): RESHAPE(TRANSPOSE(w, [4, 1, 2, 0, 3]), [outputs, *pick(window, axes), -1])
      convolved(images, axes): |
        RESHAPE(CONV_2D(images, filter(axes), b, padding=padding, stride=pick(stride, axes),
                        dilation=pick(dilation, axes), activation=activation), shape(result))
    when: ["fixed(shape(x)[1:])", "prod(shape(result)[1:]) > 0", adjustable(w), adjustable(b)]
    cases:
      - when: window[1:] == [1, 1] and stride[1:] == [1, 1]  # each layer becomes one row of an image
        emit: convolved(RESHAPE(x, [batch, depth, height * width, channels]), [0, 1])
      - when: window[0] * prod(shape(x)[1:]) <= 2 ** 26  # the layers under a window become channels
        emit: convolved(RESHAPE(taps, [batch * layers, height, width, window[0] * channels]), [1, 2])
    examples:
      - x: f32[n=2, 5, 3, 4, 2]
        w: const f32[3, 1, 1, 2, 4]
        graph: RELU(CONV_3D(x, w, [1, 2, 3, 4], stride=[2, 1, 1], padding='SAME'))
      - x: f32[n=2, 6, 5, 4, 2]
        w: const f32[3, 2, 3, 2, 4]
        graph: CONV_3D(x, w, stride=[2, 1, 3], padding='SAME')
      - {x: "f32[1, 6, 5, 4, 2]", w: "const f32[2, 2, 1, 2, 3]", graph: "CONV_3D(x, w, dilation=[3, 2, 1])"}

  - name: upsampling-as-product
    stage: tune
    regroups: true  # outside XNNPACK a product stops short of infinity
    match: RESIZE_NEAREST_NEIGHBOR(x, size, **options)
    let:
      down, across: upsampling(result)
      width, channels: shape(x)[2:]
      wide: repeated_runs(x, channels, across) if across > 1 else x
    when: [down * across > 1, "fixed(shape(x)[1:])", not will_be_tiled()]  # a reshape ends a chain of tiles
    emit: RESHAPE(repeated_runs(wide, width * across * channels, down) if down > 1 else wide, shape(result))
    examples:
      - {x: "f32[2, 3, 4, 5]", graph: "RESIZE_NEAREST_NEIGHBOR(x, [6, 16])"}
      - {x: "f32[1, 1, 4, 2]", graph: "RESIZE_NEAREST_NEIGHBOR(x, [1, 8], half_pixel_centers=True)"}
  - name: mirror-as-slices
    stage: tune
    match: MIRROR_PAD(x, pads, mode=mode)
    when: [is_float(x), fixed(shape(x)), fixed(pads), sum(flat(pads)) <= 32]
    emit: fold(_mirrored, x, range(rank(x)), values(pads), int(mode == 'REFLECT'))
    examples:
      - {x: "f32[2, 5, 4]", pads: [[0, 0], [4, 3], [0, 1]], mode: REFLECT}
      - {x: "f32[2, 3]", pads: [[2, 0], [1, 3]], mode: SYMMETRIC}
  - name: border-as-constants  # while they are small
    stage: tune
    match: PADV2(x, pads, value)
    when: [is_float(x), "fixed([pads, value, *shape(x)])", count(result) - count(x) <= 2 ** 13]
    emit: fold(_bordered, x, range(rank(x)), values(pads), scalar(value))
    examples: [{x: "f32[2, 3]", pads: [[1, 0], [2, 1]], value: 1.5}]
  - name: strides-as-slices
    stage: tune
    match: STRIDED_SLICE(x, begin, end, steps)
    when:
      - is_float(x) and fixed([begin, end, steps, *shape(x)]) and count(result) > 0
      - min(flat(begin)) >= 0 and min(flat(steps)) > 0
      - flat(steps)[-1] == 1 and shape(result)[-1] >= 16  # short runs are copied faster in one op
    emit: fold(_every_nth, x, range(rank(x)), flat(begin), flat(steps), shape(result))
    examples:
      - {x: "f32[7, 6, 20]", graph: "x[2::3, 1::2, 2:]"}
      - {x: "f32[7, 8, 16]", graph: "x[::2, 1::3]"}
  - name: pool-of-single-pixels  # a pool whose stride exceeds its window is not delegated
    stage: tune
    regroups: true  # outside XNNPACK a product stops short of infinity
    match: MAX_POOL_2D(x, window=[1, 1], stride=stride, padding=padding, activation=activation)
    when: [is_float(x), "fixed(shape(x)[3])", "shape(x)[3] > 0"]
    emit: DEPTHWISE_CONV_2D(x, FILL([1, 1, 1, shape(x)[3]], 1.0), stride=stride, activation=activation)
    examples: [{x: "f32[n=2, 5, 6, 3]", graph: "MAX_POOL_2D(x, window=[1, 1], stride=[2, 3], padding='SAME')"}]
  - name: gather-as-slices
    stage: [narrow, tune]
    match: GATHER(x, indices, axis=axis)
    let:
      places: flat(indices)
      starts: "[0, *[i for i in range(1, len(places)) if places[i] != places[i - 1] + 1]]"
      runs: "[part(x, axis, places[i], stop - i) for i, stop in zip(starts, [*starts[1:], len(places)])]"
    when:
      - is_float(x) and not fixed(x) and fixed([indices, *shape(x)]) and 0 < count(indices) <= 4096
      - count(x) > 0 and 0 <= min(places) and max(places) < shape(x)[axis]
      - len(starts) == 1 or len(starts) <= 8 and count(result) >= 16 * len(starts) * (prod(shape(x)[:axis]) - 1)
    emit: RESHAPE(joined_by_fives(runs, axis % rank(x)), shape(result))
    examples:
      - {x: "f32[2, 5, 3]", indices: [[1, 2], [3, 4]], axis: 1}
      - {x: "f32[2, 9, 16]", indices: [6, 5, 4, 3, 2, 1, 2, 3], axis: 1}
  - name: log-softmax-in-steps
    stage: tune
    regroups: true
    match: LOG_SOFTMAX(x)
    when: [fixed(shape(x)), count(x) > 0]
    emit: log_softmax_in_steps(x)
    examples: [{x: "f32[3, 7] in -200..200"}]

  # An empty shape does not count as a constant, so the result would be sized late. As an output it would
  # stay zero under CompiledModel.
  - name: scalar-by-squeezing  # an empty shape counts as no constant, so the runtime would size the result late
    stage: [restructure, tune]
    match: RESHAPE(x, _)
    when: rank(result) == 0
    emit: SQUEEZE(x, squeeze_dims=range(rank(x)))
    examples: [{x: "f32[1, 1]", graph: "RESHAPE(x, [])"}]
