# Small steps on numbers, lists and types, for every kind of rule.
constants:
  INT32_MAX: 2 ** 31 - 1
  FLOAT_INTEGERS: 2 ** 24  # float32 holds every integer up to this
  FAR_INDEX: 2 ** 30  # beyond any open axis, and yet safe to add to in i32

macros:
  ceil_div(a, b):
    about: a / b, rounded up.
    emit: -(-a // b) if surely(b < 0) or not surely(b > 0) else (a + b - 1) // b
  clamp(x, low, high):
    about: A number or a size, kept from `low` to `high`.
    emit: min(max(x, low), high)
  wrapped(position, size):
    about: A position counted from the start, where a negative one counts from the end.
    emit: position + size if position < 0 else position
  pick(items, positions):
    about: The items at these positions.
    emit: "[items[i] for i in positions]"
  inserted(items, position, item):
    about: The list with one more item, before `position`.
    emit: "[*items[:position], item, *items[position:]]"
  replaced(items, position, item):
    about: The list with another item at `position`.
    emit: "[*items[:position % len(items)], item, *items[position % len(items) + 1:]]"
  without(items, positions):
    about: The list without the items at these positions.
    emit: "[item for i, item in enumerate(items) if i not in [p % len(items) for p in positions]]"
  inverse(order):
    about: The permutation that undoes `order`.
    emit: "[index(order, i) for i in range(len(order))]"
  given(value, default):
    about: The value, or the default if it is None.
    emit: default if value is None else value
  is_float(x):
    about: Whether a tensor has a float type.
    emit: dtype(x)[0] == 'f'
  is_unsigned(x):
    about: Whether a tensor has an unsigned integer type.
    emit: dtype(x)[0] == 'u'
  is_number(x):
    about: Whether a tensor is a constant with one element.
    emit: fixed(x) and count(x) == 1
  all_equal(x, value):
    about: Whether a tensor is a constant whose elements all equal `value`.
    emit: fixed(x) and bounds(x) == [value, value]
