# Tree ensembles. Each form becomes a record of `nodes` for tree-walk.yaml, and one of `votes`: for each weight in a
# leaf, its node, its target and, if that is known, its tree.
constants:
  _AGGREGATES: split('AVERAGE SUM MIN MAX', ' ')  # in the order of TreeEnsemble's numbers

macros:
  _numbers(listed, stored): vector(listed or [], 'f64') if stored is None else in_double(RESHAPE(stored, [-1]))
  _flags(listed, total): vector(listed, 'i32') != 0 if listed else zeros([total], 'bool')
  # The older ops name a node by the ids of its tree and of itself. A tree's first node is its root.
  _by_ids(trees, ids, if_true, if_false, modes, features, splits, tracks_nan, leaf_trees, leaf_ids, targets, weights):
    let:
      tree: vector(trees, 'i64')
      key(of_tree, own): of_tree * 2 ** 32 + vector(own, 'i64')
      keys: key(tree, ids)
      roots: places_of(joined([tensor([True]), tree[1:] != tree[:-1]], 0))
      child(own): positions(key(tree, own), keys)
      tests: |
        record(
          modes=positions(modes, BRANCH_MODES), features=vector(features, 'i32'), splits=splits,
          tracks_nan=_flags(tracks_nan, len(ids)), members=vector([], 'f64'))
      nodes: record(roots=roots, if_true=child(if_true), if_false=child(if_false), tests=tests)
      leaf_tree: vector(leaf_trees, 'i64')
      votes: |
        record(
          nodes=positions(key(leaf_tree, leaf_ids), keys), trees=positions(leaf_tree, GATHER(tree, roots)),
          targets=vector(targets, 'i32'), weights=tensor(weights, 'f32'))
    when:
      - ids and leaf_ids or refuse('it has no trees')
      - |
        all([len(x or []) == len(ids) for x in [trees, modes, features, if_true, if_false]]) and len(splits) == len(ids)
        or refuse('its lists of nodes differ in length')
      - bounds(votes.nodes)[0] >= 0 or refuse('a weight belongs to a node that it lacks')
    emit: record(nodes=nodes, votes=votes)

  # Gives `totals`, with a column for each target. If some leaves leave a target out, `has_vote` tells where one came.
  _aggregated(X, trees, width, aggregate):
    let:
      votes: trees.votes
      reached: leaves_reached(X, trees.nodes)
      rows, tree_count: shape(reached.slots)
      form: "precomputed(lambda: _form_of(votes, trees.nodes, width))"
      neutral: inf if aggregate == 'MIN' else -inf if aggregate == 'MAX' else 0.0
      # For each row and tree, the amounts of its leaf's votes. They are in `columns` of a table that has `size`.
      at_leaves(amounts, columns, size, blank):
        let:
          table: _leaf_table(amounts, votes.nodes * size + columns, [len(trees.nodes.tests.modes), size], blank)
        emit: "GATHER(precomputed(lambda: GATHER(table, reached.nodes)), reached.slots)"
      spread(amounts, blank):
        let: {single: "at_leaves(amounts, 0, 1, blank)"}
        cases:
          - {when: form.take_turns, emit: "RESHAPE(single, [rows, tree_count // width, width])"}
          - when: form.has_one_vote and width > 2
            emit: SELECT_V2(at_leaves(votes.targets, 0, 1, 0) == iota(width), single, blank)
          - emit: at_leaves(amounts, votes.targets, width, blank)
      terms: spread(votes.weights, neutral)
      # One tree after another, as in ONNX Runtime: where votes are tied, the rounding of the sum picks the label.
      total: CUMSUM(terms, 1)[:, -1]
      extreme: REDUCE_MIN(terms, [1]) if aggregate == 'MIN' else REDUCE_MAX(terms, [1])
      has_vote: None if form.is_complete else REDUCE_MAX(spread(1.0, 0.0), [1]) > 0
      totals:
        cases:
          - {when: aggregate == 'SUM', emit: total}
          - {when: aggregate == 'AVERAGE', emit: total / tree_count}
          - when: aggregate in ['MIN', 'MAX']
            emit: extreme if form.is_complete else SELECT_V2(has_vote, extreme, 0.0)
    when:
      - len(votes.nodes) == len(votes.targets) == len(votes.weights) or refuse('its lists of weights differ in length')
      - 0 <= bounds(votes.targets)[0] and bounds(votes.targets)[1] < width or refuse('a weight has no such target')
    emit: record(totals=totals, has_vote=has_vote)
  _form_of(votes, nodes, width):
    let:
      leaves: count(places_of(nodes.tests.modes == index(BRANCH_MODES, 'LEAF')))
      voters: count(UNIQUE(votes.nodes)[0])
      has_one_vote: voters == count(votes.nodes)
      # As in boosting, where each round adds a tree for each class.
      take_turns: |
        has_one_vote and votes.trees is not None and count(nodes.roots) % width == 0 and
        all_equal(votes.trees % width - votes.targets, 0)
      is_full: count(UNIQUE(tensor(votes.nodes, 'i64') * width + tensor(votes.targets, 'i64'))[0]) == leaves * width
    emit: |
      record(has_one_vote=has_one_vote, take_turns=take_turns, is_complete=take_turns and voters == leaves or is_full)
  # Amounts that share a place are combined in the way for which `blank` is neutral.
  _leaf_table(amounts, places, sizes, blank):
    let:
      combine: UNSORTED_SEGMENT_MIN if blank > 0 else UNSORTED_SEGMENT_MAX if blank < 0 else UNSORTED_SEGMENT_SUM
      spread: BROADCAST_TO(amounts, shape(places))
      is_filled: UNSORTED_SEGMENT_SUM(FILL(shape(places), 1), places, prod(sizes)) > 0
    emit: RESHAPE(SELECT_V2(is_filled, combine(spread, places, prod(sizes)), blank), sizes)
  # With a single target, ONNX Runtime reads only the first weight of a leaf.
  _first_votes(trees):
    let:
      votes: trees.votes
      firsts: positions(UNIQUE(votes.nodes)[0], votes.nodes)
      kept: "{name: x if x is None else GATHER(x, firsts) for name, x in items(votes)}"
    emit: record(trees, votes=record(votes, **kept))
  _regressed(X, trees, width, aggregate):
    let:
      counted: "precomputed(lambda: _first_votes(trees)) if width == 1 else trees"
    when: width or refuse('it has no n_targets')
    emit: _aggregated(X, counted, width, aggregate)

  # ONNX Runtime's ways with two classes. They depend on which classes have weights, and on the number of base values.
  _two_classes(X, trees, base, labels, transform):
    let:
      lowest, highest: bounds(trees.votes.targets)
      is_probability: lowest == highest and bounds(trees.votes.weights)[0] >= 0
      sums: _aggregated(X, trees, highest + 1, 'SUM')
      column(x, i): part(x, 1, i, 1)
      first: column(sums.totals, 0) + base[:1] if len(base) else column(sums.totals, 0)
      # For rows in which the second class has no vote.
      alone:
        cases:
          - {when: len(base) == 2, emit: "post_transformed(PAD(first, [[0, 0], [0, 1]]), transform)"}
          - emit: two_class_scores(first, transform, is_probability)
      second: column(sums.totals, 0) + base[1:] if len(base) == 2 else column(sums.totals, 1)
      opposite: -second if len(base) == 2 else first
      shown: opposite if sums.has_vote is None else SELECT_V2(column(sums.has_vote, 0), opposite, 0.0)
      together: post_transformed(joined([shown, second], 1), transform)
      either(with_second, without_second):
        cases:
          - {when: highest == 0, emit: without_second()}
          - {when: sums.has_vote is None, emit: with_second()}
          - emit: SELECT_V2(column(sums.has_vote, 1), with_second(), without_second())
      is_second: "squeezed(either(lambda: second, lambda: first), 1) > (0.5 if is_probability else 0)"
    when: highest < 2 or refuse('a weight has no such class')
    emit: |
      [class_labels(labels if lowest == highest else [0, 1], is_second), either(lambda: together, lambda: alone)]

