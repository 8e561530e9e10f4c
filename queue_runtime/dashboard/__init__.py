"""The web dashboard and its JSON API. It needs the `dashboard` extra."""

from queue_runtime.errors import how_to_install

try:
    from queue_runtime.dashboard.app import create_app
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("jinja2", "markupsafe", "starlette"):
        raise
    raise ModuleNotFoundError(
        f"the dashboard needs more libraries: {how_to_install('dashboard')}", name=error.name
    ) from error

__all__ = ["create_app"]
