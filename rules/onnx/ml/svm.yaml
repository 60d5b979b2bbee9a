# Support vector machines, as libsvm defines them.
constants:
  # Up to this exponent, an RBF kernel's squared distance may be multiplied out: little is lost where its terms cancel.
  _LARGEST_EXPONENT: 8
  _MOST_SWEEPS: 100

macros:
  # The kernel of each row with each support vector.
  _kernels(rows, support_vectors, total, kind, parameters):
    let:
      gamma, offset, degree: parameters or [0, 0, 0]
      vectors: RESHAPE(vector(support_vectors, 'f32'), [total, -1])
      products(x, others): onnx.Gemm(x, others, transB=1)
      centre: MEAN(vectors, [0])
      squares(x): SUM(SQUARE(x - centre), [1], keep_dims=True)
      exponents: |
        products(rows - centre, (vectors - centre) * (2 * gamma)) - squeezed(squares(vectors), 1) * gamma
        - squares(rows) * gamma
    cases:
      - {when: kind == 'LINEAR', emit: "products(rows, vectors)"}
      - {when: kind == 'POLY', emit: "(products(rows, vectors) * gamma + offset) ** degree"}
      - {when: kind == 'SIGMOID', emit: "TANH(products(rows, vectors) * gamma + offset)"}
      - when: [kind == 'RBF', "gamma * bounds(squares(vectors))[1] <= _LARGEST_EXPONENT"]
        emit: EXP(exponents)
      - when: kind == 'RBF'
        emit: EXP(SUM(SQUARED_DIFFERENCE(unsqueezed(rows, 1), vectors), [2]) * -gamma)

  _pairs(classes): "[[i, j] for i in range(classes) for j in range(i + 1, classes)]"
  # For each pair of classes, the margin by which the first wins. A vector has a coefficient for each other class.
  _margins(kernels, coefficients, counts, rho):
    let:
      others: len(counts) - 1
      weights: RESHAPE(vector(coefficients, 'f32'), [others, sum(counts)])
      of_class(x, i): part(x, 1, sum(counts[:i]), counts[i])
      sums: joined([onnx.Gemm(of_class(kernels, i), of_class(weights, i), transB=1) for i in range(others + 1)], 1)
      firsts: GATHER(sums, [i * others + j - 1 for i, j in _pairs(others + 1)], axis=1)
      seconds: GATHER(sums, [j * others + i for i, j in _pairs(others + 1)], axis=1)
    emit: onnx.Gemm(kernels, weights, rho, transB=1) if others == 1 else firsts + seconds + rho
  # From the share that the first of each pair wins, the share that class i wins against class j, at [:, i, j].
  _duels(shares, classes):
    let:
      total: shape(shares)[1]
      pair(i, j): i * classes - i * (i + 1) // 2 + j - i - 1
      place(i, j): pair(i, j) if i < j else total + pair(j, i) if j < i else 2 * total
      places: "[[place(i, j) for j in range(classes)] for i in range(classes)]"
    emit: GATHER(PAD(joined([shares, 1 - shares], 1), [[0, 0], [0, 1]]), places, axis=1)

  # Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004). It stops well before it has
  # converged, so each row must take just as many sweeps as in the source.
  _coupled(duels, classes):
    let:
      unit(i): "[float(i == j) for j in range(classes)]"
      lost: swapped_last(duels)
      diagonal: SUM(SQUARE(lost), [2])
      form: unsqueezed(diagonal, 2) * [unit(i) for i in range(classes)] - lost * duels
      divisors: SELECT_V2(diagonal > 0, diagonal, 0.01) if will_be_quantized() else diagonal  # rounded, one may be 0
      residuals(p):
        let: {image: "SUM(form * unsqueezed(p, 1), [2])"}
        emit: SUM(p * image, [1], keep_dims=True) - image
      is_open(p): REDUCE_MAX(ABS(residuals(p)), [1], keep_dims=True) >= 0.005 / classes
      improved(p, i):
        let:
          step: part(residuals(p), 1, i, 1) / part(divisors, 1, i, 1)
        emit: (p + step * unit(i)) / (1 + step)
      goes_on(turn, p): (turn < _MOST_SWEEPS) & (SUM(tensor(is_open(p), 'f32'), [0, 1]) > 0)
      sweep(turn, p): "[turn + 1, SELECT_V2(is_open(p), fold(improved, p, range(classes)), p)]"
    emit: loop(goes_on, sweep, [tensor(0, 'i32'), FILL(shape(diagonal), 1 / classes)])[1]

