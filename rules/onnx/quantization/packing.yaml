# Codes of a few bits, packed into bytes and words. All work on the last axis, least significant first.
macros:
  in_groups(x, size):
    about: x with its last axis split into groups of `size`.
    emit: RESHAPE(x, [*shape(x)[:-1], shape(x)[-1] // size, size])
  ungrouped(x):
    about: x with its last two axes merged.
    emit: RESHAPE(x, [*shape(x)[:-2], shape(x)[-2] * shape(x)[-1]])
  # Each number as `length` digits.
  _to_digits(x, radix, length):
    let:
      powers: "[min(radix ** i, 2 ** 63 - 1) for i in range(length + 1)]"
      wide: tensor(unsqueezed(x, -1), 'i64')
      # There is no division in 64 bits, but a digit times its power divides well enough in float.
      worth: wide % tensor(powers[1:], 'i64') - wide % tensor(powers[:-1], 'i64')
    cases:
      - when: powers[-1] <= INT32_MAX
        emit: ungrouped(tensor(unsqueezed(x, -1), 'i32') // tensor(powers[:-1], 'i32') % radix)
      - emit: ungrouped(tensor(ROUND(tensor(worth, 'f32') / tensor(powers[:-1], 'f32')), 'i32'))
  # `number` numbers, each from `length` digits. Missing digits are zero.
  _from_digits(x, radix, length, number):
    let:
      type: "'i32' if radix ** length <= INT32_MAX else 'i64'"
      groups: RESHAPE(fitted_to(tensor(x, type), number * length), [*shape(x)[:-1], number, length])
    emit: SUM(groups * tensor([radix ** i for i in range(length)], type), [rank(x)])
  # The fields of each byte, one at a time, so that large constants fold.
  byte_field(x, start, width):
    about: The `width` bits of each byte from bit `start` on.
    emit: tensor(tensor(x, 'i32') // 2 ** start % 2 ** width, 'u8')
  byte_fields(x, width):
    about: Each byte unpacked into fields of `width` bits, the lowest first.
    emit: ungrouped(stacked([byte_field(x, start, width) for start in range(0, 8, width)], -1))
  # The radix, the number of codes in a group, and the bits that a group takes.
  _packing_plan(bits, radix, group_size): |
    [2 ** bits, 1, bits] if bits else
    [radix, group_size, min([n for n in range(64) if 2 ** n >= radix ** group_size])]

converters:
  - op: Pack
    let:
      base, group, width: _packing_plan(bits, radix, group_size)
      word: 8 if output_type == 2 else 32
      groups: ceil_div(shape(X)[axis], group)
      stream(x): _to_digits(_from_digits(x, base, group, groups), 2, width)
      words(x): tensor(_from_digits(stream(x), 2, word, ceil_div(groups * width, word)), onnx_type(output_type))
    emit: along(axis, words, X)
    examples:
      - {X: "u8[n=2, k=7] in 0..7", bits: 3}
      - {X: "u8[9, 2] in 0..31", bits: 5, axis: 0, output_type: 12}
      - {X: "u8[2, 7] in 0..2", radix: 3, group_size: 5}
      - {X: "u8[2, 45] in 0..2", radix: 3, group_size: 39}
      - {X: "u8[2, 0]", bits: 2}

  - op: Unpack
    let:
      base, group, width: _packing_plan(bits, radix, group_size)
      length: scalar(count)
      bytes(x): x if dtype(x) == 'u8' else ungrouped(BITCAST(x, to='u8'))
      numbers(x): _from_digits(_to_digits(bytes(x), 2, 8), 2, width, ceil_div(length, group))
      first(x): part(x, -1, 0, length)
    cases:
      - name: whole codes in each byte
        when: [bits, 8 % bits == 0]
        emit: "along(axis, lambda x: first(byte_fields(bytes(x), bits)), X)"
      - emit: "along(axis, lambda x: tensor(first(_to_digits(numbers(x), base, group)), 'u8'), X)"
    examples:
      - {X: "u8[n=2, 3] in 0..255", count: 7, bits: 3}
      - {X: "u8[3, 2] in 0..255", count: "i64[] = [5]", bits: 4, axis: 0}
      - {X: "u32[2, 2] in 0..4294967295", count: 11, bits: 5}
      - {X: "u8[2, 2] in 0..242", count: 7, radix: 3, group_size: 5}
      - {X: "u8[8] = [201, 77, 255, 3, 129, 250, 99, 20]", count: 39, radix: 3, group_size: 39}
