# GGUF's block formats. The seven that look their values up in large codebooks are refused.
constants:
  # How many elements a block holds.
  _USUAL_BLOCK: 32
  _SUPER_BLOCK: 256
  _OTHER_BLOCKS: {q1_0: 128, q2_0: 64, nvfp4: 64}

macros:
  # Bytes as rows of `run`. Each row gives its lowest fields first, then the next higher ones, and so on.
  _gguf_planes(bytes, width, run):
    let:
      rows: in_groups(bytes, run)
    emit: tensor(ungrouped(joined([byte_field(rows, start, width) for start in range(0, 8, width)], 2)), 'f32')
  # Each factor, and each offset, serves an equal share of a block.
  _gguf_scaled(codes, factors, offsets=None):
    let:
      scaled: in_groups(codes, shape(codes)[1] // shape(factors)[1]) * unsqueezed(factors, 2)
    emit: scaled if offsets is None else scaled - unsqueezed(offsets, 2)

converters:
  - op: DequantizePacked
    let:
      kind: split(format, 'gguf:')[-1]
      # Each row is a block.
      blocks: RESHAPE(x, [rows, count(x) // rows])
      is_super_block: kind[-1] in 'ks' or kind[0] == 't'
      block_size: _SUPER_BLOCK if is_super_block else _OTHER_BLOCKS[kind] if kind in _OTHER_BLOCKS else _USUAL_BLOCK
      rows: prod(shape) // block_size
      bytes(start, length): part(blocks, 1, start, length)
      number(start, type): tensor(BITCAST(bytes(start, bits(type) // 8)[:, None], to=type), 'f32')
      half(start): number(start, 'f16')
      signed(start, length): tensor(BITCAST(bytes(start, length), to='i8'), 'f32')
      planes(start, length, width, run): _gguf_planes(bytes(start, length), width, run)
      field(start, length, first, width): tensor(byte_field(bytes(start, length), first, width), 'f32')
      nibbles(start): planes(start, 16, 4, 16)
      fives(start): nibbles(start + 4) + planes(start, 4, 1, 1) * 16
      looked_up(table, codes): GATHER(tensor(table, 'f32'), tensor(codes, 'i32'))
      levels: "[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]"
      doubled_fp4: "[sign * n for sign in [1, -1] for n in [0, 1, 2, 3, 4, 6, 8, 12]]"
      halved_fp8: |
        [0 if e == 127 else e % 8 / 1024 if e % 128 < 8 else (1 + e % 8 / 8) * 2.0 ** (e % 128 // 8 - 8)
         for e in range(256)]
      # Eight 6-bit scales, or minima: four whole, and four whose top bits stand above those.
      sixes(i): joined([field(4 + 4 * i, 4, 0, 6), field(12, 4, 4 * i, 4) + field(4 + 4 * i, 4, 6, 2) * 16], 1)
      trits(start, length, number): |
        [FLOOR(field(start, length, 0, 8) * 3 ** i % 256 * (3 / 256)) - 1 for i in range(number)]
      decoded:
        cases:
          - {when: prod(shape) == 0, emit: zeros(shape)}
          - {when: kind == 'q4_0', emit: half(0) * (nibbles(2) - 8)}
          - {when: kind == 'q4_1', emit: half(0) * nibbles(4) + half(2)}
          - {when: kind == 'q5_0', emit: half(0) * (fives(2) - 16)}
          - {when: kind == 'q5_1', emit: half(0) * fives(4) + half(2)}
          - {when: kind == 'q8_0', emit: "half(0) * signed(2, 32)"}
          - {when: kind == 'q8_1', emit: "half(0) * signed(4, 32)"}
          - {when: kind == 'q8_k', emit: "number(0, 'f32') * signed(4, 256)"}
          - {when: kind == 'q1_0', emit: "half(0) * (planes(2, 16, 1, 1) * 2 - 1)"}
          - {when: kind == 'q2_0', emit: "half(0) * (planes(2, 16, 2, 1) - 1)"}
          - {when: kind == 'tq2_0', emit: "half(64) * (planes(0, 64, 2, 32) - 1)"}
          - {when: kind == 'iq4_nl', emit: "half(0) * looked_up(levels, nibbles(2))"}
          - when: kind == 'tq1_0'
            emit: half(52) * joined([*trits(0, 32, 5), *trits(32, 16, 5), *trits(48, 4, 4)], 1)
          - when: kind == 'q2_k'
            emit: _gguf_scaled(planes(16, 64, 2, 32), half(80) * field(0, 16, 0, 4), half(82) * field(0, 16, 4, 4))
          - when: kind == 'q3_k'
            emit: |
              _gguf_scaled(planes(32, 64, 2, 32) + planes(0, 32, 1, 32) * 4 - 4,
                          half(108) * (planes(96, 8, 4, 8) + planes(104, 4, 2, 4) * 16 - 32))
          - when: kind == 'q4_k'
            emit: _gguf_scaled(planes(16, 128, 4, 32), half(0) * sixes(0), half(2) * sixes(1))
          - when: kind == 'q5_k'
            emit: |
              _gguf_scaled(planes(48, 128, 4, 32) + planes(16, 32, 1, 32) * 16, half(0) * sixes(0), half(2) * sixes(1))
          - when: kind == 'q6_k'
            emit: _gguf_scaled(planes(0, 128, 4, 64) + planes(128, 64, 2, 32) * 16 - 32, half(208) * signed(192, 16))
          - when: kind == 'iq4_xs'
            emit: |
              _gguf_scaled(looked_up(levels, planes(8, 128, 4, 16)),
                          half(0) * (planes(4, 4, 4, 1) + planes(2, 2, 2, 1) * 16 - 32))
          - when: kind == 'mxfp4'
            emit: looked_up([2.0 ** (e - 128) for e in range(256)], bytes(0, 1)) * looked_up(doubled_fp4, nibbles(1))
          - when: kind == 'nvfp4'
            emit: _gguf_scaled(looked_up(doubled_fp4, planes(4, 32, 4, 8)), looked_up(halved_fp8, bytes(0, 4)))
    when: kind not in ['iq1_s', 'iq1_m', 'iq2_xxs', 'iq2_xs', 'iq2_s', 'iq3_xxs', 'iq3_s']
    emit: onnx.Cast(RESHAPE(decoded, shape), to=output_dtype)
    examples:
      - {x: "u8[0]", format: "gguf:q4_0", shape: [0, 32]}
      - {x: "u8[36] in 0..255", format: "gguf:q4_0", shape: [2, 32]}
      - {x: "u8[40] in 0..255", format: "gguf:q4_1", shape: [2, 32]}
      - {x: "u8[44] in 0..255", format: "gguf:q5_0", shape: [2, 32]}
      - {x: "u8[48] in 0..255", format: "gguf:q5_1", shape: [2, 32]}
      - {x: "u8[68] in 0..255", format: "gguf:q8_0", shape: [2, 32]}
      - {x: "u8[72] in 0..255", format: "gguf:q8_1", shape: [2, 32]}
      - {x: "u8[584] in 0..255", format: "gguf:q8_k", shape: [2, 256]}
      - {x: "u8[36] in 0..255", format: "gguf:q1_0", shape: [2, 128]}
      - {x: "u8[36] in 0..255", format: "gguf:q2_0", shape: [2, 64]}
      - {x: "u8[108] in 0..255", format: "gguf:tq1_0", shape: [2, 256]}
      - {x: "u8[132] in 0..255", format: "gguf:tq2_0", shape: [2, 256]}
      - {x: "u8[36] in 0..255", format: "gguf:iq4_nl", shape: [2, 32]}
      - {x: "u8[168] in 0..255", format: "gguf:q2_k", shape: [2, 256]}
      - {x: "u8[220] in 0..255", format: "gguf:q3_k", shape: [2, 256]}
      - {x: "u8[288] in 0..255", format: "gguf:q4_k", shape: [2, 256]}
      - {x: "u8[352] in 0..255", format: "gguf:q5_k", shape: [2, 256]}
      - {x: "u8[420] in 0..255", format: "gguf:q6_k", shape: [2, 256]}
      - {x: "u8[272] in 0..255", format: "gguf:iq4_xs", shape: [2, 256]}
      - {x: "u8[34] in 0..200", format: "gguf:mxfp4", shape: [2, 32]}
      - {x: "u8[72] in 0..255", format: "gguf:nvfp4", shape: [2, 64]}
