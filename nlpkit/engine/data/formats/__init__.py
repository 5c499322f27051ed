"""Parse and write each file format. Nothing here knows about tasks."""
