# Steps that converters of every family use.
constants:
  LONGEST_AXIS: INT32_MAX  # sizes are i32. No loop has more turns either
  MOST_UNROLLED: 16  # turns of a loop
  _MOST_SPLITS: 4  # the most outputs of a SPLIT that XNNPACK takes
  _BLOCK_TURNS: 32
  # For each type that is computed in, ONNX's numbers for the types that it stands for.
  _ONNX_NUMBERS:
    f32: [1, 10, 11, 16, 17, 18, 19, 20, 23, 24]  # every kind of float
    u8: [2, 21, 25]  # also 4 and 2 bits
    i8: [3, 22, 26]
    u16: [4]
    i16: [5]
    u32: [12]
    i32: [6]
    u64: [13]
    i64: [7]
    bool: [9]
  _COMPUTED_TYPES: "{number: type for type, numbers in items(_ONNX_NUMBERS) for number in numbers}"

macros:
  channels_last(x):
    about: x with axis 1 moved to the end.
    emit: TRANSPOSE(x, [0, *range(2, rank(x)), 1])
  channels_first(x):
    about: x with its last axis moved to position 1.
    emit: TRANSPOSE(x, [0, rank(x) - 1, *range(1, rank(x) - 1)])
  moved_axis(x, source, target):
    about: x with one axis moved to another position.
    emit: |
      TRANSPOSE(x, inserted(without(range(rank(x)), [source]), target % rank(x), source % rank(x)))
  swapped_last(x):
    about: x with its last two axes swapped.
    emit: moved_axis(x, -1, -2)
  along(axis, function, x):
    about: Applies an op that works on the last axis to another one.
    emit: moved_axis(function(moved_axis(x, axis, -1)), -1, axis)
  unsqueezed(x, axis):
    about: x with a new axis of size 1.
    emit: RESHAPE(x, inserted(shape(x), axis % (rank(x) + 1), 1))
  squeezed(x, axis):
    about: x without an axis of size 1.
    emit: RESHAPE(x, without(shape(x), [axis]))
  on_axis(vector, axis, total):
    about: A vector, shaped to broadcast along `axis` of a tensor with `total` axes.
    emit: RESHAPE(vector, [count(vector), *[1] * (total - 1 - axis % total)])
  like(value, x):
    about: A number or a list as a tensor of x's type.
    emit: tensor(value, dtype(x))
  zeros(sizes, type='f32'):
    about: A tensor of zeros.
    emit: FILL(sizes, tensor(0, type))
  iota(length, type='i32'):
    about: The numbers from 0 to `length` - 1, as a tensor.
    emit: tensor(RANGE(0, length, 1), type)
  scalar(x):
    about: The first element of a tensor, as a number or a size.
    emit: flat(x)[0]
  as_real(size):
    about: A size as a float tensor.
    emit: tensor(tensor(size, 'i32'), 'f32')
  added_up(terms):
    about: The sum of a list of tensors.
    emit: fold(ADD, terms[0], terms[1:])
  plus_optional(x, term):
    about: x plus a term that may be None.
    emit: x if term is None else x + term

  on_axes(items, axes, defaults):
    about: "One entry for each axis: `items` on `axes`, and `defaults` on the others."
    let:
      places: "[axis % len(defaults) for axis in axes]"
    cases:
      - when: fixed(axes)
        emit: "[items[index(places, i)] if i in places else default for i, default in enumerate(defaults)]"
      - emit: flat(scattered_rows(tensor(defaults, 'i64'), tensor(places, 'i32'), tensor(items, 'i64'), 'none'))

  # Any of the numbers may be one that only the run can tell.
  sliced(x, axes, starts, stops, steps):
    about: Slicing as in ONNX, on some axes.
    let:
      strides: "[clamp(step, -FAR_INDEX, FAR_INDEX) for step in on_axes(steps, axes, [1] * rank(x))]"
      begins: on_axes(starts, axes, [0] * rank(x))
      ends: on_axes(stops, axes, [LONGEST_AXIS] * rank(x))
      slices: "[_slice_of(*axis) for axis in zip(shape(x), begins, ends, strides)]"
      lengths: "[each.length for each in slices]"
      spans: "[each.stop - each.start if each.step == 1 and not fixed(each.start) else 0 for each in slices]"
      declared: "[i for i, span in enumerate(spans) if fixed(span) and span > 0 and is_declared(lengths[i], span, i)]"
    cases:
      - {when: "0 in lengths", emit: "zeros(lengths, dtype(x))"}
      - when: declared  # x[p:p + 2], of a declared length. If p leaves less, the indices are out of range
        let:
          i: declared[0]
          start: tensor(slices[i].first + min(spans[i] - lengths[i], 1) * shape(x)[i], 'i32')
          gathered: GATHER(x, iota(spans[i]) + start, axis=i)
          others: without(range(rank(x)), [i])
        emit: sliced(gathered, others, pick(begins, others), pick(ends, others), pick(strides, others))
      - {when: "strides == [1] * rank(x)", emit: "SLICE(x, [each.first for each in slices], lengths)"}
      - emit: STRIDED_SLICE(x, *zip(*[_strided_range(each) for each in slices]), strides)
  # A slice of one axis. `first` and `last` are `start` and `stop`, counted from the start and kept on the axis.
  _slice_of(size, start, stop, step):
    let:
      first: _slice_position(start, size, 0, size if step > 0 else size - 1)
      last: _slice_position(stop, size, 0 if step > 0 else -1, size)
      length: max(ceil_div(last - first, step), 0)
    emit: record(size=size, start=start, stop=stop, step=step, first=first, last=last, length=length)
  _slice_position(position, size, low, high): |
    high if surely(position >= LONGEST_AXIS) else low if surely(position <= -LONGEST_AXIS) else
    clamp(wrapped(position, size), low, high)
  # The begin and the end of a slice, as STRIDED_SLICE takes them.
  _strided_range(slice):
    cases:
      # The runtime clamps as Python does, so constants can stay constants on an axis of open size.
      - when:
          - not fixed(slice.size) and fixed([slice.start, slice.stop, slice.step])
          - slice.step > 0 or slice.start >= -1
        emit: "[clamp(position, -LONGEST_AXIS, LONGEST_AXIS) for position in [slice.start, slice.stop]]"
      # Counted from the end, a stop of -1 lies before the first element.
      - let:
          backward_end: slice.last - slice.size if slice.last < 0 else slice.last
        emit: "[slice.first, slice.last if slice.step > 0 else backward_end]"
  flipped(x, axis):
    about: x reversed along an axis.
    emit: REVERSE_V2(x, [axis % rank(x)])
  part(x, axis, start, length):
    about: "`length` elements along an axis, from `start` on."
    emit: |
      zeros(replaced(shape(x), axis, 0), dtype(x)) if surely(length == 0) else
      SLICE(x, replaced([0] * rank(x), axis, start), replaced(shape(x), axis, length))
  pieces(x, axis, lengths):
    about: x split along an axis into parts of these lengths.
    cases:
      - when:
          - 1 < len(lengths) <= _MOST_SPLITS
          - lengths == [lengths[0]] * len(lengths)
          - fixed(lengths)
          - lengths[0] > 0
        emit: SPLIT(axis % rank(x), x, num_splits=len(lengths))
      - emit: "[part(x, axis, sum(lengths[:i]), length) for i, length in enumerate(lengths)]"
  joined(parts, axis):
    about: Tensors concatenated along an axis, without the empty ones.
    let:
      filled: "[x for x in parts if not surely(count(x) == 0)] or parts"
    emit: CONCATENATION(filled, axis=axis % rank(filled[0]))
  stacked(parts, axis=0):
    about: Tensors joined along a new axis.
    emit: joined([unsqueezed(x, axis) for x in parts], axis)

  # Negative indices count from the end, and the runtime refuses them. Coordinates come with a list of sizes.
  from_start(indices, size):
    about: Indices counted from the start, where negative ones count from the end.
    emit: |
      indices if bounds(indices)[0] >= 0 else
      FLOOR_MOD(indices, like([max(n, 1) for n in size] if is_list(size) else max(size, 1), indices))

  # A state is a list of tensors.
  repeated(times, step, state):
    about: The state after `step(state, i)` for each i below `times`.
    let:
      one(i, *now): step(now, i)
    cases:
      - when: [fixed(times), times <= MOST_UNROLLED]
        emit: fold(step, state, [tensor(i, 'i32') for i in range(times)])
      - emit: collected_rows(times, one, state, [])

  # A state that is a list is carried whole, and only its first tensor is collected.
  scan(step, state, rows, *extra):
    about: Runs `step(state, row, *extra)` on each row of `rows`, and gives the last state and all the states.
    let:
      length: shape(rows)[0]
      as_list(now): "now if is_list(now) else [now[field] for field in state] if is_record(now) else [now]"
      shown(now): as_list(now)[0]
      as_state(items): |
        record(state, **{field: item for field, item in zip(state, items)}) if is_record(state) else
        items if is_list(state) else items[0]
      advance(states, i): "[*states, step(states[-1], rows[i], *extra)]"
      states: fold(advance, [state], range(length))
      one(i, *now):
        let:
          after: step(as_state(now), GATHER(rows, i), *extra)
        emit: "[*as_list(after), shown(after)]"
      final: collected_rows(length, one, as_list(state), [[shape(shown(state)), dtype(shown(state))]])
    cases:
      - when: [fixed(length), 0 < length <= MOST_UNROLLED]
        emit: "[states[-1], stacked([shown(now) for now in states[1:]])]"
      - emit: "[as_state(final[:-1]), final[-1]]"

  # A step gives the next state, and then a row for each [shape, type] in `kinds`. The result is the last state, and
  # then each kind of row, stacked.
  collected_rows(length, step, state, kinds):
    about: A WHILE over `step(i, *state)` for each i below `length`.
    let:
      carried: len(state)
      # Runs `work` at every `stride`-th place up to `stop`, and writes the rows that it gives at that place.
      fill(work, now, stop, stride, rows):
        let:
          unfinished(i, *rest): i < stop
          iteration(i, *rest):
            let:
              done: work(i, *rest[:carried])
              write(all, some): DYNAMIC_UPDATE_SLICE(all, some, PAD(i[None], [[0, rank(all) - 1]]))
            emit: "[i + stride, *done[:carried], *[write(*pair) for pair in zip(rest[carried:], done[carried:])]]"
        emit: loop(unfinished, iteration, [tensor(0, 'i32'), *now, *rows])[1:]
      blanks(room): "[zeros([room, *sizes], type) for sizes, type in kinds]"
      lifted(done): "[*done[:carried], *[unsqueezed(row, 0) for row in done[carried:]]]"
      one_row(i, *now): lifted(step(i, *now))
      # The runtime copies all that a loop changes at each turn, so a long one is run in blocks, and blocks of blocks.
      block: _BLOCK_TURNS
      # `work` takes `stride` steps from a place on, and gives `height` rows.
      in_blocks(work, stride, height):
        let:
          turns: ceil_div(length, stride)
          room: block if stride == 1 else clamp(turns, 1, block) * height
          rows: blanks(room)  # outside the loops, where the runtime can size them while it allocates
          one_block(i, *now): |
            fill(lambda j, *rest: work(i + j, *rest), now, MINIMUM(length - i, block * stride), stride, rows)
        cases:
          - when: not kinds or surely(turns <= 2 * block) or stride == block ** 3
            emit: fill(work, state, length, stride, blanks(max(turns, 1) * height))  # it wants room for one turn
          - emit: in_blocks(one_block, block * stride, room)
      final: in_blocks(one_row, 1, 1)
    emit: "[*final[:carried], *[part(rows, 0, 0, length) for rows in final[carried:]]]"

  onnx_type(number):
    about: What ONNX's number for a type is computed in.
    when: number in _COMPUTED_TYPES or refuse('strings and complex numbers are not supported')
    emit: _COMPUTED_TYPES[number]
