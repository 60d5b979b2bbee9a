extends: builtin
converters:
  - op: com.microsoft.QuickGelu
    emit: X * LOGISTIC(alpha * X)
    examples:
      - {X: "f32[2, 7]", alpha: 1.702}