converters:
  - op: ai.onnx.ml.TreeEnsembleRegressor
    ignores: [nodes_hitrates, nodes_hitrates_as_tensor]
    let:
      links: "[nodes_treeids, nodes_nodeids, nodes_truenodeids, nodes_falsenodeids]"
      tests: "[nodes_modes, nodes_featureids, splits, nodes_missing_value_tracks_true]"
      trees: "precomputed(lambda: _by_ids(*links, *tests, target_treeids, target_nodeids, target_ids, weights))"
      splits: _numbers(nodes_values, nodes_values_as_tensor)
      weights: _numbers(target_weights, target_weights_as_tensor)
      base: tensor(_numbers(base_values, base_values_as_tensor), 'f32')
      sums: _regressed(X, trees, n_targets, aggregate_function)
      scores:
        cases:
          - {when: len(base) != n_targets, emit: sums.totals}
          - {when: n_targets == 1 or sums.has_vote is None, emit: sums.totals + base}
          - emit: SELECT_V2(sums.has_vote, sums.totals + base, 0.0)  # ONNX Runtime drops the base value too
    emit: post_transformed(scores, post_transform)
    examples:
      - &regressor
        X: f32[n=5, 2] = [0, 1, 0.5, 2, nan, 0, -1, nan, 2, 1]
        opset: 3
        nodes_treeids: [0, 0, 0, 0, 0, 1, 1, 1]
        nodes_nodeids: [0, 1, 2, 3, 4, 0, 1, 2]
        nodes_modes: [BRANCH_LEQ, BRANCH_EQ, LEAF, LEAF, LEAF, BRANCH_GT, LEAF, LEAF]
        nodes_featureids: [0, 1, 0, 0, 0, 1, 0, 0]
        nodes_values: [0.5, 1, 0, 0, 0, 1, 0, 0]
        nodes_missing_value_tracks_true: [1, 0, 0, 0, 0, 1, 0, 0]
        nodes_truenodeids: [1, 3, 0, 0, 0, 1, 0, 0]
        nodes_falsenodeids: [2, 4, 0, 0, 0, 2, 0, 0]
        target_treeids: [0, 0, 0, 1, 1]
        target_nodeids: [2, 3, 4, 1, 2]
        target_ids: [0, 0, 0, 0, 0]
        target_weights: [1, -2, 4, 8, 16]
        n_targets: 1
        base_values: [0.5]
      - {<<: *regressor, n_targets: 2, target_ids: [0, 1, 0, 0, 1], aggregate_function: MIN, base_values: [1, 2]}
      - {<<: *regressor, n_targets: 3, target_ids: [0, 1, 2, 0, 1], aggregate_function: AVERAGE, base_values: [1, 2, 3]}
  - op: ai.onnx.ml.TreeEnsembleClassifier
    ignores: [nodes_hitrates, nodes_hitrates_as_tensor]
    let:
      links: "[nodes_treeids, nodes_nodeids, nodes_truenodeids, nodes_falsenodeids]"
      tests: "[nodes_modes, nodes_featureids, splits, nodes_missing_value_tracks_true]"
      trees: "precomputed(lambda: _by_ids(*links, *tests, class_treeids, class_nodeids, class_ids, weights))"
      splits: _numbers(nodes_values, nodes_values_as_tensor)
      weights: _numbers(class_weights, class_weights_as_tensor)
      base: tensor(_numbers(base_values, base_values_as_tensor), 'f32')
      classes: len(classlabels_int64s)
    when: [classlabels_int64s, not classlabels_strings]
    cases:
      - when: classes == 1
        let:
          score: _regressed(X, trees, 1, 'SUM').totals + (base if len(base) else 0)
        emit:
          Y: class_labels([0, 1], squeezed(score, 1) > 0)
          Z: post_transformed(score, post_transform)
      - when: classes == 2
        emit: _two_classes(X, trees, base, classlabels_int64s, post_transform)
      - let:
          sums: _aggregated(X, trees, classes, 'SUM')
          scores: sums.totals + PAD(base, [[0, classes - len(base)]]) if len(base) else sums.totals
          is_candidate: sums.has_vote | (iota(classes) < len(base))
          ranked: scores if sums.has_vote is None else SELECT_V2(is_candidate, scores, -inf)
        emit:
          Y: class_labels(classlabels_int64s, best_class(ranked))
          Z: post_transformed(scores, post_transform)
    examples:
      - &classifier
        X: f32[n=4, 1] = [-1, 0, 1, nan]
        opset: 3
        nodes_treeids: [0, 0, 0]
        nodes_nodeids: [0, 1, 2]
        nodes_modes: [BRANCH_LT, LEAF, LEAF]
        nodes_featureids: [0, 0, 0]
        nodes_values: [0, 0, 0]
        nodes_truenodeids: [1, 0, 0]
        nodes_falsenodeids: [2, 0, 0]
        class_treeids: [0, 0]
        class_nodeids: [1, 2]
        class_ids: [0, 0]
        class_weights: [0.5, 0.7]
        classlabels_int64s: [4, 7]
      - {<<: *classifier, classlabels_int64s: [4]}
      - {<<: *classifier, class_ids: [1, 2], class_weights: [-1, 2], classlabels_int64s: [4, 7, 5]}
  - op: ai.onnx.ml.TreeEnsemble
    since: 5
    ignores: [nodes_hitrates]
    let:
      # Its leaves have numbers of their own. Here they follow the branches.
      branches, leaves: "[len(nodes_featureids), len(leaf_targetids)]"
      padded(x, filler=0): joined([x, FILL([leaves], like(filler, x))], 0)
      child(ids, is_leaf): padded(vector(ids, 'i32') + vector(is_leaf, 'i32') * branches)
      modes: padded(tensor(nodes_modes, 'i32'), index(BRANCH_MODES, 'LEAF'))
      tracks_nan: padded(_flags(nodes_missing_value_tracks_true, branches))
      tests: |
        record(
          modes=modes, features=padded(vector(nodes_featureids, 'i32')), splits=padded(in_double(nodes_splits)),
          tracks_nan=tracks_nan, members=_numbers([], membership_values))
      nodes: |
        record(
          roots=vector(tree_roots, 'i32'), if_true=child(nodes_truenodeids, nodes_trueleafs),
          if_false=child(nodes_falsenodeids, nodes_falseleafs), tests=tests)
      votes: |
        record(nodes=iota(leaves) + branches, trees=None, targets=vector(leaf_targetids, 'i32'), weights=leaf_weights)
      trees: "precomputed(lambda: record(nodes=nodes, votes=votes))"
      totals: _regressed(X, trees, n_targets, _AGGREGATES[aggregate_function]).totals
    emit: post_transformed(totals, POST_TRANSFORMS[post_transform])
    examples:
      - X: f32[n=5, 1] = [1, 3, 4, 9, nan]
        opset: 5
        tree_roots: [0]
        nodes_modes: const u8[3] = [0, 6, 6]
        nodes_featureids: [0, 0, 0]
        nodes_splits: [3.5, 0, 0]
        membership_values: const f32[5] = [1, 2, nan, 9, nan]
        nodes_truenodeids: [1, 0, 2]
        nodes_trueleafs: [0, 1, 1]
        nodes_falsenodeids: [2, 1, 3]
        nodes_falseleafs: [0, 1, 1]
        leaf_targetids: [0, 1, 0, 1]
        leaf_weights: [1.5, 2, 3, 4]
        n_targets: 2
