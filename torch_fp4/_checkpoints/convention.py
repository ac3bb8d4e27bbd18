"""What every exporter's convention has in common. Each file of `exporters` fills in the rest."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch_fp4._checkpoints.layers import PackedLayer, PackedStack
from torch_fp4._checkpoints.stored import (
    CODE_DTYPES,
    SCALE_DTYPES,
    Stored,
    check_one_float,
    take_scale,
)
from torch_fp4._formats import FORMATS, NVFP4, Format

Settings = Mapping[str, Any]
# What a settings file of the wrong structure raises while it is read.
_MALFORMED = (AttributeError, KeyError, TypeError)


@dataclass(frozen=True)
class Convention:
    """A checkpoint's quantisation settings, and what its exporter means by them.

    Which layers are packed is left to the tensors, as every exporter has its own syntax for that.
    """

    settings: Settings
    where: str  # the file that holds the settings

    methods: ClassVar[tuple[str, ...]]  # values of quant_method
    known_settings: ClassVar[tuple[str, ...]]
    # The names of a layer's tensors, beside "weight_scale". None for one that is never stored.
    codes: ClassVar[str | None] = None
    weight_global_scale: ClassVar[str | None] = None
    input_global_scale: ClassVar[str | None] = None
    global_scales_divide: ClassVar[bool] = False

    @property
    def is_fp4(self) -> bool:
        """Whether any weights are declared as packed FP4. Each exporter has other formats too."""
        try:
            return self._declares_fp4()
        except _MALFORMED:
            return False

    @property
    def is_high_nibble_first(self) -> bool:
        return False

    def check_supported(self) -> None:
        try:
            unsupported = next(self._unsupported(), None)
        except _MALFORMED as error:
            raise ValueError(f"{self.where} has malformed quantisation settings: {error}") from None
        if unsupported:
            raise ValueError(f"{self.where} asks for {unsupported}, which is not supported")
        for key, value in self.settings.items():
            # The key-value cache stays in float, whatever is said of it.
            is_known = key in self.known_settings or key.startswith(("quant_method", "kv_cache_"))
            if value and not is_known:
                raise ValueError(
                    f"{self.where} has the quantisation setting {key!r}, which is not known and "
                    "may change what the weights' bytes mean; remove it if it does not"
                )

    def take_layers(self, tensors: dict[str, Stored]) -> dict[str, PackedLayer | PackedStack]:
        """Moves the packed weights out of `tensors`, unread, and returns them by their names."""
        codes = [each for each in tensors.values() if each.own_name == self.codes]
        return {
            each.owner: self._take_layer(tensors, each.owner)
            for each in codes
            if each.dtype in CODE_DTYPES
        }

    def _declares_fp4(self) -> bool:
        raise NotImplementedError

    def _unsupported(self) -> Iterator[str]:
        """What the settings ask for that we do not do."""
        return iter(())

    def _take_layer(self, tensors: dict[str, Stored], layer: str) -> PackedLayer:
        codes = tensors.pop(f"{layer}.{self.codes}")
        scale = take_scale(tensors, f"{layer}.weight_scale", codes)
        format = _format_of(codes, scale)
        global_scale = input_global_scale = None
        if format is NVFP4:
            if self.weight_global_scale is None:
                raise ValueError(
                    f"{scale} is for nvfp4; of {self.methods[0]} only mxfp4 is supported"
                )
            global_scale = take_scale(tensors, f"{layer}.{self.weight_global_scale}", codes)
            input_global_scale = tensors.pop(f"{layer}.{self.input_global_scale}", None)
        for stored in filter(None, (global_scale, input_global_scale)):
            check_one_float(stored)
        return PackedLayer(
            format,
            codes,
            scale,
            global_scale,
            input_global_scale,
            self.global_scales_divide,
            self.is_high_nibble_first,
        )


def _format_of(codes: Stored, scale: Stored) -> Format:
    if len(codes.shape) != 2:
        raise ValueError(f"{codes} must have 2 dimensions, got {codes.header}")
    # The header of a 4-bit tensor counts elements, not bytes.
    rows, k = codes.shape[0], codes.shape[1] * (1 if codes.dtype == "F4" else 2)
    shapes = {name: (rows, k / format.block_size) for name, format in FORMATS.items()}
    for name, shape in shapes.items():
        if scale.shape == shape and scale.dtype in SCALE_DTYPES[name]:
            return FORMATS[name]
    expected = (
        f"{SCALE_DTYPES[name][0]} [{rows}, {shapes[name][1]:g}] ({name})" for name in shapes
    )
    raise ValueError(f"{scale} must be {' or '.join(expected)}, got {scale.header}")
