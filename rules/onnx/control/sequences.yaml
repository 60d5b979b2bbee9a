# Sequences and optionals inside a graph. An optional is its value or None, and a sequence of fixed length is a list.
#
# Any other sequence is a ragged tensor: a record, alone in a list, since `branch` and `loop` take lists for sequences.
#   elements  a vector of all its tensors, end to end
#   length    how many tensors it has, as an i32 tensor
#   sizes     for each axis the size that all of them share, or else a vector of their sizes
constants:
  _LONGEST_LIST: 256  # a split into more tensors gives a ragged one

macros:
  _ragged_sequence(elements, length, sizes): "[record(elements=elements, length=length, sizes=sizes)]"
  _is_ragged(sequence): len(sequence) == 1 and is_record(sequence[0]) and 'elements' in sequence[0]
  _sequence_length(sequence): max(scalar(sequence[0].length), 0) if _is_ragged(sequence) else len(sequence)
  _sequence_rank(sequence): len(sequence[0].sizes) if _is_ragged(sequence) else rank(sequence[0])
  _flattened(x): RESHAPE(x, [count(x)])
  _all_are(sizes, size): surely(sizes == [size] * len(sizes))
  _sizes_by_axis(tensors): zip(*[shape(x) for x in tensors])
  _size_vector(size, length): size if is_tensor(size) else FILL([length], tensor(size, 'i32'))

  # The record of a ragged tensor, for any sequence with something in it.
  _as_ragged(sequence):
    cases:
      - {when: _is_ragged(sequence), emit: "sequence[0]"}
      - when: all([rank(x) == rank(sequence[0]) for x in sequence])
        let:
          elements: joined([_flattened(x) for x in sequence], 0)
          sizes: "[each[0] if _all_are(each, each[0]) else tensor(each, 'i32') for each in _sizes_by_axis(sequence)]"
        emit: record(elements=elements, length=tensor(len(sequence), 'i32'), sizes=sizes)

  # Where the tensor at `position` starts among the elements.
  _ragged_offset(ragged, position):
    let:
      shared: prod([size for size in ragged.sizes if not is_tensor(size)])
      varying: "[part(size, 0, 0, position) for size in ragged.sizes if is_tensor(size)]"
    emit: shared * (max(scalar(SUM(fold(MUL, varying[0], varying[1:]), [0])), 0) if varying else position)

  _sequence_item(sequence, position):
    let:
      ragged: _as_ragged(sequence)
      place: wrapped(position, _sequence_length(sequence))
      sizes: "[max(scalar(GATHER(size, place)), 0) if is_tensor(size) else size for size in ragged.sizes]"
    cases:
      - when: [not _is_ragged(sequence), fixed(position) or not sequence]
        requires: -len(sequence) <= position < len(sequence)
        emit: sequence[position]
      - emit: RESHAPE(part(ragged.elements, 0, _ragged_offset(ragged, place), prod(sizes)), sizes)

  # The sequence with the list `new` in place of `gone` tensors at `position`. None is the end.
  _spliced(sequence, position, gone, new):
    let:
      length: _sequence_length(sequence)
      place: length if position is None else wrapped(position, length)
      ragged: _as_ragged(sequence)
    cases:
      - {when: not sequence, requires: gone == 0, emit: new}
      - when: [not _is_ragged(sequence), fixed(place)]
        requires: 0 <= place <= length - gone
        emit: "[*sequence[:place], *new, *sequence[place + gone:]]"
      - when: all([rank(x) == len(ragged.sizes) for x in new])
        let:
          splice(vector, start, stop, middle): |
            joined([vector, *middle] if position is None else [vector[:start], *middle, vector[stop:]], 0)
          offset(i): _ragged_offset(ragged, i)
          elements: splice(ragged.elements, offset(place), offset(place + gone), [_flattened(x) for x in new])
          size_along(axis, old):
            let:
              added: "[shape(x)[axis] for x in new]"
            cases:
              - {when: "not is_tensor(old) and _all_are(added, old)", emit: old}
              - emit: splice(_size_vector(old, length), place, place + gone, [tensor([n], 'i32') for n in added])
          sizes: "[size_along(axis, old) for axis, old in enumerate(ragged.sizes)]"
        emit: _ragged_sequence(elements, ragged.length + (len(new) - gone), sizes)
  appended(sequence, x):
    about: A sequence with x as its last tensor.
    emit: _spliced(sequence, None, 0, [x])

  # They must have one shape.
  sequence_stack(sequence):
    about: The tensors of a sequence along a new first axis.
    let:
      ragged: _as_ragged(sequence)
      common(size): max(scalar(REDUCE_MAX(PAD(size, [[0, 1]]), [0])), 0) if is_tensor(size) else size
    cases:
      - {when: not _is_ragged(sequence), requires: sequence, emit: stacked(sequence)}
      - emit: RESHAPE(ragged.elements, [_sequence_length(sequence), *[common(size) for size in ragged.sizes]])

  # For `branch` and `loop`: `value` in a form that can hold `other` too. Only types and shapes are read from `other`.
  alike(value, other):
    let:
      is_sequence(x): is_list(x) and (_is_ragged(x) or all([is_tensor(y) and rank(y) == rank(x[0]) for y in x]))
      common(sizes): sizes[0] if _all_are(sizes, sizes[0]) else None
      their_sizes: other[0].sizes if _is_ragged(other) else [common(sizes) for sizes in _sizes_by_axis(other)]
      is_shared(size): size is not None and not is_tensor(size) and at_hand(size)
      ragged: _as_ragged(value)
    cases:
      - {when: not (is_sequence(value) and is_sequence(other)), emit: value}
      - {when: [not _is_ragged(value), not _is_ragged(other), len(value) == len(other)], emit: value}
      - when: not value
        let:
          type: dtype(other[0].elements if _is_ragged(other) else other[0])
          sizes: "[size if is_shared(size) else zeros([0], 'i32') for size in their_sizes]"
        emit: _ragged_sequence(zeros([0], type), tensor(0, 'i32'), sizes)
      - {when: not other, emit: "[ragged]"}
      - when: _sequence_rank(value) == _sequence_rank(other)
        let:
          agree(ours, theirs): not is_tensor(ours) and is_shared(theirs) and surely(ours == theirs)
          widened(ours, theirs): ours if agree(ours, theirs) else _size_vector(ours, _sequence_length(value))
        emit: "[record(ragged, sizes=[widened(ours, theirs) for ours, theirs in zip(ragged.sizes, their_sizes)])]"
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
      - when: [fixed(total), total <= _LONGEST_LIST]
        let:
          lengths: "[min(size - i * each, each) for i in range(total)] if is_even else [max(n, 0) for n in flat(split)]"
        emit: "[squeezed(x, axis) if drops_axis else x for x in pieces(input, axis, lengths)]"
      - when: is_even and each == 1
        let:
          sizes: without(shape(input), [axis]) if drops_axis else replaced(shape(input), axis, 1)
        emit: _ragged_sequence(RESHAPE(moved_axis(input, axis, 0), [count(input)]), tensor(total, 'i32'), sizes)
      - let:
          step(state, i):
            let:
              sequence, cut_so_far: state
              start: scalar(cut_so_far)
              length: clamp(each if is_even else scalar(split[i]), 0, size - start)
            emit: "[appended(sequence, part(input, axis, start, length)), tensor(start + length, 'i32')]"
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
      ragged: _as_ragged(input_sequence)
      first: _sequence_item(input_sequence, 0)
    requires: _sequence_length(input_sequence) > 0
    cases:
      - {when: new_axis, emit: "stack if _is_ragged(input_sequence) else stacked(input_sequence, place)"}
      - {when: not _is_ragged(input_sequence), emit: "joined(input_sequence, place)"}
      - when: not is_tensor(ragged.sizes[place])
        emit: RESHAPE(stack, [*shape(stack)[:place], prod(shape(stack)[place:place + 2]), *shape(stack)[place + 2:]])
      - when: prod(shape(first)[:place]) == 1
        emit: RESHAPE(ragged.elements, replaced(shape(first), place, max(scalar(SUM(ragged.sizes[place], [0])), 0)))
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
      - {when: not _is_ragged(input_sequence), emit: "fold(step, blank, range(len(input_sequence)))"}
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
