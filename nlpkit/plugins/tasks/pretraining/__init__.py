"""Tasks that learn from raw documents. Their run folders are backbones for other tasks."""
