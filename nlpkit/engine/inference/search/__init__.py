"""Search a collection: its index, reranking, and rows that repeat each other."""
