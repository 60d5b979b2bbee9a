# Small steps on numbers, lists and types, for every kind of rule.
macros:
  ceil_div(a, b): -(-a // b) if surely(b < 0) or not surely(b > 0) else (a + b - 1) // b
  clamp(x, low, high): min(max(x, low), high)
  wrapped(position, size): position + size if position < 0 else position  # a negative one counts from the end
  pick(items, positions): "[items[i] for i in positions]"
  inserted(items, position, item): "[*items[:position], item, *items[position:]]"
  replaced(items, position, item): "[*items[:position % len(items)], item, *items[position % len(items) + 1:]]"
  without(items, positions): "[item for i, item in enumerate(items) if i not in [p % len(items) for p in positions]]"
  inverse(order): "[index(order, i) for i in range(len(order))]"
  given(value, default): default if value is None else value
  is_float(x): dtype(x)[0] == 'f'
  is_unsigned(x): dtype(x)[0] == 'u'
  is_number(x): fixed(x) and count(x) == 1
  all_equal(x, value): fixed(x) and bounds(x) == [value, value]
