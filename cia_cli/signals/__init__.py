"""What attacks measure on a model, record by record."""
