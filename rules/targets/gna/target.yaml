# Intel's Gaussian & Neural Accelerator, with the limits of version 3.5. Arithmetic reads 16 bits and writes 32, and
# only an activation narrows them again. Reshapes, crops and concats are mere offsets, in steps of 32 elements.
constants:
  GNA_MOST_INPUTS: 2 ** 16 - 8  # of one layer
  GNA_MOST_BATCH: 8  # of an affine layer, and so the most rows that can be interleaved
  GNA_ROW_MULTIPLE: 8  # of the weights in a row
  GNA_BOUNDARY: 32  # the elements in 64 bytes
  GNA_LARGEST_WINDOW: 255  # rows of a kernel, and either side of a pool
  GNA_WIDEST_KERNEL: 256  # on an image; one row of one channel may have 2048

targets:
  gna:
    about: Intel GNA 3.5, on 16-bit data with 32-bit sums.
    extends: accelerator
    device_name: GNA
    writes: [commands]
    alignment: 64
    largest_constant: 33554432
    skips: [fused-activation, integer-deviation]
    quantize: {implied: int16x8, format: gna}
    types: [f32, i16, i32]
    needs:
      real numbers: all([is_float(x) or scales(x) for x in outputs])
      tensors that are not empty: all([count(x) > 0 for x in operands + outputs])
    traits:
      activation: [GNA_PWL]
      view: [RESHAPE, SLICE, CONCATENATION]
      wide_input: -1  # which operand has 32 bits, if any
      output_bits: 16
    accepts:
      GNA_AFFINE, GNA_DIAGONAL, GNA_CONVOLUTION:
        traits: {wide_input: 2, output_bits: 32}
      GNA_AFFINE:
        as: Affine
        needs: {at most 65528 inputs: "shape(filter)[1] <= GNA_MOST_INPUTS"}
        attributes: {inputs: "shape(filter)[1]", outputs: "shape(filter)[0]", batch: "_gna_batch(filter, sizes)"}
      GNA_DIAGONAL:
        as: Diagonal
        needs: {at most 65528 elements: count(x) <= GNA_MOST_INPUTS}
        attributes: {}
      GNA_CONVOLUTION:
        as: Convolution
        needs:
          at most 1024 channels and 8192 filters: shape(x)[3] <= 1024 and shape(filter)[0] <= 8192
          a height and a width of at most 65535: max(shape(x)[1:3]) <= 65535
          a kernel of at most 255 by 256, or of 2048 weights on one row of one channel: |
            (window[0] <= GNA_LARGEST_WINDOW and window[1] <= GNA_WIDEST_KERNEL) or
            (shape(x)[1] == 1 and shape(x)[3] == 1 and window[1] <= 2048)
          a pool of at most 255 by 255, with a stride no larger: |
            all([step <= size <= GNA_LARGEST_WINDOW for step, size in zip(pool_stride, pool)])
          a stride no larger than its kernel: all([step <= size for step, size in zip(stride, window)])
      GNA_PWL: {as: PiecewiseLinear, traits: {wide_input: 0, fused: true}}
      GNA_COPY: {as: Copy}
      TRANSPOSE:
        as: {Interleave: "gna_long_axes(x)[0] <= GNA_MOST_BATCH", Deinterleave: true}
        operands: [x]
        needs: {an axis of at most 8 and one in multiples of 8: gna_interleaves(x)}
      RESHAPE: {as: Reshape, operands: [x]}
      SLICE:
        as: Crop
        operands: [x]
        needs: {one run of elements from a 64-byte boundary on: "fixed(begin) and _gna_is_view(x, begin, result)"}
      CONCATENATION:
        as: Concat
        needs:
          computed parts that follow each other at 64-byte boundaries: |
            prod(shape(result)[:axis]) == 1 and not any([fixed(x) for x in parts]) and
            all([count(x) % GNA_BOUNDARY == 0 for x in parts[:-1]])
        attributes: {}
      # The driver scales floats as it copies them to and from the device.
      QUANTIZE: {as: ScaleInput, attributes: {}}
      DEQUANTIZE: {as: ScaleOutput, needs: {an activation as its input: not fixed(x)}}
      # These become the layers above, once their batch is within the limit.
      FULLY_CONNECTED, CONV_2D, DEPTHWISE_CONV_2D, MAX_POOL_2D:
        needs: {constant weights and the limits of a layer: false}
        traits: {max_batch: 1}
      FULLY_CONNECTED: {traits: {max_batch: 8}}

    edges:
      a layer has room for one activation:
        when: [producer.output_bits == 32, len(consumers) > 1]
        insert: GNA_PWL(x)
      32 bits must be narrowed by an activation:
        when: [producer.output_bits == 32, position != consumer.wide_input]
        insert: GNA_PWL(x)
      16 bits must be widened by a layer:
        when: [not fixed(x), producer.output_bits == 16, position == consumer.wide_input]
        insert: gna_diagonal(x, 1.0, 0.0, shape(x))
        shared: false
      a part of a concat must be written in place:
        when:
          - consumer.op == 'CONCATENATION'
          - |
            producer.view or producer.op in ['input', 'memory'] or
            len([c for c in consumers if c['op'] in ['CONCATENATION', 'memory']]) > 1
        insert: GNA_COPY(x)
        shared: false
      # Its shape does not tell a batch from a stack, [layers, 1, width], or from a cache, [1, frames, width].
      memory takes a batch of 1 only:
        when: [producer.op == 'memory', rank(x) > 1, "min(shape(x)[:2]) > 1"]
      a sum or product on a whole state takes a batch of 1 only:  # a stack is read layer by layer
        when:
          - consumer.op == 'GNA_DIAGONAL'
          - any([_gna_holds(x, held) and rank(held) > 1 and shape(held)[0] > 1 for held in state])
      a layer on the rows of a state takes a batch of 1 only:
        when:
          - consumer.op == 'GNA_AFFINE' and position == 1
          - _gna_batch(x, shape(consumer.result)) > 1
          - any([_gna_batch(x, shape(consumer.result)) in shape(held)[:-1] for held in state])
      memory shares its bytes with nothing:
        when: (producer.view and consumer.op == 'memory') or (producer.op == 'memory' and consumer.view)
        insert: GNA_COPY(x)
      an output must be written by a layer:
        when:
          - consumer.op in ['output', 'memory']
          - producer.op in ['input', 'memory'] or (producer.view and not _gna_is_written(x))
        insert: GNA_COPY(x)

