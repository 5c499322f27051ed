"""From a model's name to a task that is built on its weights and tokenizer."""
