"""The built-in architectures. Each is a config, a design and a table of weights."""
