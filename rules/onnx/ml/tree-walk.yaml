# Walks all trees of an ensemble at once, a level at a time.
#
# The trees become tables with a slot for each child of a branch, siblings side by side, and a slot for each root. Every
# branch becomes one test, `column > threshold`, which leads to the second sibling. NaN fails that test, so a branch
# that sends NaN to its upper side reads the negated feature. A test for equality or membership reads a column of
# its own, which is 1, -1 or NaN. A leaf's test always fails, and leads back to the leaf.
constants:
  BRANCH_MODES: split('BRANCH_LEQ BRANCH_LT BRANCH_GTE BRANCH_GT BRANCH_EQ BRANCH_NEQ BRANCH_MEMBER LEAF', ' ')
  _MOST_UNROLLED_LEVELS: 64
  _MOST_LEVELS_ON_DEVICES: 3  # in TFLite Micro, the ops of a deep tree take more memory than its tensors
  _MOST_LEVELS: 4096
  _SMALLEST_NORMAL: 2.0 ** -126

macros:
  # `nodes` has the `roots`, each node's children `if_true` and `if_false`, and `tests`: each node's `modes`,
  # `features`, `splits` and `tracks_nan`, and the `members` of all sets.
  leaves_reached(X, nodes):
    about: Walks the trees. Gives a record of `slots`, one for each row and tree, and the `nodes` that slots stand for.
    let:
      inputs: tree_inputs(X, nodes)
      rows: feature_rows(inputs.values)
      tables: "precomputed(lambda: _tables(inputs.nodes, inputs.is_wide))"
      steps: tables.steps
      used(x): part(RESHAPE(x, shape(rows)), 1, 0, tables.width)
      features: used(inputs.words() if inputs.is_wide else rows)
      columns: _columns(features, onnx.IsNaN(used(rows)), tables)
      descended(slots, picked):
        emit: GATHER(steps.children, slots) + tensor(picked > GATHER(steps.thresholds, slots), 'i32')
      first: descended(unsqueezed(tables.roots, 0), GATHER(columns, GATHER(steps.columns, tables.roots), axis=1))
      next(slots, _): descended(slots, GATHER(columns, GATHER(steps.columns, slots), axis=1, batch_dims=1))
      most_unrolled: _MOST_LEVELS_ON_DEVICES if target_lists('WHILE') else _MOST_UNROLLED_LEVELS
      last:
        cases:
          - {when: tables.depth <= most_unrolled, emit: "fold(next, first, range(tables.depth - 1))"}
          - emit: "collected_rows(tables.depth - 1, lambda i, slots: [next(slots, i)], [first], [])[0]"
    when: not surely(shape(rows)[1] < tables.width) or refuse('a tree reads a feature that its input lacks')
    emit: record(slots=last, nodes=tables.nodes)
  places_of(flags):
    about: The indices at which a vector of bools is true.
    emit: tensor(RESHAPE(WHERE(flags), [-1]), 'i32')

  # All that a test can read: the features, the tests for sets, and both negated.
  _columns(features, is_missing, tables):
    let:
      of(x, indices): GATHER(x, indices, axis=1)
      signs(is_in): like(tensor(is_in, 'f32') * 2 - 1, features)
      is_equal: of(features, tables.equalities.features) == tables.equalities.values
      hits: CUMSUM(tensor(of(features, tables.sets.features) == tables.sets.values, 'f32'), 1, exclusive=True)
      is_member: of(hits, tables.sets.ends) > of(hits, tables.sets.starts)
      blocks: |
        [features, *([signs(is_equal)] if count(tables.equalities.values) else []),
         *([signs(is_member)] if count(tables.sets.ends) else [])]
      both: joined([joined(blocks, 1), -joined(blocks, 1)], 1)
      lacks: of(tensor(is_missing, 'f32'), joined([tables.equalities.sources] * 2, 0)) > 0
    cases:
      - {when: is_float(features) and len(blocks) == 1, emit: both}
      - emit: SELECT_V2(lacks, -inf if is_float(features) else -2 ** 63, both)

  # The threshold that a float32 exceeds just if it exceeds the double `limit`, or where `inclusive`, reaches it.
  _float_threshold(limit, inclusive):
    let:
      near: tensor(limit, 'f32')
      back: CAST(near, to='f64')
      below: BITCAST(BITCAST(near, to='i32') + SELECT_V2(near > 0, -1, 1), to='f32')
      exact: SELECT_V2((back > limit) | (inclusive & (back == limit)), SELECT_V2(near == 0, -1e-45, below), near)
    # Runtimes take subnormal numbers for 0, and 0 must still exceed a negative threshold.
    emit: SELECT_V2(exact < 0, MINIMUM(exact, -_SMALLEST_NORMAL), exact)

  _tables(nodes, is_wide):
    let:
      is_branch: nodes.tests.modes != index(BRANCH_MODES, 'LEAF')
      branches: places_of(is_branch)
      of(x): GATHER(x, branches)
      modes, features, splits: "[of(nodes.tests.modes), of(nodes.tests.features), of(nodes.tests.splits)]"
      is_mode(*names): GATHER([name[7:] in names for name in BRANCH_MODES], modes)
      nan_is_true: of(nodes.tests.tracks_nan) | is_mode('NEQ')
      is_negated: is_mode('GTE', 'GT', 'EQ', 'MEMBER') == nan_is_true
      is_set: is_mode('EQ', 'NEQ', 'MEMBER')
      has_split: splits == splits  # no number passes a test against NaN
      inclusive: SELECT_V2(has_split, is_mode('LEQ', 'GTE') != nan_is_true, nan_is_true)
      signed: SELECT_V2(is_negated, -splits, splits)
      limits: SELECT_V2(has_split, signed, like(SELECT_V2(nan_is_true, -inf, inf), splits))
      # No threshold lies below -inf, so a test that only NaN fails reads a column of 1 and -1.
      takes_all: inclusive & (limits == -inf) & ~is_set
      exact: in_order(limits) - tensor(inclusive, 'i64') if is_wide else _float_threshold(limits, inclusive)
      thresholds: SELECT_V2(is_set, 0, SELECT_V2(takes_all, -2, exact))
      comparable(x): in_order(x) if is_wide else SELECT_V2(CAST(tensor(x, 'f32'), to='f64') == x, tensor(x, 'f32'), nan)

      # Branches that test one feature for one value share a column.
      width: bounds(features)[1] + 1
      is_equality: is_mode('EQ', 'NEQ') | takes_all
      equalities: places_of(is_equality)
      words: BITCAST(GATHER(splits, equalities), to='i64')
      keys: tensor(positions(words, words), 'i64') * width + tensor(GATHER(features, equalities), 'i64')
      distinct: UNIQUE(keys)[0]
      tested: GATHER(equalities, positions(distinct, keys))
      is_member: is_mode('MEMBER')
      ends_set: nodes.tests.members != nodes.tests.members  # each set ends in NaN
      set_ends: places_of(ends_set)
      set_features: GATHER(features, places_of(is_member))
      sources: joined([iota(width), GATHER(features, tested), set_features], 0)
      equality_column: GATHER(joined([positions(keys, distinct), tensor([0], 'i32')], 0), _ranks(is_equality)) + width
      member_column: _ranks(is_member) + width + count(tested)
      plain_columns: SELECT_V2(is_equality, equality_column, SELECT_V2(is_member, member_column, features))
      columns: plain_columns + tensor(is_negated, 'i32') * count(sources)

      child(flags): SELECT_V2(flags, of(nodes.if_true), of(nodes.if_false))
      siblings: stacked([child(nan_is_true), child(~nan_is_true)], 1)
      slots: joined([RESHAPE(siblings, [count(siblings)]), nodes.roots], 0)
      numbers: SELECT_V2(is_branch, _ranks(is_branch), count(branches))  # among the branches; all leaves come last
      slot_numbers: GATHER(numbers, slots)
      by_slot(x, at_leaves): GATHER(joined([x, like([at_leaves], x)], 0), slot_numbers)
      roots: iota(count(nodes.roots)) + count(siblings)
      depth: max(_depth(GATHER(numbers, nodes.roots), GATHER(numbers, siblings)), 1)
      children: SELECT_V2(slot_numbers < count(branches), slot_numbers * 2, iota(count(slots)))
      highest: 2 ** 63 - 1 if is_wide else inf
      steps: record(columns=by_slot(columns, 0), thresholds=by_slot(thresholds, highest), children=children)
      equal_tests: |
        record(sources=sources, features=GATHER(features, tested), values=comparable(GATHER(splits, tested)))
      member_tests: |
        record(
          features=GATHER(set_features, _ranks(ends_set)), values=comparable(nodes.tests.members),
          starts=PAD(set_ends, [[1, 0]])[:-1], ends=set_ends)
    when:
      - bounds(nodes.tests.modes)[0] >= 0 or refuse('a node has an unknown mode')
      - bounds(features)[0] >= 0 or refuse('a branch reads a negative feature')
      - 0 <= bounds(slots)[0] and bounds(slots)[1] < count(is_branch) or refuse('a tree leads to a node that it lacks')
      - count(set_ends) == count(set_features) or refuse('membership_values must have a set for each BRANCH_MEMBER')
    emit: |
      record(nodes=slots, width=width, roots=roots, depth=depth, steps=steps, equalities=equal_tests, sets=member_tests)
  _ranks(flags): CUMSUM(tensor(flags, 'i32'), 0, exclusive=True)
  # How many levels of branches there are from `level` down. `children` has a row for each branch.
  _depth(level, children, above=0):
    let:
      branches_in(x): UNIQUE(GATHER(x, places_of(x < len(children))))[0]
      deeper(state, _):
        let: {branches: "branches_in(state.level)"}
        cases:
          - {when: count(state.level) == 0 or count(branches) == 0, emit: "record(state, level=state.level[:0])"}
          - emit: record(level=RESHAPE(GATHER(children, branches), [-1]), depth=state.depth + 1)
      end: fold(deeper, record(level=level, depth=above), range(_MOST_UNROLLED_LEVELS))
    when: above <= min(len(children), _MOST_LEVELS) or refuse('a tree has a cycle, or more than 4,096 levels')
    emit: end.depth if count(end.level) == 0 else _depth(end.level, children, end.depth)
