# Says with constants what would otherwise take arithmetic on sizes at run time, and fall out of the delegate.
rewrites:
  - name: slice-by-constants
    stage: [finish, tune]
    match: SLICE(x, begin, size)
    let:
      # The numbers that Python's slicing might have had for a position.
      guesses(position, whole): "[n for n in [bounds(position)[1], -bounds(whole - position)[1]] if abs(n) < 2 ** 30]"
      placed(n, whole): clamp(wrapped(n, whole), 0, whole)
      spellings(whole, first, length): |
        [[start, stop] for start in guesses(first, whole) for stop in [None, *guesses(first + length, whole)]
         if stop != 0 and (surely(first == wrapped(start, whole)) or surely(first == placed(start, whole))) and
         (surely(first + length == (whole if stop is None else wrapped(stop, whole))) or
          surely(length == max((whole if stop is None else placed(stop, whole)) - placed(start, whole), 0)))]
      options: "[spellings(*axis) for axis in zip(shape(x), values(begin), values(size))]"
      starts, stops: zip(*[found[0] for found in options])
    when: [known(begin), known(size), "not fixed([begin, size])", "all([len(found) > 0 for found in options])"]
    emit: |
      STRIDED_SLICE(x, starts, [stop or 0 for stop in stops], [1] * rank(x),
                    end_mask=sum([2 ** i for i, stop in enumerate(stops) if stop is None]))
    examples:
      - {x: "f32[n=2, m=5]", graph: "x[:, 1:-1]"}
      - {x: "f32[n=2, m=1]", graph: "x[-3:, :4]"}
      - {x: "f32[n=2, m=5]", graph: "part(x, 1, shape(x)[1] - 1, 1)"}
