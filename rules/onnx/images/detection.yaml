macros:
  # The pixels of a channels-first X at each region's rows and columns, as [regions, rows, columns, channels].
  # Where `is_inside` is false, an image's first pixel is read.
  _region_pixels(X, images, rows, columns, is_inside=None):
    let:
      height, width: shape(X)[2:]
      starts: (unsqueezed(images, 1) * height + clamped_index(rows, height)) * width
      places: unsqueezed(starts, 2) + unsqueezed(clamped_index(columns, width), 1)
      pixels: RESHAPE(channels_last(X), [shape(X)[0] * height * width, shape(X)[1]])
      first_pixels: on_axis(images, 0, 3) * (height * width)
    emit: GATHER(pixels, places if is_inside is None else REPAIRED(is_inside, places, first_pixels))
  # Merges `sample(i, j)` over a grid, one at a time, so that memory does not grow with the largest region.
  _merged_samples(merge, sample, rows, columns):
    let:
      at(k): sample(tensor(k // columns, 'f32'), tensor(k % columns, 'f32'))
      unfinished(k, total): k < rows * columns
      iteration(k, total): "[k + 1, merge(total, at(k))]"
    cases:
      - when: [not is_tensor(rows), rows * columns <= 4]
        emit: fold(merge, at(0), [at(k) for k in range(1, rows * columns)])
      - emit: RESHAPE(loop(unfinished, iteration, [tensor(1, 'i32'), at(0)])[1], shape(at(0)))
  _most_samples(counts): |
    tensor(REDUCE_MAX(joined([RESHAPE(counts, [count(counts)]), tensor([1], 'f32')], 0), [0]), 'i32')
  # Combines a value for each row with one for each column, to broadcast over a region's pixels.
  _per_region_pixel(combine, rows, columns): unsqueezed(combine(unsqueezed(rows, 2), unsqueezed(columns, 1)), 3)

  # The indices of the boxes [n, 4] that survive, best first. Each box must have an area.
  # The builtin takes equal scores in no set order, so it gets the boxes sorted, with their ranks for scores.
  _surviving_boxes(boxes, scores, limit, overlap, floor):
    let:
      passing: SUM(tensor(scores > floor if floor is not None else scores == scores, 'i32'), [0])
      # One box more, which never passes, keeps every operand from being empty.
      order: TOPK_V2(PADV2(scores, [[0, 1]], -inf), MAXIMUM(passing, 1))[1]
      ranks: tensor(passing - iota(count(order)), 'f32')
      chosen, found: |
        NON_MAX_SUPPRESSION_V4(GATHER(PAD(boxes, [[0, 1], [0, 0]]), order), ranks,
                               MAXIMUM(MINIMUM(limit, passing), 1), overlap, 0.0)
    emit: part(GATHER(order, chosen), 0, 0, max(scalar(MINIMUM(found, limit)), 0))

converters:
  - op: RoiAlign
    let:
      bins: "{'output_height': output_height, 'output_width': output_width, 'sampling_ratio': sampling_ratio}"
    emit: |
      onnx.RoiAlign(X, rois, batch_indices, mode=mode, spatial_scale=spatial_scale, **bins,
                    coordinate_transformation_mode='output_half_pixel')
    examples:
      - {X: "f32[1, 2, 6, 7]", rois: "f32[3, 4] in 0..6", batch_indices: [0, 0, 0], output_height: 2, sampling_ratio: 3}
  - op: RoiAlign
    since: 16
    let:
      is_centred: coordinate_transformation_mode == 'half_pixel'
      corners: rois * spatial_scale - (0.5 if is_centred else 0)
      # Axis 0 is the height, though a region is x1, y1, x2, y2.
      start(axis): part(corners, 1, 1 - axis, 1)
      extent(axis): part(corners, 1, 3 - axis, 1) - start(axis)
      bins: "[output_height, output_width]"
      bin(axis): (extent(axis) if is_centred else MAXIMUM(extent(axis), 1)) / bins[axis]
      samples(axis): tensor(sampling_ratio, 'f32') if sampling_ratio > 0 else CEIL(bin(axis))
      # The two neighbours of each bin's i-th sample, with their weights, and whether it lies on the image.
      neighbours(axis, i):
        let:
          size: as_real(shape(X)[2 + axis])
          many: MAXIMUM(samples(axis), 1)
          edge: start(axis) + iota(bins[axis], 'f32') * bin(axis)
          # A bin may be far larger than the image, so its samples are taken from just before that on.
          turn: i if sampling_ratio > 0 else i + RELU(FLOOR((-1 - edge) / MAXIMUM(bin(axis) / many, 0.5)) - 2)
          # A region that is out of samples repeats its last, which changes no maximum and has no weight in a mean.
          own: MINIMUM(turn, many - 1)
          position: edge + (own + 0.5) * bin(axis) / many
          is_inside: (position >= -1) & (position <= size)
          counts: is_inside & ((own if mode == 'max' else turn) < samples(axis))
          weight: tensor(counts, 'f32') if mode == 'max' else tensor(counts, 'f32') / many
          inside: MINIMUM(MAXIMUM(position, 0), size - 1)
          share: inside - FLOOR(inside)
        emit: "[[[FLOOR(inside), (1 - share) * weight], [FLOOR(inside) + 1, share * weight]], is_inside]"
      merge(a, b): MAXIMUM(a, b) if mode == 'max' else a + b
      sample(i, j):
        let:
          rows, has_row: neighbours(0, i)
          columns, has_column: neighbours(1, j)
          # As in ONNX Runtime, a sample outside does not read the border, whose NaN a weight of 0 would keep.
          is_inside: unsqueezed(has_row, 2) & unsqueezed(has_column, 1)
          terms: |
            [_region_pixels(X, tensor(batch_indices, 'i32'), row, column, is_inside) * _per_region_pixel(MUL, a, b)
             for row, a in rows for column, b in columns]
        emit: fold(merge, terms[0], terms[1:])
      # Samples are over half a pixel apart, so this many reach across the image.
      enough(axis): _most_samples(MINIMUM(samples(axis), as_real(2 * shape(X)[2 + axis] + 8)))
      grid: "[sampling_ratio if sampling_ratio > 0 else enough(axis) for axis in range(2)]"
    emit: channels_first(_merged_samples(merge, sample, *grid))
    examples:
      - {X: "f32[n=2, 3, h=8, w=9]", rois: "f32[r=3, 4] = [0, 1, 17, 12, -5, -4, 3, 30, 4, 4, 4, 2]",
         batch_indices: "i64[r=3] = [1, 0, 1]", output_height: 2, output_width: 3, spatial_scale: 0.5}
      - {X: "f32[1, 2, 6, 7]", rois: "f32[2, 4] = [0, 1, 5, 4, -3, 2, 9, 9]", batch_indices: [0, 0], output_height: 2,
         output_width: 2, sampling_ratio: 2, mode: max}
      - {X: "f32[1, 2, 3, 4] in 1..9", rois: "f32[2, 4] = [-900, -700, 800, 990, -40, 1, 2, 50]", batch_indices: [0, 0],
         opset: 21}
      - {X: "f32[1, 2, 6, 7]", rois: "f32[r=0, 4]", batch_indices: "i64[r=0]", output_height: 2}

  - op: MaxRoiPool
    let:
      scaled: rois * spatial_scale
      corners: SIGN(scaled) * FLOOR(ABS(scaled) + 0.5)
      start(axis): part(corners, 1, 2 - axis, 1)
      bin(axis): MAXIMUM(part(corners, 1, 4 - axis, 1) - start(axis) + 1, 1) / pooled_shape[axis]
      edge(axis, rounded, shift): |
        MINIMUM(MAXIMUM(rounded((iota(pooled_shape[axis], 'f32') + shift) * bin(axis)) + start(axis), 0),
                as_real(shape(X)[2 + axis]))
      first(axis): edge(axis, FLOOR, 0)
      length(axis): edge(axis, CEIL, 1) - first(axis)
      place(axis, i): first(axis) + MINIMUM(i, length(axis) - 1)
      sample(i, j): _region_pixels(X, tensor(rois[:, 0], 'i32'), place(0, i), place(1, j))
      largest: _merged_samples(MAXIMUM, sample, _most_samples(length(0)), _most_samples(length(1)))
    emit: channels_first(SELECT_V2(_per_region_pixel(MINIMUM, length(0), length(1)) > 0, largest, 0.0))
    examples:
      - {X: "f32[2, 3, h=8, w=9]", rois: "f32[r=3, 5] = [1, 0, 1, 17, 12, 0, -9, -3, 3, 30, 1, 5, 5, 4, 2]",
         pooled_shape: [2, 3], spatial_scale: 0.5, opset: 21}

  - op: com.microsoft.CropAndResize  # as TensorFlow's: a region is y1, x1, y2, x2, in shares of the image
    when: [fixed(crop_size), "mode in ['bilinear', 'nearest']"]
    let:
      last(axis): as_real(shape(X)[2 + axis] - 1)
      positions(axis):
        let:
          start, stop, n: "[part(rois, 1, axis, 1), part(rois, 1, 2 + axis, 1), flat(crop_size)[axis]]"
          spaced: start * last(axis) + iota(n - 1, 'f32') * ((stop - start) * last(axis) / (n - 1))
        emit: joined([spaced, stop * last(axis)], 1) if n > 1 else 0.5 * (start + stop) * last(axis)
      taps(p): |
        [[FLOOR(p + 0.5), FILL(shape(p), 1.0)]] if mode == 'nearest' else
        [[FLOOR(p), 1 - (p - FLOOR(p))], [CEIL(p), p - FLOOR(p)]]
      is_inside(axis): (positions(axis) >= 0) & (positions(axis) <= last(axis))
      terms: |
        [_region_pixels(X, tensor(batch_indices, 'i32'), row, column) * _per_region_pixel(MUL, a, b)
         for row, a in taps(positions(0)) for column, b in taps(positions(1))]
    emit: |
      channels_first(SELECT_V2(_per_region_pixel(LOGICAL_AND, is_inside(0), is_inside(1)), added_up(terms),
                               extrapolation_value))
    examples:
      - {X: "f32[2, 3, h=6, 7]", rois: "f32[r=3, 4] in -0.2..1.2", batch_indices: "i32[r=3] in 0..1", crop_size: [3, 4],
         extrapolation_value: 0.5}
      - {X: "f32[1, 2, 6, 7]", rois: "f32[2, 4] in 0..1", batch_indices: [0, 0], crop_size: [1, 3], mode: nearest}

  - op: NonMaxSuppression
    let:
      batch, classes, total: shape(scores)
      single(x, default): tensor(default) if x is None else RESHAPE(x, [])
      limit: tensor(MINIMUM(MAXIMUM(single(max_output_boxes_per_class, 0), 0), FAR_INDEX), 'i32')
      threshold: tensor(single(iou_threshold, 0.0), 'f32')
      head, rest: pieces(boxes, 2, [2, 2])
      corners: joined([head - rest * 0.5, head + rest * 0.5], 2) if center_point_box else boxes
      spans: part(corners, 2, 2, 2) - part(corners, 2, 0, 2)  # far from the origin, a small box's corners meet
      sides: RELU(spans) if center_point_box else ABS(rest - head)
      area: part(sides, 2, 0, 1) * part(sides, 2, 1, 1)
      # The builtin would choose a box that does not suppress itself over and over. Such a box neither suppresses nor
      # is suppressed, so it is swapped for one that has an area and lies apart from all the others.
      competes: (area > 0) & (area < 1e38) & (threshold < 1)
      beyond: REDUCE_MAX(PAD(RESHAPE(ABS(SELECT_V2(competes, corners, 0.0)), [count(boxes)]), [[0, 1]]), [0]) + 1
      apart: unsqueezed(iota(total, 'f32'), 1) * [1.0, 0, 1, 0] + ([0.0, 2, 0, 4] * beyond + [0.0, 0, 1, 0])
      proper: SELECT_V2(competes, corners, apart)
      # The builtin also suppresses at an overlap equal to the threshold, so it gets the next float.
      overlap: MINIMUM(MAXIMUM(threshold + threshold * (0.75 * 2.0 ** -23), 1e-37), 1)
      floor: None if score_threshold is None else RESHAPE(score_threshold, [])
      rows(image, kind, own_boxes, own_scores): |
        unsqueezed(_surviving_boxes(own_boxes, own_scores, limit, overlap, floor), 1) * [0, 0, 1]
        + (image * tensor([1, 0, 0], 'i32') + kind * tensor([0, 1, 0], 'i32'))
      unfinished(i, found): i < batch * classes
      iteration(i, found):
        let:
          own_scores: GATHER(RESHAPE(scores, [batch * classes, total]), i)
        emit: "[i + 1, joined([found, rows(i // classes, i % classes, GATHER(proper, i // classes), own_scores)], 0)]"
    cases:
      - name: one-class
        when: batch * classes == 1
        emit: tensor(rows(0, 0, RESHAPE(proper, [total, 4]), RESHAPE(scores, [total])), 'i64')
      - name: each-class
        emit: tensor(loop(unfinished, iteration, [tensor(0, 'i32'), zeros([1, 3], 'i32')])[1][1:], 'i64')
    examples:
      - {boxes: "f32[n=2, k=20, 4] in 0..1", scores: "f32[n=2, 3, k=20]", max_output_boxes_per_class: [4],
         iou_threshold: [0.3], score_threshold: [0.2]}
      - {boxes: "f32[1, 20, 4] in 0..1", scores: "f32[1, 1, 20]", max_output_boxes_per_class: [9223372036854775807],
         center_point_box: 1}
      # Equal scores, a box of no area, and an overlap that equals the threshold.
      - {boxes: "f32[1, 4, 4] = [0, 0, 1, 2, 0, 0, 1, 1, 0, 1, 0, 1, 1, 2, 0, 0]", iou_threshold: "f32[1] = [0.5]",
         scores: "f32[1, 1, 4] = [1, 1, 1, 1]", max_output_boxes_per_class: "i64[1] = [9]"}
      - {boxes: "f32[1, 5, 4]", scores: "f32[1, 2, 5]", max_output_boxes_per_class: [3], iou_threshold: [1]}
      - {boxes: "f32[1, 5, 4]", scores: "f32[1, 2, 5]", max_output_boxes_per_class: [3], iou_threshold: [0.5],
         score_threshold: [99]}
      - {boxes: "f32[1, k=0, 4]", scores: "f32[1, 1, k=0]", max_output_boxes_per_class: [3]}
      - {boxes: "f32[1, 5, 4]", scores: "f32[1, 1, 5]"}
