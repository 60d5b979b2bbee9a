# Folds the float64 scalers in front of trees into their splits.
#
# A split lies midway between two training values, which is just where a rounded reading may fall. Scaled in float32,
# it would often land on the other side. But a scaler keeps the order of each feature, so each split has a last input
# value that still goes left, and the tree can compare the input with that.
constants:
  _MOST_TRACED_OPS: 16  # in a row
  _INFINITY: 2047 * 2 ** 52  # as `in_order` gives it

macros:
  tree_inputs(X, nodes):
    about: What trees compare in place of X, as float32 `values` and, if `is_wide`, as int64 `words`, and their `nodes`.
    let:
      traced: _traced(X, _MOST_TRACED_OPS)
      modes: nodes.tests.modes
      is_ordering: (modes <= index(BRANCH_MODES, 'BRANCH_GT')) | (modes == index(BRANCH_MODES, 'LEAF'))
      features: SELECT_V2(modes == index(BRANCH_MODES, 'LEAF'), 0, nodes.tests.features)
      can_fold: |
        precomputed(lambda: all_equal(tensor(is_ordering, 'i32'), 1) and 0 <= bounds(features)[0] and
                    bounds(features)[1] < shape(X)[-1])
      splits: "precomputed(lambda: _unscaled_splits(nodes.tests, features, traced.steps))"
      reading(x, trees): record(values=x.values, words=x.words, is_wide=x.is_wide, nodes=trees)
    cases:
      - when: not traced.steps and traced.is_wide
        emit: reading(traced, nodes)
      - when: [traced.steps, traced.has_doubles, can_fold]
        emit: reading(traced, record(nodes, tests=record(nodes.tests, splits=splits)))
      - emit: reading(_untraced(X), nodes)
  in_order(x):
    about: Doubles as int64 in the same order, so that they compare exactly where the runtime has no float64.
    emit: _mirrored(BITCAST(x, to='i64'))
  _mirrored(word): SELECT_V2(word < 0, SUB(-2 ** 63, MINIMUM(word, 0)), word)

  # x is what `steps` make of `values`. A step has a column for each feature, and four rows: a factor, a divisor, a
  # shift, and 1 if the result is rounded to float32. `words` is a function, so that only wide inputs emit its ops.
  _untraced(x):
    let:
      is_wide: made_by(x, 'CAST') and dtype(operand(x, 'x')) == 'f64'
      words(): in_order(operand(x, 'x') if is_wide else CAST(x, to='f64'))
    emit: record(values=x, words=words, is_wide=is_wide, has_doubles=is_wide, steps=[])
  _traced(x, depth):
    let:
      width: shape(x)[-1]
      is_last(axis): axis % rank(x) == rank(x) - 1
      row(numbers): BROADCAST_TO(RESHAPE(numbers, [1, -1]), [1, width])
      same_for_all(number): row(vector([number], 'f64'))
    cases:
      - when: depth == 0 or dtype(x) != 'f32' or rank(x) == 0 or not fixed(width)
        emit: _untraced(x)
      - match: {x: [ADD(y, c), SUB(y, c), MUL(y, c), DIV(y, c)]}
        let:
          before: _traced(y, depth - 1)
          is_double: "'f64' in [declared_type(y), declared_type(c)]"
          is_rounded: "'f64' not in [declared_type(x), declared_type(c)]"
          operand_row(op, neutral): row(in_double(c)) if made_by(x, op) else same_for_all(neutral)
          shift: -row(in_double(c)) if made_by(x, 'SUB') else operand_row('ADD', 0)
          step: joined([operand_row('MUL', 1), operand_row('DIV', 1), shift, same_for_all(int(is_rounded))], 0)
          # The float32 `values` of a wide input are already what a cast to float32 gives.
          is_cast: is_rounded and made_by(x, 'MUL') and all_equal(c, 1) and not before.steps
        when:
          - fixed(c) and not fixed(y) and surely(shape(y) == shape(x))
          - count(c) == 1 or count(c) == shape(c)[-1]
          - (-inf if made_by(x, 'ADD', 'SUB') else 0) < bounds(c)[0] and bounds(c)[1] < inf
        emit: |
          _untraced(x) if is_cast else
          record(before, steps=[*before.steps, precomputed(lambda: step)], has_doubles=before.has_doubles or is_double)
      - match: {x: "GATHER(y, indices, axis=axis)"}
        when:
          - fixed(indices) and rank(indices) == 1 and is_last(axis) and fixed(shape(y)[-1])
          - 0 <= bounds(indices)[0] and bounds(indices)[1] < shape(y)[-1]
        let:
          before: _traced(y, depth - 1)
          words(): GATHER(before.words(), indices, axis=axis)
          steps: "precomputed(lambda: [GATHER(step, indices, axis=1) for step in before.steps])"
        emit: record(before, values=GATHER(before.values, indices, axis=axis), words=words, steps=steps)
      - match: {x: "CONCATENATION(*parts, axis=axis)"}
        when: is_last(axis)
        let:
          each: "[_traced(y, depth - 1) for y in parts]"
          idle(y): BROADCAST_TO(RESHAPE(vector([1, 1, 0, 0], 'f64'), [4, 1]), [4, shape(y.values)[-1]])
          step(i): joined([y.steps[i] if i < len(y.steps) else idle(y) for y in each], 1)
          words(): joined([y.words() for y in each], axis)
          steps: "precomputed(lambda: [step(i) for i in range(max([len(y.steps) for y in each]))])"
        emit: |
          record(
            values=joined([y.values for y in each], axis), words=words, is_wide=any([y.is_wide for y in each]),
            has_doubles=any([y.has_doubles for y in each]), steps=steps)
      - emit: _untraced(x)

  # The splits at which the inputs of `steps` take the branches that their results take at the given ones.
  _unscaled_splits(tests, features, steps):
    let:
      strict: (tests.modes == index(BRANCH_MODES, 'BRANCH_LT')) | (tests.modes == index(BRANCH_MODES, 'BRANCH_GTE'))
      # A forest repeats its tests, and each is worked out once.
      words: BITCAST(tests.splits, to='i64')
      width: shape(steps[0])[1]
      keys: (tensor(positions(words, words), 'i64') * width + tensor(features, 'i64')) * 2 + tensor(strict, 'i64')
      distinct: UNIQUE(keys)[0]
      of(x): GATHER(x, positions(distinct, keys))
      splits, is_strict, columns: "[of(tests.splits), of(strict), of(features)]"
      rounded(x, flags): SELECT_V2(flags, CAST(CAST(x, to='f32'), to='f64'), x)
      actions(step):  # without those that change nothing
        let:
          rows: "[GATHER(step[i], columns) for i in range(4)]"
          listed: "[[MUL, rows[0], 1], [DIV, rows[1], 1], [ADD, rows[2], 0], [rounded, rows[3] > 0, 0]]"
        emit: "[listed[i][:2] for i in range(4) if not all_equal(step[i], listed[i][2])]"
      all_actions: "[action for step in steps for action in actions(step)]"
      applied(x, action):
        let: {"op, constant": action}
        emit: op(x, constant)
      double(word): BITCAST(_mirrored(word), to='f64')
      is_below(word):
        let: {scaled: "fold(applied, double(word), all_actions)"}
        emit: SELECT_V2(is_strict, scaled < splits, scaled <= splits)
      # Bisects all doubles, for the last one that is below.
      advanced(word, bit):
        let: {further: "MINIMUM(word, _INFINITY - 2 ** bit) + 2 ** bit"}
        emit: SELECT_V2(is_below(further), further, word)
      last: fold(advanced, FILL(shape(splits), tensor(-_INFINITY, 'i64')), [62, 62, *reversed(range(63))])
      found: double(last + tensor(is_strict & is_below(last), 'i64'))
    emit: GATHER(SELECT_V2(splits == splits, found, splits), positions(keys, distinct))
