# Sequences and optionals inside a graph. An optional is its value or None, and a sequence of fixed length is a list.
#
# Any other sequence is a heap: `[[elements, length, extents]]`. `elements` is a vector of all its tensors, end to end.
# `extents` has for each axis the size that all of them share, or else a vector of their sizes.
macros:
  _is_heap(sequence): len(sequence) == 1 and is_list(sequence[0])
  _sequence_length(sequence): max(scalar(sequence[0][1]), 0) if _is_heap(sequence) else len(sequence)
  _sequence_rank(sequence): len(sequence[0][2]) if _is_heap(sequence) else rank(sequence[0])
  _extent_vector(extent, length): extent if is_tensor(extent) else FILL([length], tensor(extent, 'i32'))

  # A sequence with something in it, as the parts of a heap.
  _heap_parts(sequence):
    let:
      extent(sizes): sizes[0] if surely(sizes == [sizes[0]] * len(sizes)) else tensor(sizes, 'i32')
    cases:
      - {when: _is_heap(sequence), emit: "sequence[0]"}
      - when: all([rank(x) == rank(sequence[0]) for x in sequence])
        emit: |
          [joined([RESHAPE(x, [count(x)]) for x in sequence], 0), tensor(len(sequence), 'i32'),
           [extent(sizes) for sizes in zip(*[shape(x) for x in sequence])]]

  # Where the tensor at `position` starts among the elements of a heap.
  _heap_offset(heap, position):
    let:
      shared: prod([extent for extent in heap[0][2] if not is_tensor(extent)])
      varying: "[part(extent, 0, 0, position) for extent in heap[0][2] if is_tensor(extent)]"
    emit: shared * (max(scalar(SUM(fold(MUL, varying[0], varying[1:]), [0])), 0) if varying else position)

  _sequence_item(sequence, position):
    let:
      heap: "[_heap_parts(sequence)]"
      place: wrapped(position, _sequence_length(sequence))
      sizes: "[max(scalar(GATHER(x, place)), 0) if is_tensor(x) else x for x in heap[0][2]]"
    cases:
      - when: [not _is_heap(sequence), fixed(position) or not sequence]
        requires: -len(sequence) <= position < len(sequence)
        emit: sequence[position]
      - emit: RESHAPE(part(heap[0][0], 0, _heap_offset(heap, place), prod(sizes)), sizes)

  # The sequence with the list `new` in place of `gone` tensors at `position`. None is the end.
  _spliced(sequence, position, gone, new):
    let:
      length: _sequence_length(sequence)
      place: length if position is None else wrapped(position, length)
      heap: "[_heap_parts(sequence)]"
      elements, total, extents: heap[0]
      added: "[[RESHAPE(x, [count(x)]), shape(x)] for x in new]"
      splice(vector, start, stop, middle): |
        joined([vector, *middle] if position is None else [vector[:start], *middle, vector[stop:]], 0)
      extent(old, sizes): |
        old if not is_tensor(old) and surely(sizes == [old] * len(sizes)) else
        splice(_extent_vector(old, length), place, place + gone, [tensor([size], 'i32') for size in sizes])
    cases:
      - {when: not sequence, requires: gone == 0, emit: new}
      - when: [not _is_heap(sequence), fixed(place)]
        requires: 0 <= place <= length - gone
        emit: "[*sequence[:place], *new, *sequence[place + gone:]]"
      - when: all([rank(x) == len(extents) for x in new])
        emit: |
          [[splice(elements, _heap_offset(heap, place), _heap_offset(heap, place + gone), [x for x, _ in added]),
            total + (len(new) - gone),
            [extent(old, [sizes[axis] for _, sizes in added]) for axis, old in enumerate(extents)]]]
  appended(sequence, x):
    about: A sequence with x as its last tensor.
    emit: _spliced(sequence, None, 0, [x])

  # They must have one shape.
  sequence_stack(sequence):
    about: The tensors of a sequence along a new first axis.
    let:
      common(extent): max(scalar(REDUCE_MAX(PAD(extent, [[0, 1]]), [0])), 0) if is_tensor(extent) else extent
    cases:
      - {when: not _is_heap(sequence), requires: sequence, emit: stacked(sequence)}
      - emit: RESHAPE(sequence[0][0], [_sequence_length(sequence), *[common(x) for x in sequence[0][2]]])

  # For `branch` and `loop`: `value` in a form that can hold `other` too. Only types and shapes are read from `other`.
  alike(value, other):
    let:
      is_regular(x): is_list(x) and (_is_heap(x) or all([is_tensor(y) and rank(y) == rank(x[0]) for y in x]))
      theirs: |
        other[0][2] if _is_heap(other) else
        [sizes[0] if surely(sizes == [sizes[0]] * len(sizes)) else None for sizes in zip(*[shape(x) for x in other])]
      is_shared(extent): extent is not None and not is_tensor(extent) and at_hand(extent)
      elements, total, extents: _heap_parts(value)
      agree(a, b): not is_tensor(a) and is_shared(b) and surely(a == b)
    cases:
      - {when: not (is_regular(value) and is_regular(other)), emit: value}
      - {when: [not _is_heap(value), not _is_heap(other), len(value) == len(other)], emit: value}
      - when: not value
        emit: |
          [[zeros([0], dtype(other[0][0] if _is_heap(other) else other[0])), tensor(0, 'i32'),
            [extent if is_shared(extent) else zeros([0], 'i32') for extent in theirs]]]
      - {when: not other, emit: "[_heap_parts(value)]"}
      - when: _sequence_rank(value) == _sequence_rank(other)
        emit: |
          [[elements, total,
            [a if agree(a, b) else _extent_vector(a, _sequence_length(value)) for a, b in zip(extents, theirs)]]]
      - emit: value

