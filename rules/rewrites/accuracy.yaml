# Forms that cost a little time, where the runtime's own kernel would lose what the source keeps.
ops:
  REPAIRED:  # x, with y in place of what a NaN or an underflow has spoilt. Accelerators and integers do without that
    operands: {condition: bool, x: T, y: T}
    options: {is_costly: false}
    types: [f32, i32]
    shape: broadcast(shape(condition), shape(x), shape(y))
    layout: {follows: [condition, x, y]}
    means: SELECT_V2(condition, x, y)

macros:
  # Kernels outside XNNPACK stop at the largest float, and some inside it lose a NaN.
  under_test(x, depth=10):
    about: x for a test of NaN or infinity.
    emit: UNDER_TEST(x, depth=depth) if not fixed(x) and is_float(x) and depth > 0 else x
  _largest_float(): 3.4028234663852886e38
  _at_limit(x): ABS(x) >= _largest_float()
  _infinite_where(overflows, x): SELECT_V2(overflows, SELECT_V2(x < 0, -inf, inf), x)

rewrites:
  - name: true-infinities  # works the tested tensor out again, op by op, with what each kernel drops put back
    match:
      - UNDER_TEST(unary(x, **options), depth=depth)
      - UNDER_TEST(broadcasts(x, y, **options), depth=depth)
      - UNDER_TEST(moves_data(*operands, **options), depth=depth)
      - UNDER_TEST(reduces(*operands, **options), depth=depth)
      - UNDER_TEST(SELECT_V2(*operands), depth=depth)
      - UNDER_TEST(SOFTMAX(x), depth=depth)
      - UNDER_TEST(windowed(x=x, **options), depth=depth)
      - UNDER_TEST(FULLY_CONNECTED(x, *operands, **options), depth=depth)
      - UNDER_TEST(BATCH_MATMUL(x, *operands, adj_y=_), depth=depth)
    shared: true
    let:
      plain: operand(result, 'x')
      a: under_test(x, depth - 1)
      b: under_test(y, depth - 1)
      inner: "[under_test(z, depth - 1) for z in operands]"
      # An operand at the limit, like the lowest float in a mask, may give a result that truly lies there.
      quarter: broadcasts(a * 0.25, b * 0.25 if made_by(plain, 'ADD', 'SUB') else b, **options)
      is_beyond: (ABS(a) != _largest_float()) & (ABS(b) != _largest_float()) | (ABS(quarter) > _largest_float() / 4)
      arithmetic: broadcasts(a, b, **options)
    when: not integers
    cases:
      - {when: "made_by(plain, 'ABS', 'NEG', 'CAST')", emit: "unary(a, **options)"}
      - {when: "made_by(plain, 'SQRT', 'LOG')", emit: "SELECT_V2(a < inf, unary(a, **options), a)"}
      - {when: unary is not None and is_float(x), emit: "SELECT_V2(a != a, a, unary(a, **options))"}
      - when: made_by(plain, 'only_compares') and y is not None
        emit: SELECT_V2(a != a, a, SELECT_V2(b != b, b, arithmetic))
      - when: made_by(plain, 'fuses_activation') and y is not None
        emit: _infinite_where(_at_limit(arithmetic) & is_beyond, arithmetic)
      - {when: y is not None, emit: arithmetic}
      - {when: "made_by(plain, 'SELECT_V2')", emit: SELECT_V2(*inner)}
      - {when: moves_data is not None, emit: "moves_data(*[under_test(z, depth - 0.25) for z in operands], **options)"}
      - {when: reduces is not None, emit: "reduces(*inner, **options)"}
      - when: ["made_by(plain, 'SOFTMAX')", "depth < 10 or not made_by(x, 'ADD')"]  # or it has rules of its own
        emit: SOFTMAX(a)
      - when: ["made_by(plain, 'FULLY_CONNECTED', 'BATCH_MATMUL')", rank(x) == rank(plain)]  # a NaN fills its row
        emit: |
          SELECT_V2(REDUCE_ANY(a != a, [rank(x) - 1], keep_dims=True), nan, _infinite_where(_at_limit(plain), plain))
      - when: made_by(plain, 'pools') and not made_by(plain, 'selects')
        let:
          sees(flags): windowed(x=CAST(flags, to='f32'), **options) > 0
        emit: SELECT_V2(sees(a != a), nan, _infinite_where(sees(ABS(a) == inf), plain))
      - when: windowed is not None and not made_by(plain, 'selects')  # a NaN may come out as -inf, for either sign of x
        let: {was_nan: "_at_limit(plain) & (plain == windowed(x=-x, **options))"}
        emit: SELECT_V2(was_nan, nan, _infinite_where(_at_limit(plain), plain))
    examples:
      - {x: "f32[2, 3]", y: "f32[3]", graph: "under_test(-EXP(MAXIMUM(y, LOG(ABS(x / y)))))"}
      - {x: "f32[2, 3]", y: "f32[3]", graph: "under_test(SOFTMAX(SUM(SELECT_V2(y > 0, POW(ABS(x), y), x)[:1], [0])))"}
      - {x: "f32[1, 2, 4, 3]", graph: "under_test(AVERAGE_POOL_2D(x, window=[2, 2]))"}
      - {x: "f32[2, 2, 3]", y: "f32[2, 3, 2]", graph: "under_test(SOFTMAX(x + x) @ y)"}
      - x: f32[1, 2, 2, 3]
        w: const f32[2, 1, 1, 3]
        graph: "[under_test(CONV_2D(x, w)), under_test(linear(x, w[:, 0, 0]))]"
  - name: untested  # so that patterns see through it
    match: UNDER_TEST(x, depth=_)
    emit: x
    examples: [{x: "f32[3]", graph: under_test(x)}]

  - name: micro-repaired
    targets: [micro]
    match: REPAIRED(is_sound, x, y, is_costly=is_costly)
    when: [is_float(x), not integers]
    emit: SELECT_V2(is_sound, x, y)
    examples: [{x: "f32[3]", graph: "REPAIRED(x > 0, x, 1.0)"}]
  - name: unrepaired
    targets: [accelerator]
    match: REPAIRED(_, x, y, is_costly=is_costly)
    emit: x
    examples: [{x: "f32[3]", target: gpu, graph: "REPAIRED(x == x, x, 0.0)"}]
  - name: repaired
    match: REPAIRED(is_sound, x, y, is_costly=is_costly)
    emit: x if integers or is_costly and nan_free else SELECT_V2(is_sound, x, y)
    examples: [{x: "f32[3]", graph: "REPAIRED(x > 0, x, 1.0)"}]

  # XNNPACK's depthwise kernels have 3, 4, 9 or 25 taps. Spare ones read the next windows, and 0 times NaN is NaN.
  - name: window-without-spare-taps
    stage: tune
    match:
      - DEPTHWISE_CONV_2D(x, w, b, padding=padding, stride=stride, dilation=dilation, activation=activation)
      - CONV_2D(x, w, b, padding=padding, stride=stride, dilation=dilation, activation=activation)
    let:
      window: shape(w)[1:3]
      fits(taps): taps in [3, 4, 9, 25]
      # The first part is as many rows or columns as make whole kernels: 5 by 5, 3 by 3, 2 by 2, or a line.
      square: max([n for n in [1, 2, 3, 5] if n <= min(window)])
      axis: 1 if window[0] > square else 2
      length: shape(w)[axis]
      line: max([1, *[n for n in [3, 4, 9, 25] if n < length and length - n not in [1, 2, 5]]])
      cut: square if square > 1 else line if line > 1 or length == 2 else min([n for n in [3, 4] if n < length])
      missing: |
        [same_padding(*side) if padding == 'SAME' else 0
         for side in zip(shape(x)[1:3], window_reach(window, dilation), stride)]
      padded: pad_spatial(x, [n // 2 for n in missing], [n - n // 2 for n in missing])
      piece(first, taps, bias):
        let:
          gap: dilation[axis - 1]
          seen: part(padded, axis, first * gap, shape(padded)[axis] - (shape(w)[axis] - taps) * gap)
        emit: DEPTHWISE_CONV_2D(seen, part(w, axis, first, taps), bias, stride=stride, dilation=dilation)
      scaled: x[:, ::stride[0], ::stride[1]] * w
    when:
      - not nan_free and is_float(x) and adjustable(w) and shape(w)[0] == 1 and shape(x)[3] == shape(result)[3]
      - 0 < prod(window) <= 256 and not fits(prod(window))
    cases:
      - {when: [prod(window) == 1, "all_equal(b, 0)", activation == 'NONE'], emit: scaled}
      - {when: prod(window) == 1, emit: "ADD(scaled, b, activation=activation)"}
      - emit: ADD(piece(0, cut, b), piece(cut, shape(w)[axis] - cut, None), activation=activation)
    examples:
      - {x: "f32[1, 1, n=9, 2]", w: "const f32[1, 1, 5, 2]", graph: "DEPTHWISE_CONV_2D(x, w, padding='SAME')"}
      - {x: "f32[1, 5, 4, 2]", w: "const f32[1, 1, 1, 2]", graph: "DEPTHWISE_CONV_2D(x, w, [1, 2], stride=[2, 3])"}
      - x: f32[2, h=9, 8, 1]
        w: const f32[1, 5, 2, 1]
        graph: RELU(CONV_2D(x, w, [1], padding='SAME', stride=[2, 1], dilation=[1, 2]))

  # XNNPACK's sine and cosine leave -1..1 beyond 1e8. It takes no tensor of seven axes, and the C library is right.
  - name: waves-of-any-angle
    stage: tune
    match: periodic(x)
    let:
      far: 2.0 ** 24
    when:
      - rank(x) < 7 and not made_by(x, 'periodic', 'TANH', 'LOGISTIC')
      - not (made_by(x, 'MINIMUM') and all_equal(operand(x, 'y'), far))
    cases:
      - when: inexact(x)  # a trained layer's rounding errors are whole turns out there, so any angle will do
        emit: periodic(MINIMUM(MAXIMUM(x, -far), far))
      - emit: RESHAPE(periodic(RESHAPE(x, [1, 1, 1, 1, 1, 1, count(x)])), shape(x))
    examples:
      - {x: "f32[n=2, 3]", graph: "[SIN(x), COS(x)]"}
      - {x: "f32[1, 3]", w: "const f32[1, 3]", graph: "SIN(FULLY_CONNECTED(x, w))"}

  # XNNPACK multiplies a sum by the reciprocal of the count, so the mean of 41 ones is not 1.
  - name: exact-mean
    stage: tune
    match: MEAN(x, axes, **options)
    let:
      total: prod(pick(shape(x), flat(axes)))
    when: [exact, is_float(x), fixed(axes), "not fixed(total) or 2 ** 14 % max(total, 1) > 0"]
    emit: averaged(SUM(x, axes, **options), total)
    examples: [{x: "f32[2, h=41, w=3]", graph: "FLOOR(MEAN(x, [1, 2]))"}]
  - name: exact-average-pool
    stage: tune
    match: AVERAGE_POOL_2D(x, window=window, stride=stride, padding=padding, activation=activation)
    let:
      summed(y): DEPTHWISE_CONV_2D(y, FILL([1, *window, shape(y)[3]], 1.0), stride=stride, padding=padding)
      counts: summed(FILL([1, *shape(x)[1:3], 1], 1.0)) if padding == 'SAME' else prod(window)
    when: [exact, "fixed(shape(x)[3])", "0 < prod(window) * shape(x)[3] <= 2 ** 18"]
    emit: DIV(summed(x), counts, activation=activation)
    examples:
      - {x: "f32[1, h=7, 8, 2]", graph: "FLOOR(AVERAGE_POOL_2D(x, window=[3, 5], stride=[2, 1], padding='SAME'))"}
