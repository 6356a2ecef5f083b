"""The run folder, the views of it and its cache."""
