"""Records a Flower federation as a run. It needs the `flower` extra."""

try:
    from cia_cli.recording.flower import RecordedStrategy
    from cia_cli.recording.flower_workflow import RecordedWorkflow
except ModuleNotFoundError as error:
    if error.name != "flwr":
        raise
    raise ImportError("Flower is missing. In cia's folder, run: pip install '.[flower]'") from error

__all__ = ["RecordedStrategy", "RecordedWorkflow"]