converters:
  - op: ai.onnx.ml.SVMRegressor
    ignores: [post_transform]  # as ONNX Runtime does
    let:
      rows: feature_rows(X)
      terms: _kernels(rows, support_vectors, n_supports, kernel_type, kernel_params) if n_supports else rows
      score: linear_scores(terms, coefficients, rho[:1], 1)
    emit: SELECT_V2(score > 0, 1.0, -1.0) if one_class else score
    examples:
      - {X: "f32[n=9, 2]", coefficients: [1, -2], rho: [0.5], kernel_params: [0, 0, 0], one_class: 1}
      - &machine {X: "f32[n=9, 2]", coefficients: [1, -2], rho: [0.5], n_supports: 2, support_vectors: [1, 0, -1, 2],
                  kernel_params: [0.5, 1, 3], kernel_type: RBF}
      - {<<: *machine, support_vectors: [1, 0, -900, 2]}
      - {<<: *machine, kernel_type: POLY}
      - {<<: *machine, kernel_type: SIGMOID}
      - {<<: *machine, kernel_type: LINEAR}
  - op: ai.onnx.ml.SVMClassifier
    let:
      rows: feature_rows(X)
      classes: len(classlabels_ints)
      total: sum(vectors_per_class or [])
      kernels: _kernels(rows, support_vectors, total, kernel_type, kernel_params)
      margins: _margins(kernels, coefficients, vectors_per_class, rho)
      votes: SUM(_duels(tensor(margins > 0, 'f32'), classes), [2])
      label: class_labels(classlabels_ints, best_class(votes))
    when: [classlabels_ints, not classlabels_strings, classes > 1]
    cases:
      - name: linear
        when: total == 0
        ignores: [kernel_type, kernel_params, prob_a, prob_b]
        let:
          scores: linear_scores(rows, coefficients, rho[:1] * classes, classes)
          peak: REDUCE_MAX(scores, [1])
          is_second: (peak >= 0.5 if min(coefficients) >= 0 else peak > 0) | (best_class(scores) == 1)
        emit:
          Y: class_labels(classlabels_ints, is_second if classes == 2 else best_class(scores))
          Z: post_transformed(scores, post_transform)
      - name: probabilities
        when: prob_a
        let:
          # In this order of operands, TFLite Micro too passes NaN on, and the classes stay equally likely.
          shares: MINIMUM(1 - 1e-7, MAXIMUM(1e-7, LOGISTIC(-(margins * prob_a + prob_b))))
        emit: {Y: label, Z: "post_transformed(_coupled(_duels(shares, classes), classes), post_transform)"}
      - when: classes == 2
        emit: {Y: label, Z: "two_class_scores(margins, post_transform, post_transform != 'NONE')"}
      - emit: {Y: label, Z: "post_transformed(margins, post_transform)"}
    examples:
      - &linear {X: "f32[n=30, 2]", coefficients: [1, -2, 0.5, 1], rho: [0.1], kernel_params: [0, 0, 0],
                 classlabels_ints: [4, 7]}
      - {<<: *linear, coefficients: [1, 2, 0.5, 1]}
      - {<<: *linear, coefficients: [1, 2, -1, 1, 0, -3], classlabels_ints: [4, 7, 5], post_transform: SOFTMAX}
      - &two {X: "f32[n=30, 2]", coefficients: [1, -2], rho: [0.1], vectors_per_class: [1, 1], kernel_type: RBF,
              support_vectors: [1, 0, -1, 2], kernel_params: [0.5, 0, 0], classlabels_ints: [4, 7]}
      - {<<: *two, post_transform: SOFTMAX}
      - {<<: *two, prob_a: [-2], prob_b: [0.1]}
      - &three {X: "f32[n=30, 2]", coefficients: [1, 0.5, -2, -1, 2, 1, 1, -3], rho: [0.1, -0.2, 0], kernel_type: RBF,
                vectors_per_class: [2, 1, 1], support_vectors: [1, 0, 1, 1, -1, 1, 0, -1], kernel_params: [0.5, 0, 0],
                classlabels_ints: [4, 7, 5]}
      - {<<: *three, prob_a: [-2, -3, -1], prob_b: [0.1, 0, -0.3]}
