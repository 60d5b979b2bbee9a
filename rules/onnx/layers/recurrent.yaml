# RNN, GRU and LSTM. The state is carried by a loop, so nothing is kept between invokes.
macros:
  # An absent alpha or beta has the default of that op.
  named_activation(x, name, alpha=None, beta=None):
    about: An activation that an attribute names.
    let:
      kind: lower(name)
    cases:
      - {when: kind == 'sigmoid', emit: LOGISTIC(x)}
      - {when: kind == 'tanh', emit: TANH(x)}
      - {when: kind == 'relu', emit: RELU(x)}
      - {when: kind == 'affine', emit: "x * given(alpha, 1) + given(beta, 0)"}
      - {when: kind == 'scaledtanh', emit: "given(alpha, 1) * TANH(x * given(beta, 1))"}
      - {when: kind == 'leakyrelu', emit: "onnx.LeakyRelu(x, alpha=alpha)"}
      - {when: kind == 'thresholdedrelu', emit: "onnx.ThresholdedRelu(x, alpha=alpha)"}
      - {when: kind == 'hardsigmoid', emit: "onnx.HardSigmoid(x, alpha=alpha, beta=beta)"}
      - {when: kind == 'hardswish', emit: onnx.HardSwish(x)}
      - {when: kind == 'elu', emit: "onnx.Elu(x, alpha=alpha)"}
      - {when: kind == 'selu', emit: "onnx.Selu(x, alpha=alpha, gamma=beta)"}
      - {when: kind == 'softsign', emit: onnx.Softsign(x)}
      - {when: kind == 'softplus', emit: onnx.Softplus(x)}
      - {when: kind == 'clip', emit: "onnx.Clip(x, alpha, beta)"}

  # Each activation as [name, alpha, beta]. Only those that have a parameter use one up.
  _gate_activations(names, alphas, betas):
    let:
      with_beta: "['affine', 'scaledtanh', 'hardsigmoid']"
      with_alpha: "[*with_beta, 'leakyrelu', 'thresholdedrelu', 'elu']"
      next_of(numbers, users, i): |
        [*(numbers or []), *[None] * len(names)][len([name for name in names[:i] if lower(name) in users])]
    emit: "[[name, next_of(alphas, with_alpha, i), next_of(betas, with_beta, i)] for i, name in enumerate(names)]"
  _gate_value(x, activation, clip): named_activation(x if clip is None else onnx.Clip(x, -clip, clip), *activation)
  _equal_pieces(x, number): pieces(x, -1, [shape(x)[-1] // number] * number)
  joint_bias(B, d):
    about: The input's and the state's bias as one.
    emit: None if B is None else ADD(*_equal_pieces(B[d], 2))

  # One direction: its last state, and its output at each time. `rows` are the projected inputs.
  _recurrent_pass(step, state, rows, lengths, is_reversed):
    let:
      ordered(x): REVERSE_V2(x, [0]) if is_reversed else x
      width: shape(rows)[2]
      is_live: iota(shape(rows)[0])[:, None, None] < lengths[:, None]
      # Past its length a sequence keeps its state. The flag travels as a last column of the rows.
      guarded(now, row): |
        [SELECT_V2(row[:, width:] > 0, new, old) for new, old in zip(step(now, row[:, :width]), now)]
      flagged: joined([rows, tensor(is_live, 'f32')], 2)
      last, every: scan(step, state, ordered(rows)) if lengths is None else scan(guarded, state, ordered(flagged))
    cases:
      - when: lengths is None
        emit: record(last=last, outputs=ordered(every))
      - let:
          zero_if_empty: "[SELECT_V2(lengths[:, None] > 0, x, 0.0) for x in last]"
        emit: record(last=zero_if_empty, outputs=SELECT_V2(is_live, ordered(every), 0.0))

  # `run(x, state, d, is_reversed)` gives the `last` state and the `outputs` of direction d, with time first.
  _in_each_direction(run, X, hidden, initial, direction, layout):
    let:
      time_first(x): moved_axis(x, 1, 0) if layout else x
      x: time_first(X)
      start(d): "[zeros([shape(x)[1], hidden]) if state is None else time_first(state)[d] for state in initial]"
      is_reversed(d): d == 1 or direction == 'reverse'
      passes: "[run(x, start(d), d, is_reversed(d)) for d in range(2 if direction == 'bidirectional' else 1)]"
      outputs: stacked([each.outputs for each in passes], 1)
      last_states: "[stacked([each.last[i] for each in passes], layout) for i in range(len(passes[0].last))]"
    emit: "[moved_axis(outputs, 2, 0) if layout else outputs, *last_states]"
  # `project(x, d)` and `step(state, row, d)` work on direction d.
  recurrent_layer(project, step, X, hidden, initial, lengths, direction, layout):
    about: Y and the last states.
    let:
      run(x, start, d, is_reversed): |
        _recurrent_pass(lambda state, row: step(state, row, d), start, project(x, d), lengths, is_reversed)
    emit: _in_each_direction(run, X, hidden, initial, direction, layout)

  # One direction of a plain LSTM as the builtin, which does not give its last cell.
  _builtin_lstm_pass(x, state, weights, recurrence, bias, is_reversed):
    let:
      hidden: shape(recurrence)[1]
      gates(rows): "[part(rows, 0, i * hidden, hidden) for i in [0, 2, 3, 1]]"  # input, forget, cell and output
      ordered(y): REVERSE_V2(y, [0]) if is_reversed else y
      every: |
        UNIDIRECTIONAL_SEQUENCE_LSTM(ordered(x), *gates(weights), *gates(recurrence), None, None, None,
                                     *gates(given(bias, zeros([4 * hidden]))), None, None, *state)
    emit: record(last=[every[-1]], outputs=ordered(every))

  lstm_activations(names, alphas, betas):
    about: The activation functions of an LSTM, with ONNX's defaults.
    emit: _gate_activations(names or ['Sigmoid', 'Tanh', 'Tanh'] * 2, alphas, betas)
  lstm_cell(totals, c, d, P, functions, clip, input_forget):
    about: The next hidden state and cell of direction d, from the sums for the input, output, forget and cell gates.
    let:
      sums: _equal_pieces(totals, 4)
      gate(i, seen): |
        _gate_value(sums[i] if P is None else sums[i] + _equal_pieces(P[d], 3)[i] * seen, functions[3 * d], clip)
      forget: 1 - gate(0, c) if input_forget else gate(2, c)
      cell: forget * c + gate(0, c) * _gate_value(sums[3], functions[3 * d + 1], clip)
    emit: "[gate(1, cell) * named_activation(cell, *functions[3 * d + 2]), cell]"

converters:
  - op: RNN
    ignores: [hidden_size, output_sequence]
    let:
      functions: _gate_activations(activations, activation_alpha, activation_beta)
      project(x, d): linear(x, W[d], joint_bias(B, d))
      step(state, row, d): "[_gate_value(row + linear(state[0], R[d]), functions[d], clip)]"
    emit: recurrent_layer(project, step, X, shape(R)[2], [initial_h], sequence_lens, direction, layout)
    examples:
      - {X: "f32[3, 2, 4]", W: "f32[1, 5, 4]", R: "f32[1, 5, 5]", hidden_size: 5, output_count: 2}
      - {X: "f32[2, 3, 4]", W: "f32[1, 5, 4]", R: "f32[1, 5, 5]", hidden_size: 5, layout: 1, output_count: 2}
      - X: f32[t=4, n=3, 2]
        W: const f32[2, 3, 2]
        R: const f32[2, 3, 3]
        B: const f32[2, 6]
        sequence_lens: i32[n=3] = [4, 1, 2]
        initial_h: f32[2, n=3, 3]
        hidden_size: 3
        direction: bidirectional
        activations: [Relu, Softsign]
        clip: 1.5
        output_count: 2

  - op: GRU
    ignores: [hidden_size, output_sequence]
    let:
      hidden: shape(R)[2]
      functions: _gate_activations(activations or ['Sigmoid', 'Tanh'] * 2, activation_alpha, activation_beta)
      # The state's bias can join the input's, unless the reset gate scales it.
      bias_of(d, half): None if B is None else _equal_pieces(B[d], 2)[half]
      project(x, d): linear(x, W[d], bias_of(d, 0) if linear_before_reset else joint_bias(B, d))
      step(state, row, d):
        let:
          h: state[0]
          from_input: pieces(row, 1, [2 * hidden, hidden])
          from_state: pieces(linear(h, R[d], bias_of(d, 1)), 1, [2 * hidden, hidden])
          gates: from_input[0] + (from_state[0] if linear_before_reset else linear(h, R[d, :2 * hidden]))
          update, reset: _equal_pieces(_gate_value(gates, functions[2 * d], clip), 2)
          recalled: reset * from_state[1] if linear_before_reset else linear(reset * h, R[d, 2 * hidden:])
          candidate: _gate_value(from_input[1] + recalled, functions[2 * d + 1], clip)
        emit: "[(1 - update) * candidate + update * h]"
    emit: recurrent_layer(project, step, X, hidden, [initial_h], sequence_lens, direction, layout)
    examples:
      - {X: "f32[3, 2, 4]", W: "f32[1, 6, 4]", R: "f32[1, 6, 2]", B: "f32[1, 12]", hidden_size: 2, output_count: 2}
      - {X: "f32[2, 3, 4]", W: "f32[1, 6, 4]", R: "f32[1, 6, 2]", hidden_size: 2, layout: 1, output_count: 2}
      - X: f32[t=33, n=2, 3]
        W: const f32[2, 6, 3]
        R: const f32[2, 6, 2]
        B: const f32[2, 12]
        initial_h: f32[2, n=2, 2]
        hidden_size: 2
        direction: bidirectional
        linear_before_reset: 1
        output_count: 2
      - X: f32[4, 3, 3]
        W: const f32[1, 6, 3]
        R: const f32[1, 6, 2]
        sequence_lens: i32[3] = [2, 0, 4]
        initial_h: f32[1, 3, 2]
        hidden_size: 2
        direction: reverse
        activations: [HardSigmoid, LeakyRelu]
        activation_alpha: [0.3, 0.1]
        activation_beta: [0.4]
        clip: 1.0
        output_count: 2

  - op: LSTM
    ignores: [hidden_size, output_sequence]
    let:
      functions: lstm_activations(activations, activation_alpha, activation_beta)
      project(x, d): linear(x, W[d], joint_bias(B, d))
      step(state, row, d): lstm_cell(row + linear(state[0], R[d]), state[1], d, P, functions, clip, input_forget)
      length, initial: "[shape(X)[layout], [initial_h, initial_c]]"
      is_plain: P is None and clip is None and not input_forget and 'Y_c' not in used_outputs
      is_whole: sequence_lens is None or all_equal(sequence_lens, length)
      has_usual_gates: all(lower(f[0]) == ('tanh' if i % 3 else 'sigmoid') for i, f in enumerate(functions))
      has_builtin: target_lists('UNIDIRECTIONAL_SEQUENCE_LSTM') and fixed([W, R, *shape(X)]) and count(X) > 0
      # The builtin stays in float, as a loop does. A few steps that are written out can run on integers.
      is_worth_it: length > (MOST_UNROLLED if will_be_quantized() else 1)
      is_fused: has_builtin and is_plain and is_whole and has_usual_gates and is_worth_it
      builtin(x, state, d, is_reversed): _builtin_lstm_pass(x, state, W[d], R[d], joint_bias(B, d), is_reversed)
    emit: |
      _in_each_direction(builtin, X, shape(R)[2], initial, direction, layout) if is_fused else
      recurrent_layer(project, step, X, shape(R)[2], initial, sequence_lens, direction, layout)
    examples:
      - {X: "f32[2, 3, 4]", W: "f32[1, 8, 4]", R: "f32[1, 8, 2]", hidden_size: 2, layout: 1, output_count: 2}
      - {X: "f32[40, 1, 4]", W: "const f32[1, 8, 4]", R: "const f32[1, 8, 2]", hidden_size: 2, output_count: 3}
      - {X: "f32[70, 1, 4]", W: "const f32[1, 8, 4]", R: "const f32[1, 8, 2]", hidden_size: 2, output_count: 3}
      - X: f32[t=5, n=3, 3]
        W: const f32[2, 8, 3]
        R: const f32[2, 8, 2]
        B: const f32[2, 16]
        sequence_lens: i32[n=3] = [5, 0, 2]
        initial_h: f32[2, n=3, 2]
        initial_c: f32[2, n=3, 2]
        P: const f32[2, 6]
        hidden_size: 2
        direction: bidirectional
        output_count: 3
      - X: f32[t=3, 2, 3]
        W: f32[2, 8, 3]
        R: f32[2, 8, 2]
        B: f32[2, 16]
        initial_c: f32[2, 2, 2] in -3..3
        hidden_size: 2
        direction: bidirectional
        activations: [HardSigmoid, Elu, ScaledTanh, Sigmoid, Affine, Softsign]
        activation_alpha: [0.3, 0.7, 1.5, 0.5]
        activation_beta: [0.4, 0.6, 0.1]
        input_forget: 1
        clip: 0.8
        output_count: 3
