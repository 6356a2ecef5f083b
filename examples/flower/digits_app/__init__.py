"""An ordinary Flower app. The lines marked `# cia` are all that recording adds."""
