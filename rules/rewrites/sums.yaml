# Most kernels add term after term in float32, and drift: by 3e-5 over 2 ** 14 terms, and by 1e-2 over 2 ** 21.
macros:
  _is_long_sum(terms): not surely(terms <= 2 ** 14)
  summed_axes(x, axes):
    about: Those of `axes` along which there is anything to add.
    emit: sorted([axis % rank(x) for axis in flat(axes) if not surely(shape(x)[axis] == 1)])
  # Zeros fill the last block.
  in_blocks(x, axis, length, most):
    about: Makes two axes of one, of which the second has at most `most` elements.
    let:
      divisors: "[n for n in range(most, most // 8, -1) if length % n == 0] if fixed(length) else []"
      block: divisors[0] if divisors else min(length, most)
      blocks, missing: "[length // block, 0] if divisors else [length // most + 1, max(block - length % most, 0)]"
      filled: PAD(x, replaced([[0, 0]] * rank(x), axis, [0, missing]))
    emit: RESHAPE(filled, [*shape(x)[:axis], blocks, block, *shape(x)[axis + 1:]])
  follows_softmax(x, depth=6):
    about: Whether x comes from a softmax or an exponential, with no layer between.
    let:
      is_layer: made_by(x, 'weighted', 'multiplies_matrices')
      sources: "[y for y in [operand(x, 'x'), operand(x, 'y')] if y is not None]"
    emit: |
      made_by(x, 'SOFTMAX', 'EXP') or depth > 0 and not is_layer
      and any([follows_softmax(y, depth - 1) for y in sources])

