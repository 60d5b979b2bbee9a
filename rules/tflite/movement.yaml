# Builtins that copy, pick and arrange elements.
ops:
  RESHAPE:  # a 0 is a size like any other, and one size may be -1
    traits: [moves_data, cheap, aliases]
    operands: {x: T, target: i32}
    types: [f16, f32, f64, i8, u8, i16, u16, i32, u32, i64, u64, bool]
    shape: reshaped(x, flat(target))
    unchanged_when: known(target) and reshaped(x, flat(target)) == shape(x)
    layout: {regroups: target, when: known(target)}
    tiling: {halo: {x: "reshape_halo(x, result)"}, operands: {target: sizes}}
  EXPAND_DIMS:
    traits: [moves_data, cheap, aliases]
    operands: {x: T, axis: i32}
    shape: inserted(shape(x), flat(axis)[0] % (rank(x) + 1), 1)
    tiling: {halo: {x: "reshape_halo(x, result)"}}
  SQUEEZE:
    traits: [moves_data, cheap, aliases]
    operands: {x: T}
    options: {squeeze_dims: null}
    table: SqueezeOptions
    shape: without(shape(x), squeeze_dims)
    tiling: {halo: {x: "reshape_halo(x, result)"}}
  TRANSPOSE:
    traits: [moves_data]
    operands: {x: T, perm: i32}
    requires: sorted(flat(perm)) == range(rank(x))
    shape: pick(shape(x), flat(perm))
    unchanged_when: flat(perm) == range(rank(x))
    layout: {permutes: perm}
    tiling: {halo: {x: "[halo(axis) for axis in flat(perm)]"}}
    max_rank: 6
    version: 6 if rank(x) > 5 else 5 if T == 'i16' else 4 if rank(x) > 4 else by_type(T, bool=3, i8=2)
  CONCATENATION:
    traits: [moves_data, joins]
    operands: {parts: T...}
    options: {axis: 0}
    table: ConcatenationOptions
    requires: all([rank(part) == rank(parts[0]) for part in parts])
    shape: |
      [sum(sizes) if i == axis % rank(parts[0]) else same(*sizes)
       for i, sizes in enumerate(zip(*[shape(part) for part in parts]))]
    unchanged_when: len(parts) == 1
    layout: {follows: [parts], axis: axis}
    tiling: {halo: {parts: "halo_except(result, [axis])"}}
    max_rank: 6
    version: by_type(T, i16=3, i8=2)
  SPLIT:
    traits: [moves_data]
    operands: {axis: i32, x: T}
    options: {num_splits: null}
    types: [f32, i32, i64, i8, u8, i16]
    table: SplitOptions
    shapes: "[replaced(shape(x), values(axis), shape(x)[values(axis)] // num_splits)] * num_splits"
    one_by_one: |
      [part(x, values(axis), i * size, size) for size in [shape(x)[values(axis)] // num_splits]
       for i in range(num_splits)]
    layout: {follows: [x], axis: axis}
    tiling: {halo: {x: "halo_except(x, flat(axis))"}}
    max_rank: 6
    version: by_type(T, i16=4, i32=3, i8=2)
  SLICE:  # begin and size must lie within x
    traits: [moves_data, slices, crops]
    operands: {x: T, begin: i32, size: i32}
    shape: |
      [whole - first if surely(length == -1) else length
       for whole, first, length in zip(shape(x), values(begin), values(size))]
    unchanged_when: values(size) == shape(x)
    layout: {follows: [x], per_axis: [begin, size], idle: {begin: 0, size: size}}
    tiling:
      halo: {x: "[halo(i) if shape(x)[i] == length else None for i, length in enumerate(shape(result))]"}
      operands: {size: sizes}
    max_rank: 5
    version: 5 if rank(x) > 4 else by_type(T, i16=4, i8=2)
  STRIDED_SLICE:  # as Python slices; bit i of a mask leaves begin[i] or end[i] open
    traits: [moves_data, slices]
    operands: {x: T, begin: i32, end: i32, strides: i32}
    options: {begin_mask: 0, end_mask: 0}
    table: StridedSliceOptions
    shape: |
      [strided_length(size, first, stop, step, begin_mask // 2 ** i % 2, end_mask // 2 ** i % 2)
       for i, size, first, stop, step in zip(range(rank(x)), shape(x), flat(begin), flat(end), flat(strides))]
    layout:
      follows: [x]
      per_axis: [begin, end, strides]
      idle: {begin: 0, end: size, strides: 1}
      when: begin_mask == 0 and end_mask == 0
    max_rank: 5
    version: 4 if rank(x) > 4 else by_type(T, bool=3, i8=2)
  PAD:  # with zeros; no pad may be negative
    traits: [moves_data, repeats]
    operands: {x: T, pads: i32}
    types: [f32, i32, i64]
    shape: _padded_shape(x, pads)
    unchanged_when: not any(flat(pads))
    bounds: "[min(bounds(x)[0], 0), max(bounds(x)[1], 0)]"
    layout: {follows: [x], per_axis: [pads], idle: {pads: [0, 0]}}
    tiling: {halo: {x: _pad_halo(pads)}, margins: pads}
    max_rank: 5
    version: 4 if rank(x) > 4 else 1
  PADV2:
    traits: [moves_data, repeats]
    operands: {x: T, pads: i32, value: T}
    types: [f32, i32, i64]
    shape: _padded_shape(x, pads)
    unchanged_when: not any(flat(pads))
    layout: {follows: [x], per_axis: [pads], idle: {pads: [0, 0]}}
    tiling: {halo: {x: _pad_halo(pads)}, margins: pads}
    max_rank: 5
    version: 4 if rank(x) > 4 else 1
  MIRROR_PAD:  # REFLECT pads by less than the size, SYMMETRIC by at most the size
    traits: [moves_data]
    operands: {x: T, pads: i32}
    options: {mode: REFLECT}
    types: [f32, i32, i64]
    table: MirrorPadOptions
    shape: _padded_shape(x, pads)
    unchanged_when: not any(flat(pads))
    layout: {follows: [x], per_axis: [pads], idle: {pads: [0, 0]}}
  TILE:
    traits: [moves_data, repeats]
    operands: {x: T, multiples: i32}
    types: [f32, i32, i64, bool]
    shape: "[size * times for size, times in zip(shape(x), values(multiples))]"
    unchanged_when: values(multiples) == [1] * rank(x)
    layout: {follows: [x], per_axis: [multiples], idle: {multiples: 1}}
  BROADCAST_TO:
    traits: [moves_data, repeats]
    operands: {x: T, target: i32}
    shape: values(target)
    unchanged_when: values(target) == shape(x)
    layout: {follows: [x], per_axis: [target], idle: {target: size}}
    max_rank: 8
    version: 3 if T in ['i8', 'i16'] else 2
  FILL:
    traits: [moves_data, repeats]
    operands: {target: i32, value: T}
    types: [f32, i32, i64, bool]
    requires: rank(value) == 0
    shape: values(target)
    version: by_type(T, bool=2)
  REVERSE_V2:  # along one axis
    traits: [moves_data]
    operands: {x: T, axes: i32}
    types: [f32, i32, i64, bool]
    requires: shape(axes) == [1]
    shape: shape(x)
    layout: {follows: [x], axis: axes}
    max_rank: 8
    version: by_type(T, bool=2)
  REVERSE_SEQUENCE:
    traits: [moves_data]
    operands: {x: T, lengths: index}
    options: {seq_dim: null, batch_dim: null}
    types: [f32, i32, i64]
    table: ReverseSequenceOptions
    shape: shape(x)
  DEPTH_TO_SPACE:
    traits: [moves_data]
    operands: {x: T}
    options: {block_size: null}
    types: [f32, i32, i64]
    table: DepthToSpaceOptions
    shape: "[shape(x)[0], shape(x)[1] * block_size, shape(x)[2] * block_size, shape(x)[3] // block_size ** 2]"
    layout: fixed
  SPACE_TO_DEPTH:
    traits: [moves_data]
    operands: {x: T}
    options: {block_size: null}
    types: [f32, i32, i64]
    table: SpaceToDepthOptions
    shape: "[shape(x)[0], shape(x)[1] // block_size, shape(x)[2] // block_size, shape(x)[3] * block_size ** 2]"
    layout: fixed

  GATHER:  # fails on an index that is negative or too large
    traits: [moves_data, repeats]
    operands: {x: T, indices: index}
    options: {axis: 0, batch_dims: 0}
    types: [f16, f32, i32, i64, bool, i8, u8, i16]
    table: GatherOptions
    requires: 0 <= axis < rank(x)
    shape: "[*shape(x)[:axis], *shape(indices)[batch_dims:], *shape(x)[axis + 1:]]"
    index_limit: shape(x)[axis]
    layout: {follows: [x], axis: axis, when: rank(indices) == 1 and batch_dims == 0}
    version: 5 if batch_dims else by_type(T, i16=4, bool=3, i8=2)
  EMBEDDING_LOOKUP:  # dequantizes only the rows that it picks
    operands: {indices: i32, table: T}
    types: []
    facts: {out_axis: 0}
    requires: [rank(indices) == 1, rank(table) >= 2]
    dtype: "'f32'"
    shape: "[*shape(indices), *shape(table)[1:]]"
    index_limit: shape(table)[0]
  GATHER_ND:
    traits: [moves_data, repeats]
    operands: {x: T, indices: index}
    shape: "[*shape(indices)[:-1], *shape(x)[shape(indices)[-1]:]]"
    index_limit: min(shape(x)[:shape(indices)[-1]])
    version: by_type(T, bool=5, i16=3)
  SCATTER_ND:  # starts from zeros, and sums what lands on one place
    traits: [repeats, proportional]
    operands: {indices: i32, updates: T, target: i32}
    types: [f32, i32, i64]
    shape: values(target)
    index_limit: min(values(target)[:shape(indices)[-1]])
  DYNAMIC_UPDATE_SLICE:  # starts are clamped so that the update fits
    traits: [moves_data, overwrites]
    operands: {x: T, update: T, starts: i32}
    types: [f32, i32, i64, bool]
    shape: shape(x)
    max_rank: 8
  ONE_HOT:  # an index out of range gives a row of off_value
    traits: [repeats]
    operands: {indices: index, depth: i32, on_value: T, off_value: T}
    options: {axis: -1}
    types: [f32, i32, i64, bool]
    table: OneHotOptions
    shape: inserted(shape(indices), axis % (rank(indices) + 1), flat(depth)[0])
    index_limit: flat(depth)[0]
  WHERE:  # the coordinates of the elements that are not zero
    traits: [jumps]
    operands: {x: T}
    types: [bool]
    dtype: "'i64'"
    shape: "[unknown(), rank(x)]"
    bounds: "[0, 2 ** 31 - 1]"
    magnitude: "[[count(x), 1]]"
  UNIQUE:  # the values in order of first appearance, and each element's place among them
    traits: [jumps]
    operands: {x: T}
    options: {idx_out_type: i32}
    types: [f32, i32, i64]
    table: UniqueOptions
    requires: rank(x) == 1
    shapes: "[[unknown()], shape(x)]"
    dtype: "[T, idx_out_type]"
  RANGE:  # fails if delta points away from limit
    traits: [repeats, proportional]
    operands: {start: T, limit: T, delta: T}
    types: [f32, i32]
    shape: "[unknown() if T == 'f32' else max(ceil_div(values(limit) - values(start), values(delta)), 0)]"
    bounds: "[min(bounds(start)[0], bounds(limit)[0]), max(bounds(start)[1], bounds(limit)[1])]"
  SHAPE:
    operands: {x: T}
    options: {out_type: i32}
    types: [f16, f32, f64, i8, u8, i16, u16, i32, u32, i64, u64, bool]
    table: ShapeOptions
    dtype: out_type
    shape: "[rank(x)]"
    value: shape(x)

macros:
  strided_starts(x, begin, mask):
    about: Where a STRIDED_SLICE with positive steps starts on each axis.
    emit: |
      [0 if mask // 2 ** i % 2 else clamp(wrapped(first, size), 0, size)
       for i, (first, size) in enumerate(zip(flat(begin), shape(x)))]
  _padded_shape(x, pads): "[size + sum(pair) for size, pair in zip(shape(x), values(pads))]"
  _pad_halo(pads): "[halo(i, before=pair[0]) for i, pair in enumerate(values(pads))] if fixed(pads) else None"
  by_type(T, bool=1, i8=1, i16=1, i32=1):
    about: The argument that is named after the type T, or else 1.
    emit: |
      bool if T == 'bool' else i8 if T == 'i8' else i16 if T == 'i16' else i32 if T == 'i32' else 1
