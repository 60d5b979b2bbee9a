"""Writes and reads .tflite files."""
