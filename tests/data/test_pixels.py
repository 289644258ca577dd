"""Deep pixels, stacks, DICOM and HEIF, and the ways to make an image square."""

import shutil
import struct
import threading
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms
from support import QUICK, RUN, Project, run
from test_images import SHOWN

from styledg import Predictor, datasets
from styledg.data import pixel_cache
from styledg.data.decoding import images, preprocessing
from styledg.data.decoding.images import UnreadableImage, decode
from styledg.data.decoding.preprocessing import Preprocessing
from styledg.data.folds import ImageCache
from styledg.data.listing import finding
from styledg.data.pixel_cache import PixelReader

DEEP = {
    "twelve.png": (SHOWN.astype(np.uint16) * 16, "0,4080"),
    "float.tif": (SHOWN.astype(np.float32) / 255, "0,1"),
    "signed.tif": (SHOWN.astype(np.int32) * 16 - 1024, "-1024,3056"),
}


def grey(path, intensity=None):
    return np.asarray(decode(path, intensity))[..., 0]


@pytest.mark.parametrize("name", DEEP)
def test_deep_pixels_read_as_their_clean_twin(tmp_path, name):
    values, ends = DEEP[name]
    Image.fromarray(values).save(path := tmp_path / name)
    assert np.array_equal(grey(path, ends), SHOWN) and np.array_equal(grey(path, "image"), SHOWN)
    np.testing.assert_allclose(grey(path).astype(int), SHOWN, atol=1)


def test_twelve_bits_of_colour_keep_their_low_bytes(tmp_path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    colour = np.dstack([SHOWN, SHOWN[::-1], 255 - SHOWN])
    rows = b"".join(b"\0" + row.tobytes() for row in (colour.astype(np.uint16) * 16).astype(">u2"))
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 24, 16, 16, 2, 0, 0, 0))
    path = tmp_path / "colour.png"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))
    assert np.array_equal(decode(path, "0,4080"), colour)


def test_a_given_range_travels_with_the_model(project, tmp_path):
    for path in project.data.rglob("*.png"):
        Image.open(path).convert("L").save(path)
    clean = shutil.copytree(project.data, tmp_path / "clean")
    for path in list(project.data.rglob("*.png")):
        Image.fromarray(np.asarray(Image.open(path), np.int32) * 16 - 1024).save(path.with_suffix(".tif"))
        path.unlink()
    assert "read as with --intensity -" in project.attempt("train", "--test-domain", "fog", "--epochs", "1").out
    assert "LOW below HIGH" in project.attempt("train", "--intensity", "9,1").error
    project.train("--intensity", "-1024,3056")
    project.run("tta", "--mode", "plain")
    assert "intensity" in project.attempt("train", "--test-domain", "snow", "--intensity", "image").error

    def predicted(folder, *flags):
        csv = tmp_path / "p.csv"
        run("predict", "--run", project.folder / RUN, "--images", folder, "--csv", csv, "--mode", "plain", *flags)
        return np.loadtxt(csv, delimiter=",", skiprows=1, usecols=(4, 5, 6))

    np.testing.assert_allclose(predicted(project.data / "snow"), project.npz("plain")["probs"], atol=1e-5)
    assert np.array_equal(predicted(project.data / "snow"), predicted(clean / "snow"))
    assert not np.array_equal(predicted(project.data / "snow", "--intensity", "0,9000"), predicted(clean / "snow"))


@pytest.mark.parametrize("bits", [10, 12, 13, 16])
def test_a_site_takes_one_range_from_its_data_whatever_a_hot_pixel_says(trained, tmp_path, bits):
    for number, path in enumerate(sorted(trained.data.glob("snow/*/*"))):
        values = np.array(Image.open(path).convert("L")) // (1 + number % 3)  # dim images stay dim
        values[0, 0] = 255
        deep = (values * ((2**bits - 1) / 255)).round().astype(np.uint16)
        deep[0, 0] = 65535
        for name, own in {"eight": values, "deep": deep}.items():
            (tmp_path / name).mkdir(exist_ok=True)
            Image.fromarray(own).save(tmp_path / name / path.name)
    for name in ("eight", "deep"):
        out = run(
            "predict",
            "--run",
            trained.folder / RUN,
            "--images",
            tmp_path / name,
            "--csv",
            tmp_path / f"{name}.csv",
            "--mode",
            "plain",
        ).out
    assert f"--intensity 0,{2**bits - 1}" in out and f'"0,{2**bits - 1}"' in (tmp_path / "deep.csv.json").read_text()
    np.testing.assert_allclose(
        *(np.loadtxt(tmp_path / f"{n}.csv", delimiter=",", skiprows=1, usecols=4) for n in ("eight", "deep")), atol=1e-4
    )


