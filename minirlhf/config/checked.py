"""A config checks itself when it is made, so that a wrong value fails before any weight loads."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from minirlhf.config.types import check_types
from minirlhf.errors import UserError

Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class Checked:
    def __post_init__(self) -> None:
        check_types(self)
        self.check()

    def check(self) -> None:
        """Checks what the fields' types cannot say. Raises a UserError that starts with the key at fault."""

    def expect(self, key: str, holds: bool, rule: str) -> None:
        if not holds:
            raise UserError(f"{key} must be {rule}, but is {getattr(self, key)!r}.")
