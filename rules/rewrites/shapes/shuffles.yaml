# Channel shuffles between concatenations and splits. A layer reads its channels straight from the tensors that made
# them, in any order, and its filter is permuted to match.
macros:
  _shuffled_channels(x, groups): |
    RESHAPE(swapped_last(RESHAPE(x, [*shape(x)[:3], groups, shape(x)[3] // groups])), shape(x))
  # The arguments with which that would give x, or None.
  _shuffle_of(x):
    let:
      swapped: operand(x, 'x')
      split: operand(swapped, 'x')
    cases:
      - when:
          - made_by(x, 'RESHAPE') and made_by(swapped, 'TRANSPOSE') and made_by(split, 'RESHAPE')
          - flat(operand(swapped, 'perm')) == [0, 1, 2, 4, 3] and fixed(shape(split)[3:])
          - shape(operand(split, 'x')) == shape(x) and shape(x) == [*shape(split)[:3], prod(shape(split)[3:])]
        emit: "[operand(split, 'x'), shape(split)[3]]"
      - emit: None

  # Where n channels of x from `first` on come from, as runs of [tensor, first, n, place, step]. Those channels of
  # that tensor are the place-th of the wanted ones, and each step-th after it.
  _channel_runs(x, first, n, place=0, step=1, depth=64):
    let:
      source: operand(x, 'x')
      parts: operand(x, 'parts')
      widths: "[shape(y)[3] for y in parts]"
      unshuffled, groups: _shuffle_of(x)
      from_part(y, start):
        let:
          low, high: "[max(first, start), min(first + n, start + shape(y)[3])]"
        emit: _channel_runs(y, low - start, high - low, place + step * (low - first), step, depth - 1)
      from_group(i):
        let:
          low, high: "[ceil_div(first - i, groups), ceil_div(first + n - i, groups)]"
        emit: |
          _channel_runs(unshuffled, i * shape(x)[3] // groups + low, high - low,
                       place + step * (low * groups + i - first), step * groups, depth - 1)
      from_source(start): _channel_runs(source, first + start, n, place, step, depth - 1)
      is_cut: |
        made_by(x, 'SLICE', 'STRIDED_SLICE', 'SPLIT') and fixed(shape(source)[3]) and shape(source)[:3] == shape(x)[:3]
    cases:
      - {when: n <= 0, emit: "[]"}
      - when: [depth > 0, is_cut, "made_by(x, 'SPLIT')"]
        emit: from_source(position(x) * shape(x)[3])
      - when: [depth > 0, is_cut, "fixed(operand(x, 'begin'))", "all_equal(given(operand(x, 'strides'), 1), 1)"]
        emit: from_source(strided_starts(source, operand(x, 'begin'), given(operand(x, 'begin_mask'), 0))[3])
      - when: [depth > 0, "made_by(x, 'CONCATENATION')", "operand(x, 'axis') == 3", fixed(widths)]
        emit: "[run for i, y in enumerate(parts) for run in from_part(y, sum(widths[:i]))]"
      - when: [depth > 0, _shuffle_of(x) is not None, groups <= 4]
        emit: "[run for i in range(groups) for run in from_group(i)]"
      - emit: "[[x, first, n, place, step]]"

rewrites:
  - name: shuffled-parts-into-weights
    stage: restructure
    match:
      - CONV_2D(DEPTHWISE_CONV_2D(PAD(x, pads) or x, window, shift, depth_multiplier=1, **sliding), w, b, **options)
      - CONV_2D(x, w, b, **options)
    let:
      runs: _channel_runs(x, 0, shape(w)[3])
      order: "[i for source, first, n, place, step in runs for i in range(place, place + n * step, step)]"
      ordered(c): GATHER(c, order, axis=rank(c) - 1)
      gathered: joined_by_fives([part(source, 3, first, n) for source, first, n, place, step in runs], 3)
      padded: gathered if pads is None else PAD(gathered, pads)
    when:
      - made_by(x, 'moves_data') and reads_channels(x, w, -1)
      - pads is None or (fixed(pads) and values(pads)[3] == [0, 0])
      - len(runs) <= 16 and any([run[4] > 1 for run in runs])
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
