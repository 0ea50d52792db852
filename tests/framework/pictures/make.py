"""Writes this folder's pictures, with Pillow and pillow-heif.

Upright and on white, each is 32 wide and 16 high, with red, green, blue and white quarters in reading order.
"""

from pathlib import Path

import pillow_heif
from PIL import Image

pillow_heif.register_heif_opener()
HERE = Path(__file__).parent

clear = Image.new("RGBA", (32, 16))
for corner, colour in {(0, 0): "red", (16, 0): "lime", (0, 8): "blue"}.items():
    clear.paste(Image.new("RGB", (16, 8), colour), corner)
plain = Image.alpha_composite(Image.new("RGBA", clear.size, "white"), clear).convert("RGB")
turned = plain.transpose(Image.Transpose.ROTATE_90)
exif = Image.Exif()
exif[0x0112] = 6
frames = {"save_all": True, "append_images": [Image.new("RGB", plain.size)]}

plain.save(HERE / "lossy.webp", quality=100)
plain.save(HERE / "animated.webp", lossless=True, **frames)
clear.save(HERE / "clear.webp", lossless=True)
turned.save(HERE / "turned.webp", lossless=True, exif=exif)
plain.save(HERE / "plain.bmp")
plain.quantize(4).save(HERE / "palette.bmp")
plain.save(HERE / "pages.tiff", compression="tiff_lzw", **frames)
plain.convert("CMYK").save(HERE / "cmyk.tiff", compression="tiff_adobe_deflate")
clear.save(HERE / "clear.tiff", compression="packbits")
turned.save(HERE / "turned.tiff", compression="tiff_lzw", exif=exif)
plain.save(HERE / "interlaced.gif", interlace=True)
plain.save(HERE / "animated.gif", **frames)
clear.save(HERE / "clear.gif")
clear.save(HERE / "clear.heic", quality=95, chroma=444)
turned.save(HERE / "turned.heic", quality=95, chroma=444, exif=exif.tobytes())
clear.save(HERE / "clear.avif", quality=95, subsampling="4:4:4")
turned.save(HERE / "turned.avif", quality=95, subsampling="4:4:4", exif=exif)
