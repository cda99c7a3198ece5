"""What earlier additions to a tokenizer did, so that another load of the same base can do the same.

The tokenizer is changed in place, so to the second load its new tokens look like any others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from optlinear.tokens.survey import Survey
from optlinear.weight.digests import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass
class EarlierAdditions:
    """Those of one tokenizer.

    Attributes:
        spare_rows: For each id, a digest of the spare rows that it took, from before they were written.
        pieces: The ids into which the tokenizer split a token before it was added.
    """

    spare_rows: dict[int, set[int]] = field(default_factory=dict)
    pieces: dict[str, list[int]] = field(default_factory=dict)

    def note_spare(self, surveys: Sequence[Survey], ids: Sequence[int]) -> None:
        for i in ids:
            if i < len(surveys[0].values):
                self.spare_rows.setdefault(i, set()).add(_digest(surveys, i))

    def is_still_spare(self, surveys: Sequence[Survey], i: int) -> bool:
        """Only the values can tell: the same tokenizer may also serve a model that has learned the token."""
        return i in self.spare_rows and _digest(surveys, i) in self.spare_rows[i]


_by_tokenizer: WeakKeyDictionary["PreTrainedTokenizerBase", EarlierAdditions] = WeakKeyDictionary()


def earlier_additions(tokenizer: "PreTrainedTokenizerBase") -> EarlierAdditions:
    return _by_tokenizer.setdefault(tokenizer, EarlierAdditions())


def _digest(surveys: Sequence[Survey], i: int) -> int:
    """In bf16, so that it does not depend on whether a load widened the checkpoint's values."""
    return digest(*(survey.values[[i]].bfloat16() for survey in surveys if i < len(survey.values)))
