"""Commands parse and show. They import the computation on use, so that --help stays fast."""
