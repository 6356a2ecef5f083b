"""The round stream, and the simulator that emits it."""
