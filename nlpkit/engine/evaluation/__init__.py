"""Score outputs against references, and report the results."""
