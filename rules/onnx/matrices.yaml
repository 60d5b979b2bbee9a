converters:
  - op: MatMul
    cases:
      - when: rank(B) == 1
        emit: squeezed(A @ unsqueezed(B, 1), -1)
      - when: rank(A) == 1
        emit: squeezed(unsqueezed(A, 0) @ B, -2)
      - when: [rank(B) == 2, fixed(B)]
        emit: FULLY_CONNECTED(A, swapped_last(B))
      - emit: BATCH_MATMUL(A, B)
  - op: Gemm
    ignores: broadcast
    let:
      product: (swapped_last(A) if transA else A) @ (swapped_last(B) if transB else B)
      scaled: product if alpha == 1 else product * alpha
    emit: scaled if C is None or beta == 0 else scaled + C * beta
