# Resize and Upsample. To add a coordinate mode, write its formula as a macro and list it in _TRANSFORMS. Linear and
# cubic modes are in _FILTERS, and _blended_axis lowers them. The cases of the last converter pick the lowering.
# Where no builtin fits, the macro `resampled` picks the ops that blend an axis.
#
# Positions are worked out on float32 tensors, in ONNX Runtime's order of steps, since rounding picks the pixels.
constants:
  # How the two builtins can place their samples.
  _ORIGIN: record(align_corners=False, half_pixel_centers=False)
  _CENTRES: record(align_corners=False, half_pixel_centers=True)
  _CORNERS: record(align_corners=True, half_pixel_centers=False)

  # A coordinate transform needs only `positions`. The other fields allow more, and are off by default:
  #   bilinear         the options with which RESIZE_BILINEAR places its samples alike
  #   repeats_with     the rounding modes with which a whole scale just repeats each element
  #   follows_scale    samples lie 1 / scale apart from the start on, however long the axis is
  #   blends_integers  resize-integers.yaml gives ONNX Runtime's results
  _TRANSFORM: record(positions=None, bilinear=None, repeats_with=[], follows_scale=False, blends_integers=False)
  _TO_NEAREST: "['round_prefer_floor', 'round_prefer_ceil']"
  _TRANSFORMS:  # by coordinate_transformation_mode
    half_pixel: |
      record(_TRANSFORM, positions=_half_pixel, bilinear=_CENTRES, repeats_with=_TO_NEAREST,
             follows_scale=True, blends_integers=True)
    pytorch_half_pixel: |
      record(_TRANSFORM, positions=_pytorch_half_pixel, bilinear=_CENTRES, repeats_with=_TO_NEAREST,
             follows_scale=True, blends_integers=True)
    half_pixel_symmetric: |
      record(_TRANSFORM, positions=_half_pixel_symmetric, bilinear=_CENTRES, repeats_with=_TO_NEAREST)
    asymmetric: |
      record(_TRANSFORM, positions=_asymmetric, bilinear=_ORIGIN, repeats_with=['floor'],
             follows_scale=True, blends_integers=True)
    align_corners: record(_TRANSFORM, positions=_align_corners, bilinear=_CORNERS, blends_integers=True)
    tf_half_pixel_for_nn: record(_TRANSFORM, positions=_tf_half_pixel, repeats_with=['floor'], blends_integers=True)
    tf_crop_and_resize: record(_TRANSFORM, positions=_tf_crop_and_resize)

  _ROUNDINGS:  # by nearest_mode
    floor: FLOOR
    ceil: CEIL
    round_prefer_floor: _round_half_down
    round_prefer_ceil: _round_half_up

  # By mode. `weight(distance, cubic_coeff_a)` is 0 from a distance of `support` on.
  _FILTERS:
    linear: record(support=1, weight=_linear_weight)
    cubic: record(support=2, weight=cubic_weight)

  _SCALE_STEPS: 64  # a scale in 64ths keeps the new size an expression of the old one
  _BINARY_SCALES: "[2.0 ** n for n in range(-6, 7)]"  # their weights have so few binary digits that nothing is rounded
  _MOST_BINARY_REPEATS: 1024  # its divisors are the powers of two up to it
  _BYTE_WEIGHT_STEPS: 1024  # ONNX Runtime blends channels-last bytes with weights of 10 bits

