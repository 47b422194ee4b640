"""The section of a topology file that turns speculation on."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from shardline.cluster.topology.section import Section, Text
from shardline.models.config import HeadMethod
from shardline.workers.settings import SpeculationMethod, SpeculationSettings

HEAD_GUESSES = 4
"""A head's later guesses seldom hold, and room for each makes a recurrent state larger."""


class Speculation(Section):
    """Guess a request's next tokens, and verify them in one step. Answers stay the same."""

    method: SpeculationMethod | None = None
    """What makes the guesses. By default it is draft if there is a draft, and otherwise lookup."""
    max_tokens: Annotated[int, Field(ge=1, le=15)] | None = None
    """The most tokens that are guessed for one request in one step. By default it is 4 for a head, and else 15."""
    adaptive: bool = True
    """Whether the number of guesses follows what pays. Otherwise it is max_tokens wherever a step has room."""
    draft: Text | None = Field(default=None, validate_default=True)
    """A smaller model with the same tokenizer, or with method eagle3 a draft that was trained for this model."""
    draft_revision: Text | None = None
    """A branch, tag or commit of a Hub draft."""

    @field_validator("draft")
    @classmethod
    def _suits_the_method(cls, draft: str | None, info: ValidationInfo) -> str | None:
        method = info.data.get("method")
        if method in ("draft", "eagle3") and not draft:
            raise ValueError(f"The method {method} needs a draft. Add its Hub id or its folder.")
        if method in ("lookup", "mtp") and draft:
            raise ValueError(f"The method {method} takes no draft. Remove one or the other.")
        return draft

    @property
    def head(self) -> HeadMethod | None:
        return self.method if self.method in ("mtp", "eagle3") else None

    @property
    def max_guesses(self) -> int:
        return self.max_tokens or (HEAD_GUESSES if self.head else SpeculationSettings.max_tokens)

    def settings(self, only_prefills: bool) -> SpeculationSettings | None:
        """A prefill pool makes no guesses. It runs a head all the same, whose KV the decode pool will read."""
        settings = SpeculationSettings(self.max_guesses, self.draft, self.draft_revision, self.head, self.adaptive)
        if only_prefills:
            return replace(settings, max_tokens=0) if self.head else None
        return settings
