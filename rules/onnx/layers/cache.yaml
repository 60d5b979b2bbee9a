# What --context puts around a decoder, so that its KV cache is a buffer of fixed size. rules/rewrites/cache.yaml then
# makes the updates happen in place.
ops:
  CACHE_PREFIX:  # the filled positions of a cache, which has room for all that the model appends to them
    traits: [reads_cache]
    operands: {cache: T, length: i32}
    options: {axis: null}
    types: [f32]
    shape: replaced(shape(cache), axis, scalar(length))
    means: part(cache, axis, 0, scalar(length))
  CAUSAL_MASK:  # the keys that each query sees. The last query is at position `filled` - 1
    operands: {filled: i32, queries: i32, keys: i32}
    options: {window: 0, repeats: 1}  # a window of 0 has no limit; the rows are repeated for heads that share keys
    dtype: "'bool'"
    shape: "[repeats * scalar(queries), scalar(keys)]"
    means: _causal(scalar(filled), scalar(queries), scalar(keys), window, repeats)

macros:
  _causal(filled, queries, keys, window, repeats):
    let:
      own: RESHAPE(TILE(iota(queries), [repeats]) + tensor([filled - queries], 'i32'), [-1, 1])
      is_earlier: iota(keys) <= own
    emit: is_earlier & (iota(keys) > own - window) if window else is_earlier
  causal_mask(filled, queries, window, seen, hidden, sizes):
    let:
      is_seen: CAUSAL_MASK([filled], [queries], [filled], window=window)
    cases:
      - {when: hidden is None, emit: "BROADCAST_TO(seen, sizes)"}
      - {when: dtype(seen) == 'bool', emit: "RESHAPE(is_seen if scalar(seen) else ~is_seen, sizes)"}
      - emit: RESHAPE(SELECT_V2(is_seen, seen, hidden), sizes)

converters:
  - op: convkit.cache.Step
    inputs: [tokens, input_pos]
    attributes: {context: 1}
    outputs: [start, positions, ones]
    let:
      length: shape(tokens)[1]
      # The lookups make the invoke fail unless all the tokens lie in the cache.
      first: GATHER(iota(context), part(input_pos, 0, 0, 1))
      filled: scalar(GATHER(RANGE(1, context + 1, 1), first + tensor([length - 1], 'i32')))
    requires: filled >= length
    emit:
      start: tensor([filled - length], 'i64')
      positions: tensor(iota(length) + first, 'i64')
      ones: FILL([1, filled], tensor(1, 'i64'))
    examples:
      - {tokens: "i32[1, n=2]", input_pos: "i32[n=2] = [1, 2]", context: 4, output_count: 3, start: "i64[1] = [1]",
         positions: "i64[2] = [1, 2]", ones: "i64[1, 3] = [1, 1, 1]"}

  - op: convkit.cache.Read
    inputs: [cache, start]
    attributes: {axis: 0, to: 1}
    outputs: [past]
    ignores: to  # the cache holds float32, which every float type is computed in
    emit: CACHE_PREFIX(cache, [scalar(start)], axis=axis)
    examples: [{cache: "f32[1, 3] = [1, 2, 3]", start: "i64[1] = [2]", axis: 1, past: "f32[1, 2] = [1, 2]"}]

  - op: convkit.cache.Write
    inputs: [cache, present]
    attributes: {axis: 0}
    outputs: [updated]
    ignores: axis
    emit: DYNAMIC_UPDATE_SLICE(cache, present, [0] * rank(cache))
    examples: [{cache: "f32[1, 3] = [1, 2, 3]", present: "f32[1, 2] = [1, 5]", axis: 1, updated: "f32[1, 3] = [1, 5, 3]"}]
