# TensorRT's and mmdeploy's plugins for non-maximum suppression. Each gives a fixed number of rows for each image.
constants:
  _DROPPED: -2.0 ** 127  # the score of a box that takes no part
  _MOST_CANDIDATES: 5000  # of an image, in EfficientNMS on a desktop GPU

macros:
  # Drops all but the `most` greatest scores along the last axis.
  _greatest(scores, most):
    cases:
      - {when: "most <= 0 or shape(scores)[-1] <= most", emit: scores}
      - let:
          least: part(TOPK_V2(scores, min(most, shape(scores)[-1]))[0], -1, min(most, shape(scores)[-1]) - 1, 1)
        emit: SELECT_V2(scores >= least, scores, _DROPPED)
  # Scores of [images, boxes, classes], as [images, classes, boxes] and with only those that pass.
  _candidates(scores, passes, background): |
    swapped_last(SELECT_V2(passes if background < 0 else passes & (iota(shape(scores)[2]) != background), scores,
                           _DROPPED))

  # The `rows` best boxes of each image that no better one of their class overlaps by more than `overlap`.
  # Boxes are [images, boxes, 1 or classes, 4], and `extents(boxes)` is what counts for overlaps.
  _detections(boxes, extents, scores, overlap, rows):
    let:
      images, classes, total: shape(scores)
      kinds: shape(boxes)[2]
      by_kind: moved_axis(boxes, 2, 1)
      groups: images * kinds  # each has boxes of its own
      selected: |
        onnx.NonMaxSuppression(extents(RESHAPE(by_kind, [groups, total, 4])),
                               RESHAPE(scores, [groups, classes // kinds, total]), [rows], [overlap], [_DROPPED])
      places: SUM(tensor(selected, 'i32') * tensor([classes // kinds * total, total, 1], 'i32'), [1], keep_dims=True)
      # A place before all others keeps the indices from being empty.
      marked: PAD(places + 1, [[1, 0], [0, 0]])
      marks: SCATTER_ND(marked, FILL(shape(marked)[:1], 1.0), [count(scores) + 1])[1:]
      survivors: RESHAPE(SELECT_V2(RESHAPE(marks, shape(scores)) > 0, scores, _DROPPED), [images, classes * total])
      best, order: TOPK_V2(PADV2(survivors, [[0, 0], [0, rows]], _DROPPED), rows)
      is_found: best > _DROPPED
      own: SELECT_V2(is_found, order, 0)
      places_in_image: own % tensor(kinds * total, 'i32')
      corners: GATHER(RESHAPE(by_kind, [images, kinds * total, 4]), places_in_image, axis=1, batch_dims=1)
    emit: |
      record(is_found=is_found, scores=best, classes=own // tensor(total, 'i32'), places=places_in_image,
             boxes=SELECT_V2(unsqueezed(is_found, 2), corners, 0.0))
  _found_count(found): SUM(tensor(found.is_found, 'i32'), [1], keep_dims=True)

  # A box whose corners are the wrong way round overlaps nothing.
  _upright(boxes):
    let:
      near, far: pieces(boxes, -1, [2, 2])
    emit: joined([near, MAXIMUM(near, far)], -1)
  # A box covers the pixels of both of its corners.
  _inclusive(boxes):
    let:
      corners: pieces(boxes, -1, [2, 2])
    emit: joined([MINIMUM(*corners), MAXIMUM(*corners) + 1], -1)
  _batched_detections(boxes, extents, scores, background, floor, overlap, most, rows, clips):
    let:
      candidates: _greatest(_candidates(scores, scores > floor, background), most)
      found: _detections(boxes, extents, candidates, overlap, rows)
    emit: |
      record(found, boxes=RELU_0_TO_1(found.boxes) if clips else found.boxes,
             scores=SELECT_V2(found.is_found, found.scores, 0.0), classes=SELECT_V2(found.is_found, found.classes, -1))

converters:
  - op: EfficientNMS_TRT
    aliases: [TRT.EfficientNMS_TRT, trt.plugins.EfficientNMS_TRT]
    inputs: [boxes, scores, anchors]
    attributes: {score_threshold: 0.5, iou_threshold: 0.5, max_output_boxes: 100, background_class: -1, box_coding: 0,
                 score_activation: 0, class_agnostic: 0, plugin_version: null, plugin_namespace: null}
    outputs: [num_detections, detection_boxes, detection_scores, detection_classes]
    ignores: [plugin_version, plugin_namespace]
    let:
      images, total, classes: shape(scores)[:3]
      halves(x): pieces(x if rank(x) == 4 else unsqueezed(x, 2), 3, [2, 2])
      ordered(pair): "[MINIMUM(*pair), MAXIMUM(*pair)]"
      head, rest: halves(boxes)
      anchor_head, anchor_rest: halves(anchors)
      centre, sides: "[head, rest] if anchors is None else [head * anchor_rest + anchor_head, anchor_rest * EXP(rest)]"
      corners:
        cases:
          - {when: box_coding, emit: "[centre - sides * 0.5, centre + sides * 0.5]"}
          - {when: anchors is None, emit: "[head, rest]"}
          - emit: "[a + b for a, b in zip(ordered(halves(boxes)), ordered(halves(anchors)))]"
      chances: RESHAPE(LOGISTIC(scores) if score_activation else scores, [images, total, classes])
      passing: _candidates(RESHAPE(scores, shape(chances)), chances >= score_threshold, background_class)
      candidates: _greatest(RESHAPE(passing, [images, classes * total]), _MOST_CANDIDATES)
      decoded: joined(corners, 3)
      overlap: iou_threshold * (1 - 2.0 ** -23)  # an overlap that equals the threshold suppresses
      suppressed(own_boxes, own_scores): "_detections(own_boxes, lambda x: x, own_scores, overlap, max_output_boxes)"
      # Without classes, each class of a box competes as a box of its own.
      all_boxes: RESHAPE(BROADCAST_TO(moved_axis(decoded, 2, 1), [images, classes, total, 4]), [images, -1, 1, 4])
      found: |
        suppressed(all_boxes, candidates[:, None]) if class_agnostic else
        suppressed(decoded, RESHAPE(candidates, shape(passing)))
    emit:
      num_detections: _found_count(found)
      detection_boxes: found.boxes
      detection_scores: SELECT_V2(found.is_found, LOGISTIC(found.scores) if score_activation else found.scores, 0.0)
      detection_classes: found.places // tensor(total, 'i32') if class_agnostic else found.classes
    examples:
      - {boxes: "f32[1, 3, 4] = [0, 0, 2, 2, 0, 0, 2, 1, 5, 5, 6, 6]", max_output_boxes: 4,
         scores: "f32[1, 3, 2] = [0.9, 0, 0.8, 0.7, 0.5, 0.4]", num_detections: "i32[1, 1] = [3]",
         detection_boxes: "f32[1, 4, 4] = [0, 0, 2, 2, 0, 0, 2, 1, 5, 5, 6, 6, 0, 0, 0, 0]",
         detection_scores: "f32[1, 4] = [0.9, 0.7, 0.5, 0]", detection_classes: "i32[1, 4] = [0, 1, 0, 0]"}

  - op: BatchedNMSDynamic_TRT
    aliases: [TRT.BatchedNMSDynamic_TRT]
    inputs: [boxes, scores]
    attributes: {shareLocation: 1, numClasses: null, backgroundLabelId: -1, topK: null, keepTopK: null, clipBoxes: 1,
                 scoreThreshold: null, iouThreshold: null, isNormalized: 1, caffeSemantics: 1, scoreBits: 16,
                 plugin_version: null, plugin_namespace: null}
    outputs: [num_detections, nmsed_boxes, nmsed_scores, nmsed_classes]
    ignores: [shareLocation, numClasses, scoreBits, plugin_version, plugin_namespace]  # the shapes tell the first two
    when: isNormalized or caffeSemantics  # otherwise its areas count a pixel more than its overlaps do
    let:
      extents(x): x if isNormalized else _inclusive(x)
      found: |
        _batched_detections(boxes, extents, RESHAPE(scores, shape(scores)[:3]), backgroundLabelId, scoreThreshold,
                            iouThreshold, topK, keepTopK, clipBoxes)
    emit: "[_found_count(found), found.boxes, found.scores, tensor(found.classes, 'f32')]"
    examples:
      - {boxes: "f32[1, 2, 1, 4] = [0, 0, 1, 2, 0, 0, 1, 1.5]", scores: "f32[1, 2, 2] = [0.9, 0.3, 0.8, 0.6]",
         topK: 2, keepTopK: 2, scoreThreshold: 0.1, iouThreshold: 0.5, backgroundLabelId: 0,
         num_detections: "i32[1, 1] = [1]", nmsed_boxes: "f32[1, 2, 4] = [0, 0, 1, 1, 0, 0, 0, 0]",
         nmsed_scores: "f32[1, 2] = [0.6, 0]", nmsed_classes: "f32[1, 2] = [1, -1]"}

  - op: mmdeploy.TRTBatchedNMS
    inputs: [boxes, scores]
    attributes: {num_classes: null, background_label_id: -1, topk: -1, keep_topk: null, score_threshold: null,
                 iou_threshold: null, is_normalized: 0, clip_boxes: 1, return_index: 0}
    outputs: [dets, labels, index]
    ignores: [num_classes, is_normalized, return_index]  # it adds no pixel to a side, normalized or not
    let:
      found: |
        _batched_detections(boxes, _upright, scores, background_label_id, score_threshold, iou_threshold, topk,
                            keep_topk, clip_boxes)
    emit:
      dets: joined([found.boxes, unsqueezed(found.scores, 2)], 2)
      labels: found.classes
      index: SELECT_V2(found.is_found, found.places, -1)
    examples:
      - {boxes: "f32[1, 3, 1, 4] = [0, 0, 2, 2, 0, 0, 2, 1, 5, 5, 6, 6]", scores: "f32[1, 3, 1] = [0.8, 0.9, 0.7]",
         topk: 2, keep_topk: 3, score_threshold: 0.1, iou_threshold: 0.5, clip_boxes: 0, return_index: 1,
         dets: "f32[1, 3, 5] = [0, 0, 2, 1, 0.9, 0, 0, 2, 2, 0.8, 0, 0, 0, 0, 0]", labels: "i32[1, 3] = [0, 0, -1]",
         index: "i32[1, 3] = [1, 0, -1]"}