converters:
  - op: SequenceEmpty
    ignores: dtype  # the first tensor to be inserted tells it
    emit: "[]"
    examples:
      - graph: s = SequenceEmpty<dtype=7>() t = SequenceInsert(s, x) y = ConcatFromSequence<axis=0>(t)
        x: i64[3]

  - op: SequenceConstruct
    emit: inputs
    examples:
      - {graph: "s = SequenceConstruct(a, b) y = ConcatFromSequence<axis=-1>(s)", a: "f32[2, n=3]", b: "f32[2, 1]"}

  - op: SequenceLength
    emit: tensor(_sequence_length(input_sequence), 'i64')
    examples:
      - {graph: s = SplitToSequence(x) y = SequenceLength(s), x: "f32[3, 2]"}
      - {graph: s = SplitToSequence(x) y = SequenceLength(s), x: "f32[n=3, 2]"}

  - op: SequenceAt
    emit: _sequence_item(input_sequence, scalar(position))
    examples:
      - {graph: "s = SequenceConstruct(a, b) y = SequenceAt(s, i)", a: "f32[2]", b: "f32[2, 3]", i: -1}
      - {graph: "s = SequenceConstruct(a, b) y = SequenceAt(s, i)", a: "f32[2, 2]", b: "f32[n=3, 2]", i: "i64[] = -1"}
      - {graph: "s = SplitToSequence<axis=1>(x) y = SequenceAt(s, i)", x: "i32[2, n=3]", i: 1}

  - op: SequenceInsert
    emit: _spliced(input_sequence, None if position is None else scalar(position), 0, [tensor])
    examples:
      - graph: &insert s = SplitToSequence(x) t = SequenceInsert(s, v, i) y = ConcatFromSequence<axis=0>(t)
        x: f32[3, 2]
        v: f32[2, 2]
        i: -1
      - {graph: *insert, x: "f32[n=3, 2]", v: "f32[2, 2]", i: "i64[] = 1"}

  - op: SequenceErase
    emit: _spliced(input_sequence, -1 if position is None else scalar(position), 1, [])
    examples:
      - graph: &erase s = SplitToSequence(x, k) t = SequenceErase(s, i) y = ConcatFromSequence<axis=0>(t)
        x: f32[5, 2]
        k: 2
        i: i64[] = -2
      - {graph: *erase, x: "f32[5, 2]", k: [1, 4], i: 0}
      - {graph: s = SplitToSequence(x) t = SequenceErase(s) y = ConcatFromSequence<axis=1>(t), x: "f32[n=3, 2]"}

  - op: SplitToSequence
    let:
      size: shape(input)[axis]
      is_even: split is None or rank(split) == 0
      each: 1 if split is None else max(scalar(split), 1)
      total: ceil_div(size, each) if is_even else count(split)
      # The schema ignores keepdims beside a split. PyTorch writes unbind with both, and ONNX Runtime obliges.
      drops_axis: not keepdims and is_even and surely(each == 1)
    cases:
      - when: [fixed(total), total <= 256]
        let:
          lengths: "[min(size - i * each, each) for i in range(total)] if is_even else [max(n, 0) for n in flat(split)]"
        emit: "[squeezed(x, axis) if drops_axis else x for x in pieces(input, axis, lengths)]"
      - when: is_even and each == 1
        emit: |
          [[RESHAPE(moved_axis(input, axis, 0), [count(input)]), tensor(total, 'i32'),
            without(shape(input), [axis]) if drops_axis else replaced(shape(input), axis, 1)]]
      - let:
          length(start, i): clamp(each if is_even else scalar(split[i]), 0, size - start)
          cut(sequence, start, n): "[appended(sequence, part(input, axis, start, n)), tensor(start + n, 'i32')]"
          step(state, i): cut(state[0], scalar(state[1]), length(scalar(state[1]), i))
        ignores: keepdims
        emit: repeated(total, step, [[], tensor(0, 'i32')])[0]
    examples:
      - {graph: "s = SplitToSequence<axis=-1, keepdims=0>(x) y = SequenceAt(s, i)", x: "f32[2, 3]", i: 2}
      - {graph: "s = SplitToSequence<axis=-1, keepdims=0>(x) y = SequenceAt(s, i)", x: "f32[2, n=3]", i: -1}
      - {graph: "s = SplitToSequence<keepdims=0>(x, k) y = SequenceAt(s, i)", x: "f32[n=2, 3]", k: 1, i: 0}
      - {graph: &split "s = SplitToSequence<axis=1>(x, k) y = SequenceAt(s, i)", x: "f32[2, n=7]", k: 3, i: -1}
      - {graph: *split, x: "f32[2, 7]", k: "i64[m=3] = [2, 4, 1]", i: 1}

  - op: ConcatFromSequence
    let:
      place: axis % (_sequence_rank(input_sequence) + new_axis)
      stack: moved_axis(sequence_stack(input_sequence), 0, place)
      elements, total, extents: input_sequence[0]
      first: _sequence_item(input_sequence, 0)
    requires: _sequence_length(input_sequence) > 0
    cases:
      - {when: new_axis, emit: "stack if _is_heap(input_sequence) else stacked(input_sequence, place)"}
      - {when: not _is_heap(input_sequence), emit: "joined(input_sequence, place)"}
      - when: not is_tensor(extents[place])
        emit: RESHAPE(stack, [*shape(stack)[:place], prod(shape(stack)[place:place + 2]), *shape(stack)[place + 2:]])
      - when: prod(shape(first)[:place]) == 1
        emit: RESHAPE(elements, replaced(shape(first), place, max(scalar(SUM(extents[place], [0])), 0)))
      - let:
          grow(state, i): "[joined([state[0], _sequence_item(input_sequence, scalar(i) + 1)], place)]"
        emit: repeated(_sequence_length(input_sequence) - 1, grow, [first])[0]
    examples:
      - {graph: "s = SplitToSequence(x) y = ConcatFromSequence<axis=-1, new_axis=1>(s)", x: "f32[3, 2]"}
      - {graph: "s = SplitToSequence(x) y = ConcatFromSequence<axis=1, new_axis=1>(s)", x: "f32[n=3, 2]"}
      - {graph: s = SplitToSequence(x) y = ConcatFromSequence<axis=1>(s), x: "f32[3, 2]"}
      - {graph: s = SplitToSequence(x) y = ConcatFromSequence<axis=1>(s), x: "f32[n=3, 2]"}
      - {graph: "s = SplitToSequence(x, k) y = ConcatFromSequence<axis=0>(s)", x: "f32[n=5, 2]", k: 2}
      - {graph: "s = SplitToSequence<axis=1>(x, k) y = ConcatFromSequence<axis=1>(s)", x: "f32[2, n=5]", k: 2}

  - op: SequenceMap
    let:
      arguments(i): "[_sequence_item(x, i) if is_list(x) else x for x in [input_sequence, *additional_inputs]]"
      collect(state, results): "[appended(sequence, x) for sequence, x in zip(state, results)]"
      step(state, i): collect(state, body(*arguments(scalar(i))))
      blank: "[[]] * output_count"
    cases:
      - {when: not _is_heap(input_sequence), emit: "fold(step, blank, range(len(input_sequence)))"}
      - emit: repeated(_sequence_length(input_sequence), step, blank)
    examples:
      - graph: &map |
          s = SplitToSequence(x)
          t = SequenceMap(s, w) <body = b (float[] p, float[] q) => (float[] r) { r = Mul(p, q) }>
          y = ConcatFromSequence<axis=0>(t)
        x: f32[3, 2]
        w: f32[2]
      - {graph: *map, x: "f32[n=3, 2]", w: "f32[2]"}

  - op: Optional
    ignores: type
    emit: input
    examples: [{graph: &optional o = Optional(x) y = OptionalGetElement(o), x: "f32[2]"}]

  - op: OptionalGetElement
    requires: input is not None
    emit: input
    examples: [{graph: *optional, x: "f32[2]"}]

  - op: OptionalHasElement
    emit: tensor(input is not None)
    examples:
      - {graph: o = Optional(x) y = OptionalHasElement(o), x: "f32[2]"}
      - graph: |
          o = If(c) <then_branch = a () => (p) { p = Optional(x) },
                     else_branch = b () => (q) { q = Optional<type=float[2]>() }>
          y = OptionalHasElement(o)
        c: bool[] = false
        x: f32[2]
