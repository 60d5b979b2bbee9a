# Moving elements between the channels and blocks of pixels.
macros:
  # Takes the last axis for a matrix of these sizes, and transposes it.
  _regrouped_channels(x, rows, columns): |
    RESHAPE(swapped_last(RESHAPE(x, [*shape(x)[:-1], rows, columns])), shape(x))

converters:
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
