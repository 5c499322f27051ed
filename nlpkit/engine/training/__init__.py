"""Plan a run, train it step by step, resume it, and compare several."""
