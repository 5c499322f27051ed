"""The `classify` task."""
