# Attention and its relatives. Inside, heads are [batch, heads, length, width].
macros:
  _head_rows(x, heads): RESHAPE(x, [*shape(x)[:2], heads, shape(x)[2] // heads])
  split_heads(x, heads):
    about: x as [batch, heads, sequence, width].
    emit: x if rank(x) == 4 else TRANSPOSE(_head_rows(x, heads), [0, 2, 1, 3])
  merged_heads(x):
    about: Attention heads joined into [batch, sequence, heads * width].
    emit: RESHAPE(TRANSPOSE(x, [0, 2, 1, 3]), [shape(x)[0], shape(x)[2], shape(x)[1] * shape(x)[3]])
  after_past(past, x):
    about: x appended to the cached keys or values, if there are any.
    emit: x if past is None else joined([past, x], 2)

  # They become more rows, so y is never repeated.
  grouped_product(x, y):
    about: x @ y, where several heads of x share one of y.
    let:
      batch, heads, length, width: shape(x)
      groups: shape(y)[1]
      rows: RESHAPE(x, [batch, groups, heads // groups * length, width])
    cases:
      - {when: heads == groups, emit: x @ y}
      - emit: RESHAPE(rows @ y, [batch, heads, length, shape(y)[3]])
  attention_scores(q, k, scale):
    about: The scaled products of queries and keys.
    let:
      width: shape(q)[3]
      usual: 1 / sqrt(width) if fixed(width) else RSQRT(tensor(width, 'f32'))
    emit: grouped_product(q * (scale or usual), swapped_last(k))
  soft_capped(scores, cap):
    about: Scores limited to `cap` by a tanh, if there is a cap.
    emit: TANH(scores * (1 / cap)) * cap if cap else scores

  # The first query stands at `offset`, which is a size or has one entry for each sequence.
  banded_bias(bias, queries, keys, offset, before, after):
    about: Hides the keys more than `before` behind or `after` ahead of each query; -1 is no limit.
    let:
      ahead: iota(keys) - (iota(queries)[:, None] + (on_axis(offset, 0, 4) if is_tensor(offset) else offset))
      recent: bias if before < 0 else hidden_unless(ahead >= -before, bias)
    emit: recent if after < 0 else hidden_unless(ahead <= after, recent)
  hidden_unless(is_seen, bias):
    about: An attention bias that is -inf wherever `is_seen` is false.
    emit: SELECT_V2(is_seen, given(bias, 0.0), -inf)

  # Turns the first 2 * n features of each head by the n angles whose cosines and sines are given.
  _rotated_pairs(x, cosines, sines, interleaved):
    let:
      half: shape(cosines)[-1]
      turning: part(x, 3, 0, 2 * half)
      pairs: RESHAPE(turning, [*shape(x)[:3], half, 2])
      a, b: "[squeezed(p, 4) for p in pieces(pairs, 4, [1, 1])] if interleaved else pieces(turning, 3, [half, half])"
      turned: "[a * cosines - b * sines, a * sines + b * cosines]"
      rest: "[] if surely(shape(x)[3] == 2 * half) else [part(x, 3, 2 * half, shape(x)[3] - 2 * half)]"
    emit: joined([*([RESHAPE(stacked(turned, 4), shape(turning))] if interleaved else turned), *rest], 3)

converters:
  - op: Attention
    ignores: softmax_precision
    let:
      q: split_heads(Q, q_num_heads)
      keys: after_past(past_key, split_heads(K, kv_num_heads))
      contents: after_past(past_value, split_heads(V, kv_num_heads))
      length, total: "[shape(q)[2], shape(keys)[2]]"
      raw: attention_scores(q, keys, scale) if scale != 0 else attention_scores(q, keys, 1) * 0
      capped: soft_capped(raw, max(softcap, 0))

      mask:
        let:
          additive: hidden_unless(attn_mask, None) if dtype(attn_mask) == 'bool' else tensor(attn_mask, 'f32')
        cases:
          - {when: attn_mask is None, emit: None}
          - {when: rank(attn_mask) == 0, emit: "RESHAPE(additive, [1])"}
          - requires: shape(attn_mask)[-1] <= total
            emit: PADV2(additive, [*[[0, 0]] * (rank(attn_mask) - 1), [0, total - shape(attn_mask)[-1]]], -inf)
      filled: None if nonpad_kv_seqlen is None else tensor(nonpad_kv_seqlen, 'i32')
      unpadded: mask if filled is None else hidden_unless(iota(total) < on_axis(filled, 0, 4), mask)
      offset: shape(past_key)[2] if past_key is not None else 0 if filled is None else filled - length
      before: given(left_window_size, -1)
      bias: banded_bias(unpadded, length, total, offset, before, 0 if is_causal else given(right_window_size, -1))

      # A query that sees no key gives zeros, where softmax would give NaN. ONNX Runtime takes the lowest
      # float for -inf here.
      sees_any: REDUCE_ANY(bias > -3.4028234e38, [rank(bias) - 1], keep_dims=True)
      all_see: (unpadded is None and before < 0) or all_equal(sees_any, 1)
      weights: SOFTMAX(plus_optional(capped, bias if all_see else SELECT_V2(sees_any, bias, 0.0)))
      blanked(x): x if all_see else REPAIRED(sees_any, x * tensor(sees_any, 'f32'), 0.0, is_costly=True)
      attended: blanked(grouped_product(weights, contents))
      shown_scores:
        cases:
          - {when: qk_matmul_output_mode == 0, emit: raw}
          - {when: qk_matmul_output_mode == 1, emit: capped}
          - {when: qk_matmul_output_mode == 2, emit: "plus_optional(capped, bias)"}
          - emit: blanked(weights)
    emit:
      Y: attended if rank(Q) == 4 else merged_heads(attended)
      present_key: keys
      present_value: contents
      qk_matmul_output: shown_scores
    examples:
      - {Q: "f32[n=2, 2, s=3, 4]", K: "f32[n=2, 2, t=5, 4]", V: "f32[n=2, 2, t=5, 3]", opset: 23}
      - {Q: "f32[2, s=3, 16]", K: "f32[2, s=3, 8]", V: "f32[2, s=3, 6]", q_num_heads: 4, kv_num_heads: 2, is_causal: 1}
      - {Q: "f32[1, 2, 2, 4]", K: "f32[1, 1, 2, 4]", V: "f32[1, 1, 2, 4]", attn_mask: "bool[2, 2] = [0, 0, 1, 0]"}
      - {Q: "f32[1, 1, 2, 4]", K: "f32[1, 1, 1, 4]", V: "f32[1, 1, 1, 4]", attn_mask: "f32[2, 1] = [-3.4028234e38, -9]"}
      - Q: f32[1, 4, s=2, 4]
        K: f32[1, 2, s=2, 4]
        V: f32[1, 2, s=2, 4]
        attn_mask: f32[s=2, t=5]
        past_key: f32[1, 2, p=3, 4]
        past_value: f32[1, 2, p=3, 4]
        softcap: 2.0
        scale: 0.7
        qk_matmul_output_mode: 2
        output_count: 4
      - Q: f32[1, 2, s=3, 4]
        K: f32[1, 2, s=3, 4]
        V: f32[1, 2, s=3, 4]
        past_key: f32[1, 2, p=0, 4]
        past_value: f32[1, 2, p=0, 4]
        is_causal: 1
        qk_matmul_output_mode: 3
        output_count: 4
      - Q: f32[2, 2, 3, 4]
        K: f32[2, 2, 6, 4]
        V: f32[2, 2, 6, 4]
        attn_mask: f32[3, 5]
        nonpad_kv_seqlen: i64[2] = [2, 5]
        is_causal: 1
        left_window_size: 2
        opset: 25
      - Q: f32[1, 1, 5, 4]
        K: f32[1, 1, 3, 4]
        V: f32[1, 1, 3, 4]
        left_window_size: 0
        right_window_size: 1
        opset: 25

  - op: RotaryEmbedding
    let:
      x: X if rank(X) == 4 else _head_rows(X, num_heads)
      angles(cache):
        let:
          rows: cache if position_ids is None else GATHER(cache, from_start(position_ids, shape(cache)[0]))
        emit: unsqueezed(part(rows, 2, 0, (rotary_embedding_dim or shape(x)[3]) // 2), 1 if rank(X) == 4 else 2)
    emit: RESHAPE(_rotated_pairs(x, angles(cos_cache), angles(sin_cache), interleaved), shape(X))
    examples:
      - {X: "f32[2, 3, s=4, 6]", cos_cache: "f32[2, s=4, 3]", sin_cache: "f32[2, s=4, 3]"}
      - X: f32[n=2, s=3, 16]
        cos_cache: const f32[9, 2]
        sin_cache: const f32[9, 2]
        position_ids: i64[n=2, s=3] in 0..8
        num_heads: 2
        rotary_embedding_dim: 4
        interleaved: 1

  - op: LinearAttention
    ignores: chunk_size
    when:
      - (decay is not None) == (update_rule in ['gated', 'gated_delta'])
      - (beta is not None) == (update_rule in ['delta', 'gated_delta'])
    let:
      batch, length: shape(query)[:2]
      heads: v_num_heads or kv_num_heads
      key_width, value_width: "[shape(key)[2] // kv_num_heads, shape(value)[2] // heads]"
      readers: max(q_num_heads // heads, 1)  # of each state
      # One row for each state, repeated where states share it.
      per_state(x, given_heads): |
        _head_rows(x, heads) if given_heads >= heads else
        GATHER(_head_rows(x, given_heads), [i // (heads // given_heads) for i in range(heads)], axis=2)
      queries: per_state(query * (scale or 1 / sqrt(key_width)), q_num_heads)
      decays: "[] if decay is None else [_head_rows(EXP(decay), heads)]"
      betas: "[] if beta is None else [per_state(beta, shape(beta)[2])]"
      # `scan` takes one tensor, so all inputs of a time step lie side by side in a row.
      fields: "[queries, per_state(key, kv_num_heads), _head_rows(value, heads), *decays, *betas]"
      rows: moved_axis(joined(fields, 3), 1, 0)
      fields_of(row):
        let:
          parts: pieces(row, 2, [shape(field)[3] for field in fields])
        emit: record(query=parts[0], key=parts[1], value=parts[2], decay=parts[3] if decays else None, beta=parts[-1])
      updated(memory, row):
        let:
          now: fields_of(row)
          faded: memory if decay is None else memory * unsqueezed(now.decay, 3)
          v: unsqueezed(now.value, 2)
          news: v if beta is None else unsqueezed(now.beta, 3) * (v - unsqueezed(now.key, 2) @ faded)
        emit: faded + unsqueezed(now.key, 3) * news
      step(state, row):
        let:
          memory: updated(state.memory, row)
          output: RESHAPE(fields_of(row).query, [batch, heads, readers, key_width]) @ memory
        emit: record(output=output, memory=memory)
      start: zeros([batch, heads, key_width, value_width]) if past_state is None else past_state
      last, every: scan(step, record(output=zeros([batch, heads, readers, value_width]), memory=start), rows)
    cases:
      - when: length == 0
        ignores: scale
        emit:
          output: zeros([batch, 0, heads * readers * value_width])
          present_state: start
          states: zeros([batch, 0, *shape(start)[1:]])
      - emit:
          output: RESHAPE(moved_axis(every, 0, 1), [batch, length, heads * readers * value_width])
          present_state: last.memory
          states: moved_axis(scan(updated, start, rows)[1], 0, 1)
    examples:
      - query: f32[n=2, t=3, 8]
        key: f32[n=2, t=3, 4]
        value: f32[n=2, t=3, 6]
        past_state: f32[n=2, 2, 2, 3]
        decay: f32[n=2, t=3, 4] in -1..0
        beta: f32[n=2, t=3, 1] in 0..1
        q_num_heads: 4
        kv_num_heads: 2
        output_count: 3
        opset: 29
      - query: f32[1, 3, 4]
        key: f32[1, 3, 4]
        value: f32[1, 3, 12]
        decay: f32[1, 3, 4] in -1..0
        q_num_heads: 2
        kv_num_heads: 2
        v_num_heads: 4
        update_rule: gated
        scale: 0.3
        opset: 29
      - query: f32[1, 0, 4]
        key: f32[1, 0, 4]
        value: f32[1, 0, 4]
        q_num_heads: 2
        kv_num_heads: 2
        update_rule: linear
