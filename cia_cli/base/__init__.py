"""Errors, files, hashing, progress, users' code, the runtime and processes."""
