import pickle
import shutil
import struct
import unicodedata
import urllib.error
import zipfile

import numpy as np
import pytest
import scipy.io
import torch
from avalanche.benchmarks.datasets import dataset_utils
from PIL import ExifTags, Image
from sklearn.datasets import load_digits

from avalanche_robust.experiments.data import load_data, memory
from avalanche_robust.fast import room

X = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), dtype=np.uint8)
Y = np.array([0, 0, 1, 1, 2, 2])
GREY = X[..., 0]
NAMES = ["big cat", "café", "dog"]


@pytest.fixture(autouse=True)
def datasets_root(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise urllib.error.URLError("no network in tests")

    monkeypatch.setattr("urllib.request.urlopen", refuse)
    monkeypatch.setitem(dataset_utils.AVALANCHE_CONFIG, "dataset_location", str(tmp_path / "sets"))
    return tmp_path / "sets"


def assert_holds(data, x=X, y=Y):
    """`x` is NHWC or NHW; the test split is every other image."""
    expected = torch.tensor(x[:, None] if x.ndim == 3 else x.transpose(0, 3, 1, 2))
    torch.testing.assert_close(data.x_train, expected, rtol=0, atol=0)
    torch.testing.assert_close(data.x_test, expected[::2], rtol=0, atol=0)
    torch.testing.assert_close(data.y_train, torch.tensor(y, dtype=torch.int64))
    torch.testing.assert_close(data.y_test, torch.tensor(y[::2], dtype=torch.int64))
    assert data.x_train.is_contiguous()


def save_npz(folder, x=X, y=Y, **changes):
    arrays = {"x_train": x, "y_train": y, "x_test": x[::2], "y_test": y[::2]} | changes
    np.savez(folder / "data.npz", **{k: v for k, v in arrays.items() if v is not None})
    return str(folder / "data.npz")


def save_folder(folder, x=X, names=NAMES):
    for split, step in (("train", 1), ("test", 2)):
        for row in range(0, len(x), step):
            path = folder / "images" / split / names[Y[row]] / f"{row}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(x[row]).save(path)
    return folder / "images"


def with_alpha(x, alpha):
    return np.concatenate([x, np.full_like(x[..., :1], alpha)], axis=-1)


def test_digits_are_split_by_class_and_keep_their_sixteenths():
    data, digits = load_data("digits"), load_digits()
    assert data.x_train.shape == (1442, 1, 8, 8)
    assert data.x_train.dtype == torch.float32
    assert data.y_test.bincount().tolist() == (np.bincount(digits.target) // 5).tolist()
    assert 16 * (data.x_train.double().sum() + data.x_test.sum()) == digits.images.sum()
    assert data.fingerprint() == "c1fce43bcc749b47"


def test_fingerprint_follows_content_and_not_format(tmp_path):
    clean = load_data(save_npz(tmp_path)).fingerprint()
    assert load_data(str(save_folder(tmp_path))).fingerprint() == clean
    changed = X.copy()
    changed[1, 0, 0, 0] ^= 1
    assert load_data(save_npz(tmp_path, changed)).fingerprint() != clean
    assert load_data(save_npz(tmp_path, y=2 - Y)).fingerprint() != clean


def test_unknown_sources_list_the_choices(tmp_path):
    for source in ("cifar-10", ""):
        with pytest.raises(FileNotFoundError, match="cifar10, cifar100"):
            load_data(source)
    (tmp_path / "data.zip").touch()
    with pytest.raises(ValueError, match="unpack it"):
        load_data(str(tmp_path / "data.zip"))


NPZ_IMAGES = {
    "nhwc": (X, X),
    "nchw": (X.transpose(0, 3, 1, 2), X),
    "nhw": (GREY, GREY),
    "nhw1": (GREY[..., None], GREY),
    "float64": (X / 255, X),
    "float32": (X.astype(np.float32) / 255, X),
    "float16": ((X / 255).astype(np.float16), X),
    "floats to 255": (X.astype(np.float32), X),
    "int64": (X.astype(np.int64), X),
    "big-endian": (X.astype(">i4"), X),
    "fortran order": (np.asfortranarray(X), X),
    "opaque alpha": (with_alpha(X, 255), X),
    "bool": (GREY > 127, (GREY > 127).astype(np.uint8) * 255),
    "off the grid": (X / 256, (X / 256).astype(np.float32)),
}


@pytest.mark.parametrize(("saved", "expected"), NPZ_IMAGES.values(), ids=NPZ_IMAGES)
def test_npz_images(tmp_path, saved, expected):
    assert_holds(load_data(save_npz(tmp_path, saved)), expected)


@pytest.mark.parametrize("off_grid", ["x_train", "x_test"])
def test_npz_splits_share_a_dtype(tmp_path, off_grid):
    data = load_data(save_npz(tmp_path, **{"x_test": X, "y_test": Y, off_grid: X / 255 * 0.999}))
    torch.testing.assert_close(data.x_train, data.x_test, atol=0.0011, rtol=0)


NPZ_LABELS = {
    "column": (Y[:, None], ["0", "1", "2"]),
    "from one": (Y + 1, ["1", "2", "3"]),
    "gaps": (np.array([2, 10, 31])[Y], ["2", "10", "31"]),
    "floats": (Y.astype(float), ["0", "1", "2"]),
    "one-hot": (np.eye(3)[Y], ["0", "1", "2"]),
    "text": (np.array(NAMES)[Y], NAMES),
    "bytes": (np.array([name.encode() for name in NAMES])[Y], NAMES),
}


@pytest.mark.parametrize(("saved", "names"), NPZ_LABELS.values(), ids=NPZ_LABELS)
def test_npz_labels(tmp_path, saved, names):
    data = load_data(save_npz(tmp_path, y=saved))
    assert_holds(data)
    assert data.class_names == names


@pytest.mark.parametrize(
    "keys",
    [
        ("X_train", "Y_train", "x_val", "y_val"),
        ("train_images", "train_labels", "test_images", "test_labels"),
    ],
)
def test_npz_keys(tmp_path, keys):
    np.savez_compressed(tmp_path / "d.npz", **dict(zip(keys, (X, Y, X[::2], Y[::2]), strict=True)))
    assert_holds(load_data(str(tmp_path / "d.npz")))


def test_npz_prefers_test_to_val(tmp_path):
    assert_holds(load_data(save_npz(tmp_path, x_val=X[1::2], y_val=Y[1::2])))


BAD_NPZ = {
    r"x_train\[2\] holds NaN": {"x": np.where(Y[:, None, None] == 1, np.nan, GREY / 255)},
    "looks normalised": {"x": X / 127.5 - 1},
    r"spans \[0, 65535\], so its value for white": {"x": X.astype(np.uint16) * 257},
    r"spans \[0, 15\], so its value for white": {"x": X // 16},
    "fourth channel": {"x": with_alpha(X, 7)},
    "which axis holds the channels": {"x": X[:, :3]},
    "Reshape it": {"x": X.reshape(6, -1)},
    "holds complex": {"x": X.astype(complex)},
    "same size": {"x_test": X[::2, :7]},
    "one row for each image": {"y_train": Y[:5]},
    "is empty": {"x_test": X[:0], "y_test": Y[:0]},
    "no x_test; it holds 'x_train'": {"x_test": None},
    "x_test but no y_test": {"y_test": None},
    r"y_train\[0\] is -1": {"y": Y - 1},
    r"y_train\[2\] is 0.5": {"y": Y / 2},
    r"y_train\[4\] is nan": {"y": np.where(Y == 2, np.nan, Y)},
    "not one-hot": {"y": np.full((6, 3), 1 / 3)},
    "not the same classes": {"y_train": np.eye(3)[Y], "y_test": np.eye(4)[Y[::2]]},
    "training set lacks: '3'": {"y_test": Y[::2] + 1},
    "cannot be measured: '2'": {"y_test": np.array([0, 1, 1])},
    "only class is '0'": {"y": 0 * Y},
    "pickled": {"y": Y.astype(object)},
}


@pytest.mark.parametrize(("message", "changes"), BAD_NPZ.items(), ids=BAD_NPZ)
def test_npz_faults_are_named(tmp_path, message, changes):
    with pytest.raises(ValueError, match=message):
        load_data(save_npz(tmp_path, **changes))


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-40], lambda b: b[:400] + b"broken" + b[406:]]
)
def test_damaged_npz(tmp_path, damage):
    source, path = save_npz(tmp_path), tmp_path / "data.npz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"data\.npz is damaged"):
        load_data(source)


