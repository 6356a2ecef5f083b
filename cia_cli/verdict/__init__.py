"""From figures and premises to the verdict. It is pure: it uses no torch and no files."""
