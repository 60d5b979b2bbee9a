# Ops on sizes that only the run can tell.
rewrites:
  - name: slice-by-constants  # arithmetic on sizes would fall out of the delegate
    stage: [finish, tune]
    match: SLICE(x, begin, size)
    let:
      # The numbers that Python's slicing might have had for a position.
      guesses(position, whole): "[n for n in [bounds(position)[1], -bounds(whole - position)[1]] if abs(n) < 2 ** 30]"
      placed(n, whole): clamp(wrapped(n, whole), 0, whole)
      spellings(whole, first, length):
        let:
          begins_at(start): surely(first == wrapped(start, whole)) or surely(first == placed(start, whole))
          ends_at(stop): surely(first + length == (whole if stop is None else wrapped(stop, whole)))
          span(start, stop): max((whole if stop is None else placed(stop, whole)) - placed(start, whole), 0)
          fits(start, stop): stop != 0 and begins_at(start) and (ends_at(stop) or surely(length == span(start, stop)))
          ends: "[None, *guesses(first + length, whole)]"
        emit: "[[start, stop] for start in guesses(first, whole) for stop in ends if fits(start, stop)]"
      options: "[spellings(*axis) for axis in zip(shape(x), values(begin), values(size))]"
      starts, stops: zip(*[found[0] for found in options])
      open_ends: sum([2 ** i for i, stop in enumerate(stops) if stop is None])
    when: [known(begin), known(size), "not fixed([begin, size])", "all([len(found) > 0 for found in options])"]
    emit: STRIDED_SLICE(x, starts, [stop or 0 for stop in stops], [1] * rank(x), end_mask=open_ends)
    examples:
      - {x: "f32[n=2, m=5]", graph: "x[:, 1:-1]"}
      - {x: "f32[n=2, m=1]", graph: "x[-3:, :4]"}
      - {x: "f32[n=2, m=5]", graph: "part(x, 1, shape(x)[1] - 1, 1)"}
  - name: slice-sized-early  # the runtime sizes a SLICE by run-time numbers only while it runs
    stage: tune
    match: SLICE(x, begin, size)
    when: [known(begin), known(size), "not fixed([begin, size])", "surely(min(values(size)) >= 0)"]
    emit: STRIDED_SLICE(x, begin, [a + b for a, b in zip(values(begin), values(size))], [1] * rank(x))
    examples: [{x: "f32[n=2, m=5]", graph: "part(x, 1, shape(x)[1] // 2, shape(x)[1] // 3)"}]
  - name: rows-that-may-be-empty  # the runtime fails on rows without elements, but not on a lack of rows
    stage: tune
    match: along_last_axis(x, **options)
    let:
      length: shape(x)[-1]
      rows: RESHAPE(x, [prod(shape(x)[:-1]) * min(length, 1), max(length, 1)])
      # Attention by heads is left as it is: without keys, its product fails first.
      is_product(y, depth): |
        made_by(y, 'BATCH_MATMUL') or depth > 0 and
        any([is_product(z, depth - 1) for z in [operand(y, 'x'), operand(y, 'y')] if z is not None])
    when: [not surely(length > 0), "rank(x) == 2 or not is_product(x, 6)"]
    emit: RESHAPE(along_last_axis(rows, **options), shape(x))
    examples: [{x: "f32[3, n=4]", graph: SOFTMAX(x)}, {x: "f32[2, m=3, n=4]", graph: LOG_SOFTMAX(x)}]
  - name: product-that-may-be-empty  # XNNPACK fails on a matrix without elements
    stage: tune
    match: BATCH_MATMUL(x, y, adj_x=adj_x, adj_y=adj_y)
    let:
      filled(z, axis): zeros_after(z, rank(z) + axis, max(1 - shape(z)[axis], 0))
      inner_x, inner_y: "[-2 if adj_x else -1, -1 if adj_y else -2]"
      times(a, b): BATCH_MATMUL(a, b, adj_x=adj_x, adj_y=adj_y)
    when: not integers
    cases:  # attention by heads is left as it is, since it would copy its cache, and has keys
      - when:
          - not surely(shape(x)[inner_x] > 0)
          - rank(result) == 2 or not (follows_softmax(x) or follows_softmax(y))
        emit: times(filled(x, inner_x), filled(y, inner_y))
      - when:
          - rank(result) == 2 or fixed(shape(result)[-1]) and not follows_softmax(x)
          - not all([surely(size > 0) for size in shape(result)[-2:]])
        emit: SLICE(times(filled(x, -3 - inner_x), filled(y, -3 - inner_y)), [0] * rank(result), shape(result))
      - when:  # with one matrix on the right, it takes the batch for rows
          - rank(x) > 2 and rank(result) == rank(x) and prod(shape(y)[:-2]) == 1 and not surely(shape(x)[0] > 0)
        emit: part(times(filled(x, -rank(x)), y), 0, 0, shape(x)[0])
    examples:
      - {x: "f32[n=2, 2, 4]", y: "f32[4, 3]", graph: x @ y}
      - {x: "f32[2, k=1]", y: "f32[k=1, 3]", graph: x @ y}
      - {x: "f32[n=2, 3]", y: "f32[m=4, 3]", adj_x: false, adj_y: true}
  - name: reversal-that-may-be-empty  # the runtime crashes if the axes after the reversed one hold nothing
    stage: [finish, tune]
    match: REVERSE_V2(x, axes)
    let:
      axis: flat(axes)[0] % rank(x)
    when: [fixed(axes), "not surely(prod(shape(x)[axis + 1:]) > 0)"]
    emit: GATHER(x, RANGE(shape(x)[axis] - 1, -1, -1), axis=axis)
    examples: [{x: "f32[3, n=0, 2]", axes: [0]}, {x: "f32[t=3, n=2]", axes: [0]}]
