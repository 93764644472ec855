"""The token budget, and what it means for every resize rule."""

from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING

from mtmd.errors import MediaError
from mtmd.input_warnings import record_input_warning, warn_about_input
from mtmd.types import Layout, Size

if TYPE_CHECKING:  # the commands make a budget before torch is imported
    from mtmd.config import Config


@dataclass(frozen=True)
class Budget:
    """The caller's limits on the tokens of one item.

    `min_tokens` enlarges an item, in place of the model's own minimum. `max_tokens` then shrinks one that has
    more, and changes no other.
    """

    min_tokens: int | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and (not isinstance(value, Integral) or value < 1):
                raise MediaError(f"{name} must be a whole number of at least 1, not {value!r}")

    def capped(self, *limits: int | None) -> "Budget":
        return Budget(self.min_tokens, min(filter(None, (self.max_tokens, *limits)), default=None))

    def lay_out(self, config: "Config", source: Size) -> Layout:
        """Size a picture."""
        layout = config.preprocessing.sizing.plan(config, source, self.min_tokens)
        return self.limit(config, layout, 1, "a picture", "do_resize")

    def limit(
        self, config: "Config", step: Layout, steps: int, what: str, switch: str = "video_do_resize"
    ) -> Layout:
        """Shrink a layout, if it must be, so that `steps` of it fit.

        Where the setting named by `switch` is off, only the caller's own limits may resize an item.
        """
        size = step.main.size
        if size != step.source_size and not (getattr(config.preprocessing, switch) or self.min_tokens):
            raise MediaError(
                f"the model's {switch} is false, and {what} of this size needs resizing to "
                f"{size.width} x {size.height}; do that first, or override {switch}=true"
            )
        if self.max_tokens and steps * step.tokens > self.max_tokens:
            usual = steps * step.tokens
            step = config.preprocessing.sizing.shrink(config, step, max(1, self.max_tokens // steps))
            if steps * step.tokens > self.max_tokens:
                raise MediaError(
                    f"a budget of {self.max_tokens} tokens is too small: "
                    f"{config.family} needs at least {steps * step.tokens} for {what}"
                )
            record_input_warning(
                "", f"it was shrunk from {usual} tokens to {steps * step.tokens}, to fit the budget"
            )
        elif self.min_tokens and steps * step.tokens < self.min_tokens:
            cause = f"{config.family} cannot enlarge {what} to {self.min_tokens} tokens"
            warn_about_input("", f"{cause}, and gives it fewer")
        return step
