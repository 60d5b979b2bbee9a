# Linear models.
converters:
  - op: ai.onnx.ml.LinearRegressor
    let:
      offsets: intercepts if intercepts and len(intercepts) == targets else None
    emit: post_transformed(linear_scores(feature_rows(X), coefficients, offsets, targets), post_transform)
    examples:
      - {X: "f32[n=3, 2]", coefficients: [1, -2], intercepts: [0.5], post_transform: LOGISTIC}
      - {X: "f32[2]", coefficients: [1, -2, 3, 4], targets: 2, post_transform: SOFTMAX}
      - {X: "f32[5, 2]", coefficients: [1, -2, 0, 0, 3, 4], targets: 3, post_transform: SOFTMAX_ZERO}
      - {X: "f32[9, 1] in 0.05..0.95", coefficients: [1], post_transform: PROBIT}
  - op: ai.onnx.ml.LinearClassifier
    ignores: [multi_class]  # it only tells how the model was trained
    let:
      scores: linear_scores(feature_rows(X), coefficients, intercepts, len(intercepts))
    when: [classlabels_ints, not classlabels_strings, intercepts]
    cases:
      - when: [len(intercepts) == 1, len(classlabels_ints) == 2]
        emit:
          Y: class_labels(classlabels_ints, squeezed(scores, 1) > 0)
          Z: two_class_scores(scores, post_transform, True)
      - when: len(intercepts) == len(classlabels_ints)
        emit:
          Y: class_labels(classlabels_ints, best_class(scores))
          Z: post_transformed(scores, post_transform)
    examples:
      - {X: "f32[n=9, 2]", coefficients: [1, -2], intercepts: [0.5], classlabels_ints: [4, 7]}
      - {X: "i64[9, 2]", coefficients: [1, -2], intercepts: [0], classlabels_ints: [0, 1], post_transform: LOGISTIC}
      - {X: "f32[n=9, 2]", coefficients: [1, -2, 1, -2, 0, 3], intercepts: [0, 0, 1], classlabels_ints: [4, 7, -1],
         post_transform: LOGISTIC, multi_class: 1}
