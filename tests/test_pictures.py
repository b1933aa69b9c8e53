import io

import numpy as np
import pytest
import torch
from command import cce_error
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cce_engine import CCEError
from cce_engine.core.concepts import Concept
from cce_engine.files.pictures import load_examples, load_picture

pytestmark = pytest.mark.core
Turn = Image.Transpose
# How each EXIF orientation's pixels are stored, starting from the upright picture.
STORED = {1: None, 2: Turn.FLIP_LEFT_RIGHT, 3: Turn.ROTATE_180, 4: Turn.FLIP_TOP_BOTTOM}
STORED |= {5: Turn.TRANSPOSE, 6: Turn.ROTATE_90, 7: Turn.TRANSVERSE, 8: Turn.ROTATE_270}


def ramp(width=48, height=32):
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.stack([x, y, 255 - x], axis=-1).astype(np.uint8))


def loaded(image, path, **options):
    image.save(path, **options)
    return load_picture(path, 32).int()


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(("suffix", "tolerance"), [("png", 0), ("jpg", 6)])
def test_rotated_photos_load_upright(tmp_path, orientation, suffix, tolerance):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = ramp() if orientation == 1 else ramp().transpose(STORED[orientation])
    picture = loaded(stored, tmp_path / f"a.{suffix}", exif=exif, quality=98, subsampling=0)
    assert (picture - loaded(ramp(), tmp_path / "upright.png")).abs().max() <= tolerance


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_lies_under_transparency_is_white(tmp_path, mode):
    def with_hidden(value):
        if mode == "P":
            image = Image.new("P", (40, 40), 1)
            image.putpalette([value] * 3 + [90] * 3)
            image.paste(0, (0, 0, 20, 40))
            return loaded(image, tmp_path / "a.png", transparency=0)
        image = Image.new("RGBA", (40, 40), (90, 90, 90, 255))
        image.paste((value, value, value, 0), (0, 0, 20, 40))
        return loaded(image.convert(mode), tmp_path / "a.png")

    assert torch.equal(with_hidden(0), with_hidden(200))
    assert (with_hidden(0)[0, 0, 0], with_hidden(0)[0, 0, -1]) == (255, 90)


@pytest.mark.parametrize(
    ("mode", "order", "suffix"), [("I;16", "<u2", "png"), ("I;16", "<u2", "tif"), ("I;16B", ">u2", "tif")]
)
def test_sixteen_bit_greys_are_rescaled(tmp_path, mode, order, suffix):
    grey = ramp().convert("L")
    deep = Image.frombytes(mode, grey.size, (np.asarray(grey).astype(np.uint16) * 257).astype(order).tobytes())
    assert (loaded(deep, tmp_path / f"deep.{suffix}") - loaded(grey, tmp_path / "grey.png")).abs().max() <= 1


def test_cmyk_loads_as_its_rgb_twin(tmp_path):
    inks = loaded(ramp().convert("CMYK"), tmp_path / "a.jpg", quality=98)
    assert (inks - loaded(ramp(), tmp_path / "a.png")).abs().max() <= 6


@given(st.integers(1, 300), st.integers(1, 300))
def test_any_size_gives_the_centre_square(tmp_path_factory, width, height):
    picture = loaded(Image.new("RGB", (width, height), (10, 20, 30)), tmp_path_factory.mktemp("size") / "a.png")
    assert picture.shape == (3, 32, 32)
    assert picture[:, 16, 16].tolist() == [10, 20, 30]


def test_a_folder_as_people_have_it(tmp_path):
    for name, grey in {"b.JPG": 100, "A.Png": 0, "c.webp": 200}.items():
        Image.new("L", (20, 30), grey).save(tmp_path / name, quality=100)
    for name in (".DS_Store", "._b.JPG", "Thumbs.db", "notes.md"):
        (tmp_path / name).write_text("not a picture")
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "B.TXT").write_bytes("\ufeffa seven,\r\n\r\n  in a café \r\n".encode())
    (tmp_path / "c.webp.caption").write_text("on a wall")
    examples = load_examples(tmp_path, 32)
    assert examples.pictures[:, 0, 0, 0].tolist() == pytest.approx([0, 100, 200], abs=2)
    assert examples.captions == ("", "a seven, in a café", "on a wall")


@pytest.mark.parametrize(
    ("picture", "side_file"),
    [
        ("pic.jpg", "pic-masklabel.png"),
        ("pic.jpg", "pic-condlabel.png"),
        ("pic.jpg", "deleted-masklabel.png"),
        ("pic.jpg", "Pic_Mask.PNG"),
        ("pic.jpg", "pic.jpg.mask.png"),
        ("pic.jpg", "pic_mask001.png"),
        ("pic.jpg", "pic-depth.png"),
        ("0.src.jpg", "0.mask.png"),
    ],
)
def test_a_trainers_side_files_are_left_out_by_name(tmp_path, caplog, picture, side_file):
    for name in (picture, "venetian_mask.jpg"):
        Image.new("L", (32, 32), 0).save(tmp_path / name)
    Image.new("L", (32, 32), 255).save(tmp_path / side_file)
    examples = load_examples(tmp_path, 32)
    assert (len(examples), examples.pictures.max()) == (2, 0)
    assert side_file in caplog.text


@pytest.mark.parametrize(
    ("caption", "template"),
    [("a Seven, {x}", "a {}, {x}"), ("a {} at dusk", "a {} at dusk"), ("seventy cats", "{} seventy cats")],
)
def test_the_token_takes_the_concepts_place_in_a_caption(caption, template):
    assert Concept("seven").template_from(caption) == template


def png_bytes(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no pictures in"),
        ({"a.png": png_bytes(ramp()), "broken.png": png_bytes(ramp())[:90]}, "broken.png"),
        ({"page.jpg": b"<html>"}, "page.jpg"),
        ({"a.png": png_bytes(ramp()), "phone.HEIC": b""}, "phone.HEIC"),
        ({"a.png": png_bytes(ramp()), "a.txt": "seven".encode("utf-16")}, "a.txt is not UTF-8"),
    ],
)
def test_bad_pictures_fail_by_name_before_the_model_loads(tmp_path, monkeypatch, files, message):
    monkeypatch.delattr("cce_engine.backbones.loader.Loader.load")
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    out = tmp_path / "out" / "x.safetensors"
    assert message in cce_error("invert", "--model", "lab", "--concept", "seven", "--images", tmp_path, "--out", out)
    assert not out.exists()


def test_a_decompression_bomb_is_refused(tmp_path):
    Image.new("1", (13_000, 13_000)).save(tmp_path / "bomb.png")
    with pytest.raises(CCEError, match=r"bomb\.png has more than 150 megapixels"):
        load_examples(tmp_path, 32)
