"""Decide which examples fit, which steer the search, and which are held out."""

from dataclasses import dataclass

import numpy as np

from edgepack.data.samples import Samples
from edgepack.models.model import Model
from edgepack.training.data import Data
from edgepack.util.errors import EdgepackError

FEWEST = 60
MOST_HELD_OUT, _MOST_STEERING, _OWN_STEERING = 10_000, 3_000, 500
_AMPLE_HELD_OUT = 750
"""Up to so many are held out in place of examples that no stage would use."""
_STEERING_SHARE, _FEWEST_STEERING = 0.7, 48
"""Where there are enough, this share of the count that is fitted to steers, and at least so many."""


@dataclass(frozen=True)
class Split:
    fitting: Samples
    """These are shuffled, and calibration takes the first."""
    steering: Samples
    held_out: Samples

    @classmethod
    def of(cls, data: Data, model: Model, seed: int, fitted: int | None = None) -> "Split":
        """Half of a small source is held out, and a quarter of the rest steers.

        If no more than `fitted` examples will be fitted to, the others steer or are held out too.
        """
        steered = max(round(_STEERING_SHARE * (fitted or 0)), _FEWEST_STEERING)
        train, unseen = data.train.shuffled(seed), data.test and data.test.shuffled(seed)
        steps = model.preprocessing
        is_seen = data.whole and (data.only_training or (steps and data.whole.content() in steps.trained_on))
        if not unseen or (data.whole and not is_seen and not train.reader.overlaps):
            have = len(unseen or ())
            spare = min(len(train) + have - fitted - steered, _AMPLE_HELD_OUT) if fitted else 0
            more = max(min(max((len(train) + have) // 2, spare), MOST_HELD_OUT // 2) - have, 0)
            indices = np.concatenate([unseen.indices if unseen else train.indices[:0], train.indices[:more]])
            train, unseen = train.select(slice(more, None)), Samples(train.reader, indices)
        if len(unseen) < FEWEST // 2 or len(train) < 16:
            raise EdgepackError(
                f"the data leaves {len(train)} examples to fit to and {len(unseen)} to hold out, too few "
                f"to judge a loss of accuracy by; give at least {FEWEST} examples, and better hundreds"
            )
        if data.validation:
            steering = data.validation.shuffled(seed).first(_MOST_STEERING)
        elif (count := min(len(unseen) // 3, _MOST_STEERING)) >= _OWN_STEERING:
            steering, unseen = unseen.first(count), unseen.select(slice(count, None))
        else:
            spare = min(len(train) - fitted, steered) if fitted else 0
            count = min(max(len(train) // 4, spare), len(unseen), _MOST_STEERING)
            steering, train = train.first(count), train.select(slice(count, None))
        return cls(train, steering, unseen.first(MOST_HELD_OUT))
