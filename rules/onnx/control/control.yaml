# Branches and loops.
constants:
  _MOST_UNROLLED_WITH_SEQUENCE: 128  # an unrolled loop keeps a sequence a list, whose tensors keep their shapes

macros:
  # Runs `step(i, *state)` while `going` holds, at most `trips` times; None sets no limit. A step gives whether to go
  # on, the next state, and `row_count` rows. The result is the last state, and then each kind of row, stacked.
  _iterated(trips, going, step, state, row_count):
    let:
      carried: len(state)
      # `loop` carries one flat list, since it would take a list inside for a sequence. This names the list's parts.
      # `rows` has a sequence for each kind of row.
      named(items): record(turns=items[0], going=items[1], state=items[2:2 + carried], rows=items[2 + carried:])
      start: "[tensor(0, 'i32'), going, *state, *[[]] * row_count]"
      advance(now):
        let:
          results: step(now.turns, *now.state)
          next_going: RESHAPE(results[0], [])
          next_state: results[1:1 + carried]
          new_rows: results[1 + carried:1 + carried + row_count]
        emit: "[now.turns + 1, next_going, *next_state, *[appended(*pair) for pair in zip(now.rows, new_rows)]]"
      has_no_limit: trips is None or fixed(trips) and trips == LONGEST_AXIS

      most_unrolled: _MOST_UNROLLED_WITH_SEQUENCE if any([is_list(x) for x in state]) else MOST_UNROLLED
      is_over(now): all_equal(now.going, 0) or trips is not None and surely(scalar(now.turns) >= trips)
      unroll(now, _): now if is_over(now) or not fixed(now.going) else named(advance(now))
      unrolled: fold(unroll, named(start), range(most_unrolled))

      # A WHILE that appends to ragged tensors. It also tells the shapes of the rows, and whether it can end early.
      unfinished(turns, going, *rest): going if trips is None else going & (turns < trips)
      iteration(*items): advance(named(items))
      looped: named(loop(unfinished, iteration, start))
      ragged_rows: "[sequence[0] for sequence in looped.rows]"
      rows_vary: any([is_tensor(size) for ragged in ragged_rows for size in ragged.sizes])
    cases:
      - name: unrolled
        when:
          - has_no_limit or fixed(trips) and trips <= most_unrolled
          - is_over(unrolled)
          - all([len(rows) > 0 for rows in unrolled.rows])
        emit: "[*unrolled.state, *[stacked(rows) for rows in unrolled.rows]]"
      - name: never left early, so the rows are written in place
        when: [not has_no_limit, "all_equal(looped.going, 1)", not rows_vary]
        let:
          counted(i, *now): step(i, *now)[1:1 + carried + row_count]
        emit: collected_rows(trips, counted, state, [[ragged.sizes, dtype(ragged.elements)] for ragged in ragged_rows])
      - name: ragged
        emit: "[*looped.state, *[sequence_stack(rows) for rows in looped.rows]]"

  # ONNX's Scan over the first axis of each of `sequences`.
  _scanned(body, state, sequences, row_count):
    let:
      step(i, *now): "[tensor(True), *body(*now, *[x[i] if fixed(i) else GATHER(x, i) for x in sequences])]"
    emit: _iterated(same(*[shape(x)[0] for x in sequences]), tensor(True), step, state, row_count)

