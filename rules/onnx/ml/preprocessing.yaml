# Scalers, imputers and encoders of ai.onnx.ml.
macros:
  _feature_count(x): shape(x)[min(rank(x) - 1, 1)]
  # Applies a function that takes a row of features. Beyond two axes, ONNX Runtime cuts the flat data into such rows.
  _by_rows(function, x): function(x) if rank(x) <= 2 else RESHAPE(function(RESHAPE(x, [-1, shape(x)[1]])), shape(x))
  _listed(integers, floats): vector(integers, 'i64') if integers else vector(floats, 'f32') if floats else None
  # The value of the first key that each element equals, or else the default.
  _translated(x, keys, mapped, default, matches_nan):
    let:
      column: RESHAPE(x, [count(x), 1])
      is_equal: column == keys
      has_nan: matches_nan and is_float(keys) and values(REDUCE_ANY(onnx.IsNaN(keys), [0]))
      is_key: is_equal | (onnx.IsNaN(column) & onnx.IsNaN(keys)) if has_nan else is_equal
      place: best_class(PADV2(tensor(is_key, 'f32'), [[0, 0], [0, 1]], 0.5))
    when:
      - keys is not None and mapped is not None
      - count(keys) == count(mapped) or refuse('it must have a value for each key')
    emit: RESHAPE(GATHER(joined([mapped, RESHAPE(like(default, mapped), [1])], 0), place), shape(x))

converters:
  - op: ai.onnx.ml.Scaler
    let:
      centred(x): x - vector(offset, 'f32')
      # ONNX Runtime rounds a double only at the end, which a tree that reads the result must know.
      unrounded(x): standing_for(x, 'f64') if declared_type(X) == 'f64' else x
    emit: "_by_rows(lambda x: unrounded(centred(x)) * vector(scale, 'f32'), tensor(X, 'f32'))"
    examples:
      - {X: "f32[n=3, 2]", offset: [1, -2], scale: [0.5, 3]}
      - {X: "i64[2, 3, 2]", offset: [1, -2, 0], scale: [0.5, 3, 1]}
      - {X: "f32[5]", offset: [1], scale: [3]}
  - op: ai.onnx.ml.Imputer
    let:
      all_values: _listed(imputed_value_int64s, imputed_value_floats)
      fillers: like(all_values[:1] if surely(count(all_values) != _feature_count(X)) else all_values, X)
      marker: replaced_value_float if is_float(X) else replaced_value_int64
    emit: "_by_rows(lambda x: SELECT_V2(onnx.IsNaN(x) if marker != marker else x == marker, fillers, x), X)"
    examples:
      - {X: "f32[n=2, 2] = [nan, 1, 0, nan]", imputed_value_floats: [5, 6], replaced_value_float: nan}
      - {X: "f32[1, 3] = [0, 1, 0]", imputed_value_floats: [5, 6]}
      - {X: "i64[4, 2] in -1..1", imputed_value_int64s: [5, 6], replaced_value_int64: -1}
  - op: ai.onnx.ml.Normalizer
    let:
      x: feature_rows(X)
      divisor:
        cases:
          - {when: norm == 'MAX', emit: "REDUCE_MAX(x, [1], keep_dims=True)"}
          - {when: norm == 'L1', emit: "SUM(ABS(x), [1], keep_dims=True)"}
          - {when: norm == 'L2', emit: "SQRT(SUM(SQUARE(x), [1], keep_dims=True))"}
    emit: RESHAPE(x / SELECT_V2(divisor == 0, 1.0, divisor), shape(X))
    examples:
      - {X: "f32[3, 2] = [-1, -2, 0, -3, 4, 1]", norm: MAX}
      - {X: "f32[n=2, 2] = [0, 0, -3, 1]", norm: L1}
      - {X: "i64[5]", norm: L2}
  - op: ai.onnx.ml.Binarizer
    emit: like(tensor(X, 'f32') > threshold, X)
    examples: [{X: "f32[2, 7]", threshold: 0.5}]
  - op: ai.onnx.ml.OneHotEncoder
    let:
      categories: vector(cats_int64s, 'i64')
      is_small: max(-bounds(categories)[0], bounds(categories)[1]) <= FLOAT_INTEGERS
      whole: SELECT_V2(X < 0, CEIL(X), FLOOR(X)) if is_float(X) and is_small else tensor(X, 'i64')
      is_equal: unsqueezed(whole, -1) == like(categories, whole)
      # Of a category that is listed twice, the last place counts.
      is_last: positions(categories, flipped(categories, 0)) == flipped(iota(count(categories)), 0)
      hot: tensor(is_equal if all(values(is_last)) else is_equal & is_last, 'f32')
      is_known: REDUCE_ALL(SUM(hot, [rank(X)]) > 0, range(rank(X)))
    when: [cats_int64s, not cats_strings]
    emit: hot if zeros else asserted(hot, is_known, True)
    examples:
      - {X: "f32[n=2, 2] = [1.7, nan, -0.5, 9]", cats_int64s: [0, 1, 1, 4]}
      - {X: "i64[n=3] = [7, 2, 7]", cats_int64s: [2, 7], zeros: 0}
  - op: ai.onnx.ml.LabelEncoder
    since: 2
    ignores: [default_string]
    let:
      keys: _listed(keys_int64s, keys_floats)
      default: default_int64 if values_int64s else default_float
    when: [not keys_strings, not values_strings]
    emit: _translated(X, keys, _listed(values_int64s, values_floats), default, False)
    examples:
      - {X: "f32[3] = [1, nan, 3]", keys_floats: [1, nan, 1], values_int64s: [5, 6, 7]}
      - {X: "i64[n=4, 2] in 0..3", keys_int64s: [2, 0], values_floats: [0.5, 6], default_float: 9}
  - op: ai.onnx.ml.LabelEncoder
    since: 4
    ignores: [default_string]
    let:
      keys: given(keys_tensor, _listed(keys_int64s, keys_floats))
      mapped: given(values_tensor, _listed(values_int64s, values_floats))
      default: given(default_tensor, default_float if is_float(mapped) else default_int64)
    when: [not keys_strings, not values_strings]
    emit: _translated(X, keys, mapped, default, True)
    examples:
      - {X: "f32[3] = [1, nan, 3]", keys_floats: [1, nan, 1], values_int64s: [5, 6, 7]}
      - {X: "i64[n=4, 2] in 0..3", keys_tensor: [2, 0], values_tensor: [0.5, 6], default_tensor: [9.5]}
  - op: ai.onnx.ml.ArrayFeatureExtractor
    let:
      rows: X if rank(X) > 1 else unsqueezed(X, 0)
    emit: GATHER(rows, RESHAPE(Y, [count(Y)]), axis=rank(rows) - 1)
    examples: [{X: "f32[n=2, 7]", Y: [6, 0, 0]}, {X: "i64[7]", Y: "i64[2] in 0..6"}]
  - op: ai.onnx.ml.FeatureVectorizer
    let:
      fitted(x, width):  # cut, or padded with zeros
        let:
          rows: feature_rows(onnx.Flatten(x) if rank(x) > 2 else x)
          kept: min(shape(rows)[1], width)
        emit: PAD(part(rows, 1, 0, kept), [[0, 0], [0, width - kept]])
    emit: joined([fitted(x, width) for x, width in zip(X, inputdimensions)], 1)
    examples:
      - {X: ["f32[n=2, 3]", "f32[n=2, 2, 2]"], inputdimensions: [2, 5]}
      - {X: ["i64[3]"], inputdimensions: [3]}
