"""Puts a request's images into its prompt. Every limit is checked before any image is decoded."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import sha256

from shardline.cluster.api.errors import ApiError
from shardline.cluster.api.images.files import read_file
from shardline.cluster.api.limits import ApiLimits
from shardline.cluster.api.prompt_length import encode_up_to
from shardline.cluster.request_record import current_record
from shardline.models.errors import InputError
from shardline.models.families.towers.sizing import Size
from shardline.models.families.towers.spec import Vision
from shardline.models.text.picture_marks import PictureMarks
from shardline.models.text.tokenizer import Tokenizer
from shardline.models.vision.pictures import Picture, cut
from shardline.workers.media.items import MediaItem

RECENT_BYTES = 256 * 2**20


@dataclass(frozen=True)
class PreparedImage:
    pieces: list[MediaItem]
    texts: list[str]
    """The text ahead of each piece, and then the text after the last."""

    @classmethod
    def of(cls, picture: Picture, vision: Vision) -> "PreparedImage":
        image, pieces = picture.decode(), []
        fit = vision.sizing.fit(Size(*image.size))
        for pixels in cut(image, fit, vision.resampling):
            rows, columns = (edge // vision.token_side for edge in pixels.shape[:2])
            pieces.append(MediaItem.of(pixels, 0, rows * columns, columns))
        return cls(pieces, vision.markup.around(fit))

    @property
    def num_bytes(self) -> int:
        return sum(piece.data.nbytes for piece in self.pieces)


class RecentImages:
    """The images that a gateway has prepared last. A conversation sends all of its images again with every turn.

    Each tenant has its own entries, or a quick answer would show that another had sent the same file.
    """

    def __init__(self) -> None:
        self._images: OrderedDict[tuple[str | None, bytes, Vision], PreparedImage] = OrderedDict()
        self._num_bytes, self._lock = 0, threading.Lock()

    def prepare(self, picture: Picture, vision: Vision) -> PreparedImage:
        key = current_record().tenant, sha256(picture.file).digest(), vision
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
                return self._images[key]
        image = PreparedImage.of(picture, vision)
        with self._lock:
            if self._images.setdefault(key, image) is image:
                self._num_bytes += image.num_bytes
            while self._num_bytes > RECENT_BYTES:
                self._num_bytes -= self._images.popitem(last=False)[1].num_bytes
        return image


_recent = RecentImages()


class RequestImages:
    """The images of one conversation, in the order in which it has them."""

    def __init__(self, vision: Vision, limits: ApiLimits, param: str) -> None:
        self._vision, self._limits, self._param = vision, limits, param
        self.marks, self._urls = PictureMarks(), list[str]()

    def add(self, url: str) -> str:
        """Returns the text that stands for an image until the prompt is tokenized."""
        self._urls.append(url)
        return self.marks.mark(len(self._urls) - 1)

    def encode(self, tokenizer: Tokenizer, prompt: str, limit: int) -> tuple[list[int], tuple[MediaItem, ...]]:
        """Returns the prompt's ids and its media. If there are more than `limit` ids, it may stop at `limit + 1`."""
        pictures, vision = self._open(), self._vision
        token_ids, media = list[int](), list[MediaItem]()
        first, rest = self.marks.split(prompt, vision.markup.written)
        unread = [first]

        def read() -> None:
            """A piece is special tokens, so the texts around it are tokenized apart from each other."""
            token_ids.extend(encode_up_to(tokenizer, "".join(unread), limit, add_special_tokens=False))
            unread.clear()

        for index, after in rest:
            with self._naming(index):
                image = _recent.prepare(pictures[index], vision)
            for piece, text in zip(image.pieces, image.texts, strict=False):
                unread.append(text)
                read()
                media.append(replace(piece, offset=len(token_ids)))
                token_ids += [vision.placeholder_id] * piece.length
                if len(token_ids) > limit:
                    return token_ids[: limit + 1], ()
            unread += image.texts[-1], after
        read()
        return token_ids[: limit + 1], tuple(media)

    def _open(self) -> Sequence[Picture]:
        limits, pictures = self._limits, list[Picture]()
        self._check(len(self._urls), limits.images, "images")
        for index, url in enumerate(self._urls):
            with self._naming(index):
                pictures.append(Picture(read_file(url, limits), limits.image_pixels))
            self._check(sum(len(each.file) for each in pictures), limits.body_bytes, "bytes of images")
            self._check(sum(each.num_pixels for each in pictures), limits.request_pixels, "pixels")
        return pictures

    def _check(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            message = f"'{self._param}' has more than {limit:,} {what}. Send fewer or smaller images."
            raise ApiError(400, message, param=self._param, code="request_too_large")

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            message = f"Image {index + 1} of '{self._param}' cannot be read: {error}."
            raise ApiError(400, message, param=self._param, code="invalid_image") from None