def test_a_stack_is_refused_but_a_phones_jpeg_and_a_gif_give_their_first_frame(tmp_path):
    frames = {"save_all": True, "append_images": [Image.new("L", (24, 16))], "quality": 100}
    for name, kind in (("a.jpg", "MPO"), ("a.gif", "GIF")):
        Image.fromarray(SHOWN).save(tmp_path / name, kind, **frames)
        np.testing.assert_allclose(grey(tmp_path / name).astype(int), SHOWN, atol=2)
    Image.fromarray(SHOWN).save(tmp_path / "a.tif", save_all=True, append_images=[Image.new("L", (24, 16))])
    with pytest.raises(UnreadableImage, match="stack of 2 pages"):
        decode(tmp_path / "a.tif")


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "a.png").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(UnreadableImage, match="git lfs pull"):
        decode(tmp_path / "a.png")


def sample(name):
    pydicom = pytest.importorskip("pydicom")
    from pydicom.data import get_testdata_file

    return pydicom.dcmread(get_testdata_file(name, download=False))


def test_dicom_is_rescaled_windowed_and_inverted(tmp_path):
    scan = sample("CT_small.dcm")
    scan.save_as(path := tmp_path / "ct.dcm")
    hounsfield = scan.pixel_array * float(scan.RescaleSlope) + float(scan.RescaleIntercept)
    assert (grey(path).min(), grey(path).max()) == (0, 255)
    np.testing.assert_allclose(grey(path, "-160,240"), np.clip((hounsfield + 160) / 400, 0, 1) * 255, atol=0.51)
    scan.WindowCenter, scan.WindowWidth = 40, 400
    scan.save_as(path)
    windowed = pytest.importorskip("pydicom.pixels").apply_windowing(hounsfield, scan)
    expected = (windowed - windowed.min()) / np.ptp(windowed) * 255
    np.testing.assert_allclose(grey(path), expected, atol=0.51)
    scan.PhotometricInterpretation = "MONOCHROME1"
    scan.save_as(path)
    np.testing.assert_allclose(grey(path), 255 - expected, atol=0.51)


def test_dicom_in_colour_and_as_a_stack(tmp_path):
    (colour := sample("SC_rgb_small_odd.dcm")).save_as(tmp_path / "colour.dcm")
    assert np.array_equal(decode(tmp_path / "colour.dcm"), colour.pixel_array)
    sample("rtdose.dcm").save_as(tmp_path / "dose.dcm")
    with pytest.raises(UnreadableImage, match="stack of 15 frames"):
        decode(tmp_path / "dose.dcm")


def test_heif(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(SHOWN).convert("RGB")).save(
        tmp_path / "a.heic", quality=-1
    )
    np.testing.assert_allclose(grey(tmp_path / "a.heic").astype(int), SHOWN, atol=3)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    sample("CT_small.dcm").save_as(tmp_path / "ct.dcm")
    monkeypatch.setattr(images, "extras", lambda: ())
    with pytest.raises(UnreadableImage, match="pip install pydicom"):
        decode(tmp_path / "ct.dcm")


def test_pad_and_crop_keep_the_aspect_ratio_and_have_their_own_cache(tmp_path):
    wide = np.zeros((20, 40), np.uint8)
    wide[5:15, 15:25] = 255
    for label in "ab":
        (tmp_path / "data/site" / label).mkdir(parents=True)
        Image.fromarray(wide).save(tmp_path / "data/site" / label / "1.png")
    for resize, sides in {"stretch": (20, 10), "pad": (10, 10), "crop": (20, 20)}.items():
        cache = ImageCache(datasets.scan(tmp_path / "data"), tmp_path / "cache")
        white = PixelReader(cache.domain("site", 40, Preprocessing(resize=resize))[0], 40)([0])[0, ..., 0] > 135
        assert (white.any(1).sum(), white.any(0).sum()) == sides


def test_large_images_are_decoded_one_at_a_time(project, monkeypatch):
    threads = set()
    monkeypatch.setattr(pixel_cache, "LARGE_IMAGE", 500)
    monkeypatch.setattr(preprocessing, "decode", lambda *given: threads.add(threading.get_ident()) or decode(*given))
    assert len(list(pixel_cache.decode_files(sorted(project.data.rglob("*.png")), 8, Preprocessing()))) == 96
    assert threads == {threading.get_ident()}