def test_huge_npz_is_refused_from_its_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 8 * 10**9)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        for key in ("x_train", "y_train", "x_test", "y_test"):
            shape = (10**6, 100, 100) if key[0] == "x" else (10**6,)
            with archive.open(f"{key}.npy", "w") as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match=r"about 60\.00 GB .* limit is the 8\.00 GB"):
        load_data(str(tmp_path / "huge.npz"))


def test_a_container_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "small").write_text("1000\n")
    monkeypatch.setattr(room, "CONTAINER_LIMITS", [tmp_path / n for n in ("none", "small", "no")])
    assert memory.memory_limit() == 1000


def test_folder_as_people_keep_it(tmp_path):
    root = save_folder(tmp_path)
    (root / "test/café").rename(root / "test" / unicodedata.normalize("NFD", "café"))
    (root / "test").rename(root / "Val")
    (root / "train/dog/4.png").rename(root / "train/dog/4.JPG")
    for junk in (
        ".DS_Store",
        "train/labels.csv",
        "train/dog/._4.png",
        "train/dog/Thumbs.db",
        "train/__MACOSX/dog/4.png",
        "train/.ipynb_checkpoints/4.png",
    ):
        (root / junk).parent.mkdir(parents=True, exist_ok=True)
        (root / junk).write_text("junk")
    (root / "train/dog/more").mkdir()
    (root / "train/dog/5.png").rename(root / "train/dog/more/5.png")
    (root / "train/dog/6.heic").touch()
    with pytest.warns(UserWarning, match=r"no image type: 'dog.6\.heic'\.$"):
        data = load_data(str(root))
    assert_holds(data)
    assert data.class_names == NAMES


