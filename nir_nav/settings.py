"""The base of all settings that are stored in files: recipes, metadata and targets."""

from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from nir_nav.errors import ModelError


class Settings(BaseModel):
    """Immutable and strict, so that a misspelt key is an error and not a silent default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse_mapping(cls, data: object, source: object) -> Self:
        """Validate a mapping, and name `source` and the first invalid key in the error."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            detail = error.errors()[0]
            key = ".".join(str(part) for part in detail["loc"]) or "settings"
            raise ModelError(f"{source}: {key}: {detail['msg']}") from error
