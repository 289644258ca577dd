"""Each kind of file reads as a viewer shows it."""

import numpy as np
import pytest
import tifffile
from imagecodecs import cms_profile, png_encode
from PIL import Image

from styledg.data.decoding.images import UnreadableImage, decode
from styledg.data.listing.finding import images_in

SHOWN = np.kron([[0, 64, 128], [192, 255, 32]], np.ones((8, 8))).astype(np.uint8)
DEEP = SHOWN.astype(np.uint16) * 257


def open_rgb(path):
    return decode(path)


def picture():
    return Image.fromarray(SHOWN)


def white_made_transparent(mode):
    return Image.fromarray(np.dstack([SHOWN * (SHOWN < 255), 255 * (SHOWN < 255)]).astype(np.uint8)).convert(mode)


def save_palette_with_transparency(path):
    image = Image.frombytes("P", picture().size, SHOWN.tobytes())
    image.putpalette([value for index in range(256) for value in [index % 255] * 3])
    image.save(path, transparency=255)


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: turn clockwise to show
    picture().rotate(90, expand=True).save(path, exif=exif, quality=100)


def save_with_a_linear_profile(path):
    light = np.where(SHOWN <= 10, SHOWN / 12.92, 255 * ((SHOWN / 255 + 0.055) / 1.055) ** 2.4)
    Image.fromarray(light.round().astype(np.uint8)).save(path, icc_profile=cms_profile("gray", gamma=1.0))


SAVERS = {
    "grey.png": lambda path: picture().save(path),
    "palette.gif": lambda path: picture().convert("RGB").quantize().save(path),
    "cmyk.jpg": lambda path: picture().convert("CMYK").save(path, quality=100),
    "rgba.png": lambda path: white_made_transparent("RGBA").save(path),
    "grey_alpha.png": lambda path: white_made_transparent("LA").save(path),
    "palette_alpha.png": save_palette_with_transparency,
    "16bit.png": lambda path: Image.fromarray(SHOWN.astype(np.uint16) * 257).save(path),
    "16bit.tif": lambda path: Image.fromarray(SHOWN.astype(np.uint16) * 257).save(path),
    "white_is_zero.tif": lambda path: tifffile.imwrite(path, 65535 - DEEP, photometric="miniswhite"),
    "planar.tif": lambda path: tifffile.imwrite(path, np.stack([DEEP] * 3), photometric="rgb", planarconfig="separate"),
    "twelve_bit_alpha.tif": lambda path: tifffile.imwrite(
        path, np.dstack([DEEP >> 4] * 3 + [DEEP | 65535]), compression="lzw"
    ),
    "twelve_bit_alpha.png": lambda path: path.write_bytes(png_encode(np.dstack([DEEP >> 4] * 3 + [DEEP | 65535]))),
    "turned.tif": lambda path: tifffile.imwrite(path, np.rot90(DEEP), extratags=[(274, "H", 1, 6)]),
    "linear_light.png": save_with_a_linear_profile,
    "broken_profile.png": lambda path: picture().save(path, icc_profile=b"nothing"),
    "rotated.jpeg": save_rotated,
    "UPPER.PNG": lambda path: picture().save(path),
    "größe 猫.png": lambda path: picture().save(path),
    "really_png.jpg": lambda path: picture().save(path, "PNG"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_reads_as_shown(tmp_path, name):
    SAVERS[name](tmp_path / name)
    (path,) = images_in(tmp_path)
    np.testing.assert_allclose(
        np.asarray(open_rgb(path), float), np.dstack([SHOWN] * 3), atol=2 + 2 * ("linear" in name)
    )


def test_a_truncated_jpeg_is_not_padded(tmp_path):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UnreadableImage, match="truncated"):
        open_rgb(path)


@pytest.mark.parametrize("limit", [100, 300])  # Pillow itself only warns up to twice its limit
@pytest.mark.filterwarnings("ignore")
def test_an_image_past_the_pixel_limit_is_refused(tmp_path, monkeypatch, limit):
    picture().save(tmp_path / "huge.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    with pytest.raises(UnreadableImage, match=f"limit of {limit} pixels"):
        open_rgb(tmp_path / "huge.png")
