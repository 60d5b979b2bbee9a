# Ops that read an image at places that are data.
macros:
  # For each element of a tensor of these sizes, in order, its index along `axis`.
  _grid_coordinates(sizes, axis): |
    RESHAPE(BROADCAST_TO(RESHAPE(iota(sizes[axis]), [1, sizes[axis], 1]),
                         [prod(sizes[:axis]), sizes[axis], prod(sizes[axis + 1:])]), [prod(sizes)])
  # Where along `axis` of a padded image each tap of each window lies, as [taps, windows].
  _window_places(window, lengths, stride, dilation, axis): |
    unsqueezed(_grid_coordinates(window, axis) * dilation[axis], 1) + _grid_coordinates(lengths, axis) * stride[axis]

  # A position, or `other` in place of one that is not finite or too far for any index.
  _usable_position(position, other): REPAIRED(ABS(position) <= 2.0 ** 62, position, other)
  # Reads a channels-first X at `positions`, one [batch, points] for each spatial axis. Gives [batch, points, channels].
  _sampled_at(X, positions, mode, padding, align_corners=False):
    let:
      spatial: rank(X) - 2
      margin: 1 if padding == 'zeros' else 0  # all that lies outside reads a frame of zeros
      framed: pad_spatial(channels_last(X), [margin] * spatial, [margin] * spatial)
      sizes: shape(framed)[1:-1]
      pixels: RESHAPE(framed, [shape(X)[0], prod(sizes), shape(X)[1]])
      reflected(whole, size):
        let:
          period: as_real(max(2 * size - 2, 1) if align_corners else 2 * size)
          turn: FLOOR_MOD(whole, period)
        emit: MINIMUM(turn, period - (0 if align_corners else 1) - turn)
      offset(whole, axis): |
        clamped_index(reflected(whole, sizes[axis]) if padding == 'reflection' else whole + margin, sizes[axis])
        * prod(sizes[axis + 1:])
      taps(position):
        let:
          below: FLOOR(position)
          share: unsqueezed(position - below, 2)
        cases:
          - {when: mode == 'linear', emit: "[[below, 1 - share], [below + 1, share]]"}
          - {when: mode == 'cubic', emit: "[[below + i, cubic_weight(share - i, -0.75)] for i in range(-1, 3)]"}
      read(offsets):
        let:
          axis: len(offsets)
          terms: "[read([*offsets, offset(whole, axis)]) * weight for whole, weight in taps(positions[axis])]"
        cases:
          - {when: axis == spatial, emit: "GATHER(pixels, added_up(offsets), axis=1, batch_dims=1)"}
          - {when: mode == 'nearest', emit: "read([*offsets, offset(ROUND(positions[axis]), axis)])"}
          - emit: added_up(terms)
    emit: read([])

