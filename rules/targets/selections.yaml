# What --fixed-nms puts in the place of NonMaxSuppression. It is one loop of ops that TFLite Micro has, on tensors of
# fixed size. Each turn selects a box, or goes on to the next class.
converters:
  - op: convkit.PaddedNonMaxSuppression
    inputs: [boxes, scores, limit, overlap, floor]
    attributes: {center_point_box: 0}
    outputs: [rows, found]
    when: [fixed(limit), fixed(shape(scores)), scalar(limit) > 0, count(scores) > 0]
    let:
      batch, classes, total: shape(scores)
      each: min(scalar(limit), total)
      room: batch * classes * each
      start: tensor([0], 'i32')
      unfinished(turn, *rest): RESHAPE(turn < batch * classes, [])
      iteration(turn, taken, found, gone, rows):
        let:
          image: DIV(turn, classes)
          own: GATHER(RESHAPE(scores, [batch * classes, total]), turn)
          head, rest: pieces(RESHAPE(GATHER(boxes, image), [total, 4]), 1, [2, 2])
          low: head - rest * 0.5 if center_point_box else MINIMUM(head, rest)
          high: head + rest * 0.5 if center_point_box else MAXIMUM(head, rest)
          product(sides): part(sides, 1, 0, 1) * part(sides, 1, 1, 1)
          ranking: SELECT_V2((own > RESHAPE(floor, [1])) & ~gone, MAXIMUM(own, -3e38), -3.4e38)
          best: ARG_MAX(ranking, 1, output_type='i32')
          goes_on: (REDUCE_MAX(ranking, [1]) > -3.2e38) & (taken < each)
          step: tensor(goes_on, 'i32')
          area: product(high - low)
          shared: product(RELU(MINIMUM(high, GATHER(high, best)) - MAXIMUM(low, GATHER(low, best))))
          hidden: (shared > 0) & (shared / (area + GATHER(area, best) - shared) > RESHAPE(overlap, [1]))
          now_gone: (gone | RESHAPE(hidden, [1, total]) | (iota(total) == best)) & goes_on
          row: RESHAPE(joined([image, turn - image * classes, best], 0) * step, [1, 3])
          written: DYNAMIC_UPDATE_SLICE(rows, row, joined([found, start], 0))
        emit: "[turn + 1 - step, (taken + 1) * step, found + step, now_gone, written]"
      final: |
        loop(unfinished, iteration, [start, start, start, zeros([1, total], 'bool'), zeros([room + 1, 3], 'i32')])
    emit: ["part(final[4], 0, 0, room)", "final[2]"]
    examples:
      - {boxes: "f32[1, 3, 4] = [0, 0, 2, 2, 0, 0, 2, 1.9, 5, 5, 4, 4]", scores: "f32[1, 1, 3] = [1, 2, 1]", limit: [9],
         overlap: [0.5], floor: [0.0], rows: "i32[3, 3] = [0, 0, 1, 0, 0, 2, 0, 0, 0]", found: "i32[1] = [2]"}
