converters:
  - op: If
    emit: branch(cond, then_branch, else_branch)
    examples:
      - graph: |
          y = If(c) <then_branch = a () => (float[] p) { p = Add(x, x) }, else_branch = b () => (float[] q) { q = Neg(x) }>
        c: bool[] = true
        x: f32[n=2, 3]

  - op: Loop
    let:
      carried: len(v_initial)
      starts: tensor(True) if cond is None else RESHAPE(cond, [])
      # The first iteration tells the shapes of the scan outputs. Nothing else reads it, so it is not kept.
      blanks: "[zeros([0, *shape(x)], dtype(x)) for x in body(0, starts, *v_initial)[1 + carried:]]"
      unfinished(i, going, *state): going if M is None else going & (i < RESHAPE(M, []))
      iteration(i, going, *state):
        let:
          after: body(i, going, *state[:carried])
          grown: "[CONCATENATION(rows, unsqueezed(row, 0)) for rows, row in zip(state[carried:], after[1 + carried:])]"
        emit: "[i + 1, RESHAPE(after[0], []), *after[1:1 + carried], *grown]"
    emit: loop(unfinished, iteration, [0, starts, *v_initial, *(blanks if output_count > carried else [])])[2:]
    examples:
      - graph: |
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
