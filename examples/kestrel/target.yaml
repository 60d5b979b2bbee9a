# The Kestrel, a made-up NPU. docs/recipes/new-npu.md walks through this file.
extends: builtin

targets:
  kestrel:
    about: A made-up int8 NPU with 512 kB of SRAM, images in blocks of 32 channels, and shifts for scales.
    extends: accelerator
    writes: [commands, stream]
    rewrites_of: [any-device]
    types: [i8]
    max_rank: 4
    needs: {a batch of 1: "all([count(t) == prod(shape(t)[1:]) for t in outputs])"}
    quantize:
      implied: int8
      io_type: int8
      symmetric: true
      power_of_two: true
      accumulator: 32
      rounding: half_up

    alignment: 32
    memories:
      sram: {size: 512000}
      arena: {base: 1073741824}      # 0x40000000, in DRAM
      constants: {base: 2147483648}  # 0x80000000, likewise
    layouts: NC/32HW32

    dma:
      loops: 3
      transposes: true
      cycles: 32 + prod(counts) * ceil_div(length, 16)
      encoding:
        u8 opcode: 1
        u24 length: length
        u32 source: source
        u32 target: target
        u32[3] counts: counts
        u32[3] source_strides: source_strides
        u32[3] target_strides: target_strides

    accepts:
      CONV_2D, CONV_POOL, DEPTHWISE_CONV_2D:
        needs:
          a window of at most 15: max(shape(filter)[1:3]) <= 15
          no dilation: dilation == [1, 1]
        tables: &shifts
          shifts: layer_shifts(x, filter, result)
        encoding:
          - u4 opcode: 3 if op == 'DEPTHWISE_CONV_2D' else 2
            u2 pool: pool_size(op)
            u2 x_layout: layout_code(layout(x))
            u4[2] window: shape(filter)[1:3]
            u4[2] stride: stride
            u4[2] margins: margins(x, shape(filter)[1:3], stride, padding)
          - &images
            u32 x: address(x)
            u32 result: address(result)
            u16[3] x_sizes: image_sizes(x)
            u16[3] result_sizes: image_sizes(result)
          - &weights
            u32 filter: address(filter)
            u32 bias: address(bias)
            u32 shifts: address(shifts)
          - &clamp
            i8[2] clamp: clamp_codes(activation, result)
      CONV_2D, CONV_POOL:
        as: conv
        needs: {no groups: "shape(x)[3] == shape(filter)[3]"}
        layouts: {x: [NC/32HW32, NHWC], result: NC/32HW32}  # so that a picture's 3 channels need no block of 32
        packs: &filled_filters
          filter:
            pack: filled_to_32(filter)
            unpack: unfilled(packed, shape(filter))
        cycles: 64 + pixels(result) * pool_size(op) ** 2 * blocks(result) * blocks(x) * prod(shape(filter)[1:3])
      DEPTHWISE_CONV_2D:
        as: depthwise
        needs: {one filter for each channel: depth_multiplier == 1}
        cycles: 64 + pixels(result) * blocks(result) * prod(shape(filter)[1:3])
      FULLY_CONNECTED:  # a convolution of one pixel
        as: conv
        needs: {a bias and rows without further axes: bias is not None and rank(x) == rank(result) == 2}
        tables: *shifts
        packs: *filled_filters
        cycles: 64 + count(filter) / 16  # it waits for its weights
        encoding:
          - {u4 opcode: 2, u2 pool: 1, u2 x_layout: 0, "u4[6] window_stride_margins": [1, 1, 1, 1, 0, 0]}
          - *images
          - *weights
          - *clamp
      ADD:
        as: add
        needs: {two computed operands of one shape: "shape(x) == shape(y) and not fixed(x) and not fixed(y)"}
        cycles: 32 + pixels(result) * blocks(result)
        encoding:
          - u8 opcode: 4
            i8 x_shift: exponent(x) - exponent(result)
            i8 y_shift: exponent(y) - exponent(result)
            u8 unused: 0
          - *images
          - u32 y: address(y)
          - *clamp
      RELU, RELU6, QUANTIZE:
        as: rescale
        cycles: 32 + pixels(result) * blocks(result)
        encoding:
          - {u8 opcode: 5, i8 shift: exponent(x) - exponent(result), u16 unused: 0}
          - *images
          - i8[2] clamp: clamp_codes(op, result)
      MAX_POOL_2D:
        as: max_pool
        needs: {a window of at most 15: max(window) <= 15}
        cycles: 32 + pixels(result) * blocks(result) * prod(window)
        encoding:
          - u8 opcode: 6
            u4[2] window: window
            u4[2] stride: stride
            u4[2] margins: margins(x, window, stride, padding)
          - *images
          - *clamp
      MEAN:
        as: mean
        needs: {the two axes of an image: "rank(x) == 4 and sorted([axis % 4 for axis in flat(axes)]) == [1, 2]"}
        operands: [x]
        cycles: 32 + pixels(x) * blocks(x)
        encoding:
          - {u8 opcode: 7, i8 shift: exponent(x) - exponent(result), u16 unused: 0}
          - *images
      PAD:
        as: pad
        needs: {margins around an image: "rank(x) == 4 and values(pads)[0] == values(pads)[3] == [0, 0]"}
        operands: [x]
        cycles: 32 + pixels(result) * blocks(result)
        encoding:
          - u8 opcode: 8
            u12[2] margins: "[before for before, _ in values(pads)[1:3]]"
          - *images

    stream:
      word: 32
      header:
        u32 magic: 1414743371  # KEST
        u32 commands: commands
        u32 arena: used['arena']
        u16 inputs: len(inputs)
        u16 outputs: len(outputs)
        u32[] ports: "[n for x in [*inputs, *outputs] for n in [address(x), count(x)]]"
    templates:
      .h: model.h.j2

