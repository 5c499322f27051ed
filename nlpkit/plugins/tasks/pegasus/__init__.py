"""The `pegasus` task."""
