"""From a user's files or Python values to checked rows, and from outputs back to files."""
