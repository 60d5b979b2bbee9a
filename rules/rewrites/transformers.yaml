# The cheapest forms of norms and attention.
macros:
  # Whether x is a product of queries and keys, in which no mask has put an infinity yet.
  _is_scores(x):
    cases:
      - {when: "made_by(x, 'BATCH_MATMUL')", emit: true}
      - match: {x: ["RESHAPE(source, _)", "MUL(source, factor, **_)", "DIV(source, factor, **_)"]}
        emit: (factor is None or is_number(factor)) and _is_scores(source)
      - emit: false

rewrites:
  - name: inverse-deviation  # only of what is surely positive, since XNNPACK's RSQRT gives NaN at zero
    regroups: true
    match: x / SQRT(MEAN(y * y, axes, **options) + epsilon)
    when: [is_number(epsilon), scalar(epsilon) > 1e-30]
    emit: x * RSQRT(MEAN(y * y, axes, **options) + epsilon)
    examples: [{x: "f32[2, 5]", graph: "x / SQRT(MEAN(x * x, [1], keep_dims=True) + 1e-5)"}]
  - name: product-of-transposed
    match:
      - BATCH_MATMUL(x, TRANSPOSE(y, right), adj_x=adj_x, adj_y=adj_y)
      - BATCH_MATMUL(TRANSPOSE(x, left), y, adj_x=True, adj_y=adj_y)
    let:
      order: flat(given(left, right))
    when: order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]
    emit: BATCH_MATMUL(x, y, adj_y=adj_y) if right is None else BATCH_MATMUL(x, y, adj_x=adj_x, adj_y=not adj_y)
    examples: [{x: "f32[2, 3, 4]", y: "f32[2, 5, 4]", graph: x @ swapped_last(y)}]
  - name: grouped-queries  # the heads that share a key become rows of one product, and nothing is repeated
    match: BATCH_MATMUL(x, RESHAPE(BROADCAST_TO(y, repeated), heads), adj_y=adj_y)
    shared: true
    let:
      batch, groups, repeats, rows, columns: flat(repeated)
      shared_rows: RESHAPE(x, [batch, groups, repeats * shape(x)[2], shape(x)[3]])
    when:
      - rank(x) == 4 and rank(y) == 5 and known(repeated)
      - shape(y) == [batch, groups, 1, rows, columns]
      - shape(operand(result, 'y')) == [batch, groups * repeats, rows, columns]
      - shape(x)[:2] == [batch, groups * repeats]
    emit: RESHAPE(BATCH_MATMUL(shared_rows, squeezed(y, 2), adj_y=adj_y), shape(result))
    examples:
      - x: f32[1, 6, n=2, 3]
        y: f32[1, 2, 1, 3, 4]
        graph: x @ RESHAPE(BROADCAST_TO(y, [1, 2, 3, 3, 4]), [1, 6, 3, 4])
  - name: softmax-without-empty-rows  # PyTorch guards against rows that a mask hides whole
    match: SELECT_V2(weights != weights, 0, weights)
    when: nan_free
    cases:
      - match: {weights: "SOFTMAX(ADD(scores, mask, **options), beta=_)"}
        when:
          - fixed(mask) and rank(mask) > 0 and _is_scores(scores)
          - bounds(REDUCE_MAX(mask, [-1]))[0] > -1e30 and bounds(mask)[1] < 1e30
        emit: weights
    examples:
      - tokens: i32[2] in 0..3
        table: const f32[4, 2]
        graph: |
          [SELECT_V2(onnx.IsNaN(y), 0, y) for q in [table[tokens]] for y in [SOFTMAX(q @ q + [[0, -inf], [0, 0]])]]
  - name: sign-into-constant  # as in a rotary embedding
    match: CONCATENATION(-x, y, axis=axis) * c
    let:
      signs: "[-1] * shape(x)[-1] + [1] * shape(y)[-1]"
    when: [axis == rank(x) - 1, adjustable(c), "[1, *shape(c)][-1] == shape(result)[-1]", "fixed(shape(x)[-1])"]
    emit: CONCATENATION(x, y, axis=axis) * (c * signs)
    examples: [{x: "f32[2, 2]", y: "f32[2, 3]", c: "const f32[2, 5]", axis: 1}]
  - name: empty-rows-from-the-mask  # found once for all layers, and without a pass over the scores outside XNNPACK
    stage: restructure
    match: SELECT_V2(SOFTMAX(scores + mask) != SOFTMAX(scores + mask), 0, SOFTMAX(scores + mask))
    let:
      is_open: REDUCE_ANY(NOT_EQUAL(mask, -inf), [rank(mask) - 1], keep_dims=True)
      condition: operand(mask, 'condition')
      choices: "[scalar(x) for x in [operand(mask, 'x'), operand(mask, 'y')] if is_number(x)]"
      is_choice: made_by(mask, 'SELECT_V2') and len(choices) == 2 and shape(condition) == shape(mask)
      shown: CAST(condition, to='f32')
      any_shown: REDUCE_MAX(shown, [rank(mask) - 1], keep_dims=True)
    when:
      - nan_free and _is_scores(scores) and rank(mask) > 0 and count(mask) < count(scores)
    cases:
      - when: is_choice and all([abs(x) < inf for x in choices])
        emit: SOFTMAX(scores + mask)
      - when: is_choice and choices == [0, -inf]  # the lowest floats weigh nothing either, and XNNPACK can make them
        emit: SOFTMAX(scores + (shown - any_shown) * 3e38) * any_shown
      - emit: SOFTMAX(scores + SELECT_V2(is_open, mask, 0)) * CAST(is_open, to='f32')
    examples:
      - tokens: i32[3, 2] in 0..3
        table: const f32[4, 2]
        shown: bool[2, 2] = [0, 0, 1, 0]
        graph: |
          [SELECT_V2(onnx.IsNaN(y), 0, y) for q in [table[tokens]] for low in [-inf, -99]
           for y in [SOFTMAX(q @ q + SELECT_V2(shown, 0.0, low))]]
      - tokens: i32[3, 2] in 0..3
        table: const f32[4, 2]
        shown: i32[2, 2] = [0, 0, 1, 0]
        graph: |
          [SELECT_V2(onnx.IsNaN(y), 0, y) for q in [table[tokens]] for y in [SOFTMAX(q @ q + LOG(like(shown, q)))]]
  - &guarded_rows
    name: empty-rows-from-both-terms  # outside XNNPACK a sum stops short of -inf, and so the row would not be NaN
    stage: tune
    match: SELECT_V2(SOFTMAX(x + y) != SOFTMAX(x + y), 0, SOFTMAX(x + y))
    shared: true
    let:
      weights: operand(result, 'y')
      is_shown: y != -inf if _is_scores(x) else x != -inf if _is_scores(y) else (x != -inf) & (y != -inf)
      first: part(weights, -1, 0, min(shape(weights)[-1], 1))  # one NaN makes the whole row NaN
    when: rank(is_shown) > 0
    emit: SELECT_V2(REDUCE_ANY(is_shown, [rank(is_shown) - 1], keep_dims=True) & (first == first), weights, 0)
    examples:
      - {x: "f32[2, 2]", y: "f32[2, 2] = [-inf, -inf, 0, -inf]"}
      - q: f32[3, 2, 2]
        mask: f32[2, 2] = [-inf, -inf, 0, -inf]
        graph: "[SELECT_V2(onnx.IsNaN(y), 0, y) for y in [SOFTMAX(q @ q + mask)]]"
  - <<: *guarded_rows
    name: micro-empty-rows
    stage: finish
    targets: [micro]
  - name: rows-zeroed-after-product  # as by the rewrite above, whose selection runs outside XNNPACK
    stage: tune
    match: BATCH_MATMUL(SELECT_V2(is_kept, weights, 0), y, adj_y=adj_y)
    when:
      - shape(is_kept)[-1:] == [1] and made_by(weights, 'SOFTMAX') and shape(operand(result, 'x')) == shape(weights)
      - not surely(shape(weights)[-1] <= shape(result)[-1])
    emit: SELECT_V2(is_kept, BATCH_MATMUL(weights, y, adj_y=adj_y), 0)
    examples:
      - {x: "f32[2, 3, 5]", kept: "bool[3, 1]", y: "f32[2, 5, 2]", graph: "SELECT_V2(kept, SOFTMAX(x), 0.0) @ y"}
  - name: mask-of-zeros
    stage: restructure
    match: BATCH_MATMUL(x, y, **options) + mask
    when: ["all_equal(mask, 0)", "shape(BATCH_MATMUL(x, y, **options)) == shape(result)"]
    emit: BATCH_MATMUL(x, y, **options)
    examples:
      - {x: "f32[2, 3, 3]", y: "f32[n=1, n=1]", graph: "[z @ z + zeros([3, 3]) for z in [x, y]]"}
  - name: rows-scaled-after-product  # as by the rewrites above
    stage: restructure
    regroups: true
    match: BATCH_MATMUL(SOFTMAX(x) * factor, y, adj_y=adj_y)
    when: ["shape(factor)[-1:] == [1]", count(result) < count(x)]
    emit: BATCH_MATMUL(SOFTMAX(x), y, adj_y=adj_y) * factor
    examples: [{x: "f32[2, 3, 5]", factor: "f32[3, 1]", y: "f32[2, 5, 2]", graph: SOFTMAX(x) * factor @ y}]
  - name: mask-as-ceiling  # only the small mask is then left outside XNNPACK
    stage: restructure
    match: SOFTMAX(SELECT_V2(hidden, low, scores) or SELECT_V2(shown, scores, low))
    let:
      ceiling: SELECT_V2(shown, inf, low) if hidden is None else SELECT_V2(hidden, low, inf)
    when:
      - nan_free  # a NaN that the mask hides would get through on some processors
      - is_number(low) and shape(scores) == shape(result) and not surely(count(given(hidden, shown)) >= count(scores))
      - scalar(low) == -inf or scalar(low) < -1e8 and made_by(scores, 'BATCH_MATMUL')  # which no other mask has lowered
    emit: SOFTMAX(MINIMUM(scores, ceiling))
    examples:
      - tokens: i32[n=3, 2] in 0..3
        table: const f32[4, 2]
        mask: bool[2, 2] = [1, 1, 0, 1]
        graph: SOFTMAX(SELECT_V2(mask, -1e9, table[tokens] @ table[tokens]))
      - {x: "i32[2, 2]", mask: "bool[2] = [1, 0]", graph: "SOFTMAX(SELECT_V2(mask, tensor(x, 'f32'), -inf))"}
