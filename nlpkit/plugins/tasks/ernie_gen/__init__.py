"""The `ernie-gen` task."""
