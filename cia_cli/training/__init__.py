"""Training of many small models: clients and shadow models alike."""
