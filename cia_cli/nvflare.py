"""Records an NVFlare job as a run. It needs the `nvflare` extra."""

try:
    from cia_cli.recording.nvflare import RecordingFilter
except ModuleNotFoundError as error:
    if error.name != "nvflare":
        raise
    raise ImportError(
        "NVFlare is missing. In cia's folder, run: pip install '.[nvflare]'"
    ) from error

__all__ = ["RecordingFilter"]
