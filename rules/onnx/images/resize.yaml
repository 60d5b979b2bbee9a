# Positions are worked out on float32 tensors, in ONNX Runtime's order of steps, since rounding picks the pixels.
macros:
  cubic_weight(d, a):
    about: The weight of a sample at distance `d`, by Keys' cubic with the coefficient `a`.
    let:
      near: MINIMUM(ABS(d), 1)
      far: MINIMUM(MAXIMUM(ABS(d), 1), 2)
    emit: ((a + 2) * near - (a + 3)) * near * near + 1 + (((far - 5) * far + 8) * far - 4) * a
  clamped_index(position, size):
    about: A float position as an i32 index into an axis of `size` elements.
    emit: tensor(MINIMUM(MAXIMUM(position, 0), as_real(size - 1)), 'i32')
  # The size that a scale gives. Few binary digits keep it an expression of the old size.
  _scaled_size(size, scale):
    cases:
      - when: [not fixed(size), fixed(scale), scalar(scale) * 64 % 1 == 0]
        emit: size * int(scalar(scale) * 64) // 64
      - emit: max(scalar(tensor(as_real(size) * scale, 'i32')), 0)

  resize_positions(transform, old, new, scale, start, end):
    about: Where each of `new` elements lies among the `old` ones.
    let:
      i: iota(new, 'f32')
      last: as_real(old - 1)
      steps: as_real(max(new - 1, 1))
      centred: (i + 0.5) / scale - 0.5
      several: as_real(clamp(new - 1, 0, 1))
    cases:
      - {when: transform == 'half_pixel', emit: centred}
      - {when: transform == 'pytorch_half_pixel', emit: centred * several}
      - when: transform == 'half_pixel_symmetric'
        emit: as_real(old) / 2 * (1 - as_real(new) / (scale * as_real(old))) + (i + 0.5) / scale - 0.5
      - {when: transform == 'asymmetric', emit: i / scale}
      - {when: transform == 'tf_half_pixel_for_nn', emit: (i + 0.5) / scale}
      - {when: transform == 'align_corners', emit: i * last / steps}
      - when: transform == 'tf_crop_and_resize'
        emit: SELECT_V2(several > 0, start * last + i * (end - start) * last / steps, 0.5 * (start + end) * last)
  _nearest_whole(position, rounding):
    let:
      below: FLOOR(position)
    cases:
      - {when: rounding == 'floor', emit: below}
      - {when: rounding == 'ceil', emit: CEIL(position)}
      # Within a millionth of a half counts as a tie.
      - {when: rounding == 'round_prefer_floor', emit: "below + like(position - below >= 0.500001, below)"}
      - {when: rounding == 'round_prefer_ceil', emit: "below + like(position - below > 0.499999, below)"}

  # `weigh` takes their distances.
  resampled(x, axis, positions, radius, weigh, normalise, exclude_outside):
    about: Blends the elements along `axis` that lie within `radius` of each position.
    let:
      size: shape(x)[axis]
      taps: unsqueezed(iota(2 * radius, 'f32') - as_real(radius - 1), 1) + FLOOR(positions)
      raw: weigh(taps - positions)
      kept: raw * tensor((taps >= 0) & (taps < as_real(size)), 'f32') if exclude_outside else raw
      weights: kept / SUM(kept, [0], keep_dims=True) if normalise or exclude_outside else kept
      # A tap without weight reads the nearest element, so that it brings in no NaN from outside the window.
      read: SELECT_V2(kept == 0, FLOOR(positions + 0.5), taps) if normalise or exclude_outside else taps
      indices: clamped_index(read, size)
    cases:
      - when: [fixed(radius), radius <= 2]
        let:
          terms: "[GATHER(x, indices[i], axis=axis) * on_axis(weights[i], axis, rank(x)) for i in range(2 * radius)]"
        emit: added_up(terms)
      - emit: SUM(GATHER(x, indices, axis=axis) * RESHAPE(weights, [*shape(taps), *[1] * (rank(x) - 1 - axis)]), [axis])

  builtin_nearest_picks(old, new, corners, centres):
    about: Which of `old` elements the builtin picks.
    emit: |
      flat(RESIZE_NEAREST_NEIGHBOR(RESHAPE(iota(old, 'f32'), [1, 1, old, 1]), [1, new],
                                   align_corners=corners, half_pixel_centers=centres))
  # Opsets 7 to 10 know one way to place the samples, and round them up only where they shrink an axis.
  _early_resize(X, scales, mode):
    let:
      resize(x, factors, rounding): |
        onnx.Resize(x, None, factors, mode=mode, nearest_mode=rounding, coordinate_transformation_mode='asymmetric')
    cases:
      - {when: "mode != 'nearest' or bounds(scales)[0] >= 1", emit: "resize(X, scales, 'floor')"}
      - emit: resize(resize(X, MINIMUM(scales, 1), 'ceil'), MAXIMUM(scales, 1), 'floor')

  # Takes the last axis for a matrix of these sizes, and transposes it.
  _regrouped_channels(x, rows, columns): |
    RESHAPE(swapped_last(RESHAPE(x, [*shape(x)[:-1], rows, columns])), shape(x))

