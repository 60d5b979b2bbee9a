# Loss functions.
converters:
  - op: NegativeLogLikelihoodLoss
    let:
      samples: count(target)
      counts: FILL(shape(target), True) if ignore_index is None else tensor(target, 'i64') != ignore_index
      labels: target if ignore_index is None else SELECT_V2(counts, target, 0)
      rows: RESHAPE(channels_last(input), [samples, shape(input)[1]])
      picked: RESHAPE(GATHER(rows, RESHAPE(labels, [samples, 1]), axis=1, batch_dims=1), shape(target))
      weights: tensor(counts, 'f32') if weight is None else SELECT_V2(counts, GATHER(weight, labels), 0)
      losses: SELECT_V2(counts, -picked, 0) * weights  # what is ignored may be infinite
      total(x): onnx.ReduceSum(x, keepdims=0)
    cases:
      - {when: reduction == 'none', emit: losses}
      - {when: reduction == 'sum', emit: total(losses)}
      - {when: reduction == 'mean', emit: total(losses) / total(weights)}
    examples:
      - {input: "f32[n=3, 5]", target: "i64[n=3] in 0..4"}
      - {input: "f32[2, 3, 4]", target: "i64[2, 4] in -1..2", weight: "f32[3] in 0.1..1", ignore_index: -1}
      - {input: "f32[2, 3, 4, 2]", target: "i64[2, 4, 2] in 0..2", ignore_index: 1, reduction: none}
      - {input: "f32[3, 5]", target: "i64[3] in 0..4", weight: "f32[5]", reduction: sum}
  - op: SoftmaxCrossEntropyLoss
    let:
      logarithms: onnx.LogSoftmax(scores, axis=1)
    emit:
      output: |
        onnx.NegativeLogLikelihoodLoss(logarithms, labels, weights, ignore_index=ignore_index, reduction=reduction)
      log_prob: logarithms
    examples:
      - {scores: "f32[n=3, 5] in -200..200", labels: "i64[n=3] in 0..4"}
      - {scores: "f32[2, 3, 4]", labels: "i64[2, 4] in 0..2", weights: "f32[3]", ignore_index: 2, reduction: none,
         output_count: 2}
