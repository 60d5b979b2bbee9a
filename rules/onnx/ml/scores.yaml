# What the predictors of ai.onnx.ml share. Where the standard is silent, they do as ONNX Runtime does.
constants:
  POST_TRANSFORMS: split('NONE SOFTMAX LOGISTIC SOFTMAX_ZERO PROBIT', ' ')  # in the order of TreeEnsemble's numbers

macros:
  feature_rows(x):
    about: The input of a predictor as a float matrix, with a row for each sample.
    when: rank(x) in [1, 2] or refuse('its input must have one or two axes')
    emit: tensor(x if rank(x) == 2 else unsqueezed(x, 0), 'f32')
  post_transformed(scores, transform):
    about: Rows of scores after an ai.onnx.ml `post_transform`. Only PROBIT applies to a single score.
    let:
      peak: REDUCE_MAX(scores, [1], keep_dims=True)
      powers: SELECT_V2(ABS(scores) > 1e-7, EXP(scores - peak), scores * EXP(-peak))
    when: transform in POST_TRANSFORMS or refuse('there is no post_transform ' + transform)
    cases:
      - {when: transform == 'PROBIT', emit: _probit(scores)}
      - {when: "transform == 'NONE' or shape(scores)[1] == 1", emit: scores}
      - {when: transform == 'LOGISTIC', emit: LOGISTIC(scores)}
      - {when: transform == 'SOFTMAX', emit: SOFTMAX(scores)}
      - emit: powers / SUM(powers, [1], keep_dims=True)
  _probit(p):  # by Winitzki's approximation of the inverse error function
    let:
      x: p * 2 - 1
      logarithm: LOG((1 - x) * (1 + x))
      middle: logarithm * 0.5 + 2 / (pi * 0.147)
    emit: SELECT_V2(x < 0, -sqrt(2), sqrt(2)) * SQRT(SQRT(middle * middle - logarithm * (1 / 0.147)) - middle)
  two_class_scores(score, transform, is_probability):
    about: The scores of two classes, from a column that has the second one's probability or margin.
    when: transform != 'PROBIT' or refuse('PROBIT of one score for two classes has no defined result')
    cases:
      - {when: transform == 'LOGISTIC', emit: "LOGISTIC(joined([-score, score], 1))"}
      - emit: joined([1 - score if is_probability else -score, score], 1)
  class_labels(labels, indices):
    about: The int64 labels of the classes with these indices, which may be bools for two classes.
    let:
      places: tensor(indices, 'i32')
    emit: tensor(places, 'i64') if labels == range(len(labels)) else GATHER(vector(labels, 'i64'), places)
  best_class(scores):
    about: For each row, the index of the first of its highest scores.
    emit: ARG_MAX(scores, 1, output_type='i32')
  linear_scores(rows, coefficients, intercepts, targets):
    about: A linear model's scores, from a flat list with the coefficients of one target after another.
    let:
      weights: RESHAPE(vector(coefficients, 'f32'), [targets, -1])
    when: targets > 0 and len(coefficients) % targets == 0 or refuse('its coefficients do not fit its targets')
    emit: onnx.Gemm(rows, weights, vector(intercepts, 'f32') if intercepts else None, transB=1)
