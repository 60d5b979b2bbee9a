# ONNX Runtime's attention ops, from the steps of the standard one.
macros:
  # Which keys count: a mask of flags, a length for each sequence, or the ends and then the starts.
  _unpadded_keys(mask, batch, keys):
    let:
      limit(i): on_axis(part(mask, 0, i * batch, batch), 0, 4)
    cases:
      - {when: rank(mask) == 2, emit: "mask[:, None, None] > 0"}
      - {when: rank(mask) == 3, emit: "mask[:, None] > 0"}
      - {when: [rank(mask) == 1, count(mask) == 2 * batch], emit: (iota(keys) < limit(0)) & (iota(keys) >= limit(1))}
      - {when: rank(mask) == 1, requires: count(mask) == batch, emit: iota(keys) < limit(0)}

  # The scores before softmax. Padding lowers a score by a finite amount, so a row of padding still attends.
  _padded_scores(q, keys, mask, mask_filter_value, attention_bias, scale, causal_offset):
    let:
      batch, heads, length, width: shape(q)
      total: shape(keys)[2]
      padding: |
        None if mask is None else
        SELECT_V2(_unpadded_keys(mask, batch, total), 0.0, given(mask_filter_value, -10000.0))
      bias: padding if causal_offset is None else banded_bias(padding, length, total, causal_offset, -1, 0)
    emit: plus_optional(plus_optional(attention_scores(q, keys, scale), attention_bias), bias)

