# Fourier transforms, windows and mel filters. A complex tensor is a pair here: its real and its imaginary part.
constants:
  _LONGEST_DIRECT: 1024  # the longest transform that may be a matrix product

macros:
  fitted_to(x, length):
    about: The last axis cut, or padded with zeros, to a length.
    let:
      kept: min(shape(x)[-1], length)
    emit: PAD(part(x, -1, 0, kept), [*[[0, 0]] * (rank(x) - 1), [0, length - kept]])

  # The angles of `steps` n-ths of a turn. Whole turns are taken off in integers, where that is exact.
  _turn_angles(steps, n): tensor(steps % n, 'f32') * (2 * pi / n if fixed(n) else 2 * pi / tensor(n, 'f32'))
  _complex_product(a, b): "[a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]]"
  # The spectrum of a complex signal, from those of its two parts.
  _joint_spectrum(of_real, of_imaginary): "[of_real[0] - of_imaginary[1], of_real[1] + of_imaginary[0]]"

  # The first `bins` terms of the n-point transform of a real x, along its last axis.
  _real_spectrum(x, n, bins):
    let:
      used: min(shape(x)[-1], n)
      k: iota(bins)
      fast: RFFT2D(unsqueezed(x, -2), [1, n])
      half: "[squeezed(REAL(fast), -2), squeezed(IMAG(fast), -2)]"
      mirrored(y): GATHER(y, MINIMUM(k, n - k), axis=rank(x) - 1)
      wide: "'i32' if surely(n < 2 ** 15) else 'i64'"
      angles: _turn_angles(iota(bins, wide)[:, None] * iota(used, wide), n)
      is_power_of_two: fixed(n) and n in [2 ** power for power in range(1, 31)]
    cases:
      - when: [is_power_of_two, bins == n // 2 + 1]
        emit: half
      - when: is_power_of_two
        emit: "[mirrored(half[0]), mirrored(half[1]) * SELECT_V2(k > n // 2, -1.0, 1.0)]"
      - when: [fixed(n), n > _LONGEST_DIRECT]
        emit: _chirp_spectrum(fitted_to(x, n), n, bins)
      - emit: "[linear(part(x, -1, 0, used), basis) for basis in [COS(angles), -SIN(angles)]]"

  # Bluestein's method, for lengths whose matrix would be too large: a convolution with a chirp, by fast transforms.
  _chirp_spectrum(x, n, bins):
    let:
      size: min([2 ** power for power in range(32) if 2 ** power >= 2 * n])
      angles(k): _turn_angles(k * k, 2 * n)
      chirp(length): "[COS(angles(iota(length, 'i64'))), -SIN(angles(iota(length, 'i64')))]"
      around: angles(MINIMUM(iota(size, 'i64'), size - iota(size, 'i64')))
      forward(z): _joint_spectrum(*[_real_spectrum(y, size, size) for y in z])
      product: _complex_product(forward([x * y for y in chirp(n)]), forward([COS(around), SIN(around)]))
      # Swapping the parts before and after makes a forward transform an inverse one.
      convolved: "[part(y, -1, 0, bins) * (1 / size) for y in reversed(forward(reversed(product)))]"
    emit: _complex_product(convolved, chirp(bins))

  # ONNX's DFT, along the axis before that of the parts.
  _fourier_rows(x, length, inverse, onesided):
    let:
      size: shape(x)[-2]
      n: given(length, 2 * (size - 1) if inverse and onesided else size)
      bins: n // 2 + 1 if onesided and not inverse else n
      parts: "[squeezed(y, -1) for y in pieces(x, -1, [1] * shape(x)[-1])]"
      spectrum(z): |
        _joint_spectrum(*[_real_spectrum(y, n, bins) for y in z]) if len(z) == 2 else _real_spectrum(*z, n, bins)
      backward(z): reversed(spectrum(reversed(z))) if len(z) == 2 else [spectrum(z)[0], -spectrum(z)[1]]
      # Each term stands for its mirror image as well, but for the first and the middle one.
      doubled: 2 * iota(min(size, n // 2 + 1))
      counted: "[part(y, -1, 0, count(doubled)) * SELECT_V2(doubled % n == 0, 1.0, 2.0) for y in parts]"
    cases:
      - {when: not inverse, emit: "stacked(spectrum(parts), -1)"}
      - {when: not onesided, emit: "stacked(backward(parts), -1) / tensor(n, 'f32')"}
      - emit: unsqueezed(backward(counted)[0], -1) / tensor(n, 'f32')

  # A sum of cosines of 0, 1, 2... times the phase.
  _cosine_window(size, periodic, type, weights):
    let:
      n: scalar(size)
      phase: iota(n, 'f32') * (2 * pi / tensor(n if periodic else n - 1, 'f32'))
      with_term(total, i): total + COS(times_factor(phase, i)) * weights[i]
    when: onnx_type(type) == 'f32' or refuse('a window of integers is 0 or 1 by the luck of rounding; ask for floats')
    emit: onnx.Cast(fold(with_term, weights[0], range(1, len(weights))), to=type)

converters:
  - op: DFT
    let:
      place: wrapped(-2 if axis is None else scalar(axis), rank(input))
      length: None if dft_length is None else scalar(dft_length)
      sizes: enumerate(shape(input)[:-1])
      # With an axis that only the run can tell, the axes before and after it are each merged into one.
      outer: prod([size if i < place else 1 for i, size in sizes])
      own: max([size if i == place else 0 for i, size in sizes])
      inner: prod([size if i > place else 1 for i, size in sizes])
      grouped: RESHAPE(input, [outer, own, inner, shape(input)[-1]])
      transformed(x, at): moved_axis(_fourier_rows(moved_axis(x, at, -2), length, inverse, onesided), -2, at)
      result: transformed(grouped, 1)
      new_sizes: |
        [size if length is None and not onesided else shape(result)[1] if i == place else size for i, size in sizes]
    when: fixed(shape(input)[-1])
    cases:
      - {when: fixed(place), emit: "transformed(input, place)"}
      - emit: RESHAPE(result, [*new_sizes, shape(result)[3]])
    examples:
      - {input: "f32[n=2, 10, 1]"}
      - {input: "f32[2, 5, 3, 2]", opset: 17}
      - {input: "f32[2, 3, 8, 2]", axis: 2, inverse: 1, opset: 17}
      - {input: "f32[2, 6, 1]", inverse: 1}
      - {input: "f32[n=2, t=11, 1]", dft_length: 16, onesided: 1}
      - {input: "f32[2, 11, 1]", dft_length: 4, onesided: 1}
      - {input: "f32[2, t=7, 2]"}
      - {input: "f32[2, 9, 2]", inverse: 1, onesided: 1}
      - {input: "f32[2, 4, 2]", dft_length: 7, inverse: 1, onesided: 1}
      - {input: "f32[1, 1500, 1]", onesided: 1}
      - {input: "f32[2, 5, 3, 1]", axis: "i64[] = [-3]", dft_length: "i64[] = [6]", onesided: 1}

  - op: STFT
    let:
      x: signal if rank(signal) == 3 else unsqueezed(signal, 2)
      batch, size, parts: shape(x)
      step: scalar(frame_step)
      length: shape(window)[0] if window is not None else size if frame_length is None else scalar(frame_length)
      frames: (size - length) // step + 1
      # Frames are gathered in the longest runs of samples that they all consist of.
      run: max([n for n in range(1, step + 1) if step % n == 0 and length % n == 0]) if fixed([step, length]) else 1
      runs: RESHAPE(part(x, 1, 0, size // run * run), [batch, size // run, run * parts])
      places: iota(frames)[:, None] * (step // run) + iota(length // run)
      framed: RESHAPE(GATHER(runs, places, axis=1), [batch, frames, length, parts])
    requires: [step >= 1, length >= 1, size >= length]
    emit: _fourier_rows(framed if window is None else framed * unsqueezed(window, 1), None, 0, onesided)
    examples:
      - {signal: "f32[n=2, t=50, 1]", frame_step: 4, window: "const f32[16]"}
      - {signal: "f32[1, t=47, 1]", frame_step: 4, window: "f32[10]", frame_length: 10, onesided: 0}
      - {signal: "f32[2, 20, 2]", frame_step: 3, frame_length: 8, onesided: 0}
      - {signal: "f32[1, 30, 1]", frame_step: "i64[] = [5]", frame_length: "i64[] = [6]"}

  - op: HannWindow
    emit: _cosine_window(size, periodic, output_datatype, [0.5, -0.5])
    examples: [{size: 10}, {size: "i64[] = [7]", periodic: 0}]
  - op: HammingWindow
    emit: _cosine_window(size, periodic, output_datatype, [25 / 46, -21 / 46])
    examples: [{size: 10}, {size: "i32[] = [7]", periodic: 0, output_datatype: 11}]
  - op: HammingWindow
    since: 29
    emit: _cosine_window(size, periodic, output_datatype, [alpha, -beta])
    examples: [{size: 10}, {size: "i64[] = [7]", periodic: 0, alpha: 0.6, beta: 0.3}]
  - op: BlackmanWindow
    emit: _cosine_window(size, periodic, output_datatype, [0.42, -0.5, 0.08])
    examples: [{size: 10}, {size: "i64[] = [7]", periodic: 0}]

  - op: MelWeightMatrix
    let:
      bands, n: "[scalar(num_mel_bins), scalar(dft_length)]"
      # The corners of the triangles, in bins. Even steps in mel are even ratios in 700 + hertz.
      corner(share, low, high, points, rate): |
        ((700 + low) * (((700 + high) / (700 + low)) ** share - 1) + low) * points / rate
      settings: "[lower_edge_hertz, upper_edge_hertz, dft_length + 1, sample_rate]"
      corners:
        cases:
          - name: in double precision
            when: fixed([bands, *settings])
            emit: |
              tensor([floor(corner(i / (bands + 2), *[scalar(x) for x in settings])) for i in range(bands + 2)], 'f32')
          - emit: |
              FLOOR(corner(iota(bands + 2, 'f32') / tensor(bands + 2, 'f32'), *[tensor(x, 'f32') for x in settings]))
      left, centre, right: "[part(corners, 0, i, bands) for i in range(3)]"
      distance: iota(n // 2 + 1, 'f32')[:, None] - centre
      drop: MAXIMUM(-distance / MAXIMUM(centre - left, 1), distance / MAXIMUM(right - centre, 1))
    emit: onnx.Cast(RELU(1 - drop), to=output_datatype)
    examples:
      - {num_mel_bins: 80, dft_length: 400, sample_rate: 16000, lower_edge_hertz: 20.0, upper_edge_hertz: 7600.0}
      - num_mel_bins: i64[] = [6]
        dft_length: i64[] = [32]
        sample_rate: i64[] = [8000]
        lower_edge_hertz: f32[] = [0]
        upper_edge_hertz: f32[] = [4000]
