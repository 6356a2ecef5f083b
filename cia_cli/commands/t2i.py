"""`cia t2i`: membership of pictures in text-to-image models."""

import typer

app = typer.Typer(help="Ask whether pictures trained a text-to-image model.", no_args_is_help=True)
