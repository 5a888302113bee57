"""A config checks itself when it is made, so that a wrong value fails before any weight loads."""

from dataclasses import dataclass

from minirlhf.config.types import check_types
from minirlhf.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Checked:
    def __post_init__(self) -> None:
        check_types(self)
        self.check()

    def check(self) -> None:
        """Raises a UserError that starts with the key at fault."""

    def expect(self, key: str, holds: bool, rule: str) -> None:
        if not holds:
            raise UserError(f"{key} must be {rule}, but is {getattr(self, key)!r}.")

    def at_most(self, most: int, *keys: str) -> None:
        for key in keys:
            self.expect(key, (getattr(self, key) or 0) <= most, f"at most {most:,}")

    def at_least(self, least: int, *keys: str) -> None:
        for key in keys:
            value = getattr(self, key)
            self.expect(key, value is None or value >= least, f"{least} or more")