def test_enhanced_dicom_keeps_its_rescale_and_window_in_groups(tmp_path):
    scan, make = sample("CT_small.dcm"), pytest.importorskip("pydicom").Dataset
    scan.WindowCenter, scan.WindowWidth = 40, 400
    scan.save_as(tmp_path / "classic.dcm")
    group, moved = (
        make(),
        {
            "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept"),
            "FrameVOILUTSequence": ("WindowCenter", "WindowWidth"),
        },
    )
    for sequence, names in moved.items():
        setattr(group, sequence, [item := make()])
        for name in names:
            item[name] = scan.pop(name)
    scan.SharedFunctionalGroupsSequence = [group]
    scan.save_as(tmp_path / "enhanced.dcm")
    for intensity in (None, "-160,240"):
        assert np.array_equal(grey(tmp_path / "enhanced.dcm", intensity), grey(tmp_path / "classic.dcm", intensity))


def test_dicom_is_found_by_its_content(tmp_path):
    names = ["1.2.840.113619.2", "IM000001", "scan.IMA"]
    for name in [*names, "DICOMDIR"]:
        sample("CT_small.dcm").save_as(tmp_path / name)
    (tmp_path / "README").write_text("no scan")
    assert [path.name for path in finding.images_in(tmp_path)] == names


@pytest.mark.filterwarnings("ignore")
def test_pydicoms_own_images_decode_as_it_shows_them():
    pydicom, decoded = pytest.importorskip("pydicom"), []
    for path in sorted((Path(pydicom.__file__).parent / "data/test_files").glob("*.dcm")):
        try:
            values = (scan := pydicom.dcmread(path)).pixel_array
        except Exception:  # no image, or one that is broken on purpose
            continue
        if int(scan.get("NumberOfFrames") or 1) > 1:
            continue
        if scan.PhotometricInterpretation == "PALETTE COLOR":
            values = pydicom.pixels.apply_color_lut(values, scan)
        elif values.ndim == 2:
            values = pydicom.pixels.apply_voi_lut(pydicom.pixels.apply_modality_lut(values, scan), scan)
            values = np.dstack([-values if scan.PhotometricInterpretation == "MONOCHROME1" else values] * 3)
        ours = np.asarray(decode(path)).ravel()
        assert np.ptp(values) == 0 or np.corrcoef(ours, values.ravel())[0, 1] > 0.99, path.name
        decoded.append(path.name)
    assert {"JPGExtended.dcm", "MR_small_jpeg_ls_lossless.dcm", "SC_rgb_jpeg_gdcm.dcm"} <= set(decoded)


def ramp(path, low, high):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.linspace(low, high, 1600).reshape(40, 40).astype(np.uint16)).save(path)
    return path


def test_values_on_an_offset_keep_their_contrast(tmp_path):
    preprocessing = Preprocessing().for_images([path := ramp(tmp_path / "warm.png", 29300, 30300)], "")
    assert np.ptp(np.asarray(preprocessing.picture(path))) == 255


def test_the_parts_of_one_site_and_its_next_image_share_a_range(tmp_path):
    for number in range(12):
        ramp(tmp_path / "data/train" / "ab"[number % 2] / f"{number}.png", 80 * number, 4000 - 150 * number)
    dim = [ramp(tmp_path / "data/test" / label / "0.png", 0, 2000) for label in "ab"][0]
    images = ImageCache(datasets.scan(tmp_path / "data"), tmp_path / "cache")
    images.domain("test", 16, Preprocessing())
    assert images.ranges == {"train": "0,4095", "test": "0,4095"}
    Project(tmp_path / "data", tmp_path / "runs").run("train", *QUICK)
    assert (
        Predictor(tmp_path / "runs/data/demo/baseline/test/seed42", "plain").fit([dim]).site.preprocessing.found
        == "0,4095"
    )


RAMP = np.linspace(0, 255, 48 * 64).reshape(48, 64).astype(np.uint8)
BORDER = np.broadcast_to(np.arange(64) < 6, RAMP.shape)


def dicom_of(path, values, bits, *elements, **tags):
    pydicom = pytest.importorskip("pydicom")
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(values, "MONOCHROME2", bits)
    scan.update(tags)
    for element in elements:
        scan.add_new(*element)
    scan.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize(("first", "depth", "kind"), [(0, 12, "OW"), (100, 16, "US"), (0, 8, "US")])