converters:
  - op: Upsample
    emit: |
      _early_resize(X, tensor([1, 1, height_scale, width_scale], 'f32'), 'nearest' if mode == 'nearest' else 'linear')
    examples: [{X: "f32[1, 1, 1, 2] = [1, 2]", height_scale: 1, width_scale: 2, Y: "f32[1, 1, 1, 4] = [1, 1, 2, 2]"}]
  - op: Upsample
    since: 7
    emit: onnx.Resize(X, None, scales, mode=mode, nearest_mode='floor', coordinate_transformation_mode='asymmetric')
    examples:
      - {X: "f32[1, 2, h=3, w=4]", scales: [1, 1, 2, 3], opset: 7}
      - {X: "f32[1, 2, 3, 4]", scales: [1, 1, 2, 1.5], mode: linear, opset: 9}
  - op: Resize
    emit: _early_resize(X, scales, mode)
    examples:
      - {X: "f32[1, 2, 7, 4]", scales: [1, 1, 0.6, 1.7]}
      - {X: "f32[1, 2, 7, 4]", scales: [1, 1, 0.6, 2], mode: linear}

  - op: Resize
    since: 11
    let:
      transform: coordinate_transformation_mode
      crops: transform == 'tf_crop_and_resize'
      listed: "[axis % rank(X) for axis in axes] if axes else range(rank(X))"
      by_size: sizes is not None and count(sizes) > 0
      stretches: by_size and keep_aspect_ratio_policy == 'stretch'
      asked: "[max(size, 0) for size in flat(sizes)]"
      ratios: "[as_real(size) / as_real(shape(X)[axis]) for size, axis in zip(asked, listed)]"
      common: fold(MINIMUM if keep_aspect_ratio_policy == 'not_larger' else MAXIMUM, ratios[0], ratios[1:])
      stated: "[RESHAPE(part(scales, 0, i, 1), []) for i in range(len(listed))]"
      scale(axis): |
        tensor(1.0, 'f32') if axis not in listed else ratios[index(listed, axis)] if stretches else
        common if by_size else stated[index(listed, axis)]
      old: shape(X)
      new: |
        [size if axis not in listed else asked[index(listed, axis)] if stretches else
         max(scalar(tensor(as_real(size) * common + 0.5, 'i32')), 0) if by_size else _scaled_size(size, scale(axis))
         for axis, size in enumerate(old)]
      # Whether the scale is the ratio of the sizes, which is all that the builtins know.
      is_exact(axis): |
        stretches or transform == 'align_corners' or fixed(scale(axis)) and (scalar(scale(axis)) % 1 == 0 or
        fixed(old[axis]) and abs(scalar(scale(axis)) * old[axis] - new[axis]) < 1e-7 * new[axis])
      limit(axis, side): |
        roi[index(listed, axis) + side * len(listed)] if crops and axis in listed else tensor(side, 'f32')
      is_cropped(axis): crops and not (all_equal(limit(axis, 0), 0) and all_equal(limit(axis, 1), 1))
      changed: "[i for i in listed if not surely(new[i] == old[i] and is_exact(i)) or is_cropped(i)]"
      placed(axis): resize_positions(transform, old[axis], new[axis], scale(axis), limit(axis, 0), limit(axis, 1))
      # ONNX Runtime copies a picture whose scales are too near 1 to change any size, as PyTorch does.
      is_copy: not crops and all([a == b for a, b in zip(old, new)])
      positions(axis):
        cases:
          - when: is_exact(axis) or surely(not is_copy) or bounds(scale(axis))[1] < 1
            emit: placed(axis)
          - emit: SELECT_V2(tensor(is_copy, 'bool'), iota(new[axis], 'f32'), placed(axis))
      picks(axis): clamped_index(_nearest_whole(positions(axis), nearest_mode), old[axis])
      smooths(axis): |
        antialias and not surely(new[axis] >= old[axis] and is_exact(axis) or bounds(scale(axis))[0] >= 1)

      support: 2 if mode == 'cubic' else 1
      filter(d): cubic_weight(d, cubic_coeff_a) if mode == 'cubic' else RELU(1 - ABS(d))

      # One axis at a time, in any mode.
      blended(x, axis):
        let:
          shrink: MINIMUM(scale(axis), 1) if smooths(axis) else tensor(1.0, 'f32')
          radius: max(scalar(tensor(CEIL(support / shrink), 'i32')), 1)
          weigh(d): filter(d * shrink)
          excludes: exclude_outside and (mode == 'cubic' or smooths(axis))
        emit: resampled(x, axis, positions(axis), radius, weigh, smooths(axis), excludes)
      resized(x, axis): GATHER(x, picks(axis), axis=axis) if mode == 'nearest' else blended(x, axis)
      extrapolated(x, axis): |
        SELECT_V2(on_axis((positions(axis) < 0) | (positions(axis) > as_real(old[axis] - 1)), axis, rank(X)),
                  like(extrapolation_value, x), x)
      source: X if mode == 'nearest' or not changed else tensor(X, 'f32')
      # Halving or doubling gives weights of a few binary digits, and then the order of the steps does not matter.
      is_binary(axis): fixed(scale(axis)) and scalar(scale(axis)) in [2.0 ** n for n in range(-6, 7)]
      is_delicate: |
        not is_float(X) and mode != 'nearest' and len(changed) > 0 and not (
        mode == 'linear' and not antialias and bits(dtype(X)) == 8 and len(changed) <= 2 and
        transform in ['asymmetric', 'half_pixel', 'pytorch_half_pixel'] and all([is_binary(axis) for axis in changed]))

      # The builtins take two axes of an image, which may already be channels-last.
      is_channels_last: rank(X) == 4 and 1 in changed and 3 not in changed
      plane: "[1, 2] if is_channels_last else range(max(rank(X) - 2, 2), rank(X))"
      image_axes: "[axis for axis in plane if axis in changed]"
      others: fold(resized, source, [axis for axis in changed if axis not in plane])
      by_builtin(RESIZE, x, flags):
        let:
          run(image, size): RESIZE(image, size, align_corners=flags[0], half_pixel_centers=flags[1])
          size: pick(new, plane)
        cases:
          - {when: is_channels_last, emit: "run(x, size)"}
          - {when: rank(X) == 3, emit: "channels_first(squeezed(run(unsqueezed(channels_last(x), 1), [1, *size]), 1))"}
          - emit: channels_first(run(channels_last(x), size))
      suits_builtin: |
        rank(X) in [3, 4] and is_float(source) and not crops and len(image_axes) > 0 and not surely(0 in new)
      repeats(axis): new[axis] // old[axis]
      is_repeated(axis): is_exact(axis) and fixed(repeats(axis)) and surely(new[axis] == repeats(axis) * old[axis])
      # Halving and the like never read the elements that are left over, and without those the scale is exact.
      is_divided(axis): |
        not by_size and transform != 'half_pixel_symmetric' and fixed(scale(axis)) and 1 / scalar(scale(axis)) % 1 == 0
      # Each element is repeated. From the centres, or with a power of two, rounding cannot change that.
      repeats_alike(axis, corners, centres): |
        (transform in ['asymmetric', 'tf_half_pixel_for_nn'] and nearest_mode == 'floor' or
         transform == 'asymmetric' and nearest_mode == 'round_prefer_floor' and surely(repeats(axis) == 2) or
         'half_pixel' in transform and transform[:2] != 'tf' and nearest_mode[:5] == 'round') and
        not corners and is_repeated(axis) and (centres or 1024 % repeats(axis) == 0)
      picks_alike(axis, corners, centres): |
        flat(picks(axis)) == builtin_nearest_picks(old[axis], new[axis], corners, centres)
        if fixed([old[axis], new[axis]]) and fixed(picks(axis)) else repeats_alike(axis, corners, centres)
      flags_that(suit): |
        [flags for flags in [[False, False], [False, True], [True, False]]
         if all([suit(axis, *flags) for axis in image_axes])]
      nearest_flags: flags_that(repeats_alike) or flags_that(picks_alike)
    when: |
      not is_delicate or (dtype(X) == 'u8' if antialias else mode == 'linear') and not crops and
      transform != 'half_pixel_symmetric' or
      refuse('runtimes round this blend of integers in different ways; resize floats instead')
    cases:
      - name: integer-corners
        when: [is_delicate, not antialias]
        ignores: [cubic_coeff_a, exclude_outside, extrapolation_value, nearest_mode]
        let:
          usual: plane if rank(X) == 4 else range(2 if rank(X) > 4 else 0, rank(X))
          cell: usual if all([axis in usual for axis in changed]) else changed
          places: "[positions(axis) if axis in changed else iota(old[axis], 'f32') for axis in cell]"
        emit: corner_blend(X, cell, places, 1024 if cell == [1, 2] and bits(dtype(X)) == 8 else None)
      - name: smoothed-bytes
        when: is_delicate
        ignores: [extrapolation_value, nearest_mode]
        let:
          smoothed(x, axis): smoothed_bytes(x, axis, positions(axis), scale(axis), support, filter, exclude_outside)
        emit: fold(smoothed, X, reversed(sorted(changed)))
      - name: nearest-builtin
        when: [mode == 'nearest', suits_builtin, len(nearest_flags) > 0]
        ignores: [antialias, cubic_coeff_a, exclude_outside, extrapolation_value]
        emit: by_builtin(RESIZE_NEAREST_NEIGHBOR, others, nearest_flags[0])
      - name: bilinear-builtin
        when:
          - mode == 'linear'
          - suits_builtin
          - transform != 'tf_half_pixel_for_nn'
          - all([(is_exact(axis) or is_divided(axis)) and not smooths(axis) for axis in image_axes])
        ignores: extrapolation_value
        let:
          used(axis): old[axis] if is_exact(axis) else new[axis] * round(1 / scalar(scale(axis)))
          # PyTorch's mode reads a lone sample from the first element, and not from the middle.
          cut(axis): |
            min(used(axis), 1 + used(axis) * clamp(new[axis] - 1, 0, 1))
            if transform == 'pytorch_half_pixel' and not is_repeated(axis) else used(axis)
          read: "[cut(axis) if axis in image_axes else size for axis, size in enumerate(shape(others))]"
          flags: "[transform == 'align_corners', 'half_pixel' in transform]"
        emit: like(by_builtin(RESIZE_BILINEAR, SLICE(others, [0] * rank(X), read), flags), X)
      - name: by-axis
        emit: like(fold(extrapolated, fold(resized, source, changed), changed if crops else []), X)
    examples:
      - {X: "f32[n=2, 3, h=4, w=5]", scales: [1, 1, 2, 3], nearest_mode: floor,
         coordinate_transformation_mode: asymmetric}
      - {X: "f32[1, 2, 4, 6]", sizes: [1, 2, 7, 3]}
      - {X: "f32[1, 1, h=8, 1]", sizes: [1, 1, 15, 1], coordinate_transformation_mode: align_corners}  # exact ties
      - {X: "f32[1, 2, 7, 8]", sizes: [4, 4], axes: [2, 3], mode: linear, keep_aspect_ratio_policy: not_larger}
      - {X: "f32[7]", sizes: [4], coordinate_transformation_mode: asymmetric, nearest_mode: round_prefer_ceil}
      - {X: "f32[1, 2, h=3, 4]", roi: "const f32[0]", scales: "const f32[0]", sizes: [1, 2, 6, 6], opset: 11,
         coordinate_transformation_mode: tf_half_pixel_for_nn}
      - {X: "u8[1, 2, 3, 4]", scales: [1, 1, 2, 2], mode: linear}
      - {X: "u8[1, 2, h=5, w=6] in 99..101", sizes: [1, 2, 9, 13], mode: linear}
      - {X: "i8[1, 5, 6, 3]", scales: [1, 1.4, 3, 1], mode: linear, coordinate_transformation_mode: align_corners}
      - {X: "i32[3, 4, 5]", sizes: [4, 7, 3], mode: linear}
      - {X: "u8[h=20, w=30, 3]", sizes: [7, 11], axes: [0, 1], mode: linear, antialias: 1}
      - {X: "u8[1, 2, 20, 7]", sizes: [1, 2, 6, 11], mode: cubic, antialias: 1, exclude_outside: 1}
      - {X: "f32[1, 4, 6, 2]", sizes: [1, 8, 12, 2]}
      - {X: "i32[h=5, w=4]", sizes: [3, 9], nearest_mode: ceil, coordinate_transformation_mode: half_pixel_symmetric}
      - {X: "f32[n=2, 3, h=4, w=5]", scales: [1, 1, 2, 2], mode: linear}
      - {X: "f32[1, 2, w=5]", sizes: [9], axes: [-1], mode: linear, coordinate_transformation_mode: align_corners}
      - {X: "f32[1, 2, 4, 5]", sizes: "i64[2] = [1, 7]", axes: [2, 3], mode: linear,
         coordinate_transformation_mode: pytorch_half_pixel}
      - {X: "f32[1, 2, h=7, w=5]", scales: [1, 1, 0.5, 1.3], mode: linear}
      - {X: "f32[1, 2, h=7, w=9]", scales: [1, 1, 0.5, 0.25], mode: linear}
      - {X: "f32[1, 2, 7, 5]", scales: "f32[4] = [1, 1, 0.8, 2]", mode: cubic, exclude_outside: 1, cubic_coeff_a: -0.5}
      - {X: "f32[1, 2, h=12, w=9]", sizes: [4, 4], axes: [2, 3], mode: cubic, antialias: 1,
         keep_aspect_ratio_policy: not_smaller}
      - {X: "f32[1, 2, 5, 6]", roi: "const f32[8] = [0, 0, 0.3, -0.2, 1, 1, 1.4, 0.7]", sizes: [1, 2, 4, 5],
         mode: linear, coordinate_transformation_mode: tf_crop_and_resize, extrapolation_value: 7}

  - op: DepthToSpace
    let:
      cells: blocksize * blocksize
      x: channels_last(input)
      by_cell: _regrouped_channels(x, shape(input)[1] // cells, cells) if mode == 'CRD' else x
    emit: channels_first(DEPTH_TO_SPACE(by_cell, block_size=blocksize))
    examples:
      - {input: "f32[n=2, 8, h=2, w=3]", blocksize: 2}
      - {input: "f32[1, 18, 2, 3]", blocksize: 3, mode: CRD}
      - {input: "u8[1, 4, 2, 3]", blocksize: 2, mode: CRD}
  - op: SpaceToDepth
    let:
      y: SPACE_TO_DEPTH(channels_last(input), block_size=blocksize)
    emit: channels_first(_regrouped_channels(y, blocksize * blocksize, shape(input)[1]) if mode == 'CRD' else y)
    examples:
      - {input: "f32[n=2, 3, h=4, w=6]", blocksize: 2}
      - {input: "f32[1, 2, 2, 2] = [0, 1, 2, 3, 4, 5, 6, 7]", blocksize: 2, mode: CRD, opset: 28,
         output: "f32[1, 8, 1, 1] = [0, 1, 2, 3, 4, 5, 6, 7]"}
