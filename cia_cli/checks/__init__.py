"""The checks that answer an audit's premises."""