def test_a_voi_lut_is_looked_up(tmp_path, first, depth, kind):
    lut = pytest.importorskip("pydicom").Dataset()
    entries = (np.linspace(0, 1, 4096) ** 2 * (2**depth - 1)).round().astype("<u2")
    lut.add_new("LUTDescriptor", "US", [4096, first, depth])
    lut.add_new("LUTData", kind, entries.tobytes() if kind == "OW" else entries.tolist())
    path = dicom_of(tmp_path / "a.dcm", RAMP.astype(np.uint16) * 16 + first, 16, VOILUTSequence=[lut])
    np.testing.assert_allclose(grey(path), 255 * (RAMP / 4095 * 16) ** 2, atol=1.1)


@pytest.mark.parametrize(
    ("inverted", "tags"),
    [
        (True, {"PresentationLUTShape": "INVERSE"}),
        (True, {"PresentationLUTShape": "INVERSE", "PhotometricInterpretation": "MONOCHROME1"}),
        (False, {"VOILUTFunction": "", "RescaleSlope": None, "RescaleIntercept": None, "PresentationLUTShape": ""}),
        (False, {"RescaleSlope": 1, "RescaleIntercept": None, "VOILUTSequence": []}),
    ],
)
def test_presentation_and_empty_tags(tmp_path, inverted, tags):
    values = RAMP.astype(np.uint16) * 16
    window = {"WindowCenter": 2048, "WindowWidth": 4096}
    path = dicom_of(tmp_path / "a.dcm", 4095 - values if inverted else values, 12, **tags, **window)
    np.testing.assert_allclose(grey(path).astype(int), RAMP, atol=1)


@pytest.mark.parametrize(("depth", "scale"), [(8, 1), (16, 1), (16, 257)])
def test_a_palette_of_any_depth(tmp_path, depth, scale):
    descriptors = [(0x00281101 + colour, "US", [256, 0, depth]) for colour in range(3)]
    entries = [(0x00281201 + colour, "OW", (np.arange(256) * scale).astype("<u2").tobytes()) for colour in range(3)]
    path = dicom_of(tmp_path / "a.dcm", RAMP, 8, *descriptors, *entries, PhotometricInterpretation="PALETTE COLOR")
    assert np.array_equal(grey(path), RAMP)


def test_padding_and_no_data_have_no_say_in_the_range(tmp_path):
    padded = np.where(BORDER, -2000, RAMP.astype(np.int16) * 16)
    paths = [dicom_of(tmp_path / f"{kind}.dcm", padded, 16, (0x00280120, kind, value)) for kind, value in PADDINGS]
    no_data = np.where(BORDER, -9999, RAMP / 255).astype(np.float32)
    tifffile.imwrite(tmp_path / "a.tif", no_data, extratags=[(42113, "s", 0, "-9999", True)])
    for path in [*paths, tmp_path / "a.tif"]:
        np.testing.assert_allclose(grey(path).astype(int), np.where(BORDER, 0, RAMP), atol=1)


PADDINGS = [("SS", -2000), ("US", 2**16 - 2000)]


@pytest.mark.parametrize(
    ("orientation", "stored"), [(3, RAMP[::-1, ::-1]), (5, RAMP.T), (6, np.rot90(RAMP)), (8, np.rot90(RAMP, -1))]
)
def test_an_uncompressed_grey_tiff_is_turned_upright(tmp_path, orientation, stored):
    tifffile.imwrite(tmp_path / "a.tif", stored.copy(), extratags=[(274, "H", 1, orientation, True)])
    assert np.array_equal(grey(tmp_path / "a.tif"), RAMP)


