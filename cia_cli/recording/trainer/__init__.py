"""Records a training by transformers' trainer: its rows, its recipe and its release."""
