# Padding, and cropping as negative padding.
macros:
  _cropped_by(x, pairs):
    let:
      starts: "[max(-before, 0) for before, after in pairs]"
      sizes: "[max(size + min(before, 0) + min(after, 0), 0) for size, (before, after) in zip(shape(x), pairs)]"
    emit: SLICE(x, starts, sizes)

  # Pads one axis with copies of its own elements. Slices and their concatenation are delegated; MIRROR_PAD is not.
  _padded_from_itself(x, axis, before, after, mode):
    let:
      size: shape(x)[axis]
      period: max(2 * size - 2, 1)
      source(i): |
        MINIMUM(MAXIMUM(i, 0), size - 1) if mode == 'edge' else
        i % max(size, 1) if mode == 'wrap' else MINIMUM(i % period, -i % period)
      near(i): |
        (0 if i < 0 else size - 1) if mode == 'edge' else (-i if i < 0 else size - 2 - i)
      fits(length): not surely(length >= size)
      border(length, is_before):
        let:
          steps: range(-length, 0) if is_before else range(length)
        cases:
          - {when: length == 0, emit: "[]"}
          - when: [mode == 'wrap', length <= size]
            emit: "[part(x, axis, size - length if is_before else 0, length)]"
          - when: [mode != 'wrap', fixed(length), length <= 4, mode == 'edge' or fits(length)]
            requires: size > (0 if mode == 'edge' else length)
            emit: "[part(x, axis, near(i), 1) for i in steps]"
          - emit: "[GATHER(x, source(iota(length) + (-length if is_before else size)), axis=axis)]"
    emit: joined([*border(before, True), x, *border(after, False)], axis)

converters:
  - op: Pad
    since: 2
    let:
      places: range(rank(data)) if axes is None else flat(axes)
      amounts: flat(pads)
      pairs: zip(*[on_axes(half, places, [0] * rank(data)) for half in [amounts[:len(places)], amounts[len(places):]]])
      growth: "[[max(before, 0), max(after, 0)] for before, after in pairs]"
      filler: like(value or 0, data) if constant_value is None else RESHAPE(constant_value, [])
      grow(x, axis): _padded_from_itself(x, axis, *growth[axis], mode)
    cases:
      - when: mode == 'constant'
        emit: _cropped_by(PAD(data, growth) if all_equal(filler, 0) else PADV2(data, growth, filler), pairs)
      - when: mode in ['edge', 'reflect', 'wrap']
        ignores: [constant_value, value]
        emit: fold(grow, _cropped_by(data, pairs), range(rank(data)))
    examples:
      - {data: "f32[n=2, 3]", pads: [1, -1, 0, 2]}
      - {data: "f32[2, 3]", pads: [1, 0, 0, 2], value: 1.5, opset: 10}
      - {data: "u8[2, 3, 4]", pads: "i64[2] = [-1, 2]", constant_value: "u8[] = 7", axes: "i64[1] = [-2]"}
      - {data: "bool[2, 3]", pads: [0, 1, 1, 0], constant_value: "bool[] = true"}
      - {data: "f32[n=0, 3]", pads: [1, 0, 1, 0]}
      - {data: "f32[1, 2, h=4, w=9]", pads: [0, 0, 1, 6, 0, 0, 3, 2], mode: reflect}
      - {data: "i32[4, 5]", pads: "i64[4] = [2, -1, 0, 2]", mode: reflect}
      - {data: "f32[n=2, 3]", pads: [2, 7, 1, -1], mode: edge}
      - {data: "f32[3, 4]", pads: [2, 1, 7, 0], mode: wrap}
      - {data: "i64[n=3, 4]", pads: [2, 1], axes: [0], mode: wrap}

  - op: CenterCropPad
    let:
      target: on_axes(flat(shape), given(axes, range(rank(input_data))), shape(input_data))
      before(gap): max(gap, 0) // 2 - max(-gap, 0) // 2
      gaps: "[new - old for new, old in zip(target, shape(input_data))]"
    emit: onnx.Pad(input_data, [*[before(gap) for gap in gaps], *[gap - before(gap) for gap in gaps]])
    examples:
      - {input_data: "f32[n=7, 4, 3]", shape: [4, 7], axes: [0, -2]}
      - {input_data: "i32[5, 2]", shape: "i64[2] = [2, 5]"}
