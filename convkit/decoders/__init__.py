"""Language and speech decoders with a KV cache of fixed size, for `--context`. `driver.py` shows the way through."""
