# What each release of TensorFlow Lite is the first to take. The rest of the op table describes the newest.
# Older releases decline to load one of its `versions`. They do load one of its `gains`, and then abort, fail or give
# wrong results, with XNNPACK or with their own optimized kernels.
releases:
  "2.13": {}  # the oldest that was tried
  "2.14": {}
  "2.15":
    versions: {LOG: 2, RSQRT: 3}
    marker: {LOG: 2}
    gains:
      broadcast over more than four axes:  # floats have a second kernel, for the simple patterns
        ops: [MUL]
        max_rank: 4
        when: _differ_in_shape(x, y) and (T != 'f32' or integers is not None or not _broadcast_in_runs(x, y))
      broadcast over six axes: {ops: [SUB], max_rank: 5, when: "_differ_in_shape(x, y)"}
  "2.16":
    versions: {GATHER_ND: 5}
    marker: {GATHER_ND: 5}
    gains:
      on int64: {ops: [SPLIT], when: T == 'i64'}
  "2.17":
    versions: {FULLY_CONNECTED: 12}
    marker: {FULLY_CONNECTED: 12}
  "2.18":
    litert: ["1.0.1"]
    versions: {DEQUANTIZE: 6, EMBEDDING_LOOKUP: 4}
    marker: {DEQUANTIZE: 6}
    gains:
      # Where XNNPACK gives up on a graph, as on a TRANSPOSE of integers, only DEQUANTIZE gets its float16 operand back.
      from float16: {ops: [CAST], when: T == 'f16'}
  "2.19":
    litert: ["1.2.0", "1.3.0"]
    marker: {DYNAMIC_UPDATE_SLICE: 3}
    gains:
      with 4-bit weights: {ops: [CONV_2D], quantized: true, when: [code_bits(filter) == 4, T != 'i8']}
      with 4-bit weights and integer activations:
        {ops: [FULLY_CONNECTED], quantized: true, when: [code_bits(filter) == 4, not is_float(x)]}
      with a 64-bit bias and a scale for each channel:
        ops: [FULLY_CONNECTED]
        quantized: true
        when: [bias is not None, dtype(bias) == 'i64', per_channel(filter)]
      with 8-bit weights and float activations: {ops: [TRANSPOSE_CONV], quantized: true, when: is_float(x)}
      with a scale for each channel: {ops: [BATCH_MATMUL], quantized: true, when: per_channel(y)}
  "2.20":
    litert: ["1.4.0", "1.4.1"]
    marker: {DYNAMIC_UPDATE_SLICE: 4}
    gains:
      on int16: {ops: [GELU, SUM], quantized: true, when: T == 'i16'}
      on float16: {ops: [GATHER], when: T == 'f16'}
      with a table in blocks: {ops: [EMBEDDING_LOOKUP], quantized: true, when: per_block(table)}
  "2.21":
    litert: ["2.0.2", "2.0.3", "2.1.0", "2.1.1", "2.1.2", "2.1.3", "2.1.4", "2.1.5"]
    versions: {SQRT: 2}
    marker: {SQRT: 2}
    gains:
      on int16: {ops: [PRELU], quantized: true, when: T == 'i16'}
      on integers with more than four axes:  # which the lookup in their place does not take
        {ops: [SQRT, RSQRT, LOG, GELU], quantized: false, max_rank: 4, when: integers is not None}
  "2.22":
    litert: ["2.1.6"]
    marker: {TRANSPOSE: 8}
    gains:
      broadcast over more than four axes:
        ops: [EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, LOGICAL_AND, LOGICAL_OR,
              FLOOR_DIV, FLOOR_MOD, POW, SQUARED_DIFFERENCE]
        max_rank: 4
        when: _differ_in_shape(x, y)
      broadcast over six axes: {ops: [DIV, MAXIMUM, MINIMUM], max_rank: 5, when: "_differ_in_shape(x, y)"}
      on int16 with more than four axes: {ops: [SOFTMAX], max_rank: 4, when: T == 'i16' or integers is not None}
      on integers along more than four axes:
        {ops: [MEAN], when: [count(axes) > 4, T == 'i8' or T == 'i16' or integers is not None]}
      along an axis that is listed twice:
        ops: [SUM, MEAN, REDUCE_MAX, REDUCE_MIN]
        when: [count(axes) > 1, fixed(axes), "len(distinct_axes(x, axes)) < count(axes)"]
      on int16: {ops: [TILE], quantized: true, when: T == 'i16'}
      on a scale near the largest float:
        {ops: [ADD, SUB], quantized: true, when: "max(scales(x) + scales(y)) > 1e32"}
      with 4-bit weights on one scale and float activations:
        ops: [FULLY_CONNECTED]
        quantized: true
        when: [code_bits(filter) == 4, is_float(x), not per_channel(filter)]
      with weights in blocks:  # 2.19 has the kernel, but XNNPACK gives wrong sums in 2.20 and 2.21
        {ops: [FULLY_CONNECTED], quantized: true, when: per_block(filter)}
      from int8 to int16: {ops: [QUANTIZE], when: [T == 'i8', to == 'i16']}
      of int16 by int8: {ops: [BATCH_MATMUL], quantized: true, when: [T == 'i16', dtype(y) == 'i8']}
      with a zero point in its second operand:  # which XNNPACK ignores in 2.21
        ops: [BATCH_MATMUL]
        quantized: true
        when: any(zero_points(y))
        centres: [y]
      with a transposed first operand and a broadcast second:
        ops: [BATCH_MATMUL]
        when:
          - adj_x and rank(x) > 2 and rank(y) > 2
          - not surely(shape(y)[-3] == shape(x)[-3]) and not surely(shape(y)[-3] > 1)
  "2.23":
    litert: ["2.4.1"]
    marker: {BROADCAST_TO: 4}
    gains:
      with weights in blocks and an activation:  # which the built-in kernel leaves out
        {ops: [FULLY_CONNECTED], quantized: true, when: [per_block(filter), activation != 'NONE']}
      of no elements: {ops: [TOPK_V2], when: "surely(flat(k)[0] == 0)"}
      with SAME padding and a stride beyond its window:  # XNNPACK shifts the windows if they leave the end unread
        ops: [CONV_2D, DEPTHWISE_CONV_2D]
        when:
          - padding == 'SAME' and max(stride) > 1 and shape(filter)[1:3] != [1, 1]
          - not all([surely(total >= 0) for total in same_overhang(x, filter, stride, dilation)])

