"""The three ways in which tracing can fail to give a program that later calls can reuse."""

from __future__ import annotations

from typing import Any

from nbtensor._base.diagnostics import Location, user_location


class Obstacle(RuntimeError):
    """The reason why a trace cannot be cached, and the user's line that caused it.

    `fuse` normally turns it into a warning and runs the function eagerly. With `strict=True` it is raised.
    """

    def __init__(self, reason: str, location: Location | None = None) -> None:
        self.reason, self.location = reason, location or user_location()
        super().__init__(f"fuse: {reason}\n  at {self.location}")

    def __reduce__(self) -> Any:
        return RuntimeError, self.args


class Untraceable(RuntimeError):
    """Raised where a trace would be abandoned within a traced body, such as that of `scan`.

    A body has no eager fallback, since its Python runs only once for all iterations.
    """

    def __init__(self, op: str, reason: str) -> None:
        super().__init__(
            f"{op}: its function is traced once, without values, and cannot run eagerly, but {reason}\n"
            f"  at {user_location()}"
        )

    def __reduce__(self) -> Any:
        return RuntimeError, self.args


class NotReplayable(Exception):
    """Raised while a `Replay` is built, if it could not reproduce the call's results or effects."""
