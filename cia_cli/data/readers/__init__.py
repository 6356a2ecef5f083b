"""Each kind of source, read into an Arrow table with a row for each record."""
