# The engine knows no op. Where it needs one, it calls these macros by name.
operators:
  "+": {emit: onnx.Add, match: ADD}
  "-": {emit: onnx.Sub, match: SUB}
  "*": {emit: onnx.Mul, match: MUL}
  "/": {emit: onnx.Div, match: DIV}
  "//": {emit: FLOOR_DIV, match: FLOOR_DIV}
  "%": {emit: FLOOR_MOD, match: FLOOR_MOD}
  "**": {emit: onnx.Pow, match: POW}
  "@": {emit: onnx.MatMul, match: BATCH_MATMUL}
  "==": {emit: EQUAL, match: EQUAL}
  "!=": {emit: NOT_EQUAL, match: NOT_EQUAL}
  "<": {emit: LESS, match: LESS}
  "<=": {emit: LESS_EQUAL, match: LESS_EQUAL}
  ">": {emit: GREATER, match: GREATER}
  ">=": {emit: GREATER_EQUAL, match: GREATER_EQUAL}
  "&": {emit: LOGICAL_AND, match: LOGICAL_AND}
  "|": {emit: LOGICAL_OR, match: LOGICAL_OR}
  "~": {emit: LOGICAL_NOT}
  negative: {emit: NEG, match: NEG}

macros:
  transposed(x, order): TRANSPOSE(x, order)
  with_shape(x, sizes): RESHAPE(x, sizes)
  copied(x): ADD(x, 0)
  unpacked(x): DEQUANTIZE(x)
  # (x - zero_point) * scale, where each of their elements serves one block of x.
  scaled_in_blocks(x, scale, zero_point):
    let:
      axes: |  # pairs of a size in x and that in scale
        [pair for size, blocks in zip(shape(x), shape(scale)) for pair in [[blocks, blocks], [size // blocks, 1]]
         if pair[0] > 1]
      spread(p): bounds(p)[0] if bounds(p)[0] == bounds(p)[1] else RESHAPE(p, [size for _, size in axes])
      blocks: RESHAPE(x, [size for size, _ in axes])
    emit: RESHAPE(MUL(blocks if all_equal(zero_point, 0) else SUB(blocks, spread(zero_point)), spread(scale)), shape(x))
  scaled_rows(codes, scale, zero_point, indices):
    let:
      picked(x): GATHER(x, RESHAPE(indices, [count(indices)]))
      spread(p): bounds(p)[0] if bounds(p)[0] == bounds(p)[1] else picked(RESHAPE(p, [*shape(p), 1]))
      blocks: CAST(picked(in_groups(codes, shape(codes)[1] // shape(scale)[1])), to='f32')
      centred: blocks if all_equal(zero_point, 0) else SUB(blocks, spread(zero_point))
    emit: RESHAPE(MUL(centred, spread(scale)), [*shape(indices), shape(codes)[1]])
  block_sums(x, rows, depth, block):
    let:
      blocks: depth // block
      is_in_block: EQUAL(iota(depth) // block, RESHAPE(iota(blocks), [blocks, 1]))
      has_plain_shape: len([size for size in rows if not fixed(size)]) < 2 and len(rows) < 5
    cases:
      - when: [not has_plain_shape, depth * blocks <= 2 ** 18]  # XNNPACK takes no reshape with two open sizes
        emit: FULLY_CONNECTED(RESHAPE(x, [*rows, depth]), tensor(is_in_block, 'f32'))
      - emit: RESHAPE(SUM(RESHAPE(x, [prod(rows), blocks, block]), [2]), [*rows, blocks])
  plus_block_offsets(y, sums, offsets): ADD(y, FULLY_CONNECTED(sums, offsets))
  plus_offsets_of_rows(rows, offsets, indices):
    let:
      picked: CAST(GATHER(RESHAPE(offsets, [*shape(offsets), 1]), RESHAPE(indices, [count(indices)])), to='f32')
      blocks: RESHAPE(rows, [*shape(picked)[:2], shape(rows)[-1] // shape(offsets)[1]])
    emit: RESHAPE(ADD(blocks, picked), shape(rows))
  requantized(x, to): QUANTIZE(x, to=to)
  looked_up(table, indices):
    about: The rows of a table at these indices, by EMBEDDING_LOOKUP.
    emit: |
      RESHAPE(EMBEDDING_LOOKUP(RESHAPE(indices, [count(indices)]), table), [*shape(indices), *shape(table)[1:]])
  converted(x, to):  # CAST does not know u64
    cases:
      - {when: "fixed(x) or 'u64' not in [dtype(x), to] or dtype(x) == to", emit: "CAST(x, to=to)"}
      - {when: to == 'u64', emit: "BITCAST(CAST(x, to='i64'), to=to)"}
      - when: to[0] == 'f'
        let: {signed: "BITCAST(x, to='i64')"}
        emit: CAST(CAST(signed, to='f32') + CAST(signed < 0, to='f32') * 2.0 ** 64, to=to)
      - emit: CAST(BITCAST(x, to='i64'), to=to)

  batch_part(x, start, size): part(x, 0, start, size)
  batch_joined(parts): CONCATENATION(parts, axis=0)
  tile_of(x, start, sizes): SLICE(x, start, sizes)
  tile_padded(x, margins): PAD(x, margins)
  tiles_joined(first, others, axis): CONCATENATION([first, *others], axis=axis)
  zeros_after(x, axis, amount): PAD(x, replaced([[0, 0]] * rank(x), axis, [0, amount]))

  # x[1], x[:, 2:5], x[None, ::-1] or x[indices]. A slice arrives as [start, stop, step].
  subscript(x, keys):
    let:
      real: "[key for key in keys if key is not None]"
      ranges: "[key if is_list(key) else [None] * 3 if is_tensor(key) else single(key) for key in real]"
      single(i): "[i, None if surely(i == -1) else i + 1, 1]"
      steps: "[given(step, 1) for start, stop, step in ranges]"
      starts: "[given(start, 0 if step > 0 else -1) for (start, stop, _), step in zip(ranges, steps)]"
      stops: "[given(stop, 2 ** 62 * step) for (start, stop, _), step in zip(ranges, steps)]"
      part: sliced(x, range(len(real)), starts, stops, steps)
      place(i): len([key for key in keys[:i] if key is not None])
      kept: |
        [1 if key is None else shape(part)[place(i)] for i, key in enumerate(keys) if key is None or is_list(key)]
    cases:
      - when: is_tensor(keys[-1]) and all([key == [None] * 3 for key in keys[:-1]])
        emit: onnx.Gather(x, keys[-1], axis=len(keys) - 1)
      - when: not any([is_tensor(key) for key in keys])
        emit: RESHAPE(part, [*kept, *shape(x)[len(real):]])

  # Sizes at run time, each as an i32[1], or an i64[1] if it may not fit.
  size_of(x, axis): GATHER(SHAPE(x), [axis])
  size_in(x, position):
    let:
      element: SLICE(RESHAPE(x, [count(x)]), [position], [1])
      wide: element if dtype(x) in ['i32', 'i64'] else converted(element, 'i64')
    emit: CAST(MINIMUM(MAXIMUM(wide, -2 ** 30), 2 ** 30), to='i32')
  size_step(kind, a, b):
    cases:
      - {when: kind == 'sum', emit: "ADD(a, b)"}
      - {when: kind == 'product', emit: "MUL(a, b)"}
      - {when: kind == 'min', emit: "MINIMUM(a, b)"}
      - {when: kind == 'max', emit: "MAXIMUM(a, b)"}
      - {when: kind == 'broadcast', emit: "MUL(MAXIMUM(a, b), MINIMUM(MINIMUM(a, b), 1))"}
      - when: [kind == 'floordiv', dtype(a) == 'i64']  # spelled out, since sizes are also built after legalizing
        emit: long_quotient(SUB(a, FLOOR_MOD(a, b)), b)
      - {when: kind == 'floordiv', emit: "FLOOR_DIV(a, b)"}
  size_list(parts, sizes, to):
    let:
      items: CONCATENATION([CAST(part, to=to) if is_tensor(part) else tensor([part], to) for part in parts])
    emit: RESHAPE(items, sizes) if sizes else GATHER(items, 0)  # an empty shape would not count as a constant

  # The same steps for sizes that are not negative, by ops that the runtime works out while it allocates. It does no
  # sums then, but it does infer the shapes of empty tensors.
  allocation_step(kind, a, b):
    let:
      empty(length): FILL(CONCATENATION([[0], length]), 0)
      length_of(x): size_of(x, 1)
      second(first, size): CONCATENATION([[first], size])
      taken(begin, end, step): length_of(STRIDED_SLICE(empty(a), second(0, begin), second(0, end), second(1, step)))
    cases:
      - {when: kind == 'product', emit: "MUL(a, b)"}
      - {when: kind == 'sum', emit: "length_of(CONCATENATION([empty(a), empty(b)], axis=1))"}
      - {when: kind == 'broadcast', emit: "length_of(ADD(empty(a), empty(b)))"}
      - {when: kind == 'min', emit: "taken([0], b, [1])"}
      - {when: kind == 'excess', emit: "taken(b, a, [1])"}  # max(a - b, 0)
      - {when: kind == 'ceildiv', emit: "taken([0], a, b)"}

  # An op that only copies, and ops of which the runtime can size the last only by running it.
  readable(x): BITCAST(x, to='u64') if dtype(x) == 'u64' else CAST(x, to=dtype(x))
  duplicated(x): RESHAPE(x, shape(x) if fixed(shape(x)) else SHAPE(x)) if rank(x) else SQUEEZE(x, squeeze_dims=[])
  sized_late(x): WHERE(CAST(SHAPE(x), to='bool'))
  # XNNPACK gives an empty batch of images any height and width. It honours a new shape, or it gets a blank image.
  with_image_shape(x, sizes): RESHAPE(x, [-1, *sizes])
  with_blank_image(x):
    let:
      batch: shape(x)[0]
      rows: PAD(RESHAPE(x, [batch, prod(shape(x)[1:])]), [[0, max(1 - batch, 0)], [0, 0]])
    emit: RESHAPE(rows, [max(batch, 1), *shape(x)[1:]])
  without_blank_image(x, batch): |
    RESHAPE(STRIDED_SLICE(RESHAPE(x, [count(x)]), [0], [batch * prod(shape(x)[1:])], [1]), [batch, *shape(x)[1:]])
  # An op that reads x at no cost, also in a delegate.
  idle_reader(x): RESHAPE(x, [*shape(x)[:1], -1] if fixed(shape(x)) and count(x) > 0 else [-1])  # keeps a batch

  run_branch(condition, arguments, then_graph, else_graph): |
    IF(RESHAPE(condition, []), arguments, then_graph=then_graph, else_graph=else_graph)
  run_loop(state, condition_graph, body_graph): WHILE(state, condition_graph=condition_graph, body_graph=body_graph)
  # x, but the invoke fails unless `flag` is as wanted: the index is out of range then.
  asserted(x, flag, wanted): |
    GATHER(RESHAPE(x, [1, *shape(x)]), CAST(RESHAPE(~flag if wanted else flag, []), to='i32'))
