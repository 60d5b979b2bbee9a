# Forms that XNNPACK takes, in place of equal ones that would split its partition.
rewrites:
  - name: nested-concatenation
    stage: finish
    match: CONCATENATION(*parts, axis=axis)
    when: [len(parts) > 5, is_float(result)]
    let:
      groups: min(ceil_div(len(parts), 5), 5)
      each: ceil_div(len(parts), groups)
    emit: CONCATENATION([CONCATENATION(parts[i:i + each], axis=axis) for i in range(0, len(parts), each)], axis=axis)
    examples: [{x: "f32[2, 3]", graph: "CONCATENATION([x * i for i in range(2, 9)], axis=1)"}]
  - name: broadcast-as-product
    stage: finish
    match: BROADCAST_TO(x, target)
    let:
      repeats: "[wanted if surely(size != wanted) else 1 for size, wanted in zip(shape(x), shape(result))]"
    when:
      - dtype(x) == 'f32' and not fixed(x) and rank(x) == rank(result)
      - fixed(repeats) and 1 < prod(repeats) <= 4096 and broadcast(shape(x), repeats) == shape(result)
    emit: MUL(x, FILL(repeats, 1.0))
    examples: [{x: "f32[2, 1, 3]", target: [2, 4, 3]}]
