targets:
  tflite:
    about: Stock LiteRT on a CPU.
    growth: 0.5
    shapes_at_allocation: true
    oldest_runtime: "2.14"
    quantize:
      rebuilds: [HARD_SWISH]  # XNNPACK does not take it on integers
      outgrows_runtime: [dynamic, int4, int16x8]
    widen:  # every value of a type fits the types listed for it; i64 is tried in i32 only if its values fit
      bool: [i8, i32]
      i8: [i32, i64]
      u8: [i32, i64]
      i16: [i32, i64]
      u16: [i32, i64]
      i32: [i64, f32]
      u32: [i64, i32]
      i64: [i32, f32]
      u64: [i64]

  xnnpack:
    about: LiteRT with XNNPACK, for finite inputs. Faster forms may spread a NaN or a huge value beyond its window.
    extends: tflite
    finite_math: true

  accelerator:
    about: What devices have in common. They need fixed sizes, and gain nothing from the forms that suit a CPU.
    extends: tflite
    abstract: true
    fixed_sizes: true
    oldest_runtime: null
    stages: [finish]
    quantize: {rebuilds: []}
    quantization:  # a device finds positions in its own way, and is slow to gather
      RESIZE_BILINEAR: {too_large_when: false}
      RESIZE_NEAREST_NEIGHBOR: {too_large_when: false}
    accepts: {}
