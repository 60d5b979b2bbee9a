# Running totals along an axis.
macros:
  # Combines each element with all before it, in log2(length) steps that double their reach.
  _running(combine, x, axis):
    let:
      length: shape(x)[axis]
      step(now, reach):
        let:
          source: iota(length) - reach
          earlier: GATHER(now, MAXIMUM(source, 0), axis=axis)
        emit: SELECT_V2(on_axis(source >= 0, axis, rank(x)), combine(earlier, now), now)
      unfinished(reach, now): reach < length
      doubled(reach, now): "[reach * 2, step(now, reach)]"
    cases:
      - {when: fixed(length), emit: "fold(step, x, [2 ** i for i in range(31) if 2 ** i < length])"}
      - emit: RESHAPE(loop(unfinished, doubled, [tensor(1, 'i32'), x])[1], shape(x))
  _log_add_exp(a, b):
    let:
      peak: SELECT_V2((a > b) | (a != a), a, b)
    emit: SELECT_V2(ABS(peak) < inf, peak + onnx.Log1p(EXP(-ABS(a - b))), peak)

converters:
  - op: CumSum
    emit: CUMSUM(x, scalar(axis) % rank(x), exclusive=exclusive == 1, reverse=reverse == 1)
    examples:
      - {x: "f32[2, n=5]", axis: -1}
      - {x: "f32[4, 3]", axis: "i32[] = [-2]", exclusive: 1, reverse: 1}
      - {x: "i64[2] = [9007199254740993, 2]", axis: 0}
      - {x: "f32[0, 3]", axis: 1}
  - op: CumProd
    let:
      place: scalar(axis) % rank(x)  # only the run may be able to tell it
      span(first, last): prod([size if first <= i and i < last else 1 for i, size in enumerate(shape(x))])
      rows: RESHAPE(x, [span(0, place), span(place, place + 1), span(place + 1, rank(x))])
      oriented(y): REVERSE_V2(y, [1]) if reverse else y
      delayed: part(PADV2(oriented(rows), [[0, 0], [1, 0], [0, 0]], 1), 1, 0, shape(rows)[1])
    emit: RESHAPE(oriented(_running(MUL, delayed if exclusive else oriented(rows), 1)), shape(x))
    examples:
      - {x: "f32[2, 5]", axis: -1}
      - {x: "f32[n=7, 2]", axis: 0, reverse: 1}
      - {x: "i64[2, 3]", axis: "i32[] = [1]", exclusive: 1}
      - {x: "f32[4] = [2, 0, -3, 5]", axis: 0, exclusive: 1, reverse: 1}
  - op: LogCumSumExp
    emit: _running(_log_add_exp, X, axis % rank(X))
    examples:
      - {X: "f32[7] = [-inf, -inf, -1000, -1001, 1000, inf, 3]"}
      - {X: "f32[2, n=5]", axis: -1}
