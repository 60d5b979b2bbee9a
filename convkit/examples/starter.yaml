# yaml-language-server: $schema=rules.schema.json
#
#   convkit check PACK               lints this pack and runs its examples
#   convkit run PACK model.onnx      converts with it, and prints a converter to paste for any op that lacks one
#   convkit explain PACK model.onnx  shows which rule took each node
#   convkit ops --op NAME            shows what an ONNX op, a TFLite op or a macro takes
extends: builtin

converters:
  # An op of a private domain declares its names. One that ONNX or ONNX Runtime knows takes them from its schema.
  - op: com.example.SoftClip
    inputs: [X]
    attributes: {limit: 1.0}
    outputs: [Y]
    when: limit > 0
    emit: limit * TANH(X / limit)
    examples:
      # Nothing else runs a private op, so an example states the result. For a known op, the inputs are enough.
      - {X: "f32[3] = [-4, 0, 1]", limit: 2.0, Y: "f32[3] = [-1.928055, 0, 0.924234]"}
      - {X: "f32[n=2, 7]"}

# A rewrite replaces a pattern of TFLite ops, after all nodes are converted:
#
# rewrites:
#   - name: tanh-from-logistic
#     match: 2 * LOGISTIC(2 * x) - 1
#     emit: TANH(x)
#     regroups: true  # it rounds differently, and so stays away from thresholds
#     examples: [{x: "f32[2, 7]"}]