converters:
  - op: com.microsoft.Attention
    when: [not past_present_share_buffer, not do_rotary]
    ignores: rotary_embedding_dim
    let:
      widths: qkv_hidden_sizes or [shape(weights)[1] // 3] * 3
      projections: pieces(linear(input, swapped_last(weights), bias), 2, widths)
      q, k, v: "[split_heads(x, num_heads) for x in projections]"
      keys: k if past is None else after_past(past[0], k)
      contents: v if past is None else after_past(past[1], v)
      offset: shape(keys)[2] - shape(k)[2] if unidirectional == 1 else None
      scores: _padded_scores(q, keys, mask_index, mask_filter_value, attention_bias, scale, offset)
    emit:
      output: merged_heads(SOFTMAX(scores) @ contents)
      present: stacked([keys, contents])
    examples:
      - {input: "f32[n=2, s=3, 4]", weights: "const f32[4, 12]", bias: "const f32[12]", num_heads: 2}
      - input: f32[n=2, s=3, 4]
        weights: const f32[4, 14]
        bias: const f32[14]
        mask_index: i32[n=2] = [3, 1]
        attention_bias: f32[1, 2, s=3, s=3]
        qkv_hidden_sizes: [4, 4, 6]
        num_heads: 2
        scale: 0.3
      - {input: "f32[2, 3, 4]", weights: "f32[4, 9]", bias: "f32[9]", mask_index: "i32[4] = [3, 2, 1, 0]", num_heads: 1}
      - input: f32[2, s=2, 4]
        weights: const f32[4, 12]
        bias: const f32[12]
        mask_index: i32[2, t=5] = [0, 1, 1, 1, 1, 1, 1, 0, 1, 1]
        past: f32[2, 2, 2, p=3, 2]
        num_heads: 2
        unidirectional: 1
        output_count: 2

  - op: com.microsoft.MultiHeadAttention
    let:
      taken_apart(x): "[moved_axis(squeezed(y, 3), 2, 1) for y in pieces(x, 3, [1] * shape(x)[3])]"
      plain(x): split_heads(x, num_heads)
      heads: |
        taken_apart(query) if key is None else
        [plain(query), *(taken_apart(key) if value is None else [plain(key), plain(value)])]
      biases: pieces(bias, 0, [num_heads * shape(x)[3] for x in heads])
      # Keys and values that come split into heads are a cache, and hold their bias already.
      biased(i): |
        heads[i] if bias is None or (i > 0 and key is not None and rank(key) == 4) else
        heads[i] + RESHAPE(biases[i], [num_heads, 1, shape(heads[i])[3]])
      # With `past_sequence_length` the cache is a buffer, and only that much of it is filled.
      is_buffer: past_sequence_length is not None and past_key is not None
      added: shape(heads[1])[2]
      filled: |  # the lookup fails the invoke where the buffer has no room
        GATHER(iota(shape(past_key)[2] - added + 1), RESHAPE(past_sequence_length, [1])) if is_buffer else
        0 if past_key is None else shape(past_key)[2]
      cached(past, x): DYNAMIC_UPDATE_SLICE(past, x, PAD(filled, [[2, 1]])) if is_buffer else after_past(past, x)
      keys: cached(past_key, biased(1))
      contents: cached(past_value, biased(2))
      offset: filled if unidirectional == 1 else None
      extra: hidden_unless(iota(shape(keys)[2]) < filled + added, None) if is_buffer else attention_bias
      scores: _padded_scores(biased(0), keys, key_padding_mask, mask_filter_value, extra, scale, offset)
    when: not is_buffer or (key_padding_mask is None and attention_bias is None)
    emit:
      output: merged_heads(SOFTMAX(scores) @ contents)
      present_key: keys
      present_value: contents
      qk: scores
    examples:
      - {query: "f32[n=2, s=3, 4]", key: "f32[n=2, t=5, 4]", value: "f32[n=2, t=5, 6]", bias: "f32[14]", num_heads: 2}
      - {query: "f32[2, 3, 4]", key: "f32[2, 2, 5, 2]", value: "f32[2, 2, 5, 2]", bias: "f32[12]", num_heads: 2}
      - query: f32[1, s=2, 4]
        key: f32[1, s=2, 4]
        value: f32[1, s=2, 4]
        key_padding_mask: i32[1, s=2, t=5] = [1, 0, 1, 1, 1, 0, 1, 1, 1, 1]
        attention_bias: f32[1, 2, s=2, t=5]
        past_key: f32[1, 2, p=3, 2]
        past_value: f32[1, 2, p=3, 2]
        num_heads: 2
        unidirectional: 1
        output_count: 3
      - {query: "f32[1, 2, 4]", key: "f32[1, 2, 4]", value: "f32[1, 2, 4]", past_key: "f32[1, 2, 6, 2]", num_heads: 2,
         past_value: "f32[1, 2, 6, 2]", past_sequence_length: "i32[1] = [3]", unidirectional: 1, output_count: 3}
      - {query: "f32[1, 1, 1, 3, 2] = [1, 2, 3, 4, 5, 6]", num_heads: 1, output: "f32[1, 1, 2] = [5, 6]"}

  - op: com.microsoft.RotaryEmbedding
    when: [not is_packed_batching, "scale in [None, 1]"]
    let:
      length: shape(input)[-2]
      # A single position is that of the first token.
      places: position_ids if rank(position_ids) == 2 else (iota(length, 'i64') + position_ids)[None]
      heads: num_heads or shape(input)[2] // (2 * shape(cos_cache)[1])
    emit: |
      onnx.RotaryEmbedding(input, cos_cache, sin_cache, places, interleaved=interleaved,
                           num_heads=heads if rank(input) == 3 else None, rotary_embedding_dim=rotary_embedding_dim)
    examples:
      - {input: "f32[2, s=3, 8]", position_ids: "i64[1] = [2]", cos_cache: "f32[9, 2]", sin_cache: "f32[9, 2]"}
      - input: f32[2, 2, 3, 6]
        position_ids: i64[2, 3] in 0..8
        cos_cache: f32[9, 2]
        sin_cache: f32[9, 2]
        interleaved: 1
        num_heads: 2
        rotary_embedding_dim: 4

  - op: com.microsoft.GroupQueryAttention
    ignores: qk_norm_epsilon
    let:
      batch, length: shape(query)[:2]
      counts: "[num_heads, kv_num_heads, kv_num_heads]"
      parts: |
        [query, key, value] if key is not None else
        pieces(query, 2, [n * (shape(query)[2] // sum(counts)) for n in counts])
      q, k, v: "[split_heads(x, n) for x, n in zip(parts, counts)]"
      # The cache may be a buffer with room to spare, so each sequence says how much of it is filled.
      filled: RESHAPE(seqlens_k, [batch]) + 1
      start: MAXIMUM(filled - length, 0)
      room: 0 if past_key is None else shape(past_key)[2]
      total: max(scalar(total_sequence_length), room)
      ahead: iota(total) - start[:, None]
      sources: SELECT_V2(ahead < 0, iota(total), room + MINIMUM(ahead, length))
      is_appended: |
        known(seqlens_k) and total == room + length and all([last + 1 == total for last in flat(seqlens_k)])
      cached(past, x): |
        after_past(past, x) if is_appended else
        GATHER(after_past(past, PAD(x, [[0, 0], [0, 0], [0, 1], [0, 0]])), sources, axis=2, batch_dims=1)
      places: start[:, None] + iota(length) if position_ids is None else position_ids
      turned(x): |
        onnx.RotaryEmbedding(x, cos_cache, sin_cache, tensor(places, 'i64'), interleaved=rotary_interleaved,
                             rotary_embedding_dim=2 * shape(cos_cache)[1]) if do_rotary else x
      keys: cached(past_key, turned(k))
      contents: cached(past_value, v)

      extra: None if attention_bias is None else fitted_to(attention_bias, total)
      unpadded: hidden_unless(iota(total) < on_axis(filled, 0, 4), extra)
      bias: banded_bias(unpadded, length, total, start, max(local_window_size - 1, -1), 0 if causal else -1)
      scores: soft_capped(attention_scores(turned(q), keys, scale), softcap) + MAXIMUM(bias, -1e38)
      # A sink is one more key, which takes its share of the weight and has no value.
      sinks: BROADCAST_TO(0.0 if head_sink is None else on_axis(head_sink, 1, 4), [batch, num_heads, length, 1])
      weights: |
        SOFTMAX(scores) if head_sink is None and smooth_softmax != 1 else
        part(SOFTMAX(joined([scores, sinks], 3)), 3, 0, total)
    emit:
      output: merged_heads(grouped_product(weights, contents))
      present_key: keys
      present_value: contents
    examples:
      - query: f32[2, s=3, 32]
        key: f32[2, s=3, 16]
        value: f32[2, s=3, 16]
        past_key: f32[2, 2, p=0, 8]
        past_value: f32[2, 2, p=0, 8]
        seqlens_k: i32[2] = [2, 1]
        total_sequence_length: i32[] = [3]
        num_heads: 4
        kv_num_heads: 2
        smooth_softmax: 1
        output_count: 3
      - query: f32[n=2, s=1, 64]
        past_key: f32[n=2, 1, p=4, 16]
        past_value: f32[n=2, 1, p=4, 16]
        seqlens_k: i32[n=2] = [4, 2]
        total_sequence_length: i32[] = [5]
        cos_cache: const f32[9, 8]
        sin_cache: const f32[9, 8]
        num_heads: 2
        kv_num_heads: 1
        do_rotary: 1
        local_window_size: 3
        softcap: 2.0
        output_count: 3
      - query: f32[1, 2, 32]
        key: f32[1, 2, 16]
        value: f32[1, 2, 16]
        past_key: f32[1, 1, 8, 16]
        past_value: f32[1, 1, 8, 16]
        seqlens_k: i32[1] = [4]
        total_sequence_length: i32[] = [5]
        cos_cache: const f32[9, 8]
        sin_cache: const f32[9, 8]
        position_ids: i64[1, 2] = [6, 2]
        attention_bias: f32[1, 2, 2, 5]
        head_sink: f32[2]
        num_heads: 2
        kv_num_heads: 1
        do_rotary: 1
        rotary_interleaved: 1
        scale: 0.2
        output_count: 3
