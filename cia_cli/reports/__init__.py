"""Pages, plots and tables, made from documents alone."""
