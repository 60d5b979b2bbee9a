# Products of matrices, and determinants.
macros:
  linear(x, weights, bias=None):
    about: x times the transpose of `weights`, which are [out, in], plus a bias of one axis.
    let:
      offset: None if bias is None or all_equal(bias, 0) else bias
    cases:
      - when: [fixed(weights), offset is None or fixed(offset), count(weights) > 0, not surely(count(x) == 0)]
        emit: FULLY_CONNECTED(x, weights, offset)
      - emit: plus_optional(x @ swapped_last(weights), offset)
  times_factor(x, factor):
    about: x times a number, with no op for a factor of 1.
    emit: x if factor == 1 else x * factor
  magnitude_limit(x):
    about: The greatest absolute value that a tensor can hold, or 0 for None.
    emit: 0 if x is None else max([abs(limit) for limit in bounds(x)])

  # `reach` bounds |x|, and `gain` the sum of the |factors| in one result. Float sums are exact up to 2**24, so a wider
  # x goes digit by digit.
  whole_product(product, x, reach, gain):
    about: A product that is linear in x, of floats that hold whole numbers, as exact integers.
    let:
      base: max([2 ** n for n in range(1, 24) if 2 ** n * gain <= FLOAT_INTEGERS])
      high: FLOOR(x * (1 / base))
    cases:
      - when: reach * gain <= FLOAT_INTEGERS
        emit: tensor(product(x), 'i32')
      - when: gain <= FLOAT_INTEGERS // 2
        emit: whole_product(product, high, ceil_div(reach, base), gain) * base + tensor(product(x - high * base), 'i32')
  product_gain(factors, axes, reach):
    about: The `gain` for `whole_product`, of factors of at most `reach` that are summed along `axes`.
    emit: |
      int(max(bounds(SUM(ABS(factors), axes))[1], 0)) if fixed(factors) else
      bounds(prod(pick(shape(factors), axes)))[1] * reach

  # The same matrices with three batch axes, which is the most that the runtime takes.
  _merged_batches(x, batch):
    let:
      sizes: "[*[1] * (len(batch) + 2 - rank(x)), *shape(x)]"
      outer: sizes[:-4] if surely(prod(sizes[:-4]) == 1) else batch[:-2]
    emit: RESHAPE(BROADCAST_TO(RESHAPE(x, sizes), [*outer, *sizes[-4:]]), [prod(outer), *sizes[-4:]])

  # One step of Gaussian elimination. The pivot's row cancels itself, so no rows need to be swapped.
  _eliminated_column(state, position):
    let:
      matrices: state.matrices
      column: GATHER(matrices, position, axis=2)
      chosen: ARG_MAX(ABS(column), 1, output_type='i32')
      pivot: GATHER(column, chosen, axis=1, batch_dims=1)
      row: GATHER(matrices, chosen, axis=1, batch_dims=1)
      distance: iota(shape(matrices)[1]) - chosen[:, None]
      swaps: SUM(state.unused * tensor(distance < 0, 'f32'), [1])
      factors: column / SELECT_V2(pivot == 0, 1.0, pivot)[:, None]
      determinant: state.determinant * pivot * (1 - 2 * (swaps % 2))
      eliminated: matrices - factors[:, :, None] * row[:, None]
    emit: record(determinant=determinant, matrices=eliminated, unused=state.unused * tensor(distance != 0, 'f32'))

