# A KV cache of fixed size: new keys and values are written in place, and attention reads only the filled part.
constants:
  _BLOCK: 64  # positions. The runtime plans its work again whenever a size changes, so attention grows by this many

macros:
  # These rebuild a step of attention over `span.length` keys, with the rows `span.rows`. They give None if they cannot.
  _weights_over(x, span):
    cases:
      - match: {x: ["RESHAPE(inner, _)", "SELECT_V2(inner != inner, 0, inner)"]}  # a query always sees its own key
        when: shape(inner)[-1] == shape(x)[-1]
        emit: _weights_over(inner, span)
      - match: {x: "SOFTMAX(scores, beta=1)"}
        let:
          longer: _scores_over(scores, span)
          unfilled: hidden_unless(iota(span.length) < tensor([span.filled], 'i32'), None)
        when: longer is not None
        emit: SOFTMAX(longer if _is_masked(scores) else longer + unfilled)
      - emit: None
  _scores_over(x, span):
    let:
      over(y): _scores_over(y, span)
      all_fit(parts): not any([y is None for y in parts])
    cases:
      - {when: is_number(x), emit: "RESHAPE(x, [])"}
      - match: {x: "BATCH_MATMUL(queries, CACHE_PREFIX(keys, _, axis=axis), adj_y=adj_y)"}
        when: [axis == rank(keys) - (2 if adj_y else 1), "shape(x)[:-1] == span.rows"]
        emit: BATCH_MATMUL(queries, _first(keys, axis, span), adj_y=adj_y)
      - match: {x: "CAUSAL_MASK(filled, queries, _, window=window)"}
        let: {repeats: "span.rows[-1] // scalar(queries)"}
        when: fixed(repeats)
        emit: CAUSAL_MASK(filled, queries, [span.length], window=window, repeats=repeats)
      - match: {x: "BROADCAST_TO(inner, _)"}
        when: is_number(inner)
        emit: over(inner)
      - match: {x: "RESHAPE(inner, _)"}
        when: shape(inner)[-2:] == shape(x)[-2:] or shape(inner)[-1] == shape(x)[-1] and prod(shape(x)[:-1]) == prod(span.rows)
        emit: over(inner)
      - match: {x: "unary(inner, **options)"}
        when: over(inner) is not None
        emit: unary(over(inner), **options)
      - match: {x: "broadcasts(a, b, **options)"}
        let: {parts: "[over(a), over(b)]"}
        emit: broadcasts(*parts, **options) if all_fit(parts) else None
      - match: {x: "SELECT_V2(condition, a, b)"}
        let: {parts: "[over(condition), over(a), over(b)]"}
        emit: SELECT_V2(*parts) if all_fit(parts) else None
      - emit: None
  # Whether the scores end in a causal mask, which hides the unfilled positions too.
  _is_masked(scores):
    cases:
      - match:
          scores: unmasked + mask
          mask: ["RESHAPE(SELECT_V2(is_seen, seen, low), _)", "SELECT_V2(is_seen, seen, low)"]
        when: made_by(is_seen, 'CAUSAL_MASK')
        emit: is_number(low) and scalar(low) < -1e30
      - emit: false
  # The result of a SLICE by run-time sizes would get memory of its own in each layer, and not a place in the arena.
  # The last filled position stands in for those after it, which may hold anything.
  _first(cache, axis, span): GATHER(cache, MINIMUM(iota(span.length), tensor([span.filled - 1], 'i32')), axis=axis)

rewrites:
  - name: cache-append
    stage: cache
    match: CONCATENATION(CACHE_PREFIX(cache, start, axis=axis), new, axis=axis)
    let:
      updated: DYNAMIC_UPDATE_SLICE(cache, new, replaced([0] * rank(cache), axis, scalar(start)))
    emit: CACHE_PREFIX(updated, [shape(result)[axis]], axis=axis)
    examples:
      - {cache: "f32[2, 5]", new: "f32[2, 2]", graph: "joined([CACHE_PREFIX(cache, [1], axis=1), new], 1)"}
  - name: cache-written-back
    stage: cache
    match: DYNAMIC_UPDATE_SLICE(cache, CACHE_PREFIX(updated, length, axis=axis), origin)
    shared: true
    cases:
      - match: {updated: "DYNAMIC_UPDATE_SLICE(before, new, starts)"}
        when:
          - before is cache and all_equal(origin, 0)
          - values(starts)[axis] + shape(new)[axis] == scalar(length)
        emit: updated
    examples:
      - cache: f32[2, 5]
        new: f32[2, 2]
        graph: DYNAMIC_UPDATE_SLICE(cache, joined([CACHE_PREFIX(cache, [1], axis=1), new], 1), [0, 0])
  - name: scale-onto-queries  # there are fewer of them than of cached keys
    stage: cache
    regroups: true
    match: BATCH_MATMUL(x, y * factor, **options)
    when: is_number(factor)
    emit: BATCH_MATMUL(x * factor, y, **options)
    examples: [{x: "f32[2, 2, 4]", y: "f32[2, 4, n=5]", graph: x @ (y * 0.3)}]
  - name: attention-in-blocks
    stage: cache
    match: BATCH_MATMUL(weights, CACHE_PREFIX(cache, filled, axis=axis))
    shared: true
    let:
      length: min(ceil_div(scalar(filled), _BLOCK) * _BLOCK, shape(cache)[axis])
      span: record(rows=shape(weights)[:-1], filled=scalar(filled), length=length)
      longer: _weights_over(weights, span)
    when: [axis == rank(cache) - 2, longer is not None]
    emit: BATCH_MATMUL(longer, _first(cache, axis, span))
    examples:
      - q: f32[1, 4, 4]
        k: f32[1, 70, 4]
        v: f32[1, 70, 4]
        filled: i32[1] = [5]
        graph: |
          [RESHAPE(SELECT_V2(p != p, 0, p), [1, 4, n]) @ CACHE_PREFIX(v, [n], axis=1) for n in [clamp(scalar(filled), 2, 70)]
           for s in [RESHAPE(BATCH_MATMUL(q, CACHE_PREFIX(k, [n], axis=1), adj_y=True), [2, 2, n])]
           for p in [SOFTMAX(TANH(s) * 3 + causal_mask(n, 2, 3, tensor(0.0), tensor(-inf), [1, 2, n]))]]
      - q: f32[2, 2, 4]
        k: f32[2, 4, 9]
        v: f32[2, 9, 4]
        filled: i32[1] = [5]
        graph: |
          [SOFTMAX(SELECT_V2(causal_mask(n, 2, 0, tensor(True), tensor(False), [2, n]), q @ CACHE_PREFIX(k, [n], axis=2), -1e4))
           @ CACHE_PREFIX(v, [n], axis=1) for n in [clamp(scalar(filled), 2, 9)]]
