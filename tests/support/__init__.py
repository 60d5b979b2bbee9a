"""What the tests share: small models, random graphs, and the runtimes that judge files."""
