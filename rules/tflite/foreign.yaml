# Builtins that other converters write. Their files are run by what these mean, and convkit writes only the meaning.
macros:
  _foreign_blocks(x, block, to_batch):  # moves a block of pixels between the batch and the two spatial axes
    let:
      n, h, w, c: shape(x)
      bh, bw: flat(block)
    cases:
      - when: to_batch
        emit: RESHAPE(TRANSPOSE(RESHAPE(x, [n, h // bh, bh, w // bw, bw, c]), [2, 4, 0, 1, 3, 5]),
                      [n * bh * bw, h // bh, w // bw, c])
      - emit: RESHAPE(TRANSPOSE(RESHAPE(x, [bh, bw, n // (bh * bw), h, w, c]), [2, 3, 0, 4, 1, 5]),
                      [n // (bh * bw), h * bh, w * bw, c])
  _foreign_cropped(x, crops):
    let: {edges: "[[0, 0], *values(crops), [0, 0]]"}
    emit: SLICE(x, [e[0] for e in edges], [size - sum(e) for size, e in zip(shape(x), edges)])
  _foreign_lengths(x, axis, lengths): "[shape(x)[axis] - sum(lengths) - 1 if n == -1 else n for n in lengths]"

ops:
  SELECT:  # a condition of one axis chooses rows
    operands: {condition: bool, x: T, y: T}
    means: SELECT_V2(RESHAPE(condition, shape(condition) + [1] * (rank(x) - rank(condition))), x, y)
  PACK:
    operands: {parts: T...}
    options: {values_count: null, axis: 0}
    table: PackOptions
    means: CONCATENATION([EXPAND_DIMS(x, axis) for x in parts], axis=axis)
  UNPACK:
    operands: {x: T}
    options: {num: null, axis: 0}
    table: UnpackOptions
    means: "[SQUEEZE(part(x, axis % rank(x), i, 1), squeeze_dims=[axis % rank(x)]) for i in range(num)]"
  SPLIT_V:
    operands: {x: T, lengths: index, axis: i32}
    options: {num_splits: null}
    table: SplitVOptions
    means: |
      [part(x, along, sum(sizes[:i]), sizes[i])
       for along in [flat(axis)[0] % rank(x)] for sizes in [_foreign_lengths(x, along, flat(lengths))]
       for i in range(num_splits)]
  ADD_N:
    operands: {parts: T...}
    means: added_up(parts)
  ZEROS_LIKE:
    operands: {x: T}
    means: FILL(shape(x), tensor(0, T))
  SPACE_TO_BATCH_ND:
    operands: {x: T, block: i32, pads: i32}
    means: _foreign_blocks(PAD(x, [[0, 0], *values(pads), [0, 0]]), block, True)
  BATCH_TO_SPACE_ND:
    operands: {x: T, block: i32, crops: i32}
    means: _foreign_cropped(_foreign_blocks(x, block, False), crops)
