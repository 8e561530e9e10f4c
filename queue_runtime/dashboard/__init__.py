"""The web dashboard and its JSON API. It needs the extra `queue-runtime[dashboard]`."""

try:
    from queue_runtime.dashboard.app import create_app
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("jinja2", "markupsafe", "starlette"):
        raise
    raise ModuleNotFoundError(
        'the dashboard needs an extra: pip install "queue-runtime[dashboard]"', name=error.name
    ) from error

__all__ = ["create_app"]
