"""For a device with a DMA engine: gives each tensor a memory and a layout, and adds the copies between them.

layouts.py      the layout in which each command reads and writes each image
steps.py        what each step of a partition needs to find in place
residency.py    which tensors stay in a local memory between those steps
staging.py      the buffers, and the commands and copies on them
descriptors.py  a copy as runs of bytes in nested loops
"""
