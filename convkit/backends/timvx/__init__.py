"""Writes C++ for the TIM-VX API."""
