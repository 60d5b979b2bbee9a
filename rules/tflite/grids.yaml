# Quantizations that the source model makes. Where ops stand between them, those become integer ops on the same
# grids. What is left is written as the arithmetic that it `means`.
traits:
  encodes:
    about: Quantizes an activation, so the model may be one that came quantized.
  decodes:
    about: Gives the floats that codes stand for, by its `scale` and `zero_point`.
  marks_grid:
    about: Rounds floats to the values that `to`, `scale` and `zero_point` can store.

ops:
  ENCODE:
    traits: [unary, jumps, encodes]
    options: {scale: null, zero_point: null, to: null}
    types: [f32]
    dtype: to
    means: CAST(_grid_steps(x, scale, zero_point, to) + zero_point, to=to)
  DECODE:
    traits: [unary, decodes]
    options: {scale: null, zero_point: null}
    dtype: "'f32'"
    means: (CAST(x, to='f32') - zero_point) * scale
  ON_GRID:
    traits: [unary, jumps, marks_grid]
    options: {scale: null, zero_point: null, to: null}
    types: [f32]
    means: _grid_steps(x, scale, zero_point, to) * scale

macros:
  _grid_steps(x, scale, zero_point, to):
    let:
      low: 0 if to[0] == 'u' else -2 ** (bits(to) - 1)
    emit: MINIMUM(MAXIMUM(ROUND(x / scale), low - zero_point), low + 2 ** bits(to) - 1 - zero_point)
