"""What every generating task shares: layouts, the copy mechanism, the loss and the step."""