macros:
  # Coordinate transforms. `roi` is the region of interest.
  resize_positions(transform, old, new, scale, start, end):
    about: Where each of `new` elements lies among the `old` ones.
    emit: _TRANSFORMS[transform].positions(old, new, scale, record(start=start, end=end))
  _asymmetric(old, new, scale, roi): iota(new, 'f32') / scale
  _tf_half_pixel(old, new, scale, roi): (iota(new, 'f32') + 0.5) / scale
  _half_pixel(old, new, scale, roi): (iota(new, 'f32') + 0.5) / scale - 0.5
  _pytorch_half_pixel(old, new, scale, roi): _half_pixel(old, new, scale, roi) * _one_if_several(new)
  _half_pixel_symmetric(old, new, scale, roi):
    let:
      offset: as_real(old) / 2 * (1 - as_real(new) / (scale * as_real(old)))
    emit: offset + (iota(new, 'f32') + 0.5) / scale - 0.5
  _align_corners(old, new, scale, roi): iota(new, 'f32') * as_real(old - 1) / as_real(max(new - 1, 1))
  _tf_crop_and_resize(old, new, scale, roi):
    let:
      last: as_real(old - 1)
      spread: roi.start * last + iota(new, 'f32') * (roi.end - roi.start) * last / as_real(max(new - 1, 1))
      middle: 0.5 * (roi.start + roi.end) * last
    emit: SELECT_V2(_one_if_several(new) > 0, spread, middle)
  _crops(transform): transform == 'tf_crop_and_resize'
  _one_if_several(size): as_real(clamp(size - 1, 0, 1))

  # Rounding modes. Within a millionth of a half counts as a tie.
  _round_half_down(position):
    let: {below: FLOOR(position)}
    emit: below + like(position - below >= 0.500001, below)
  _round_half_up(position):
    let: {below: FLOOR(position)}
    emit: below + like(position - below > 0.499999, below)
  clamped_index(position, size):
    about: A float position as an i32 index into an axis of `size` elements.
    emit: tensor(MINIMUM(MAXIMUM(position, 0), as_real(size - 1)), 'i32')

  # Filters.
  _linear_weight(d, a): RELU(1 - ABS(d))
  cubic_weight(d, a):
    about: The weight of a sample at distance `d`, by Keys' cubic with the coefficient `a`.
    let:
      near: MINIMUM(ABS(d), 1)
      far: MINIMUM(MAXIMUM(ABS(d), 1), 2)
    emit: ((a + 2) * near - (a + 3)) * near * near + 1 + (((far - 5) * far + 8) * far - 4) * a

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

  # A record for each axis of X, of which the node resizes the `listed` ones:
  #   index, old, new  its number, and its size before and after
  #   is_exact         whether the scale is the ratio of the sizes, which is all that the builtins know
  #   scale()          a float tensor. This and the next are functions, so that they emit ops only where needed
  #   roi(side)        where the region of interest starts (side 0) and ends (side 1), as a share of the axis
  _resize_axes(X, listed, roi, scales, sizes, policy, transform):
    let:
      stretches: sizes is not None and policy == 'stretch'
      asked: "[max(size, 0) for size in flat(sizes)]"
      ratios: "[as_real(size) / as_real(shape(X)[axis]) for size, axis in zip(asked, listed)]"
      common_ratio: fold(MINIMUM if policy == 'not_larger' else MAXIMUM, ratios[0], ratios[1:])
      stated: "[RESHAPE(part(scales, 0, i, 1), []) for i in range(len(listed))]"
      whole(side): tensor(side, 'f32')
      kept(axis, size): |
        record(index=axis, old=size, new=size, is_exact=True, scale=lambda: tensor(1.0, 'f32'), roi=whole)
      resized(axis, old):
        let:
          i: index(listed, axis)
          scale(): stated[i] if sizes is None else ratios[i] if stretches else common_ratio
          rounded_size: max(scalar(tensor(as_real(old) * common_ratio + 0.5, 'i32')), 0)
          new: _scaled_size(old, scale()) if sizes is None else asked[i] if stretches else rounded_size
          is_exact: stretches or transform == 'align_corners' or _is_ratio(scale(), old, new)
          region(side): roi[i + side * len(listed)] if _crops(transform) else whole(side)
        emit: record(index=axis, old=old, new=new, is_exact=is_exact, scale=scale, roi=region)
    emit: "[resized(axis, size) if axis in listed else kept(axis, size) for axis, size in enumerate(shape(X))]"
  _scaled_size(size, scale):
    cases:
      - when: [not fixed(size), fixed(scale), scalar(scale) * _SCALE_STEPS % 1 == 0]
        emit: size * int(scalar(scale) * _SCALE_STEPS) // _SCALE_STEPS
      - emit: max(scalar(tensor(as_real(size) * scale, 'i32')), 0)
  _is_ratio(scale, old, new): |
    fixed(scale) and (scalar(scale) % 1 == 0 or fixed(old) and abs(scalar(scale) * old - new) < 1e-7 * new)
  _is_whole_region(axis): all_equal(axis.roi(0), 0) and all_equal(axis.roi(1), 1)
  _is_changed(axis, crops): not surely(axis.new == axis.old and axis.is_exact) or crops and not _is_whole_region(axis)
  _indices_of(axes): "[axis.index for axis in axes]"

  # One axis at a time, in any mode. Here and below, `resize` is the converter's record of the node.
  _resized_axis(x, axis, resize): |
    GATHER(x, _nearest_picks(axis, resize), axis=axis.index) if resize.mode == 'nearest' else
    _blended_axis(x, axis, resize)
  _positions(axis, resize):
    let:
      placed: resize_positions(resize.transform, axis.old, axis.new, axis.scale(), axis.roi(0), axis.roi(1))
      # ONNX Runtime copies a picture whose scales are too near 1 to change any size, as PyTorch does.
      is_copy: not _crops(resize.transform) and all([each.old == each.new for each in resize.axes])
    cases:
      - {when: "axis.is_exact or surely(not is_copy) or bounds(axis.scale())[1] < 1", emit: placed}
      - emit: SELECT_V2(tensor(is_copy, 'bool'), iota(axis.new, 'f32'), placed)
  _nearest_picks(axis, resize): clamped_index(_ROUNDINGS[resize.rounding](_positions(axis, resize)), axis.old)
  _is_antialiased(axis, resize): |
    resize.antialias and not surely(axis.new >= axis.old and axis.is_exact or bounds(axis.scale())[0] >= 1)
  _blended_axis(x, axis, resize):
    let:
      filter: _FILTERS[resize.mode]
      is_antialiased: _is_antialiased(axis, resize)
      # Antialiasing widens the filter by as much as the axis shrinks.
      shrink: MINIMUM(axis.scale(), 1) if is_antialiased else tensor(1.0, 'f32')
      radius: max(scalar(tensor(CEIL(filter.support / shrink), 'i32')), 1)
      weigh(d): filter.weight(d * shrink, resize.cubic_coeff_a)
      excludes: resize.exclude_outside and (resize.mode == 'cubic' or is_antialiased)
    emit: resampled(x, axis.index, _positions(axis, resize), radius, weigh, is_antialiased, excludes)
  # `value` wherever a cropped region reaches beyond the axis.
  _extrapolated(x, axis, resize, value):
    let:
      is_outside: (_positions(axis, resize) < 0) | (_positions(axis, resize) > as_real(axis.old - 1))
    emit: SELECT_V2(on_axis(is_outside, axis.index, rank(x)), like(value, x), x)

  # Blends of integers. Unless every weight is exact, the result depends on the order of the steps.
  _rounds_integers(X, resize):
    let:
      is_binary(axis): fixed(axis.scale()) and scalar(axis.scale()) in _BINARY_SCALES
      is_bilinear: resize.mode == 'linear' and not resize.antialias and len(resize.changed) <= 2
      has_exact_weights: _TRANSFORMS[resize.transform].follows_scale and all([is_binary(a) for a in resize.changed])
      is_exact: is_bilinear and bits(dtype(X)) == 8 and has_exact_weights
    emit: not is_float(X) and resize.mode != 'nearest' and len(resize.changed) > 0 and not is_exact
  _can_blend_integers(X, resize): |
    (dtype(X) == 'u8' if resize.antialias else resize.mode == 'linear') and
    _TRANSFORMS[resize.transform].blends_integers
  _integer_corners(X, resize):
    let:
      changed: _indices_of(resize.changed)
      # ONNX Runtime blends along all of these axes, also those that keep their size.
      usual: resize.plane if rank(X) == 4 else range(2 if rank(X) > 4 else 0, rank(X))
      cell: usual if all([i in usual for i in changed]) else changed
      positions(axis): _positions(axis, resize) if axis.index in changed else iota(axis.old, 'f32')
      steps: _BYTE_WEIGHT_STEPS if cell == [1, 2] and bits(dtype(X)) == 8 else None
    emit: corner_blend(X, cell, [positions(resize.axes[i]) for i in cell], steps)
  _antialiased_bytes(X, resize):
    let:
      filter: _FILTERS[resize.mode]
      weigh(d): filter.weight(d, resize.cubic_coeff_a)
      smoothed(x, axis): |
        smoothed_bytes(x, axis.index, _positions(axis, resize), axis.scale(), filter.support, weigh,
                       resize.exclude_outside)
    emit: fold(smoothed, X, pick(resize.axes, reversed(sorted(_indices_of(resize.changed)))))

  # The builtins resize a plane: the two spatial axes of an image, which may already be channels-last.
  _image_plane(total, changed): |
    [1, 2] if total == 4 and 1 in changed and 3 not in changed else range(max(total - 2, 2), total)
  _by_builtin(RESIZE, x, resize, placement):
    let:
      size: "[resize.axes[i].new for i in resize.plane]"
      run(image, size): |
        RESIZE(image, size, align_corners=placement.align_corners, half_pixel_centers=placement.half_pixel_centers)
    cases:
      - {when: "resize.plane == [1, 2]", emit: "run(x, size)"}
      - {when: rank(x) == 3, emit: "channels_first(squeezed(run(unsqueezed(channels_last(x), 1), [1, *size]), 1))"}
      - emit: channels_first(run(channels_last(x), size))
  _repeats(axis): axis.new // axis.old
  _is_whole_multiple(axis): axis.is_exact and fixed(_repeats(axis)) and surely(axis.new == _repeats(axis) * axis.old)

  builtin_nearest_picks(old, new, corners, centres):
    about: Which of `old` elements the builtin picks.
    emit: |
      flat(RESIZE_NEAREST_NEIGHBOR(RESHAPE(iota(old, 'f32'), [1, 1, old, 1]), [1, new],
                                   align_corners=corners, half_pixel_centers=centres))
  # The placements with which RESIZE_NEAREST_NEIGHBOR picks the same elements as the node along each of `axes`.
  _nearest_placements(axes, resize):
    let:
      is_doubled_down(axis): |
        resize.transform == 'asymmetric' and resize.rounding == 'round_prefer_floor' and surely(_repeats(axis) == 2)
      rounds_to_repeats(axis): resize.rounding in _TRANSFORMS[resize.transform].repeats_with or is_doubled_down(axis)
      # From the centres, or with a power of two, rounding errors cannot keep the builtin from repeating each element.
      builtin_repeats(axis, placement): placement.half_pixel_centers or _MOST_BINARY_REPEATS % _repeats(axis) == 0
      both_repeat(axis, placement): |
        rounds_to_repeats(axis) and not placement.align_corners and _is_whole_multiple(axis) and
        builtin_repeats(axis, placement)
      both_pick(axis, placement):
        let:
          picks: _nearest_picks(axis, resize)
          theirs: builtin_nearest_picks(axis.old, axis.new, placement.align_corners, placement.half_pixel_centers)
        emit: flat(picks) == theirs if fixed([axis.old, axis.new]) and fixed(picks) else both_repeat(axis, placement)
      where(agree): "[each for each in [_ORIGIN, _CENTRES, _CORNERS] if all([agree(axis, each) for axis in axes])]"
    emit: where(both_repeat) or where(both_pick)

  # Halving and the like never read the elements that are left over, and without those the scale is exact.
  _suits_bilinear(axis, resize, has_scales):
    let:
      is_whole_fraction: fixed(axis.scale()) and 1 / scalar(axis.scale()) % 1 == 0
      becomes_exact: has_scales and _TRANSFORMS[resize.transform].follows_scale and is_whole_fraction
    emit: (axis.is_exact or becomes_exact) and not _is_antialiased(axis, resize)
  # RESIZE_BILINEAR, on as many elements of each of `axes` as the node reads.
  _bilinear(x, axes, resize):
    let:
      length_read(axis):
        let:
          length: axis.old if axis.is_exact else axis.new * round(1 / scalar(axis.scale()))
        cases:
          # PyTorch's mode reads a lone sample from the first element, and not from the middle.
          - when: resize.transform == 'pytorch_half_pixel' and not _is_whole_multiple(axis)
            emit: min(length, 1 + length * clamp(axis.new - 1, 0, 1))
          - emit: length
      lengths: on_axes([length_read(axis) for axis in axes], _indices_of(axes), shape(x))
    emit: _by_builtin(RESIZE_BILINEAR, SLICE(x, [0] * rank(x), lengths), resize, _TRANSFORMS[resize.transform].bilinear)

  # Opsets 7 to 10 know one way to place the samples, and round them up only where they shrink an axis.
  _early_resize(X, scales, mode):
    let:
      resize(x, factors, rounding): |
        onnx.Resize(x, None, factors, mode=mode, nearest_mode=rounding, coordinate_transformation_mode='asymmetric')
    cases:
      - {when: "mode != 'nearest' or bounds(scales)[0] >= 1", emit: "resize(X, scales, 'floor')"}
      - emit: resize(resize(X, MINIMUM(scales, 1), 'ceil'), MAXIMUM(scales, 1), 'floor')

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
      crops: _crops(transform)
      has_scales: sizes is None or count(sizes) == 0
      listed: "[axis % rank(X) for axis in axes] if axes else range(rank(X))"
      all_axes: _resize_axes(X, listed, roi, scales, None if has_scales else sizes, keep_aspect_ratio_policy, transform)
      changed: "[axis for axis in pick(all_axes, listed) if _is_changed(axis, crops)]"
      plane: _image_plane(rank(X), _indices_of(changed))
      resize: |
        record(axes=all_axes, changed=changed, plane=plane, mode=mode, transform=transform, rounding=nearest_mode,
               antialias=antialias, cubic_coeff_a=cubic_coeff_a, exclude_outside=exclude_outside)
      rounds_integers: _rounds_integers(X, resize)
      source: X if mode == 'nearest' or not changed else tensor(X, 'f32')

      # A builtin takes the axes in its plane, after the others have been resized one at a time.
      in_plane: "[all_axes[i] for i in plane if i in _indices_of(changed)]"
      off_plane_done: fold(_resized_axis, source, [axis for axis in changed if axis.index not in plane], resize)
      is_empty: surely(0 in [axis.new for axis in all_axes])
      suits_builtin: rank(X) in [3, 4] and is_float(source) and not crops and len(in_plane) > 0 and not is_empty
    when: |
      not rounds_integers or _can_blend_integers(X, resize) or
      refuse('runtimes round this blend of integers in different ways; resize floats instead')
    cases:
      - name: integer-corners
        when: [rounds_integers, not antialias]
        ignores: extrapolation_value
        emit: _integer_corners(X, resize)
      - name: smoothed-bytes
        when: rounds_integers
        ignores: extrapolation_value
        emit: _antialiased_bytes(X, resize)
      - name: nearest-builtin
        let:
          placements: _nearest_placements(in_plane, resize)
        when: [mode == 'nearest', suits_builtin, len(placements) > 0]
        ignores: extrapolation_value
        emit: _by_builtin(RESIZE_NEAREST_NEIGHBOR, off_plane_done, resize, placements[0])
      - name: bilinear-builtin
        when:
          - mode == 'linear'
          - suits_builtin
          - _TRANSFORMS[transform].bilinear is not None
          - all([_suits_bilinear(axis, resize, has_scales) for axis in in_plane])
        ignores: extrapolation_value
        emit: like(_bilinear(off_plane_done, in_plane, resize), X)
      - name: by-axis
        let:
          resized: fold(_resized_axis, source, changed, resize)
        emit: like(fold(_extrapolated, resized, changed, resize, extrapolation_value) if crops else resized, X)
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
