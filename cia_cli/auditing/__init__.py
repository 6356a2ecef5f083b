"""`cia audit`, `cia report` and `cia sweep`: every attack on a run, and one verdict."""
