"""Reads a picture's file as a person would see it, and scales it for a tower. The file is not trusted."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shardline.models.arrays import Pixels
from shardline.models.errors import InputError
from shardline.models.families.towers.sizing import Fit

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
"""Pillow has many other decoders, and some of those run outside programs."""
BACKGROUND = "white"
LONGEST_EDGE = 32_768
"""Scaling takes memory in proportion to the longer edge, however thin the picture is."""


class Picture:
    """Making one reads only the file's header. Of an animation it takes the first frame."""

    def __init__(self, file: bytes, max_pixels: int) -> None:
        with _opened(file) as image:
            width, height = image.size
        self.file, self.num_pixels = file, width * height
        if self.num_pixels > max_pixels or max(width, height) > LONGEST_EDGE:
            limit = f"{max_pixels:,} in all and {LONGEST_EDGE:,} a side"
            raise InputError(f"it has {width} x {height} pixels, and the limit is {limit}. Scale it down")

    def decode(self) -> Image.Image:
        """Returns it upright and in RGB. A copy may take hundreds of megabytes, so none is made without need."""
        with _opened(self.file) as image:
            image.load()  # Damaged pixels must fail here, where their error is not suppressed.
            # Faulty EXIF does not spoil a photo. Pillow turns it before it fails to write a faulty tag back.
            with suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):
                image = _in_8_bits(image)
            if image.has_transparency_data:
                front, image = _in_mode(image, "RGBA"), Image.new("RGB", image.size, BACKGROUND)
                image.paste(front, mask=front)
            return _in_mode(image, "RGB")


def cut(image: Image.Image, fit: Fit, resampling: int) -> list[Pixels]:
    """Returns the pieces that `fit` describes."""
    for size in fit.steps:
        image = image.resize(size, resampling)
    if not (side := fit.tile):
        return [np.asarray(image)]
    tiles = [image.crop((left, top, left + side, top + side)) for left, top in fit.corners]
    return [np.asarray(each) for each in (*tiles, image.resize((side, side), resampling))]


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """Scales a 16-bit greyscale image to 8 bits, which Pillow's `convert` would clip. It keeps the transparency."""
    shades = np.asarray(grey)
    image = Image.fromarray((shades >> 8).astype(np.uint8))
    if grey.has_transparency_data:
        image.putalpha(Image.fromarray(shades != grey.info["transparency"]))
    return image


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


@contextmanager
def _opened(file: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(BytesIO(file), formats=FORMATS) as image:
            yield image
    except Image.DecompressionBombError:
        raise InputError("it has far more pixels than the limit. Scale it down") from None
    except UnidentifiedImageError:
        raise InputError("it is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # The errors of Pillow's decoders share no other base.
        raise InputError(f"its file is damaged ({error})") from None