converters:
  - op: If
    emit: branch(cond, then_branch, else_branch)
    examples:
      - graph: &if |
          y = If(c) <then_branch = a () => (float[] p) { p = Concat<axis=0>(x, x) },
                     else_branch = b () => (float[] q) { q = Neg(x) }>
        c: bool[] = true
        x: f32[n=2, 3]
      - {graph: *if, c: "bool[1] = [false]", x: "f32[2, 3]"}
      - {graph: *if, c: "bool[] = false", x: "f32[n=0, 3]"}
      - {graph: *if, c: false, x: "f32[2, 3]"}

  - op: Loop
    let:
      trips: None if M is None else clamp(scalar(M), 0, LONGEST_AXIS)
      as_declared(x, position): RESHAPE(x, [1] * (input_ranks(body)[position] or 0))
      step(i, *state): body(as_declared(tensor(i, 'i64'), 0), as_declared(tensor(True), 1), *state)
      going: tensor(True) if cond is None else RESHAPE(cond, [])
    emit: _iterated(trips, going, step, v_initial, max(output_count - len(v_initial), 0))
    examples:
      - graph: &until |
          y, z = Loop(n, c, x) <body = b (int64 i, bool go, float[] s) => (bool more, float[] t, float[] row) {
            t = Add(s, w)
            row = Mul(t, t)
            total = ReduceSum<keepdims=0>(row)
            limit = Constant<value_float=40.0>()
            more = Less(total, limit)
          }>
        outputs: y, z
        n: i64[] = 9
        c: bool[] = true
        x: f32[n=2, 3]
        w: f32[3]
      - {graph: *until, outputs: "y, z", n: 9223372036854775807, c: true, x: "f32[2, 3]", w: "f32[3] in 1..2"}
      - graph: &counted |
          y, z = Loop(n, "", x) <body = b (int64 i, bool go, float[2] s) => (bool more, float[2] t, float[2] row) {
            more = Identity(go)
            k = Cast<to=1>(i)
            t = Add(s, k)
            row = Neg(t)
          }>
        outputs: y, z
        n: 3
        x: f32[2]
      - {graph: *counted, outputs: "y, z", n: 40, x: "f32[2]"}
      - {graph: *counted, outputs: "y, z", n: "i64[] = 70", x: "f32[2]"}
      - {graph: *counted, outputs: "y, z", n: 0, x: "f32[2]"}
      - {graph: *counted, outputs: "y, z", n: "i64[] = 4", x: "f32[2]"}
      - {graph: *counted, outputs: "y, z", n: "i64[] = 0", x: "f32[2]"}

  - op: Scan
    since: 8
    let:
      carried: len(initial_state_and_scan_inputs) - num_scan_inputs
      turned(x, is_backward): flipped(x, 0) if is_backward else x
      # Each entry of the batch is scanned alone, and its rows are padded to the longest.
      entry(b):
        let:
          own: "[x[b] for x in initial_state_and_scan_inputs]"
          longest: shape(own[-1])[0]
          length: longest if sequence_lens is None else clamp(scalar(sequence_lens[b]), 0, longest)
          sequences: "[turned(x[:length], back) for x, back in zip(own[carried:], directions or [0] * num_scan_inputs)]"
          results: _scanned(body, own[:carried], sequences, output_count - carried)
          padded(x): PAD(x, [[0, longest - shape(x)[0]], *[[0, 0]] * (rank(x) - 1)])
        emit: "[tensor(True), *results[:carried], *[padded(x) for x in results[carried:]]]"
    emit: _iterated(shape(initial_state_and_scan_inputs[-1])[0], tensor(True), entry, [], output_count)
    examples:
      - graph: &batched |
          y, z = Scan(lengths, h, x) <num_scan_inputs=1, directions=[1], body = b (float[2] s, float[2] v)
                                      => (float[2] t, float[2] row) { t = Add(s, v) row = Neg(t) }>
        outputs: y, z
        lengths: i64[2] = [3, 2]
        h: f32[2, 2]
        x: f32[2, 3, 2]
      - {graph: *batched, outputs: "y, z", lengths: "i64[n=2] = [1, 3]", h: "f32[n=2, 2]", x: "f32[n=2, 3, 2]"}

  - op: Scan
    since: 9
    let:
      inputs: initial_state_and_scan_inputs
      carried: len(inputs) - num_scan_inputs
      row_count: output_count - carried
      layouts(axes, directions, total): |
        [record(axis=axes[i] if axes else 0, is_backward=directions and directions[i]) for i in range(total)]
      input_layouts: layouts(scan_input_axes, scan_input_directions, num_scan_inputs)
      output_layouts: layouts(scan_output_axes, scan_output_directions, row_count)
      as_rows(x, layout): moved_axis(flipped(x, layout.axis) if layout.is_backward else x, layout.axis, 0)
      as_output(rows, layout): moved_axis(flipped(rows, 0) if layout.is_backward else rows, 0, layout.axis)
      sequences: "[as_rows(x, layout) for x, layout in zip(inputs[carried:], input_layouts)]"
      results: _scanned(body, inputs[:carried], sequences, row_count)
    emit: "[*results[:carried], *[as_output(rows, layout) for rows, layout in zip(results[carried:], output_layouts)]]"
    examples:
      - graph: &scan |
          y, z = Scan(h, x, u) <num_scan_inputs=2, scan_input_axes=[-1, 0], scan_input_directions=[1, 0],
                                scan_output_axes=[1], scan_output_directions=[1],
                                body = b (float[2] s, float[2] v, float[2] w) => (float[2] t, float[2] row) {
            p = Mul(s, w)
            t = Add(p, v)
            row = Neg(t)
          }>
        outputs: y, z
        h: f32[2]
        x: f32[2, 3]
        u: f32[3, 2]
      - {graph: *scan, outputs: "y, z", h: "f32[2]", x: "f32[2, n=4]", u: "f32[n=4, 2]"}
