"""Plans the arena of TFLite Micro, and writes a model as a C++ header."""
