"""The last changes before a .tflite is written. No rewrite may run after them."""
