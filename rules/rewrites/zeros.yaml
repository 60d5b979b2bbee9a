# Products with a zero of the padding are left out, where Winograd's form has not taken the layer.
rewrites:
  - name: taps-clear-of-padding  # as in a small image, or with a wide dilation
    stage: tune
    regroups: true
    match: CONV_2D(x, w, b, padding='SAME', activation=activation, stride=[1, 1], dilation=dilation)
    let:
      axis: 1 if shape(w)[1] > 1 else 2
      size, lines, window: "[shape(x)[axis], shape(x)[3 - axis], shape(w)[axis]]"
      offsets: "[(i - window // 2) * dilation[axis - 1] for i in range(window)]"
      seen: "[i for i in range(window) if abs(offsets[i]) < size]"
      products: sum([min(abs(offset), size) for offset in offsets]) * lines * count(w) // window
      saved: products // 4 if integer_weights() else products  # integer kernels multiply that much faster
      passes: (len(seen) - 1) * (size * lines * 9 * (shape(x)[3] + 2 * shape(w)[0]) + 2 ** 18)
      tap(i, offset):
        let:
          inputs: part(x, axis, max(offset, 0), size - abs(offset))
          sums: CONV_2D(inputs, part(w, axis, i, 1), None if offset else b, padding='SAME', dilation=dilation,
                        activation='NONE' if seen[1:] else activation)
        emit: PAD(sums, replaced([[0, 0]] * 4, axis, [max(-offset, 0), max(offset, 0)]))
      terms: "[tap(i, offsets[i]) for i in seen]"
    when:
      - shape(w)[axis] in [3, 5, 7] and shape(w)[0] * shape(w)[3] >= 1024 and fixed(shape(x)[1:]) and adjustable(w)
      - 16 * dilation[axis - 1] * (window // 2) > size and saved - passes > max(2 ** 19, count(w) * size * lines / 32)
    emit: ADD(added_up(terms[:-1]), terms[-1], activation=activation) if seen[1:] else terms[0]
    examples:
      - x: f32[n=2, 9, 10, 96]
        w: const f32[96, 3, 3, 96]
        graph: RELU(CONV_2D(x, w, padding='SAME', dilation=[6, 7]) + 1)
      - x: f32[1, 8, 9, 64]
        w: const f32[64, 5, 3, 64]
        graph: RELU(CONV_2D(x, w, padding='SAME', dilation=[5, 9]) + 1)