macros:
  _differ_in_shape(x, y): not surely(shape(x) == shape(y))
  # Whether each operand is broadcast along at most one run of neighbouring axes.
  _broadcast_in_runs(x, y):
    let:
      axes: max(rank(x), rank(y))
      pairs: zip([1] * (axes - rank(x)) + shape(x), [1] * (axes - rank(y)) + shape(y))
      sides: |
        ['none' if surely(a == b) else 'x' if surely(a == 1) else 'y' if surely(b == 1) else 'either'
         for a, b in pairs if not (surely(a == 1) and surely(b == 1))]
      runs: "[side for i, side in enumerate(sides) if side != 'none' and (i == 0 or sides[i - 1] != side)]"
    emit: runs in [[], ['x'], ['y'], ['either'], ['x', 'y'], ['y', 'x']]
  distinct_axes(x, axes):
    about: The axes in a tensor of axes, counted from the start, sorted, and each once.
    emit: "[i for i in range(rank(x)) if i in [axis % rank(x) for axis in flat(axes)]]"
  # It is negative where they stop short.
  same_overhang(x, filter, stride, dilation):
    about: By how much SAME windows reach beyond the height and the width.
    emit: |
      [(k - 1) * d - (size - 1) % s for size, k, s, d in zip(shape(x)[1:3], shape(filter)[1:3], stride, dilation)]

  # The engine calls these for a quantized function whose kernel the oldest runtime lacks. BITCAST drops a tensor's
  # scale, or gives it one. The table is in the order of the codes read as unsigned; the lines start at the lowest code.
  looked_up_by_code(x, table): GATHER(table, CAST(BITCAST(x, to='u8'), to='i32'))
  interpolated_by_code(x, slopes, offsets, segment_bits, first, is_graded):
    let:
      code: CAST(BITCAST(x, to='i16'), to='i32')
      coarse: ADD(RIGHT_SHIFT(code, segment_bits), first) if first else RIGHT_SHIFT(code, segment_bits)
      segment: MINIMUM(code, coarse) if is_graded else coarse  # the lowest codes then have a line each
      line: ADD(MUL(GATHER(slopes, segment), code), GATHER(offsets, segment))
    emit: BITCAST(CAST(RIGHT_SHIFT(line, segment_bits), to='i16'), to='i16')
  # And this for the operand of one that runs in float instead.
  kept_above(x, least): MAXIMUM(x, least)