converters:
  - op: MatMul
    let:
      batch: broadcast(shape(A)[:-2], shape(B)[:-2])
      sizes: "[*batch, shape(A)[-2], shape(B)[-1]]"
      gain: product_gain(tensor(B, 'f32'), [rank(B) - 2], magnitude_limit(B))
    cases:
      - when: rank(B) == 1
        emit: squeezed(A @ unsqueezed(B, 1), -1)
      - when: rank(A) == 1
        emit: squeezed(unsqueezed(A, 0) @ B, -2)
      - name: empty
        when: count(A) == 0 or count(B) == 0
        emit: zeros(sizes, dtype(A))
      - name: small integers
        when:
          - not is_float(A)
          - magnitude_limit(A) <= FLOAT_INTEGERS
          - gain <= FLOAT_INTEGERS // 2
          - magnitude_limit(A) * gain <= INT32_MAX
        emit: "like(whole_product(lambda a: a @ tensor(B, 'f32'), tensor(A, 'f32'), magnitude_limit(A), gain), A)"
      - name: integers
        when: not is_float(A)
        emit: SUM(unsqueezed(A, -1) * unsqueezed(B, -3), [len(sizes) - 1])
      - when: [rank(B) == 2, fixed(B)]
        emit: FULLY_CONNECTED(A, swapped_last(B))
      - when: [rank(A) == 2, fixed(A)]
        emit: swapped_last(FULLY_CONNECTED(swapped_last(B), A))
      - name: one constant matrix with batch axes
        when: [fixed(B), "prod(shape(B)[:-2]) == 1"]
        emit: RESHAPE(A @ RESHAPE(B, shape(B)[-2:]), sizes)
      - when: len(batch) > 3
        emit: RESHAPE(_merged_batches(A, batch) @ _merged_batches(B, batch), sizes)
      - emit: BATCH_MATMUL(A, B)
    examples:
      - {A: "f32[3]", B: "f32[3]"}
      - {A: "f32[3]", B: "f32[n=2, 3, 4]"}
      - {A: "f32[2, 0]", B: "f32[0, 3]"}
      - {A: "f32[n=2, s=3, 4]", B: "const f32[4, 5]"}
      - {A: "f32[s=3, 4]", B: "const f32[1, 1, 4, 5]"}
      - {A: "const f32[5, 3]", B: "f32[n=2, 3, 4]"}
      - {A: "f32[n=2, 1, s=3, k=4]", B: "f32[3, k=4, 5]"}
      - {A: "f32[2, 1, n=2, 1, 2, 3, 4]", B: "f32[3, 1, 2, 1, 4, 2]"}
      - {A: "f32[2, 2, 1, 2, 2, 3, 4]", B: "f32[4, 2]"}
      - {A: "const i32[2, 3] in -30000..30000", B: "const i32[3, 2] in -9000..9000"}
      - {A: "i32[n=2, 2, 3] in -20000..20000", B: "i32[3, 4] in -20000..20000"}
      - {A: "i64[2, 3] in -900000000..900000000", B: "const i64[3, 4] in -900000000..900000000"}
      - {A: "u32[2, 3]", B: "u32[3, 4]"}

  - op: Gemm
    ignores: broadcast
    when: is_float(A) or (alpha % 1 == 0 and beta % 1 == 0)
    let:
      left: swapped_last(A) if transA and rank(A) > 1 else A
      offset: None if C is None or beta == 0 else times_factor(C, beta)
      width: shape(B)[0 if transB else 1]
    cases:
      - name: one bias for each column
        when: [is_float(A), rank(A) > 1, alpha == 1, offset is not None, "shape(C) in [[width], [1, width]]"]
        emit: linear(left, B if transB else swapped_last(B), RESHAPE(offset, [width]))
      - emit: plus_optional(times_factor(left @ (swapped_last(B) if transB else B), alpha), offset)
    examples:
      - {A: "f32[n=2, 3]", B: "const f32[4, 3]", C: "const f32[4]", transB: 1}
      - {A: "f32[3, 2]", B: "f32[3, 4]", C: "f32[1, 4]", transA: 1, beta: 0.5}
      - {A: "f32[2, 3]", B: "f32[4, 3]", C: "f32[2, 1]", transB: 1, alpha: 0.25, beta: -2}
      - {A: "f32[2, 3]", B: "const f32[3, 4]"}
      - {A: "i32[2, 3]", B: "i32[3, 4]", C: "i32[4]", alpha: 2, beta: 3}
      - {A: "f32[2, 3, 5]", B: "f32[3, 4]", C: "f32[4]", transA: 1, opset: 29}
      - {A: "f32[3]", B: "f32[3, 4]", C: "f32[4]", transA: 1, opset: 29}

  - op: GroupedMatMul
    let:
      rows, depth: shape(input)
      filters: weights if transB else swapped_last(weights)
      groups, width: shape(filters)[:2]
      every: RESHAPE(linear(input, RESHAPE(filters, [groups * width, depth])), [rows, groups, width])
      offset: None if bias is None else GATHER(bias, group_indices)
    cases:
      - when: count(group_indices) == 0
        ignores: bias
        emit: zeros([*shape(group_indices), width], dtype(input))
      - name: fewer choices than groups
        when: count(group_indices) < groups
        emit: plus_optional(squeezed(GATHER(filters, group_indices) @ input[:, None, :, None], -1), offset)
      - emit: plus_optional(GATHER(every, group_indices, axis=1, batch_dims=1), offset)
    examples:
      - {input: "f32[1, 3]", weights: "f32[4, 3, 5]", group_indices: "i64[1, 2] in 0..3", bias: "f32[4, 5]"}
      - {input: "f32[n=5, 3]", weights: "const f32[4, 2, 3]", group_indices: "i64[n=5, 2] in 0..3", transB: 1}
      - {input: "f32[2, 3]", weights: "f32[4, 3, 5]", group_indices: "i64[2, 0]"}

  - op: Det
    let:
      size: same(*shape(X)[-2:])
      batch: prod(shape(X)[:-2])
      start: |
        record(determinant=FILL([batch], 1.0), matrices=RESHAPE(X, [batch, size, size]),
               unused=FILL([batch, size], 1.0))
      last, every: scan(_eliminated_column, start, iota(size))
    emit: RESHAPE(last.determinant, shape(X)[:-2])
    examples:
      - {X: "f32[2, 2] = [0, 1, 2, 3]"}
      - {X: "f32[3, 3] = [0, 1, 2, 0, 3, 4, 0, 5, 6]"}
      - {X: "f32[n=2, 3, 5, 5]"}
      - {X: "f32[2, k=4, k=4]"}
      - {X: "f32[1, 1]"}
