"""From a table's columns to the model's inputs. Fitted once, an encoder serves further tables."""
