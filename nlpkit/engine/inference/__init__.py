"""Use a loaded model: predict, embed, run bulk jobs and search an index."""
