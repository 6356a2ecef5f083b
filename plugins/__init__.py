"""The built-in plugins. They reach the core as any other plugin does."""
