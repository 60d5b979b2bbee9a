# Takes out the constants that float16 cannot hold, where the result stays the same.
macros:
  # A sum of scores and masks, with each constant in it that `is_mask` cut to -30000. None if there is no such constant.
  halved_masks(x, is_mask, depth=8):
    let:
      a, b: "[operand(x, 'x'), operand(x, 'y')]"
      inner(y): halved_masks(y, is_mask, depth - 1)
      first, second: "[inner(a), inner(b)]"
    cases:
      - {when: fixed(x), emit: "MAXIMUM(x, -30000) if count(x) > 0 and is_mask(x) else None"}
      - {when: depth == 0, emit: None}
      - when: made_by(x, 'RESHAPE')
        let: {y: "inner(operand(x, 'x'))"}
        emit: None if y is None else RESHAPE(y, shape(x))
      - {when: "not made_by(x, 'ADD', 'MUL', 'SELECT_V2')", emit: None}
      - {when: "made_by(x, 'MUL') and not (is_number(a) or is_number(b))", emit: None}
      - {when: first is None and second is None, emit: None}
      - {when: "made_by(x, 'SELECT_V2')", emit: "SELECT_V2(operand(x, 'condition'), given(first, a), given(second, b))"}
      - {when: "made_by(x, 'ADD')", emit: "given(first, a) + given(second, b)"}
      # A factor may be cut if it is the huge one. A huge term that is scaled afterwards might not mask any more.
      - {when: "(is_number(a) and first is not None) or (is_number(b) and second is not None)",
         emit: "given(first, a) * given(second, b)"}
      - emit: None

  # x, with a huge negative border that was padded on and then only moved cut to -65504. None if it has no such border.
  halved_border(x, depth=4):
    let:
      of(name): operand(x, name)
      y: halved_border(of('x'), depth - 1)
    cases:
      - when: made_by(x, 'PADV2') and overflows_half(of('value')) and scalar(of('value')) < 0
        emit: PADV2(of('x'), of('pads'), -65504)
      - when: depth == 0 or not made_by(x, 'RESHAPE', 'TRANSPOSE', 'SLICE', 'STRIDED_SLICE') or y is None
        emit: None
      - {when: "made_by(x, 'RESHAPE')", emit: "RESHAPE(y, shape(x))"}
      - {when: "made_by(x, 'TRANSPOSE')", emit: "TRANSPOSE(y, of('perm'))"}
      - {when: "made_by(x, 'SLICE')", emit: "SLICE(y, of('begin'), of('size'))"}
      - emit: |
          STRIDED_SLICE(y, of('begin'), of('end'), of('strides'), begin_mask=of('begin_mask'), end_mask=of('end_mask'))

rewrites:
  # A huge mask swallows the scores, so that a row which is hidden whole comes out even. The floor keeps that.
  - name: gpu-masks
    targets: [gpu]
    match: SOFTMAX(x)
    let:
      masked: "halved_masks(x, lambda c: bounds(c)[0] < -65504)"
    when: [uses(result) == 1, masked is not None]  # a second reader may be looking for the NaN of a row of -inf
    emit: SOFTMAX(MAXIMUM(masked, -15000))
    examples:
      - {x: "f32[1, 2, 3, 3]", mask: "const f32[3] = [0, -inf, 0]", graph: SOFTMAX(x + mask)}
      - {x: "f32[2, 3]", hidden: "f32[2, 3] = [0, 1, 0, 1, 1, 1]", graph: "SOFTMAX(x + hidden * -3e38)"}
      - {x: "f32[2, 3]", y: "f32[3]", graph: "SOFTMAX(SELECT_V2(y > 0, x, -1e9))"}
  - name: gpu-masks-of-hidden-rows  # as PyTorch's attention, in which a row of -inf gives zeros
    targets: [gpu]
    match: SELECT_V2(shares != shares, 0, shares)
    let:
      x: operand(shares, 'x')
      masked: "halved_masks(x, lambda c: bounds(c)[0] == -inf)"
      finite_below(limit): "halved_masks(x, lambda c: bounds(SELECT_V2(c == -inf, 0.0, c))[0] < limit)"
      low, finite: "[finite_below(-7000), finite_below(-65504)]"
      is_seen: tensor(REDUCE_MAX(masked, [-1], keep_dims=True) > -15000, 'f32')
    when: made_by(shares, 'SOFTMAX') and operand(shares, 'beta') == 1
    cases:
      - {when: [masked is not None, low is None], emit: "SOFTMAX(MAXIMUM(masked, -15000)) * is_seen"}
      - {when: [masked is None, finite is not None], emit: "SOFTMAX(MAXIMUM(finite, -15000))"}
    examples:
      - {x: "f32[2, 2]", mask: "const f32[2, 2] = [0, -inf, -inf, -inf]",
         graph: &guarded "[SELECT_V2(p != p, 0, p) for p in [SOFTMAX(x + mask)]]"}
      - {x: "f32[2, 2]", mask: "const f32[2, 2] = [0, -3e38, -3e38, -3e38]", graph: *guarded}
  - name: gpu-open-bound
    targets: [gpu]
    match: ["MINIMUM(x, high)", "MAXIMUM(x, low)"]
    when: all_equal(high, inf) if low is None else all_equal(low, -inf)
    emit: x
    examples: [{x: "f32[3]", high: "const f32[] = [inf]"}]
  - name: gpu-border-of-maximum  # no value that float16 holds lies below this border
    targets: [gpu]
    match: ["MAX_POOL_2D(x, **options)", "MAXIMUM(x, y)"]  # the second is what a dilated pool becomes
    when: halved_border(x) is not None
    emit: MAX_POOL_2D(halved_border(x), **options) if y is None else MAXIMUM(halved_border(x), y)
    examples:
      - {x: "f32[1, 6, 6, 2]", graph: "MAX_POOL_2D(PADV2(x, [[0, 0], [1, 1], [1, 1], [0, 0]], -inf), window=[3, 3])"}
      - {x: "f32[1, 6]", graph: "MAXIMUM(PADV2(x, [[0, 0], [1, 1]], -inf)[:, ::2], x[:, :4])"}
      - {x: "f32[2, 3]", graph: "MAXIMUM(x[0], swapped_last(PADV2(x, [[0, 1], [0, 0]], -inf))[1])"}
