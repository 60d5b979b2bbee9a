# Builtins that combine, rank or transform the elements along an axis.
ops:
  SUM:
    traits: [reduces]
    types: [f32, i32, i64]
    bounds: _sum_bounds(x)
    magnitude: "[[x, 1], [reduced_count(x, axes), 1]]"
  MEAN: {traits: [reduces, ordered, proportional], types: [f32, i32, i64]}  # integers are rounded toward zero
  REDUCE_PROD:
    traits: [reduces]
    types: [f32, i32, i64]
    magnitude: None if fixed(reduced_count(x, axes)) else [[result, 1]]
  REDUCE_MAX: {traits: [reduces, selects, ordered, only_compares], types: [f32, i32, i64]}
  REDUCE_MIN: {traits: [reduces, selects, ordered, only_compares], types: [f32, i32, i64]}
  REDUCE_ANY: {traits: [reduces], types: [bool]}
  REDUCE_ALL: {traits: [reduces], types: [bool]}
  ARG_MAX: {traits: [finds_index, ordered, only_compares, jumps], table: ArgMaxOptions}
  ARG_MIN: {traits: [finds_index, ordered, only_compares, jumps], table: ArgMinOptions}
  CUMSUM:
    traits: [accumulates]
    operands: {x: T, axis: i32}
    options: {exclusive: false, reverse: false}
    types: [f32, i32, i64]
    table: CumsumOptions
    shape: shape(x)
    bounds: _sum_bounds(x)
    magnitude: "[[x, 1], [reduced_count(x, axis), 1]]"
    layout: {follows: [x], axis: axis}
  TOPK_V2:  # along the last axis, largest first, and the lower index first among equals
    traits: [selects, ordered, only_compares, jumps]
    operands: {x: T, k: i32}
    types: [f32, i32, i64]
    shapes: "[[*shape(x)[:-1], flat(k)[0]]] * 2"
    dtype: "[T, 'i32']"
    bounds: |  # of the indices, and of the values if they are integers
      [0, bounds(shape(x)[-1])[1]] if is_float(x) else bounds(x) if T == 'i64' else
      [min(bounds(x)[0], 0), max(bounds(x)[1], bounds(shape(x)[-1])[1])]
    magnitude: "[[x if position(result) == 0 else shape(x)[-1], 1]]"
    layout: {follows: [x], keeps_last: 1}
  UNSORTED_SEGMENT_SUM:  # with more segments come more rows, as with the nodes and edges of a graph
    traits: [segments]
    magnitude: "[[x, 1], [count(indices) if fixed(segment_count) else 1, 1]]"
  UNSORTED_SEGMENT_PROD: {traits: [segments]}
  UNSORTED_SEGMENT_MAX: {traits: [segments, ordered, only_compares, proportional]}
  UNSORTED_SEGMENT_MIN: {traits: [segments, ordered, only_compares, proportional]}

  SOFTMAX:
    traits: [along_last_axis, overwrites, weighs_peaks]
    options: {beta: 1.0}
    table: SoftmaxOptions
    magnitude: None if fixed(shape(x)[-1]) else [[shape(x)[-1], -1]]
  LOG_SOFTMAX: {traits: [along_last_axis], magnitude: "None if fixed(shape(x)[-1]) else [[result, 1]]"}
  L2_NORMALIZATION:  # the norm is at least 1e-6
    traits: [along_last_axis]
    table: L2NormOptions
    max_rank: 4
    magnitude: "[[shape(x)[-1], -0.5]]"
  RFFT2D:  # over the last two axes, cropped or padded to lengths that are powers of two
    operands: {x: T, lengths: i32}
    types: [f32]
    dtype: "'c64'"
    shape: "[*shape(x)[:-2], values(lengths)[0], values(lengths)[1] // 2 + 1]"
  NON_MAX_SUPPRESSION_V4:  # gives `limit` indices, padded with zeros, and how many of them count
    # Equal scores come in no set order. A box that does not suppress itself, because it has no area or
    # the threshold is above 1, is selected over and over.
    traits: [jumps]
    operands: {boxes: T, scores: T, limit: i32, iou_threshold: T, score_threshold: T}
    types: [f32]
    shapes: "[flat(limit), []]"
    dtype: "['i32', 'i32']"

traits:
  weighs_peaks:
    about: The largest values along its last axis decide its result, and a longer axis has larger ones.
  finds_index:
    about: Gives the first index of an extreme along one axis, and drops that axis.
    operands: {x: T, axis: i32}
    options: {output_type: i64}
    types: [f32, i32]
    dtype: output_type
    shape: without(shape(x), flat(axis))
    bounds: "[0, bounds(shape(x)[flat(axis)[0]])[1]]"
    magnitude: "[[reduced_count(x, axis), 1]]"
  segments:
    about: Combines the rows of `x` that share an index. A negative index drops its row.
    operands: {x: T, indices: i32, segment_count: i32}
    types: [f32, i32]
    shape: "[*flat(segment_count), *shape(x)[rank(indices):]]"
    index_limit: flat(segment_count)[0]

macros:
  _sum_bounds(x): |  # of a sum of any of its elements
    [min(bounds(x)[0], 0) * count(x), max(bounds(x)[1], 0) * count(x)] if fixed(shape(x)) else [-inf, inf]
  log_softmax_in_steps(x):
    about: The log-softmax of the last axis, decomposed into plain ops.
    let:
      shifted: x - REDUCE_MAX(x, [rank(x) - 1], keep_dims=True)
    emit: shifted - LOG(SUM(EXP(shifted), [rank(x) - 1], keep_dims=True))
