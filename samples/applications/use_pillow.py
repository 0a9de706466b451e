"""Draws text, and encodes and decodes images: use_pillow.py SEED. Prints a digest."""

import hashlib
import io
import random
import string
import sys

from PIL import Image, ImageDraw, ImageFilter, ImageFont

chance, digest = random.Random(sys.argv[1]), hashlib.sha256()
for _ in range(40):
    image = Image.new("RGB", (320, 240), tuple(chance.randbytes(3)))
    draw = ImageDraw.Draw(image)
    for line in range(10):
        font = ImageFont.load_default(chance.randrange(10, 24))
        text = "".join(chance.choices(string.ascii_letters + " ", k=40))
        draw.text((2, 24 * line), text, tuple(chance.randbytes(3)), font)
    image = image.filter(ImageFilter.SMOOTH).resize((200, 150))
    for kind in ("PNG", "JPEG", "WEBP", "TIFF"):
        image.save(file := io.BytesIO(), kind)
        digest.update(Image.open(file).tobytes())
print(digest.hexdigest())
