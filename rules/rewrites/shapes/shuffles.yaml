# Channel shuffles between concatenations and splits. A layer reads its channels straight from the tensors that made
# them, in any order, and its filter is permuted to match.
macros:
  _shuffled_channels(x, groups): |
    RESHAPE(swapped_last(RESHAPE(x, [*shape(x)[:3], groups, shape(x)[3] // groups])), shape(x))

  # Where n channels of x from `first` on come from, as a list of runs. A run is `n` channels of its `source` from
  # `first` on. They are the place-th of the wanted ones, and each step-th after it.
  _channel_runs(x, first, n, place=0, step=1, depth=64):
    let:
      itself: "[record(source=x, first=first, n=n, place=place, step=step)]"
      is_cut_from(source): fixed(shape(source)[3]) and shape(source)[:3] == shape(x)[:3]
      from_source(source, start): _channel_runs(source, first + start, n, place, step, depth - 1)
    cases:
      - {when: n <= 0, emit: "[]"}
      - {when: "depth == 0 or not made_by(x, 'moves_data')", emit: itself}
      - match: {x: "SPLIT(axis, source, num_splits=_)"}
        when: is_cut_from(source)
        emit: from_source(source, position(x) * shape(x)[3])
      - match:
          x:
            - SLICE(source, begin, size)
            - STRIDED_SLICE(source, begin, end, strides, begin_mask=begin_mask, end_mask=_)
        when: is_cut_from(source) and fixed(begin) and all_equal(given(strides, 1), 1)
        emit: from_source(source, strided_starts(source, begin, given(begin_mask, 0))[3])
      - match: {x: "CONCATENATION(*parts, axis=3)"}
        let:
          widths: "[shape(y)[3] for y in parts]"
          from_part(y, start):
            let:
              low, high: "[max(first, start), min(first + n, start + shape(y)[3])]"
            emit: _channel_runs(y, low - start, high - low, place + step * (low - first), step, depth - 1)
        when: fixed(widths)
        emit: "[run for i, y in enumerate(parts) for run in from_part(y, sum(widths[:i]))]"
      - name: shuffle
        match: {x: "RESHAPE(TRANSPOSE(split, [0, 1, 2, 4, 3]), whole)", split: "RESHAPE(source, _)"}
        let:
          groups, each: shape(split)[3:]
          from_group(i):
            let:
              low, high: "[ceil_div(first - i, groups), ceil_div(first + n - i, groups)]"
              own_place: place + step * (low * groups + i - first)
            emit: _channel_runs(source, i * each + low, high - low, own_place, step * groups, depth - 1)
        when:
          - fixed([groups, each]) and groups <= 4
          - shape(source) == shape(x) and shape(x) == [*shape(split)[:3], groups * each]
        emit: "[run for i in range(groups) for run in from_group(i)]"
      - emit: itself

rewrites:
  - name: shuffled-parts-into-weights
    stage: restructure
    match:
      - CONV_2D(DEPTHWISE_CONV_2D(PAD(x, pads) or x, window, shift, depth_multiplier=1, **sliding), w, b, **options)
      - CONV_2D(x, w, b, **options)
    let:
      runs: _channel_runs(x, 0, shape(w)[3])
      order: "[i for run in runs for i in range(run.place, run.place + run.n * run.step, run.step)]"
      ordered(c): GATHER(c, order, axis=rank(c) - 1)
      gathered: joined_by_fives([part(run.source, 3, run.first, run.n) for run in runs], 3)
      padded: gathered if pads is None else PAD(gathered, pads)
    when:
      - made_by(x, 'moves_data') and reads_channels(x, w, -1)
      - pads is None or (fixed(pads) and values(pads)[3] == [0, 0])
      - len(runs) <= 16 and any([run.step > 1 for run in runs])
      - all([adjustable(c) for c in [w, window, shift]])
    emit: |
      CONV_2D(gathered if window is None else DEPTHWISE_CONV_2D(padded, ordered(window), ordered(shift), **sliding),
              ordered(w), b, **options)
    examples:
      - x: f32[n=2, 3, 2, 6]
        y: f32[n=2, 3, 2, 6]
        w: const f32[4, 1, 1, 5]
        graph: CONV_2D(part(_shuffled_channels(joined([x, y], 3), 3), 3, 4, 5), w)
      - x: f32[1, 4, 4, 12]
        v: const f32[1, 3, 3, 6]
        w: const f32[4, 1, 1, 6]
        graph: |
          CONV_2D(DEPTHWISE_CONV_2D(pad_spatial(pieces(_shuffled_channels(x, 2), 3, [6, 6])[1], [1, 1], [1, 1]), v,
                                    [1, 2, 3, 4, 5, 6], stride=[2, 2]), w)
