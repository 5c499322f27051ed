"""The `tag` task."""
