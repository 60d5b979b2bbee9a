targets:
  tflite:
    about: Stock LiteRT on a CPU.
    growth: 0.5
    shapes_at_allocation: true
    oldest_runtime: "2.14"
    prefill_lengths: [8, 32, 128]
    quantize:
      rebuilds: [HARD_SWISH]  # XNNPACK does not take it on integers
      outgrows_runtime: [auto, dynamic, int4, int16x8]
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
    # What XNNPACK takes for each op, in the time of one float32 multiply-add of a matrix kernel. The figures are round
    # on purpose: they should hold on x86 and ARM, and on one thread or several.
    costs:
      op: 10000
      byte: 1
      file_byte: 0.05
      outside: 40
      ops:
        CONV_2D:
          f32: _products(result, filter)
          hybrid: _INT8_PRODUCT * _products(result, filter) + 9 * count(x) + _own_pad(x)
          i8: _INT8_PRODUCT * _products(result, filter)
          i16: _INT16_PRODUCT * _products(result, filter)
        FULLY_CONNECTED:
          f32: _products(result, filter)
          hybrid: _INT8_PRODUCT * _products(result, filter) + 9 * count(x) + _ROW * _rows(x)
          int4: _INT4_PRODUCT * _products(result, filter) + 9 * count(x) + _ROW * _rows(x)
          i8: _INT8_PRODUCT * _products(result, filter)
          i16: _INT16_PRODUCT * _products(result, filter)
        DEPTHWISE_CONV_2D:
          f32: _DEPTHWISE_PRODUCT * _products(result, filter)
          i8: _DEPTHWISE_PRODUCT * _products(result, filter)
          i16: _DEPTHWISE_PRODUCT * _INT16_PRODUCT * _products(result, filter)
        TRANSPOSE_CONV:
          f32: _products(x, filter)
          i8: _INT8_PRODUCT * _products(x, filter)
          i16: _INT16_PRODUCT * _products(x, filter)
        BATCH_MATMUL:
          f32: count(result) * shape(x)[-2 if adj_x else -1]
          i16: _INT16_PRODUCT * count(result) * shape(x)[-2 if adj_x else -1]
        ADD, SUB, LEAKY_RELU, MEAN, RESIZE_BILINEAR: {i8: count(result)}
        MUL: {i8: "0 if _is_swish(x, y) or _is_swish(y, x) else _REQUANTIZED * count(result)"}
        LOGISTIC, TANH, ELU: {f32: _CURVE * count(x), i8: count(x)}
        GELU, SOFTMAX, EXP, LOG: {f32: _CURVE * count(x)}
        MAX_POOL_2D, PAD, CONCATENATION, SPLIT, SLICE, TRANSPOSE, RESHAPE, DEPTH_TO_SPACE, SPACE_TO_DEPTH: {i8: 0}
        RESIZE_NEAREST_NEIGHBOR, GATHER, STRIDED_SLICE: {i8: 0}  # only copies, which are as slow in float
        QUANTIZE, DEQUANTIZE: {i8: 0, i16: 0}

  xnnpack:
    about: LiteRT with XNNPACK, for finite inputs. Faster forms may spread a NaN or a huge value beyond its window.
    extends: tflite
    finite_math: true

  litert-lm:
    about: A bundle for LiteRT-LM, with a language model's tokenizer and chat template.
    extends: tflite
    writes: [litertlm]
    default_context: 4096

  accelerator:
    about: What devices have in common. They need fixed sizes, and gain nothing from the forms that suit a CPU.
    extends: tflite
    abstract: true
    fixed_sizes: true
    oldest_runtime: null
    stages: [finish]
    costs: null
    prefill_lengths: []
    quantize: {rebuilds: []}
    quantization:  # a device finds positions in its own way, and is slow to gather
      RESIZE_BILINEAR: {too_large_when: false}
      RESIZE_NEAREST_NEIGHBOR: {too_large_when: false}
      FULLY_CONNECTED: {block_size: 0}  # only LiteRT's kernels for a CPU take blocks
      EMBEDDING_LOOKUP: {block_size: 0}
    accepts: {}

constants:
  _INT8_PRODUCT: 0.3  # a dot-product instruction does four at once
  _INT4_PRODUCT: 0.35  # each weight is unpacked first
  _DEPTHWISE_PRODUCT: 4  # no operand is reused from a register
  _ROW: 1500  # an op that calls a kernel for each row, as a pad and a hybrid layer's rounding do
  _CURVE: 8  # an exponential
  _REQUANTIZED: 8  # an int8 result that is worked out in 32 bits
  _INT16_PRODUCT: 10  # outside XNNPACK

macros:
  _products(result, filter): count(result) * count(filter) / max(shape(result)[-1], 1)
  _rows(x): count(x) / max(shape(x)[-1], 1)

  # A float or an int8 convolution takes the pad before it along. A hybrid one does not.
  _own_pad(x): _ROW * _rows(x) if made_by(x, 'PAD') else 0

  # XNNPACK turns x * sigmoid(x) on int8 into one table.
  _is_swish(a, b):
    cases:
      - match: {b: LOGISTIC(gated)}
        emit: gated is a
      - emit: false