@pytest.mark.parametrize("fourth", [255 * BORDER[:, ::-1], 0 * RAMP, RAMP[::-1]], ids=["sparse", "empty", "smooth"])
@pytest.mark.parametrize("deep", [False, True])
def test_a_measured_fourth_channel_is_not_taken_for_alpha(tmp_path, fourth, deep):
    three = np.dstack([RAMP, RAMP[::-1], 255 - RAMP])
    four = np.dstack([three, fourth]).astype(np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", four.astype(np.uint16) * 257 if deep else four)
    assert np.array_equal(decode(tmp_path / "a.tif"), three) and np.array_equal(decode(four), three)


WEDGE = np.tile(np.linspace(0, 4000, 64).astype(np.uint16), (64, 1))
WINDOW = {"WindowCenter": 2000, "WindowWidth": 4000}


def table_of(first, entries, kind="US"):
    table = pytest.importorskip("pydicom").Dataset()
    table.add_new("LUTDescriptor", kind, [len(entries), first, 16])
    table.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    return [table]


def test_every_way_to_store_a_ramp_runs_from_black_to_white(tmp_path):
    falling = table_of(0, 4000 - np.arange(4001))
    signed = table_of(2**16 - 1024, np.arange(4001))
    ways = [
        (4000 - WEDGE, 16, {"RescaleSlope": -1, "RescaleIntercept": 4000, **WINDOW}),
        (4000 - WEDGE, 16, {"ModalityLUTSequence": falling, **WINDOW}),
        (WEDGE, 16, {"RescaleSlope": 1, "RescaleIntercept": -1024, "VOILUTSequence": signed}),
        (255 - (WEDGE / 4000 * 255).astype(np.uint8), 8, {"RescaleSlope": -1, "RescaleIntercept": 255}),
        (255 - (WEDGE / 4000 * 255).astype(np.uint8), 8, {"ModalityLUTSequence": table_of(0, 255 - np.arange(256))}),
    ]
    for values, bits, tags in ways:
        np.testing.assert_allclose(grey(dicom_of(tmp_path / "a.dcm", values, bits, **tags)), WEDGE / 4000 * 255, atol=1)


def test_float_pixels_and_padding_under_a_window(tmp_path):
    pydicom = pytest.importorskip("pydicom")
    padded = np.where(WEDGE > 3900, 60000, WEDGE).astype(np.uint16)
    path = dicom_of(tmp_path / "a.dcm", padded, 16, ("PixelPaddingValue", "US", 60000), **WINDOW)
    np.testing.assert_allclose(grey(path), np.where(WEDGE > 3900, 0, WEDGE / 4000 * 255), atol=1)
    scan = pydicom.dcmread(dicom_of(path, WEDGE, 16, **WINDOW))
    del scan.PixelData, scan.BitsStored, scan.HighBit, scan.PixelRepresentation
    scan.update({"BitsAllocated": 32, "FloatPixelData": WEDGE.astype("<f4").tobytes()})
    scan.save_as(path)
    np.testing.assert_allclose(grey(path), WEDGE / 4000 * 255, atol=1)


def test_deep_colour_keeps_its_profile_and_orientation_as_its_twin_does(tmp_path):
    colour = np.dstack([SHOWN, SHOWN[::-1], 255 - SHOWN])
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(colour).save(tmp_path / "twin.png", icc_profile=profile, exif=exif)
    twin = (tmp_path / "twin.png").read_bytes()
    deep = imagecodecs.png_encode(colour.astype(np.uint16) * 257)
    header = 33  # bytes, after which the twin has its profile and its orientation
    (tmp_path / "deep.png").write_bytes(deep[:header] + twin[header : twin.index(b"IDAT") - 4] + deep[header:])
    tags = [(34675, 7, len(profile), profile), (274, 3, 1, 6)]
    tifffile.imwrite(tmp_path / "deep.tif", colour.astype(np.uint16) * 257, photometric="rgb", extratags=tags)
    shown = np.asarray(decode(tmp_path / "twin.png"))
    assert not np.array_equal(shown, np.rot90(colour, -1))
    for name in ("deep.png", "deep.tif"):
        assert np.array_equal(decode(tmp_path / name, "0,65535"), shown)


def test_a_tiff_never_gives_only_a_part_of_its_picture(tmp_path):
    stack = np.stack([SHOWN] * 5)
    tifffile.imwrite(tmp_path / "imagej.tif", stack, imagej=True, truncate=True)
    tifffile.imwrite(tmp_path / "planar.tif", stack, photometric="minisblack", planarconfig="separate")
    with tifffile.TiffWriter(tmp_path / "sub.tif") as file:
        file.write(SHOWN[::2, ::2], subifds=1, subfiletype=1, metadata=None)
        file.write(SHOWN, metadata=None)
    for name, said in {"imagej": "stack of 5 pages", "planar": "stack of 5 channels", "sub": "SubIFD"}.items():
        with pytest.raises(UnreadableImage, match=said):
            decode(tmp_path / f"{name}.tif")
    tifffile.imwrite(tmp_path / "signed.tif", (SHOWN.astype(int) - 128).astype(np.int8))
    assert np.array_equal(grey(tmp_path / "signed.tif", "-128,127"), SHOWN)