def test_numbered_folders_sort_by_value(tmp_path):
    assert_holds(load_data(str(save_folder(tmp_path, names=["2", "10", "11"]))))


def as_palette(pixels):
    image = Image.fromarray(np.arange(80, dtype=np.uint8).reshape(8, 10))
    image.putpalette(pixels.tobytes())
    return image


def test_folder_with_every_kind_of_pixel(tmp_path):
    root, expected = save_folder(tmp_path), X.copy()
    Image.fromarray(with_alpha(X[0], 255)).save(root / "train/big cat/0.png")
    Image.fromarray(GREY[1]).save(root / "train/big cat/1.png")
    as_palette(X[2]).save(root / "train/café/2.png")
    Image.fromarray(GREY[3].astype(np.uint16) * 257).save(root / "train/café/3.png")
    Image.fromarray(with_alpha(X[5], 0)).save(root / "train/dog/5.png")
    expected[[1, 3]] = GREY[[1, 3], ..., None]
    expected[5] = 255
    assert_holds(load_data(str(root)), expected)


def test_grey_folder_has_one_channel(tmp_path):
    root = save_folder(tmp_path, GREY)
    assert_holds(load_data(str(root)), GREY)
    as_palette(GREY[0].repeat(3)).save(root / "train/big cat/0.png")
    assert_holds(load_data(str(root)), GREY)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    root, exif = save_folder(tmp_path), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for path in list(root.glob("train/*/*")):
        path.unlink()
        turned = Image.fromarray(np.rot90(X[int(path.stem)]))
        turned.save(path.with_suffix(suffix), exif=exif, lossless=True)
    assert_holds(load_data(str(root)))


def test_odd_sizes_take_the_commonest(tmp_path):
    root, expected = save_folder(tmp_path), X.copy()
    expected[1] = (10, 20, 30)
    Image.new("RGB", (33, 17), (10, 20, 30)).save(root / "train/big cat/1.png")
    with pytest.warns(UserWarning, match="Resized 1 of 9 images to 10x8"):
        assert_holds(load_data(str(root)), expected)


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


BAD_FOLDERS = {
    r"4\.png cannot be read.*truncated": lambda root: truncate(root / "train/dog/4.png"),
    r"9\.jpg cannot be read": lambda root: (root / "train/dog/9.jpg").touch(),
    "fox has no images": lambda root: (root / "train/fox").mkdir(),
    "training set lacks: 'Dog'": lambda root: (root / "test/dog").rename(root / "test/Dog"),
    "cannot be measured: 'dog'": lambda root: shutil.rmtree(root / "test/dog"),
    "has no class": lambda root: (root / "test/dog/4.png").rename(root / "test/4.png"),
    "no folder named test.*holds 'train'": lambda root: shutil.rmtree(root / "test"),
    "32-bit": lambda root: Image.new("F", (10, 8)).save(root / "train/dog/9.tif"),
}


