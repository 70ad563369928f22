"""What a benchmark consists of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

Params = dict[str, Any]
"""What a scenario's set-up tells its contenders, as JSON."""

Role = Literal["ours", "peer", "probe", "reference"]
"""A ratio is against the best peer. A reference is shown, but does another job."""


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    prepare: Callable[[Params], Callable[[], Any]]
    """Does the imports and gives the function to time. A load returns its tensors."""


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    set_up: Callable[[Any], Params]
    contenders: list[Contender] = field(default_factory=list)
    by_default: bool = True
    most_rounds: int = 1000
    """Few for those that are about memory or lag rather than speed."""
