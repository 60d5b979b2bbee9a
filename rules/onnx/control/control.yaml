# Branches and loops.
macros:
  # Runs `step(i, *state)` while `going` holds, at most `trips` times; None sets no limit. A step gives whether to go
  # on, the next state, and `row_count` rows. The result is the last state, and then each kind of row, stacked.
  _iterated(trips, going, step, state, row_count):
    let:
      carried: len(state)
      start: "[tensor(0, 'i32'), going, *state, *[[]] * row_count]"
      advance(i, going, *rest):
        let:
          after: step(i, *rest[:carried])
          rows: zip(rest[carried:], after[1 + carried:1 + carried + row_count])
        emit: "[i + 1, RESHAPE(after[0], []), *after[1:1 + carried], *[appended(old, new) for old, new in rows]]"
      unfinished(i, going, *rest): going if trips is None else going & (i < trips)

      # Short loops are unrolled. So are longer ones that fill a list, which then keeps its shape.
      most: 128 if any([is_list(x) for x in state]) else 16
      is_over(run): all_equal(run[1], 0) or trips is not None and surely(scalar(run[0]) >= trips)
      unroll(run, _): run if is_over(run) or not fixed(run[1]) else advance(*run)
      is_open: trips is None or fixed(trips) and trips == 2 ** 31 - 1
      unrolled: fold(unroll, start, range(most))

      # This also tells the shapes of the rows, and whether the loop can end early.
      growing: loop(unfinished, advance, start)
      heaps: growing[2 + carried:]
      counted(i, *now): step(i, *now)[1:1 + carried + row_count]
    cases:
      - when:
          - is_open or fixed(trips) and trips <= most
          - is_over(unrolled)
          - all([len(rows) > 0 for rows in unrolled[2 + carried:]])
        emit: "[*unrolled[2:2 + carried], *[stacked(rows) for rows in unrolled[2 + carried:]]]"
      - name: never left early, so the rows are written in place
        when: [not is_open, "all_equal(growing[1], 1)", "not any([is_tensor(x) for h in heaps for x in h[0][2]])"]
        emit: collected_rows(trips, counted, state, [[heap[0][2], dtype(heap[0][0])] for heap in heaps])
      - emit: "[*growing[2:2 + carried], *[sequence_stack(heap) for heap in heaps]]"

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
      trips: None if M is None else clamp(scalar(M), 0, 2 ** 31 - 1)
      as_declared(x, position): RESHAPE(x, [1] * (input_ranks(body)[position] or 0))
      step(i, *state): body(as_declared(tensor(i, 'i64'), 0), as_declared(tensor(True), 1), *state)
    emit: |
      _iterated(trips, tensor(True) if cond is None else RESHAPE(cond, []), step, v_initial,
               max(output_count - len(v_initial), 0))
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
      layouts(axes, directions, total): zip((axes or [0] * total)[:total], (directions or [0] * total)[:total])
      sequences: |
        [moved_axis(flipped(x, axis) if back else x, axis, 0)
         for x, (axis, back) in zip(inputs[carried:], layouts(scan_input_axes, scan_input_directions, num_scan_inputs))]
      results: _scanned(body, inputs[:carried], sequences, row_count)
      stacks: zip(results[carried:], layouts(scan_output_axes, scan_output_directions, row_count))
    emit: "[*results[:carried], *[moved_axis(flipped(x, 0) if back else x, 0, axis) for x, (axis, back) in stacks]]"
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
