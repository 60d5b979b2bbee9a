"""Constants that several steps of quantization share."""

HEADROOM = {"i8": 1, "i16": 2}  # 16 bits can spare one for what the samples did not reach
HUGE = 4096  # a value beyond this may be a mask's, which only has to be large