rewrites:
  - &in_blocks
    name: long-axis-in-blocks  # which the rewrites below then add up in two steps
    stage: restructure
    match: ["SUM(x, axes, **options)", "MEAN(x, axes, **options)"]
    let:
      places: summed_axes(x, axes)
      open: "[axis for axis in places if not fixed(shape(x)[axis])]"
      # Two open axes beside the batch are the sides of a picture, and neither is long by itself.
      sides: open[1:] if len(open) > 1 and open[0] == 0 else open
      # An open size that cannot pass 2 ** 20 counts the blocks of another.
      is_long(i): _is_long_sum(shape(x)[i]) if i not in open else sides == [i] and bounds(shape(x)[i])[1] > 2 ** 20
      long: "[i for i in places if is_long(i)]"
      axis: long[0]
      blocks: in_blocks(x, axis, shape(x)[axis], 512)
      both: sorted([axis, *[i + 1 if i >= axis else i for i in [n % rank(x) for n in flat(axes)]]])
      total: SUM(blocks, both, **options)
      sums: total if rank(total) == rank(result) else SUM(total, [axis])
    when: [is_float(x), fixed(axes), rank(x) > 0, not surely(count(x) == 0), long]
    emit: sums if made_by(result, 'SUM') else averaged(sums, prod(pick(shape(x), places)))
    examples:
      - {x: "f32[n=2, t=1100, 3]", graph: "MEAN(x, [1], keep_dims=True)"}
      - {x: "f32[n=2, 3, t=5]", graph: "SUM(x, [0, -1])"}
      - {x: "f32[t=0, 2]", graph: "SUM(x, [0])"}
      - {x: "f32[2, 16411]", graph: "SUM(x, [0, 1])"}
      - {x: "f32[20000]", graph: "MEAN(x, [0])"}
  - &by_axes
    name: long-sum-by-axes
    stage: tune
    match: SUM(x, axes, **options)
    let:
      places: summed_axes(x, axes)
      op: SUM if made_by(result, 'SUM') else MEAN
    when:
      - is_float(x) and not integers and fixed(axes) and rank(x) > 1
      - len(places) > 1 and _is_long_sum(prod(pick(shape(x), places)))
    emit: op(op(x, [places[-2]], keep_dims=True), axes, **options)  # whole rows are added at once
    examples:
      - {x: "f32[n=2, h=3, w=4, 2]", graph: "SUM(x, [0, 1, 2])"}
      - {x: "f32[130, 130]", graph: "SUM(x, [0, 1])"}
  - &mean_by_axes
    <<: *by_axes
    name: long-mean-by-axes
    regroups: true
    match: MEAN(x, axes, **options)
    examples: [{x: "f32[2, h=3, w=4, 2]", graph: "MEAN(x, [1, 2], keep_dims=True)"}]
  - <<: *in_blocks
    name: micro-long-axis-in-blocks
    stage: finish
    targets: [micro]
    when: [is_float(x), not integers, fixed(axes), 0 < rank(x) < 4, count(x) > 0, long]
    examples: [{x: "f32[1, 16411, 2]", graph: "MEAN(x, [1], keep_dims=True)"}]
  - <<: *by_axes
    name: micro-long-sum-by-axes
    stage: finish
    targets: [micro]
    examples: [{x: "f32[130, 130]", graph: "SUM(x, [0, 1])"}]
  - <<: *mean_by_axes
    name: micro-long-mean-by-axes
    stage: finish
    targets: [micro]
    examples: [{x: "f32[130, 130]", graph: "MEAN(x, [0, 1])"}]
  - name: large-average-by-axes
    stage: [integer, tune]
    regroups: true
    match: AVERAGE_POOL_2D(x, window=window, stride=stride, padding=padding, activation=activation)
    let:
      rows: AVERAGE_POOL_2D(x, window=[window[0], 1], stride=[stride[0], 1], padding=padding)
    when: [_is_long_sum(prod(window)), min(window) > 1]
    emit: AVERAGE_POOL_2D(rows, window=[1, window[1]], stride=[1, stride[1]], padding=padding, activation=activation)
    examples: [{x: "f32[1, 140, 150, 1]", window: [130, 130], stride: [100, 90], padding: SAME, activation: RELU}]

  - &product_in_blocks
    name: long-product-in-blocks  # as for the Gram matrix of a picture
    stage: restructure
    match: BATCH_MATMUL(x, y, adj_x=adj_x, adj_y=adj_y)
    let:
      depth: shape(x)[-2 if adj_x else -1]
      blocks(z, axis): in_blocks(z, rank(z) + axis, depth, 4096)
      stack(z, is_last): moved_axis(blocks(z, -1), -2, -3) if is_last else blocks(z, -2)
      products: BATCH_MATMUL(stack(x, not adj_x), stack(y, adj_y), adj_x=adj_x, adj_y=adj_y)
    when:
      - is_float(x) and _is_long_sum(depth) and fixed(shape(result)[-2:]) and 0 < prod(shape(result)[-2:]) <= 2 ** 22
      - surely(depth > 2 ** 16) or not (follows_softmax(x) or follows_softmax(y))  # attention would copy its cache
    emit: SUM(products, [rank(result) - 2])
    examples:
      - {x: "f32[2, 3, k=4100]", y: "f32[k=4100, 2]", graph: x @ y}
      - {x: "f32[20000, 2]", y: "f32[2, 20000]", adj_x: true, adj_y: true}
  - <<: *product_in_blocks
    name: integer-product-in-blocks
    stage: integer
    when: [is_float(x), fixed(depth), depth > 2 ** 15, rank(result) < 5]
    examples: [{x: "f32[2, 40000]", y: "f32[40000, 2]", graph: x @ y, integers: i8}]
  - name: long-layer-in-parts  # weights of both signs keep the partial sums small, and so their errors
    stage: restructure
    match: FULLY_CONNECTED(x, w, b, activation=activation)
    let:
      depth: shape(w)[1]
      some(z, start): part(z, -1, start, min(depth - start, 2 ** 14))
      terms: "[FULLY_CONNECTED(some(x, i), some(w, i), None if i else b) for i in range(0, depth, 2 ** 14)]"
    when: [adjustable(w), depth > 2 ** 15, "shape(x)[-1] == depth", "bounds(w)[0] * bounds(w)[1] >= 0"]
    emit: ADD(added_up(terms[:-1]), terms[-1], activation=activation)
    examples: [{x: "f32[2, 40000]", w: "const f32[2, 40000] in 0..1", b: "const f32[2]", activation: RELU}]