ops:
  CONV_POOL:  # the convolution unit can hand its clamped results to a 2 by 2 max pool
    traits: [windowed, weighted]
    operands: {x: T, filter: T, bias: T}
    options: {dilation: [1, 1], activation: NONE}
    shape: |
      [shape(x)[0], *[n // 2 for n in windows(x, shape(filter)[1:3], stride, dilation, padding)], shape(filter)[0]]
    means: |
      MAX_POOL_2D(CONV_2D(x, filter, bias, padding=padding, stride=stride, dilation=dilation, activation=activation),
                  window=[2, 2], stride=[2, 2])
    multiplications: 4 * count(result) * prod(shape(filter)[1:])
    tiling:
      halo:
        x: "[halo(0), *pooled_halos(window_halo(x, shape(filter)[1:3], stride, dilation, padding)[1:]), halo(None)]"
        filter: channel_halo(result, 0)
        bias: channel_halo(result, 0)

quantization:
  CONV_POOL:
    types: [i8]
    narrow: [filter]
    bias: {i8: i32}
    homogeneous: activation in ['NONE', 'RELU']

rewrites:
  - name: kestrel-conv-pool
    targets: [kestrel]
    stage: finish
    match: MAX_POOL_2D(CONV_2D(x, w, b, padding=p, stride=s, activation=a), window=[2, 2], stride=[2, 2])
    when: ["shape(x)[3] == shape(w)[3]", "max(shape(w)[1:3]) <= 15"]
    emit: CONV_POOL(x, w, b, padding=p, stride=s, activation=a)
    examples:
      - {x: "f32[1, 8, 8, 3]", w: "const f32[4, 3, 3, 3]", b: "const f32[4]", p: SAME, s: [1, 1], a: RELU}

macros:
  # Sizes
  image_sizes(x): shape(x)[1:] if rank(x) == 4 else [1, 1, count(x)]
  pixels(x): prod(image_sizes(x)[:2])
  blocks(x): ceil_div(image_sizes(x)[2], 32)
  pool_size(op): 2 if op == 'CONV_POOL' else 1
  layout_code(name): index(['NCHW32c', 'NHWC'], name)
  margins(x, window, stride, padding): "[h.before for h in window_halo(x, window, stride, [1, 1], padding)[1:]]"
  pooled_halos(halos): "[halo(h.axis, h.window + h.stride, 2 * h.stride, h.before) for h in halos]"

  # Scales
  log2(scale): round(log(scale) / log(2))
  exponent(x): log2(scales(x)[0])
  layer_shifts(x, filter, result):  # to the right, for each channel
    let:
      common: exponent(result) - exponent(x)
      shifts: "[common - log2(scale) for scale in scales(filter)]"
    emit: tensor(shifts * (shape(result)[-1] // len(shifts)), 'i8')
  clamp_codes(activation, result):
    let:
      ends: "[[0, inf], [0, 6], [-1, 1], [-inf, inf]][index(['RELU', 'RELU6', 'RELU_N1_TO_1', activation], activation)]"
    emit: "[floor(min(max(end / scales(result)[0], -128), 127) + 0.5) for end in ends]"

  # Weights: [filters, ..., channels] is stored as [filters, ..., channels filled up to a multiple of 32]
  filled_to_32(w): PAD(w, [*[[0, 0]] * (rank(w) - 1), [0, -shape(w)[-1] % 32]])
  unfilled(packed, sizes): SLICE(packed, [0] * len(sizes), sizes)
