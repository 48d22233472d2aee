"""What a vision-language model needs: its processor, the size at which it sees a picture, and its inputs."""

import io
from collections.abc import Sequence
from functools import lru_cache
from inspect import signature
from typing import Any

import transformers
from PIL import Image, ImageOps

from runlore.errors import RunloreError
from runlore.train.conversations import PICTURE_MARK, Message
from runlore.train.language_models import config_of, pretrained
from runlore.words import first_line, suggestion

Size = tuple[int, int]


def sees(name: str | None) -> bool:
    return bool(name) and type(config_of(str(name))) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def needs_pictures(name: str | None) -> bool:
    return sees(name) and type(config_of(str(name))) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def load_processor(name: str, options: dict[str, Any]) -> Any:
    if not sees(name):
        raise RunloreError(
            f"model.name: the data holds pictures, and {name} reads text alone. "
            "Name a vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct"
        )
    kind = transformers.PROCESSOR_MAPPING.get(type(config_of(name)), None)
    takes_video = kind and "video_processor" in kind.get_attributes()
    lacks_video = takes_video and not transformers.utils.is_torchvision_available()
    loader = _without_video(kind) if lacks_video else transformers.AutoProcessor
    processor = pretrained(loader, name, "model.name", padding_side="left", **options)
    images = processor.image_processor
    known = [
        *getattr(getattr(images, "valid_kwargs", None), "__annotations__", ()),
        *signature(type(images).__init__).parameters,
        *signature(type(processor).__init__).parameters,
    ]
    if odd := next((option for option in options if option not in known), None):
        raise RunloreError(
            f"data.image_options: this model's processor has no {odd}.{suggestion(odd, known)}"
        )
    return processor


def _without_video(kind: Any) -> Any:
    """Qwen-VL's processor insists on torchvision, which it needs for videos alone."""
    parts = [part for part in kind.get_attributes() if part != "video_processor"]

    class Stills(transformers.ProcessorMixin):
        def __init__(self, *given: Any, **options: Any) -> None:
            super().__init__(*given[: len(parts)], **options)

    # It keeps its name, so that what it saves loads anywhere.
    return type(kind.__name__, (kind, Stills), {"get_attributes": classmethod(lambda _: parts)})


def opened(picture: Any) -> Image.Image:
    """From a path, a data set's cell or a picture. As a rule, only its header has been read."""
    if isinstance(picture, Image.Image):
        return picture
    try:
        if isinstance(picture, dict):
            picture = io.BytesIO(picture["bytes"]) if picture.get("bytes") else picture["path"]
        image = Image.open(picture)
        # Boxes are drawn on a photograph as a viewer turns it.
        return ImageOps.exif_transpose(image) if "exif" in image.info else image
    except (OSError, KeyError, TypeError, AttributeError, Image.DecompressionBombError) as error:
        raise ValueError(f"its image cannot be read: {first_line(error)}") from None


def decoded(picture: Any) -> Image.Image:
    try:
        image = opened(picture)
        if image.mode.startswith("I;16"):
            image = image.point(lambda level: level / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except OSError as error:
        raise ValueError(f"its image cannot be read: {first_line(error)}") from None


def as_cell(picture: Image.Image) -> dict[str, Any]:
    saved = io.BytesIO()
    picture.save(saved, "PNG")
    return {"bytes": saved.getvalue(), "path": None}


def as_seen(picture: Image.Image, processor: Any) -> tuple[Image.Image, Size]:
    """The picture to hand to the processor, and the size at which the model then sees the whole of it."""
    size, is_tiled = _seen_size(picture.size, processor)
    # At that size a processor has nothing left to crop or pad. One that makes tiles only stretches.
    return picture if is_tiled or size == picture.size else picture.resize(size), size


@lru_cache(1024)
def _seen_size(size: Size, processor: Any) -> tuple[Size, bool]:
    """Found by trying it, since each family of models has rules of its own."""
    images = processor.image_processor
    tiles = {"return_row_col_info": True} if getattr(images, "do_image_splitting", False) else {}
    made = images(Image.new("RGB", size), return_tensors="pt", **tiles)
    if "image_grid_thw" in made:
        _, rows, columns = made["image_grid_thw"][0].tolist()
        return (columns * images.patch_size, rows * images.patch_size), False
    pixels = made["pixel_values"]
    if pixels.ndim < 4:
        return size, True
    height, width = pixels.shape[-2:]
    if "rows" in made and (rows := int(made["rows"][0][0])):
        return (int(made["cols"][0][0]) * width, rows * height), True
    return (size, True) if pixels.shape[:-3].numel() > 1 else ((width, height), False)


def in_parts(messages: Sequence[Message], pictures: int) -> list[Message]:
    """As processors' templates take them. Pictures stand at their marks, or else open the first request."""
    texts = [message["content"] for message in messages]
    if not (marks := sum(text.count(PICTURE_MARK) for text in texts)):
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        texts[first] = PICTURE_MARK * pictures + texts[first]
    elif marks != pictures:
        raise ValueError(f"its text marks {marks} place(s) for a picture, and it has {pictures}")
    return [{**message, "content": _parts(text)} for message, text in zip(messages, texts, strict=True)]


def _parts(text: str) -> list[dict[str, str]]:
    parts = []
    for piece in text.split(PICTURE_MARK):
        parts += [{"type": "image"}, *([{"type": "text", "text": piece}] if piece else [])]
    return parts[1:]


def inputs_of(processor: Any, texts: list[str], pictures: Sequence[Sequence[Any]], side: str) -> Any:
    """A padded batch, from texts that the chat template has written."""
    images = [list(map(decoded, row)) for row in pictures] if any(pictures) else None
    return processor(
        text=texts,
        images=images,
        padding=True,
        padding_side=side,
        add_special_tokens=False,
        return_tensors="pt",
    )