@pytest.mark.parametrize(("message", "spoil"), BAD_FOLDERS.items(), ids=BAD_FOLDERS)
def test_folder_faults_are_named(tmp_path, message, spoil):
    root = save_folder(tmp_path)
    spoil(root)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_data(str(root))


def test_huge_folder_is_refused_before_decoding(tmp_path, monkeypatch):
    root = save_folder(tmp_path)
    for path in root.rglob("*.png"):
        truncate(path)
    monkeypatch.setattr(memory, "memory_limit", lambda: 3 * 9 * X[0].size - 1)
    with pytest.raises(ValueError, match="9 images of 10x8 pixels needs"):
        load_data(str(root))


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar(datasets_root, monkeypatch, name):
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *args: True)
    x = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)
    rows = np.arange(6)
    if name == "cifar10":
        folder, prefix, meta = "cifar-10-batches-py", "", "batches.meta"
        batches = {f"data_batch_{i + 1}": part for i, part in enumerate(np.array_split(rows, 5))}
        batches["test_batch"] = rows[::2]
    else:
        folder, prefix, meta = "cifar-100-python", "fine_", "meta"
        batches = {"train": rows, "test": rows[::2]}
    flat = x.transpose(0, 3, 1, 2).reshape(6, -1)
    files = {n: {"data": flat[r], f"{prefix}labels": Y[r].tolist()} for n, r in batches.items()}
    (datasets_root / name / folder).mkdir(parents=True)
    for file, content in (files | {meta: {f"{prefix}label_names": NAMES}}).items():
        (datasets_root / name / folder / file).write_bytes(pickle.dumps(content))
    data = load_data(name)
    assert_holds(data, x)
    assert data.class_names == NAMES


@pytest.mark.parametrize(
    ("name", "folder"), [("mnist", "mnist/MNIST"), ("fashion-mnist", "fashionmnist/FashionMNIST")]
)
def test_mnist(datasets_root, name, folder):
    raw = datasets_root / folder / "raw"
    raw.mkdir(parents=True)
    for split, step in (("train", 1), ("t10k", 2)):
        for kind, array in (("images", GREY[::step]), ("labels", Y[::step].astype(np.uint8))):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (raw / f"{split}-{kind}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())
    assert_holds(load_data(name), GREY)


def test_svhn_stores_zero_as_ten(datasets_root, monkeypatch):
    for module in ("svhn", "utils"):
        monkeypatch.setattr(f"torchvision.datasets.{module}.check_integrity", lambda *args: True)
    (datasets_root / "svhn").mkdir(parents=True)
    for split, step in (("train", 1), ("test", 2)):
        arrays = {"X": X[::step].transpose(1, 2, 3, 0), "y": np.where(Y, Y, 10)[::step, None]}
        scipy.io.savemat(datasets_root / f"svhn/{split}_32x32.mat", arrays)
    assert_holds(load_data("svhn"))


def test_tiny_imagenet(datasets_root):
    root = datasets_root / "tinyimagenet/tiny-imagenet-200"
    names = [f"n{number:08}" for number in reversed(range(200))]
    for folder in ["val", *(f"train/{name}" for name in names)]:
        (root / folder / "images").mkdir(parents=True)
    for row, image in enumerate(map(Image.fromarray, X)):
        image.save(root / f"train/{names[Y[row]]}/images/{row}.JPEG", "PNG")
        image.save(root / f"val/images/val_{row}.JPEG", "PNG")
    (root / "wnids.txt").write_text("\n".join(names))
    annotations = (f"val_{row}.JPEG\t{names[Y[row]]}\t0\t0\t9\t7" for row in (4, 0, 2))
    (root / "val/val_annotations.txt").write_text("\n".join(annotations))
    data = load_data("tiny-imagenet")
    assert_holds(data)
    assert data.class_names == names


@pytest.mark.parametrize("name", ["cifar10", "mnist", "svhn", "tiny-imagenet"])
def test_a_failed_download_says_where_the_files_go(datasets_root, monkeypatch, name):
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**10)
    with pytest.raises(FileNotFoundError, match="fetching one failed") as error:
        load_data(name)
    assert str(datasets_root) in str(error.value)
