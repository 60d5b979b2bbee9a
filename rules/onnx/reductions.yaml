macros:
  # The axes are kept while reducing, so that the op can run in any layout.
  reduced(function, data, axes, keepdims, noop_with_empty_axes=0):
    let:
      listed: flat(given(axes, [])) or ([] if noop_with_empty_axes else range(rank(data)))
      places: sorted([axis % rank(data) for axis in listed])
      result: function(data, places, keep_dims=True)
    emit: result if keepdims else RESHAPE(result, without(shape(data), places))

converters:
  - op: ReduceMean
    emit: reduced(MEAN, data, axes, keepdims, noop_with_empty_axes)
  - op: ReduceSum
    emit: reduced(SUM, data, axes, keepdims, noop_with_empty_axes)
