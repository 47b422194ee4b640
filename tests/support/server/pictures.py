"""Chat requests that hold pictures."""

import base64
from io import BytesIO


def file_of(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def part(item):
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return link(data_url(item if isinstance(item, bytes) else file_of(item)))


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


def chat(*parts, model="eyes", **fields):
    content = [each if isinstance(each, dict) else part(each) for each in parts]
    return {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields
