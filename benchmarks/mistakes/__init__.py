"""Correct audits that are above their limit, and single mistakes in what is handed over."""
