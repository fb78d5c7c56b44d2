"""Option values together with where each one came from."""

from collections.abc import Collection, Mapping
from enum import StrEnum, auto
from typing import Any


class Origin(StrEnum):
    DEFAULT = auto()  # the algorithm's
    PRESET = auto()
    FILE = auto()  # a config file, or the stored run that this one resumes or starts from
    CALLER = auto()  # a flag or a keyword argument
    AUTO = auto()  # chosen by vecpg for this job, now or when the file was written


class Settings(dict[str, Any]):
    """Checked values by option name, and the `origins` of all of them. Not changed once made."""

    def __init__(
        self, values: Mapping[str, object], origin: Origin | Mapping[str, Origin] = Origin.CALLER
    ) -> None:
        super().__init__(values)
        self.origins = {
            name: origin if isinstance(origin, Origin) else origin.get(name, Origin.DEFAULT)
            for name in self
        }

    def overridden_by(self, later: Mapping[str, object]) -> Settings:
        """A copy in which `later` wins. Plain values count as the caller's."""
        later = later if isinstance(later, Settings) else Settings(later)
        return Settings(self.without(later) | later, self.origins | later.origins)

    def without(self, names: Collection[str]) -> Settings:
        return Settings({name: self[name] for name in self if name not in names}, self.origins)

    def only(self, names: Collection[str]) -> Settings:
        return self.without(self.keys() - names)

    def names_from(self, origin: Origin) -> list[str]:
        return [name for name in self if self.origins[name] is origin]
