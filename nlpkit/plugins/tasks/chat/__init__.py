"""Answer a conversation, through the chat template of the backbone."""
