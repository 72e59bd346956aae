"""Black and white levels: the only conversion between raw values (DN) and normalized floats."""

from dataclasses import dataclass

import numpy as np

from rgbwfuse.arrays import Array, ArrayOrTensor, RawImage, copy_as_float32, get_namespace, is_tensor
from rgbwfuse.errors import RgbwError

MAX_PIXELS = 256_000_000
MAX_RAW_VALUE = 65535
# A method may overshoot white, but over `_MAX_OUTLIER_FRACTION` above this multiple of it means a higher bit depth.
_MAX_OVERSHOOT = {"integer": 1.25, "float": 2.0}
_MAX_OUTLIER_FRACTION = 0.001
_MAX_NORMALIZED_VALUE = 2  # values scaled to 0..1 stay below this, noise included


def normalize_in_place(values: ArrayOrTensor, black: float, span: float) -> ArrayOrTensor:
    values -= black
    values /= span
    return values


def round_to_range(values: ArrayOrTensor, white: int) -> ArrayOrTensor:
    """Return the float `values` rounded, with halves to even, and clipped to 0..`white`."""
    return values.round().clip(0, white)


@dataclass(frozen=True)
class RawLevels:
    """The black level and the white level of a sensor, in digital numbers (DN).

    Args:
        black: The mean raw value without light. A measured one may be fractional.
        white: The raw value at which pixels saturate.

    Example:
        >>> RawLevels(256, 4095).to_unit(np.array([256, 4095])).tolist()
        [0.0, 1.0]
    """

    black: float
    white: int

    def __post_init__(self) -> None:
        if not 0 <= self.black < self.white <= MAX_RAW_VALUE or self.white != int(self.white):
            raise RgbwError(
                f"levels need 0 <= black < white <= {MAX_RAW_VALUE}, not black {self.black:g} and white {self.white:g}"
            )
        object.__setattr__(self, "black", int(self.black) if self.black == int(self.black) else float(self.black))
        object.__setattr__(self, "white", int(self.white))

    @property
    def span(self) -> float:
        """The signal range: `white` minus `black`, in DN."""
        return self.white - self.black

    def deepened(self) -> RawLevels:
        """Return the levels multiplied by the largest integer with which they fit 16 bits."""
        factor = MAX_RAW_VALUE // self.white
        return RawLevels(self.black * factor, self.white * factor)

    def to_unit(self, codes: ArrayOrTensor, clip: bool = False) -> ArrayOrTensor:
        """Return float32 values with black at 0 and white at 1. Those outside that range remain unless `clip`."""
        unit = normalize_in_place(copy_as_float32(codes), self.black, self.span)
        return get_namespace(unit).clip(unit, 0, 1, out=unit) if clip else unit

    def to_codes(self, unit: ArrayOrTensor) -> ArrayOrTensor:
        """Return the raw values of the normalized `unit`, rounded and clipped: the inverse of `to_unit`."""
        codes = unit * self.span
        is_float = is_tensor(codes) or codes.dtype.kind == "f"
        return self.quantize(get_namespace(codes).add(codes, self.black, out=codes if is_float else None))

    def convert(self, codes: RawImage, to: RawLevels) -> RawImage:
        """Return the raw values `codes`, rescaled from these levels to the levels `to`, rounded and clipped."""
        return codes if to == self else to.to_codes(self.to_unit(codes))

    def quantize(self, codes: ArrayOrTensor) -> ArrayOrTensor:
        """Return `codes` as uint16, rounded (halves to even) and clipped to 0..`white`.

        A tensor gives an int32 tensor. It is not checked for NaN, which would synchronize with its device.
        """
        if is_tensor(codes):
            return round_to_range(codes, self.white).int()
        if codes.dtype.kind == "f":
            if not np.isfinite(codes).all():
                raise RgbwError("the frame holds NaN or infinite values")
            codes = np.rint(codes)
            return codes.clip(0, self.white, out=codes).astype(np.uint16)
        if codes.dtype == np.uint16:
            return np.minimum(codes, self.white)
        dtype = np.promote_types(codes.dtype, np.uint16)
        return np.minimum(codes.clip(0, None), self.white, dtype=dtype).astype(np.uint16, copy=False)

    def check_units(self, values: Array) -> None:
        """Raise `RgbwError` if `values` are evidently normalized to 0..1, or have a higher bit depth."""
        if values.dtype.kind not in "iuf":
            raise RgbwError(f"holds {values.dtype} values, not raw values")
        maximum, is_float = values.max(initial=0), values.dtype.kind == "f"
        if is_float and 0 < maximum < _MAX_NORMALIZED_VALUE < self.span and (self.black or (values % 1).any()):
            raise RgbwError(
                f"holds values of at most {maximum:.3g}, which look scaled to 0..1; "
                f"give raw values, with black at {self.black:g} and white at {self.white}"
            )
        limit = self.white * _MAX_OVERSHOOT["float" if is_float else "integer"]
        if maximum > limit and (values > limit).mean() > _MAX_OUTLIER_FRACTION:
            raise RgbwError(
                f"holds values up to {maximum:.0f}, far over the white level {self.white}; "
                "give the sensor that produced them"
            )

    def check(self, frame: ArrayOrTensor) -> ArrayOrTensor:
        """Return `frame` as uint16, or a tensor as int32, if it is a raw frame within these levels."""
        dtype = str(frame.dtype).removeprefix("torch.") if is_tensor(frame) else frame.dtype.name
        if frame.ndim != 2 or not dtype.startswith(("int", "uint")):
            raise RgbwError(f"a frame is a 2-D array of integer raw values, not {dtype} of shape {tuple(frame.shape)}")
        check_size(*frame.shape)
        if is_tensor(frame) and dtype.startswith("uint"):  # torch cannot reduce most unsigned types
            frame = frame.int() if frame.itemsize <= 2 else frame.long()
        if (maximum := int(frame.max())) > self.white:
            raise RgbwError(f"holds the value {maximum}, over the white level {self.white} (see `sensor`, `white`)")
        if dtype not in ("uint8", "uint16") and (minimum := int(frame.min())) < 0:
            raise RgbwError(f"holds the negative value {minimum}")
        return frame.int() if is_tensor(frame) else frame.astype(np.uint16, copy=False)


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise RgbwError(f"{width}x{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")


def check_size(height: int, width: int) -> None:
    check_pixels(height, width)
    if height % 2 or width % 2 or height <= 0 or width <= 0:
        raise RgbwError(f"{width}x{height} is not a Bayer size: width and height must be even and above zero")
