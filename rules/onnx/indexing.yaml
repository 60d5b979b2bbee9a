converters:
  - op: Gather
    cases:
      - when: [rank(indices) == 0, known(indices)]  # a slice is delegated, and follows any layout
        emit: squeezed(part(data, axis, wrapped(values(indices), shape(data)[axis]), 1), axis)
      - emit: GATHER(data, from_start(indices, shape(data)[axis]), axis=axis % rank(data))