traits:
  sums_products:
    about: Gives 32-bit sums of products of `x` and `filter`, plus a 32-bit `bias`. Any of the three may be computed.
    operands: {x: any, filter: any, bias: any}
    dtype: "'f32'"
  follows_curve:
    about: Narrows sums by a curve, which the number format fits to what the op means and stores as `segments`.

# Rows of weights are padded with zeros to a multiple of 8, so whatever lies behind x counts for nothing.
ops:
  GNA_AFFINE:  # x is read as [inputs, batch], and the result is [outputs, batch] under the given sizes
    traits: [sums_products]
    options: {sizes: null}
    shape: sizes
    means: _gna_affine_means(RESHAPE(x, [-1, _gna_batch(filter, sizes)]), filter, bias, sizes)
  GNA_DIAGONAL:  # on equally many elements, whatever their shapes
    traits: [sums_products]
    options: {sizes: null}
    shape: sizes
    means: RESHAPE(x, sizes) * RESHAPE(filter, sizes) + RESHAPE(bias, sizes)
  GNA_CONVOLUTION:  # on one NHWC image, padded equally on both sides, and then the largest of each pool
    traits: [sums_products]
    options: {window: null, stride: [1, 1], pads: [0, 0], pool: [1, 1], pool_stride: [1, 1]}
    shape: |
      [1, *[_gna_pooled_size(*axis) for axis in zip(shape(x)[1:3], pads, window, stride, pool, pool_stride)],
       shape(filter)[0]]
    means: _gna_pooled(_gna_convolution_means(x, filter, bias, window, stride, pads), pool, pool_stride)
  GNA_PWL:
    traits: [follows_curve]
    operands: {x: any, segments: i32}
    defaults: {segments: None}
    options: {function: identity, parameters: []}
    dtype: "'f32'"
    shape: shape(x)
    means: GNA_CURVES[function].means(x, *parameters)
  GNA_COPY:
    operands: {x: any}
    dtype: "'f32'"
    shape: shape(x)
    means: copied(x)

macros:
  _gna_batch(filter, sizes): prod(sizes) // shape(filter)[0]
  _gna_affine_means(columns, filter, bias, sizes): |
    RESHAPE(BATCH_MATMUL(filter[:, :shape(columns)[0]], columns) + RESHAPE(bias, [-1, 1]), sizes)
  _gna_pooled(x, pool, stride): x if pool + stride == [1] * 4 else MAX_POOL_2D(x, window=pool, stride=stride)
  _gna_pooled_size(size, pad, window, stride, pool, pool_stride):
    let:
      convolved: (size + 2 * pad - window) // stride + 1
    emit: (convolved - pool) // pool_stride + 1
  _gna_convolution_means(x, rows, bias, window, stride, pads):
    let:
      channels: shape(x)[3]
      filter: RESHAPE(rows[:, :prod(window) * channels], [-1, *window, channels])
    emit: CONV_2D(pad_spatial(x, pads, pads), filter, bias, stride=stride)

  gna_long_axes(x):
    about: The sizes of x that are above 1.
    emit: "[size for size in shape(x) if size > 1]"
  gna_interleaves(x):
    about: Whether x is a matrix that the GNA can transpose.
    let:
      sizes: sorted(gna_long_axes(x))
      batch, length: sizes
    emit: len(sizes) == 2 and batch <= GNA_MOST_BATCH and length % GNA_ROW_MULTIPLE == 0 and length <= GNA_MOST_INPUTS
  _gna_is_view(x, begin, result):
    let:
      cut: max([0, *[i for i in range(rank(x)) if shape(x)[i] != shape(result)[i]]])
      offset: sum([first * prod(shape(x)[i + 1:]) for i, first in enumerate(flat(begin))])
    emit: prod(shape(result)[:cut]) == 1 and offset % GNA_BOUNDARY == 0
  _gna_holds(x, held): |
    x is held or (made_by(x, 'QUANTIZE', 'RESHAPE', 'GNA_COPY') and _gna_holds(operand(x, 'x'), held))
  _gna_is_written(x):
    cases:
      - match: {x: ["RESHAPE(source, _)", "SLICE(source, *_)"]}
        emit: _gna_is_written(source)
      - emit: made_by(x, 'GNA_PWL', 'GNA_COPY', 'TRANSPOSE', 'CONCATENATION', 'sums_products')
