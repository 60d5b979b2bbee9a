# Einsum as sums, transposes and matrix products. A term is a record: a `tensor`, and `labels` for its axes.
macros:
  # The axes under an ellipsis are labelled '.', '..' and so on, counted from the right as broadcasting aligns them.
  _einsum_labels(text, total):
    let:
      parts: split(text, '...')
      hidden: total - len(join(parts))
    emit: "[*parts[0], *['.' * (hidden - i) for i in range(hidden)], *join(parts[1:])]"
  # The size for each label, or 1 if the term lacks it.
  _einsum_sizes(term, labels): |
    [shape(term.tensor)[index(term.labels, label)] if label in term.labels else 1 for label in labels]
  _einsum_ordered(term, labels): |
    TRANSPOSE(term.tensor, [index(term.labels, label) for label in labels if label in term.labels])

  # The term with each label once: a label that repeats stands for a diagonal.
  _einsum_diagonals(term):
    let:
      x: term.tensor
      pairs: "[[index(term.labels, label), i] for i, label in enumerate(term.labels) if index(term.labels, label) < i]"
      pair: pairs[0]
      others: without(range(rank(x)), pair)
      size: same(*pick(shape(x), pair))
      squares: RESHAPE(TRANSPOSE(x, [*others, *pair]), [*pick(shape(x), others), size * size])
      diagonal: GATHER(squares, iota(size) * (size + 1), axis=len(others))
    cases:
      - {when: not pairs, emit: term}
      - emit: _einsum_diagonals(record(tensor=diagonal, labels=pick(term.labels, [*others, pair[0]])))

  # The term with only the `wanted` labels; the other axes are summed.
  _einsum_summed(term, wanted):
    let:
      x: term.tensor
      axes: "[i for i, label in enumerate(term.labels) if label not in wanted]"
      is_trivial: surely(prod(pick(shape(x), axes)) == 1)
      summed: RESHAPE(x, without(shape(x), axes)) if is_trivial else SUM(x, axes)
    emit: record(tensor=summed, labels=without(term.labels, axes))

  # The product of two terms, of whose labels only the `wanted` ones are left.
  _einsum_product(first, second, wanted):
    let:
      # An axis of size 1 broadcasts, so the other term's axis can be summed by itself.
      broadcasts(label): surely(1 in [*_einsum_sizes(first, [label]), *_einsum_sizes(second, [label])])
      shared: "[label for label in first.labels if label in second.labels and not broadcasts(label)]"
      a: _einsum_summed(first, [*wanted, *shared])
      b: _einsum_summed(second, [*wanted, *shared])
      contracted: "[label for label in shared if label not in wanted]"
      batch: "[label for label in a.labels if label in b.labels and label in wanted]"
      rows: "[label for label in a.labels if label not in b.labels]"
      columns: "[label for label in b.labels if label not in a.labels]"
      labels: "[*batch, *rows, *columns]"
    cases:
      - name: elementwise
        when: not contracted
        let:
          order: "[label for i, label in enumerate(wanted) if label in labels and index(wanted, label) == i]"
          spread(term): RESHAPE(_einsum_ordered(term, order), _einsum_sizes(term, order))
        emit: record(tensor=spread(a) * spread(b), labels=order)
      - name: matrix product
        let:
          depth: prod([same(m, n) for m, n in zip(_einsum_sizes(a, contracted), _einsum_sizes(b, contracted))])
          # Without a batch, the right matrix broadcasts over any number of axes of rows.
          heights: _einsum_sizes(a, rows) if rows and not batch else [prod(_einsum_sizes(a, rows))]
          width: prod(_einsum_sizes(b, columns))
          left: RESHAPE(_einsum_ordered(a, [*batch, *rows, *contracted]), [*_einsum_sizes(a, batch), *heights, depth])
          right: RESHAPE(_einsum_ordered(b, [*batch, *contracted, *columns]), [*_einsum_sizes(b, batch), depth, width])
          sizes: broadcast(_einsum_sizes(a, labels), _einsum_sizes(b, labels))
        emit: record(tensor=RESHAPE(left @ right, sizes), labels=labels)

converters:
  - op: Einsum
    let:
      sides: split(join(split(equation, ' ')), '->')
      operands: |
        [record(tensor=x, labels=_einsum_labels(text, rank(x))) for x, text in zip(Inputs, split(sides[0], ','))]
      labels_of(terms): "[label for term in terms for label in term.labels]"
      every: labels_of(operands)
      ellipsis_rank: max([0, *[len(label) for label in every if label[0] == '.']])
      # Without an arrow, the result has the ellipsis and then the labels that occur once, in alphabetical order.
      once: sorted([a for a in every if a[0] != '.' and len([b for b in every if a == b]) == 1])
      output: sides[1] if len(sides) > 1 else join(['...', *once])
      result: _einsum_labels(output, len(join(split(output, '...'))) + (ellipsis_rank if '...' in output else 0))
      terms: "[_einsum_diagonals(term) for term in operands]"
      times_term(product, i): _einsum_product(product, terms[i], [*result, *labels_of(terms[i + 1:])])
    emit: _einsum_ordered(_einsum_summed(fold(times_term, terms[0], range(1, len(terms))), result), result)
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
