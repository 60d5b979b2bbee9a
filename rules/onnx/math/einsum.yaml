# Einsum as sums, transposes and matrix products. A term is a pair: a tensor, and a label for each of its axes.
macros:
  # The axes under an ellipsis are labelled '.', '..' and so on, counted from the right as broadcasting aligns them.
  _einsum_labels(text, total):
    let:
      parts: split(text, '...')
      hidden: total - len(join(parts))
    emit: "[*parts[0], *['.' * (hidden - i) for i in range(hidden)], *join(parts[1:])]"
  _einsum_sizes(term, labels): "[shape(term[0])[index(term[1], label)] if label in term[1] else 1 for label in labels]"
  _einsum_ordered(term, labels): TRANSPOSE(term[0], [index(term[1], label) for label in labels if label in term[1]])

  _einsum_diagonals(term):
    let:
      x, labels: term
      pairs: "[[index(labels, label), i] for i, label in enumerate(labels) if index(labels, label) < i]"
      others: without(range(rank(x)), pairs[0])
      size: same(*pick(shape(x), pairs[0]))
      squares: RESHAPE(TRANSPOSE(x, [*others, *pairs[0]]), [*pick(shape(x), others), size * size])
    cases:
      - {when: not pairs, emit: term}
      - emit: |
          _einsum_diagonals([GATHER(squares, iota(size) * (size + 1), axis=len(others)),
                            pick(labels, [*others, pairs[0][0]])])

  # The term with only the `wanted` labels; the other axes are summed.
  _einsum_summed(term, wanted):
    let:
      x, labels: term
      axes: "[i for i, label in enumerate(labels) if label not in wanted]"
      is_trivial: surely(prod(pick(shape(x), axes)) == 1)
    emit: "[RESHAPE(x, without(shape(x), axes)) if is_trivial else SUM(x, axes), without(labels, axes)]"

  # The product of two terms, of whose labels only the `wanted` ones are left.
  _einsum_product(first, second, wanted):
    let:
      # An axis of size 1 broadcasts, so the other term's axis can be summed by itself.
      shared: |
        [label for label in first[1] if label in second[1]
         and not surely(1 in [*_einsum_sizes(first, [label]), *_einsum_sizes(second, [label])])]
      a: _einsum_summed(first, [*wanted, *shared])
      b: _einsum_summed(second, [*wanted, *shared])
      inner: "[label for label in shared if label not in wanted]"
      batch: "[label for label in a[1] if label in b[1] and label in wanted]"
      rows: "[label for label in a[1] if label not in b[1]]"
      columns: "[label for label in b[1] if label not in a[1]]"
      labels: "[*batch, *rows, *columns]"
      depth: prod([same(m, n) for m, n in zip(_einsum_sizes(a, inner), _einsum_sizes(b, inner))])
      left: |
        RESHAPE(_einsum_ordered(a, [*batch, *rows, *inner]),
                [*_einsum_sizes(a, batch), *(_einsum_sizes(a, rows) if rows and not batch else
                                            [prod(_einsum_sizes(a, rows))]), depth])
      right: |
        RESHAPE(_einsum_ordered(b, [*batch, *inner, *columns]),
                [*_einsum_sizes(b, batch), depth, prod(_einsum_sizes(b, columns))])
      order: "[label for i, label in enumerate(wanted) if label in labels and index(wanted, label) == i]"
      spread(term): RESHAPE(_einsum_ordered(term, order), _einsum_sizes(term, order))
    cases:
      - when: not inner
        emit: "[spread(a) * spread(b), order]"
      - emit: "[RESHAPE(left @ right, broadcast(_einsum_sizes(a, labels), _einsum_sizes(b, labels))), labels]"

converters:
  - op: Einsum
    let:
      sides: split(join(split(equation, ' ')), '->')
      spelled: "[[x, _einsum_labels(text, rank(x))] for x, text in zip(Inputs, split(sides[0], ','))]"
      every: "[label for x, labels in spelled for label in labels]"
      hidden: max([0, *[len(label) for label in every if label[0] == '.']])
      once: sorted([a for a in every if a[0] != '.' and len([b for b in every if a == b]) == 1])
      named: sides[1] if len(sides) > 1 else join(['...', *once])
      result: _einsum_labels(named, len(join(split(named, '...'))) + (hidden if '...' in named else 0))
      terms: "[_einsum_diagonals(term) for term in spelled]"
      absorb(term, i): _einsum_product(term, terms[i], [*result, *[a for later in terms[i + 1:] for a in later[1]]])
    emit: _einsum_ordered(_einsum_summed(fold(absorb, terms[0], range(1, len(terms))), result), result)
    examples:
      - {Inputs: ["f32[n=2, 3, s=4, 5]", "f32[n=2, 3, t=6, 5]"], equation: "bhqd, bhkd -> bhqk"}
      - {Inputs: ["f32[n=2, s=3, 2, 4]", "const f32[2, 4, 5]"], equation: "bshd,hdo->bso"}
      - {Inputs: ["f32[2, n=3, n=3]"], equation: "...ii->...i"}
      - {Inputs: ["f32[3, 2, 3, 3]"], equation: "ijii->j"}
      - {Inputs: ["f32[2, 3]"], equation: "aB"}
      - {Inputs: ["f32[]"], equation: "->"}
      - {Inputs: ["f32[]", "f32[3]"], equation: ",i->i"}
      - {Inputs: ["f32[4]", "f32[4]"], equation: "i,i"}
      - {Inputs: ["f32[2]", "f32[n=3]"], equation: "i,j->ji"}
      - {Inputs: ["f32[2, 1, 3, 4]", "f32[1, 5, 4, 2]"], equation: "...ij,...jk"}
      - {Inputs: ["f32[2, 1]", "f32[3, 4]"], equation: "ij,jk->ik"}
      - {Inputs: ["f32[2, 3]", "f32[4, 3, 5, 2]", "f32[2, 5]"], equation: "bn,anmz,bm->ba"}
      - {Inputs: ["i64[2, 3] in -90000..90000", "i64[3, 2] in -90000..90000"], equation: "ij,jk"}
