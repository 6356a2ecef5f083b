"""What a plugin is handed, and the runner of plugins. Nothing here knows the truth."""
