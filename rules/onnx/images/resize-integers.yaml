# Blends of integers. The last bit of a float decides the result, so each step is the one that ONNX Runtime takes.
constants:
  _WEIGHT_ONE: 2 ** 22  # a weight of 1, in the fixed point that antialiasing uses

macros:
  # `places` has positions for each of `axes`. Weights are floats, or with `steps` whole numbers out of so many.
  corner_blend(x, axes, places, steps=None):
    about: Adds up the corners of the cell around each place, and truncates.
    let:
      sides(axis, place):
        let:
          size: shape(x)[axis]
          inside: MINIMUM(MAXIMUM(place, 0), as_real(size - 1))
          at: FLOOR(inside * steps) / steps if steps else inside
          low: FLOOR(inside)
          high: MINIMUM(low + 1, as_real(size - 1))
          share(distance): SELECT_V2(low == high, 0.5, distance)
          weight(distance): on_axis(tensor(share(distance) * steps, 'i32') if steps else share(distance), axis, rank(x))
          before: record(indices=tensor(low, 'i32'), weight=weight(high - at))
          after: record(indices=tensor(high, 'i32'), weight=weight(at - low))
        emit: "[before, after]"
      moved(corner, side, axis):
        let:
          weight: side.weight if corner.weight is None else corner.weight * side.weight
        emit: record(pixels=GATHER(corner.pixels, side.indices, axis=axis), weight=weight)
      # Each axis doubles the corners.
      doubled(corners, i): "[moved(corner, side, axes[i]) for side in sides(axes[i], places[i]) for corner in corners]"
      whole: record(pixels=tensor(x, 'i32' if steps else 'f32'), weight=None)
      corners: fold(doubled, [whole], reversed(range(len(axes))))
      total: added_up([corner.pixels * corner.weight for corner in corners])
    emit: like(total / steps ** len(axes) if steps else total, x)

  # `weigh` is 0 from `support` on.
  smoothed_bytes(x, axis, positions, scale, support, weigh, exclude_outside):
    about: Filters one axis of a u8 tensor, with weights of 22 bits.
    let:
      last: as_real(shape(x)[axis] - 1)
      stretch: MAXIMUM(1 / scale, 1)
      centre: positions + 0.5
      first, stop: "[FLOOR(centre + side * support * stretch + 0.5) for side in [-1, 1]]"
      taps: unsqueezed(iota(2 * max(scalar(tensor(CEIL(support * stretch), 'i32')), 1) + 1, 'f32'), 1) + first
      raw: SELECT_V2(taps < stop, weigh((taps - centre + 0.5) * (1 / stretch)), 0)
      kept: SELECT_V2((taps >= 0) & (taps <= last), raw, 0) if exclude_outside else raw
      in_order(terms): CUMSUM(terms, 0)[-1:]  # SUM adds in any order
      # The pixel at an edge takes on the weights of the taps beyond it.
      gathered(weights, edge, is_beyond):
        let:
          own: SUM(SELECT_V2(taps == edge, weights, 0), [0], keep_dims=True)
          total: in_order(joined([own, SELECT_V2(is_beyond, weights, 0)], 0))
        emit: SELECT_V2(taps == edge, total, SELECT_V2(is_beyond, 0, weights))
      shares: gathered(gathered(kept, 0, taps < 0), last, taps > last) * (1 / in_order(kept)) * _WEIGHT_ONE
      weights: tensor(shares, 'i32') + tensor((shares - tensor(tensor(shares, 'i32'), 'f32')) * 2, 'i32')  # ties away
      pixels: GATHER(tensor(x, 'i32'), clamped_index(taps, shape(x)[axis]), axis=axis)
      total: SUM(pixels * RESHAPE(weights, [*shape(taps), *[1] * (rank(x) - 1 - axis)]), [axis])
    emit: like(MINIMUM(MAXIMUM((total + _WEIGHT_ONE // 2) // _WEIGHT_ONE, 0), 255), x)
