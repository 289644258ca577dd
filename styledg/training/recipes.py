"""What train.py's recipe is made of: the types of its settings, and the checks that they go together."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from styledg.backbones.weights import weight_files
from styledg.data.decoding.preprocessing import Preprocessing, Size, size_of
from styledg.runtime.errors import UserError
from styledg.runtime.settings import Settings, changed

# A setting's type may carry a test of its value, and the words that tell the user what passes it.
Side = Annotated[int, lambda pixels: 8 <= pixels <= 4096, "a whole number from 8 to 4096"]
Width = Annotated[int | None, lambda pixels: pixels is None or 8 <= pixels <= 4096, "none, or 8 to 4096"]
Channels = Annotated[Sequence[float] | None, lambda rgb: rgb is None or len(rgb) == 3, "none, or three numbers"]
Penalty = Annotated[float | None, lambda value: value is None or value > 0, "none, or a number above 0"]
CropShare = Annotated[float | None, lambda share: share is None or 0.5 <= share <= 1, "none, or 0.5 to 1"]

AnyRecipe = TypeVar("AnyRecipe", bound="CheckedRecipe")


class CheckedRecipe:
    @property
    def size(self) -> Size:
        return size_of(vars(self))

    @property
    def preprocessing(self: Any) -> Preprocessing:
        """Until `ask` or `auto` has been settled on a fold's images, nothing is trimmed."""
        trim = None if self.trim in ("ask", "auto") else self.trim
        return Preprocessing(self.intensity, self.resize, None, trim, self.crop_share, self.interpolation)

    def changed(self: AnyRecipe, changes: Settings) -> AnyRecipe:
        """Return a copy with the changes, or refuse them if the settings do not go together."""
        old: Any = self
        new = changed(old, weight_files.with_weights(changes, old.backbone, old.weights))
        head_alone = new.linear_probe and new.freeze == 3 and not new.running_bank
        if not new.epochs and not head_alone:
            raise UserError("0 epochs are for the head alone, with linear_probe and freeze=3. Pass --epochs from 1 up.")
        if new.optimizer == "sgd" and new.nesterov and not new.momentum:
            raise UserError("nesterov needs a momentum above 0. Set one, or set nesterov=false.")
        if (new.token_drop or new.triplet) and new.freeze == 3:
            raise UserError("token_drop and triplet train the last stage, which is frozen. Set 0, or freeze less.")
        if new.views and not new.linear_probe:
            raise UserError("views are for the probe's head. Set views=false, or linear_probe=true.")
        if new.running_bank and new.token_drop:
            raise UserError("running_bank needs whole maps. Set token_drop=0.")
        return new