converters:
  - op: GridSample
    let:
      batch, points: "[same(shape(X)[0], shape(grid)[0]), shape(grid)[1:-1]]"
      spatial: rank(X) - 2
      # The grid lists the last axis first.
      unit(axis): RESHAPE(part(grid, -1, spatial - 1 - axis, 1), [batch, prod(points)]) + 1
      position(axis, size): |
        unit(axis) * 0.5 * as_real(size - 1) if align_corners else (unit(axis) * as_real(size) - 1) * 0.5
      first_edge: 0.0 if align_corners else -0.5  # where ONNX Runtime reads after a projection has divided by zero
      positions: "[_usable_position(position(*axis), first_edge) for axis in enumerate(shape(X)[2:])]"
      kind: mode[2:] if mode[:2] == 'bi' else mode  # bilinear and bicubic until opset 20
      samples: _sampled_at(X if kind == 'nearest' else tensor(X, 'f32'), positions, kind, padding_mode, align_corners)
    emit: like(channels_first(RESHAPE(samples, [batch, *points, shape(X)[1]])), X)
    examples:
      - {X: "f32[n=2, 3, h=4, w=5]", grid: "f32[n=2, p=6, 7, 2] in -1.5..1.5"}
      - {X: "f32[1, 2, 4, 5]", grid: "f32[1, 6, 7, 2] in -4..4", mode: bicubic, padding_mode: reflection, opset: 16}
      - {X: "f32[1, 2, 1, 5]", grid: "f32[1, 6, 7, 2] in -4..4", padding_mode: reflection, align_corners: 1}
      - {X: "f32[2, 2, 3, 4, 5]", grid: "f32[2, 3, 4, 2, 3] in -2..2", mode: nearest, padding_mode: border}

  - op: AffineGrid
    let:
      sizes: "[max(n, 0) for n in flat(size)[2:]]"
      unit(i, n): i * 2 / as_real(max(n - 1, 1)) - 1 if align_corners else (i * 2 + 1) / as_real(n) - 1
      columns: "[unit(tensor(_grid_coordinates(sizes, axis), 'f32'), n) for axis, n in enumerate(sizes)]"
      points: stacked([*reversed(columns), FILL([prod(sizes)], 1.0)], 1)
    emit: RESHAPE(BATCH_MATMUL(points, theta, adj_y=True), [shape(theta)[0], *sizes, len(sizes)])
    examples:
      - {theta: "f32[2, 2, 3]", size: "i64[4] = [2, 3, 4, 5]"}
      - {theta: "f32[2, 3, 4]", size: [2, 1, 2, 3, 4], align_corners: 1}

  - op: DeformConv
    ignores: kernel_shape
    let:
      spatial: rank(X) - 2
      window, lengths: "[shape(W)[2:], shape(offset)[2:]]"
      taps, points: "[prod(window), prod(lengths)]"
      batch, channels: shape(X)[:2]
      images: batch * offset_group  # each group of channels has offsets of its own, so it counts as an image
      shifts: RESHAPE(offset, [images, taps, spatial, points])
      regular(axis): |
        _window_places(window, lengths, strides or [1] * spatial, dilations or [1] * spatial, axis)
        - (pads[axis] if pads else 0)
      position(axis): RESHAPE(shifts[:, :, axis] + tensor(regular(axis), 'f32'), [images, taps * points])
      positions: "[_usable_position(position(axis), -2.0) for axis in range(spatial)]"  # which lies outside
      samples: _sampled_at(RESHAPE(X, [images, channels // offset_group, *shape(X)[2:]]), positions, 'linear', 'zeros')
      masked: samples if mask is None else samples * RESHAPE(mask, [images, taps * points, 1])
      columns: RESHAPE(channels_first(masked), [batch, channels * taps, *lengths])
    emit: onnx.Conv(columns, RESHAPE(W, [shape(W)[0], shape(W)[1] * taps, *[1] * spatial]), B, group=group)
    examples:
      - {X: "f32[n=2, 3, h=5, w=6]", W: "const f32[4, 3, 3, 3]", offset: "f32[n=2, 18, h=5, w=6]", pads: [1, 1, 1, 1]}
      - {X: "f32[2, 4, 6, 6]", W: "f32[6, 2, 2, 3]", offset: "f32[2, 24, 4, 2] in -4..4", B: "f32[6]",
         mask: "f32[2, 12, 4, 2]", group: 2, offset_group: 2, strides: [1, 2], dilations: [2, 1]}

  - op: Col2Im
    let:
      sizes, window: "[[max(n, 0) for n in flat(x)] for x in [image_shape, block_shape]]"
      spatial: len(sizes)
      stride, dilation: "[strides or [1] * spatial, dilations or [1] * spatial]"
      listed: pads or [0] * 2 * spatial
      padded: "[n + a + b for n, a, b in zip(sizes, listed[:spatial], listed[spatial:])]"
      lengths: "[max((n - k) // s + 1, 0) for n, k, s in zip(padded, window_reach(window, dilation), stride)]"
      batch, channels: "[shape(input)[0], shape(input)[1] // prod(window)]"
      entries: prod(window) * shape(input)[2]
      places: |
        added_up([_window_places(window, lengths, stride, dilation, i) * prod(padded[i + 1:]) for i in range(spatial)])
      rows: TRANSPOSE(RESHAPE(input, [batch * channels, entries]), [1, 0])
      sums: SCATTER_ND(RESHAPE(places, [entries, 1]), rows, [prod(padded), batch * channels])
      image: RESHAPE(TRANSPOSE(sums, [1, 0]), [batch, channels, *padded])
    emit: SLICE(image, [0, 0, *listed[:spatial]], [batch, channels, *sizes])
    examples:
      - {input: "f32[n=2, 12, 9]", image_shape: [4, 6], block_shape: [2, 3], strides: [1, 2], pads: [0, 1, 0, 0]}
      - {input: "f32[1, 4, 12]", image_shape: "i64[3] = [3, 4, 3]", block_shape: "i64[3] = [2, 2, 1]",
         strides: [1, 2, 1]}
