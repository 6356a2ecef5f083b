"""Data sets, their split into roles and their partition among clients."""
