"""The six interfaces, the hooks and the registry. Nothing here imports a framework."""
