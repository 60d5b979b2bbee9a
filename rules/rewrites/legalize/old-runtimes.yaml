# Forms of what only newer runtimes take (see tflite/releases.yaml), where merging axes does not help.
rewrites:
  - name: flags-gathered-as-bytes
    stage: legalize
    match: GATHER_ND(x, indices)
    when: dtype(x) == 'bool'
    emit: CAST(GATHER_ND(CAST(x, to='u8'), indices), to='bool')
    examples: [{x: "bool[n=3, 4]", indices: "i32[2, 1] in 0..2"}]
  - name: halves-gathered-as-integers
    stage: legalize
    match: GATHER(x, indices, **options)
    when: dtype(x) == 'f16'
    emit: BITCAST(GATHER(BITCAST(x, to='i16'), indices, **options), to='f16')
    examples: [{x: "f16[3, 4]", indices: "i32[2] in 0..2", options: {}}]
  - name: halves-unpacked
    stage: legalize
    match: CAST(x, to=to)
    when: dtype(x) == 'f16'
    emit: CAST(DEQUANTIZE(x), to=to)
    examples: [{x: "f16[n=3, 4]", to: f32}, {x: "f16[3] in -99..99", to: i32}]
  - name: wide-split
    stage: legalize
    match: SPLIT(axis, x, num_splits=parts)
    let:
      size: shape(x)[values(axis)] // parts
    when: dtype(x) == 'i64'
    emit: "[part(x, values(axis) % rank(x), i * size, size) for i in range(parts)]"
    examples: [{x: "i64[n=2, 6]", axis: 1, parts: 3}]
  - name: axes-listed-once
    stage: legalize
    match: reduces(x, axes, **options)
    when: [fixed(axes), "len(distinct_axes(x, axes)) < count(axes)"]
    emit: reduces(x, distinct_axes(x, axes), **options)
    examples: [{x: "f32[2, 3]", graph: "SUM(x, [1, -1])"}]
  - name: top-none
    stage: legalize
    match: TOPK_V2(x, k)
    when: surely(flat(k)[0] == 0)
    emit: "[FILL(shape(result), tensor(0, type)) for type in [dtype(x), 'i32']]"
    examples: [{x: "f32[2, 3]", k: 0}]
  - name: first-factor-transposed-apart
    stage: legalize
    match: BATCH_MATMUL(x, y, adj_x=True, adj_y=adj_y)
    when: rank(result) <= 5 and is_float(x)
    emit: BATCH_MATMUL(TRANSPOSE(x, [*range(rank(x) - 2), rank(x) - 1, rank(x) - 2]), y, adj_y=adj_y)
    examples: [{x: "f32[2, 4, 3]", y: "f32[1, 4, 5]", adj_y: false}]
  - name: same-padding-spelled-out
    stage: legalize
    match: windowed(x=x, filter=w, padding='SAME', stride=stride, dilation=dilation, **others)
    let:
      totals: "[max(total, 0) for total in same_overhang(x, w, stride, dilation)]"
    emit: windowed(x=pad_evenly(x, totals), filter=w, stride=stride, dilation=dilation, **others)
    examples:
      - {x: "f32[1, 8, 8, 2]", w: "const f32[3, 3, 1, 2]", graph: "CONV_2D(x, w, padding='SAME', stride=[2, 2])"}
      - x: f32[1, h=8, 7, 2]
        w: const f32[1, 3, 3, 2]
        graph: DEPTHWISE_CONV_2D(x, w, padding='SAME', stride=[4, 1])
