import errno
import io
import sys

import numpy as np
import onnx
import pytest
from PIL import Image
from support.models import model, noise

import convkit
from convkit import arguments
from convkit.atomic import staged
from convkit.errors import ConvkitError, ModelError
from convkit.ir import sizes
from convkit.samples.reading import checked_samples, read_samples, sample_files, write_arrays
from convkit.verify import verify

F32, U8 = np.dtype("f4"), np.dtype("u1")
BATCH = sizes.symbol("batch")
INPUTS = {"pixels": (F32, (BATCH, 2)), "ids": (U8, (BATCH,))}
OUTPUTS = {"scores": 1, "count": None}
GOOD = {"pixels": np.ones((3, 2)), "ids": np.arange(3)}


def read(path, inputs=INPUTS):
    return list(read_samples(path, inputs, OUTPUTS))


def test_one_sample_is_cast_and_has_its_expected_results(tmp_path):
    np.savez(tmp_path / "a.npz", **GOOD, scores=np.array([0.5], ">f8"))
    [(feeds, expected, *_)] = read(tmp_path / "a.npz")
    assert [(name, array.dtype) for name, array in feeds.items()] == [("pixels", F32), ("ids", U8)]
    assert feeds["ids"].tolist() == [0, 1, 2]
    assert list(expected) == ["scores"] and expected["scores"].dtype.isnative and expected["scores"] == 0.5


@pytest.mark.parametrize("order", "CF")
def test_stacked_samples(tmp_path, order):
    pixels = np.arange(24, dtype=F32).reshape(4, 3, 2).copy(order)
    np.savez_compressed(tmp_path / "a.npz", pixels=pixels, ids=np.ones((4, 3), U8), count=np.arange(4))
    samples = read(tmp_path / "a.npz")
    np.testing.assert_array_equal([sample.feeds["pixels"] for sample in samples], pixels)
    assert [sample.expected["count"].tolist() for sample in samples] == [0, 1, 2, 3]


def test_a_folder_is_read_lazily_in_sorted_order(tmp_path):
    np.save(tmp_path / "b.npy", [2.0, 3.0])
    np.savez(tmp_path / "a.npz", x=1.0)
    np.save(tmp_path / "c.npy", [4.0, 5.0])
    (tmp_path / "c.npy").write_bytes((tmp_path / "c.npy").read_bytes()[:-1])
    (tmp_path / "README.txt").touch()
    samples = read_samples(tmp_path, {"x": (F32, ())}, {})
    assert [next(samples).feeds["x"].tolist() for _ in range(4)] == [1, 2, 3, 4]
    with pytest.raises(ModelError, match=r"c\.npy is damaged.*ends early"):
        next(samples)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"pixel": 0, "ids": 0}, "named pixel; did you mean `pixels`"),
        (GOOD | {"labels": 0}, "the inputs are pixels, ids"),
        ({"ids": [0]}, "no array for the input pixels"),
        (GOOD | {"pixels": np.ones((3, 5))}, r"shape \[3, 5\], but the model has \[batch, 2\]"),
        (GOOD | {"pixels": np.ones(2)}, r"pixels has the shape \[2\]"),
        (GOOD | {"scores": 1.0}, r"scores has the shape \[\]"),
        (GOOD | {"pixels": np.ones((4, 3, 2))}, "pixels has 4, ids is not stacked"),
        ({"pixels": np.ones((4, 1, 2)), "ids": [[1]]}, "pixels has 4, ids has 1"),
        ({"pixels": np.ones((0, 1, 2)), "ids": np.ones((0, 1))}, "no samples"),
        (GOOD | {"ids": np.ones(3)}, "float64, but the model takes uint8"),
        (GOOD | {"ids": [0, -1, 2]}, "-1, which does not fit uint8"),
        (GOOD | {"pixels": np.full((3, 2), 1e300)}, "does not fit float32"),
        (GOOD | {"ids": ["a", "b", "c"]}, "not numbers"),
        (GOOD | {"ids": np.array([{}, {}, {}])}, "pickled"),
    ],
)
def test_wrong_arrays_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ModelError, match=rf"a\.npz: .*{cause}"):
        read(tmp_path / "a.npz")


def test_wrong_paths_are_refused(tmp_path):
    (tmp_path / "a.csv").touch()
    for name, cause in [("", "holds no"), ("a.csv", "must be an .npz"), ("gone", "No such file")]:
        with pytest.raises(ModelError, match=cause):
            read(tmp_path / name)
    np.save(tmp_path / "a.npy", 1)
    with pytest.raises(ModelError, match="has 2 inputs"):
        read(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.npz", "a.npy", "a.png"])
def test_damage_gives_a_model_error_or_goes_unnoticed(tmp_path, name):
    image, path = np.ones((2, 2), U8), tmp_path / name
    np.savez_compressed(tmp_path / "a.npz", x=image)
    np.save(tmp_path / "a.npy", image)
    Image.fromarray(image).save(tmp_path / "a.png")
    content, refused = path.read_bytes(), 0
    for place in range(len(content)):
        for damaged in (content[:place], content[:place] + b"\xff" + content[place + 1 :]):
            path.write_bytes(damaged)
            try:
                read(path, {"x": (U8, (2, 2))})
            except ModelError as error:
                refused += name in str(error)
    assert refused > len(content)


@pytest.mark.parametrize(
    ("dtype", "shape", "result", "pixel"),
    [
        (F32, (1, 3, 4, 5), (1, 3, 4, 5), [1, 0, 0.2]),
        (U8, (2, 4, 5, 3), (2, 4, 5, 3), [255, 0, 51]),
        (U8, (BATCH, 3, sizes.symbol(), 5), (1, 3, 6, 5), [255, 0, 51]),
        (U8, (1, 4, 5), (1, 4, 5), [82]),
    ],
)
def test_images_take_the_form_of_the_input(tmp_path, dtype, shape, result, pixel):
    Image.new("RGB", (8, 6), (255, 0, 51)).save(tmp_path / "a.PNG")
    [(feeds, *_)] = read(tmp_path, {"x": (dtype, shape)})
    assert (feeds["x"].dtype, feeds["x"].shape) == (dtype, result)
    channels_last = feeds["x"] if shape[-1] == 3 else np.moveaxis(feeds["x"], -3, -1)
    assert np.allclose(channels_last, pixel)


def test_images_need_an_image_input_and_pillow(tmp_path, monkeypatch):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    with pytest.raises(ModelError, match="does not fit the input x"):
        read(tmp_path, {"x": (F32, (1, 7, 8, 9))})
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ModelError, match=r"convkit\[images\]"):
        read(tmp_path, {"x": (F32, (2, 2))})


def picture(path, image, dtype=F32, channels=1, width=None, **options):
    image.save(path, **options)
    [sample] = read(path, {"x": (dtype, (1, channels, 1, width or image.width))})
    return sample.feeds["x"][0, :, 0]


@pytest.mark.parametrize("suffix", ["png", "pgm", "tif"])
def test_images_keep_their_16_bits(tmp_path, suffix):
    codes, path = np.array([[0, 1, 300, 65535]], np.uint16), tmp_path / f"a.{suffix}"
    image = Image.fromarray(codes)
    np.testing.assert_allclose(picture(path, image, channels=3), np.repeat(codes / 65535, 3, 0), 1e-6)
    assert picture(path, image, np.dtype("u2")).tolist() == codes.tolist()
    assert picture(path, image, U8).tolist() == [[0, 0, 1, 255]]
    np.testing.assert_allclose(picture(path, Image.fromarray(codes[:, :2]), width=1), 0.5 / 65535, 1e-6)


def test_float_images_keep_their_values(tmp_path):
    values, path = np.array([[-0.5, 0.001, 1, 7]], F32), tmp_path / "a.tif"
    assert picture(path, Image.fromarray(values)).tolist() == values.tolist()
    with pytest.raises(ModelError, match="beyond 0 to 1"):
        picture(path, Image.fromarray(values), U8)
    with pytest.raises(ModelError, match="beyond 0 to 65535"):
        picture(path, Image.fromarray(np.array([[-1000, 3000]], np.int32)))


@pytest.mark.filterwarnings("error")
def test_palettes_and_alpha(tmp_path):
    indexed, path = Image.new("P", (2, 1), 1), tmp_path / "a.png"
    indexed.putpalette([0, 0, 0, 200, 100, 50])
    for channels in (3, 4):
        found = picture(path, indexed, U8, channels, width=1, transparency=b"\xff\x09")
        assert found.ravel().tolist() == [200, 100, 50, 9][:channels]
    assert picture(path, Image.new("LA", (1, 1), (70, 0)), U8, 3).ravel().tolist() == [70] * 3


def test_class_folders_are_read_in_order_or_in_turns(tmp_path):
    root, names = tmp_path / "data", ["cat/2", "cat/10", "dog/big/1", "dog/small/1"]
    for value, name in enumerate([*names, "cat/._2", "cat/.ipynb_checkpoints/2", "__MACOSX/cat/2", "../outside"]):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), value).save(root / f"{name}.png")
    for name, target in {"cat/back": "..", "cat/up": "../..", "loop": "loop", "gone.png": "x", "pup": "dog"}.items():
        (root / name).symlink_to(target)
    assert sample_files(root) == [root / f"{name}.png" for name in names]
    mixed = read_samples(root, {"x": (U8, (1, 1))}, {}, mixed=True)
    assert [sample.feeds["x"].item() for sample in mixed] == [0, 2, 3, 1]


def save_test_data(folder, **tensors):
    folder.mkdir(exist_ok=True)
    for stem, (name, array) in tensors.items():
        onnx.save_tensor(onnx.numpy_helper.from_array(np.asarray(array, F32), name), folder / f"{stem}.pb")


def test_test_data_sets_serve_every_command(tmp_path):
    source, file = tmp_path / "model.onnx", tmp_path / "model.tflite"
    onnx.save(model("(float[1] b, float[1] a) => (y) { y = Sub(b, a) }"), source)
    Image.new("L", (1, 1)).save(tmp_path / "diagram.png")
    save_test_data(tmp_path / "test_data_set_2", input_0=("a", [1]), input_1=("b", [5]), output_0=("y", [4]))
    save_test_data(tmp_path / "test_data_set_10", input_0=("", [1]), input_1=("other", [8]), output_0=("", [-7]))
    assert convkit.convert(source, file, data=tmp_path).validation.samples == 2
    assert [result["y"].item() for result in convkit.run_program(file, tmp_path)] == [4, -7]
    assert not verify(source, file, data=tmp_path / "test_data_set_2").problems
    save_test_data(tmp_path / "test_data_set_2", output_0=("y", [3]))
    assert verify(source, file, data=tmp_path).problems


def test_wrong_test_data_is_refused(tmp_path):
    inputs = {"a": (F32, ()), "b": (F32, ())}
    for stem, name, cause in [
        ("input_0", "b", "no array for the input a"),
        ("input_2", "", "input_2.pb fits no input by name or by position"),
        ("input_1", "", "input_1.pb is a second tensor for the input b"),
    ]:
        save_test_data(tmp_path, **{stem: (name, 1)})
        with pytest.raises(ModelError, match=cause):
            read(tmp_path, inputs)
    for content in (b"", b"\xff", (tmp_path / "input_0.pb").read_bytes()[:-1]):
        (tmp_path / "input_0.pb").write_bytes(content)
        with pytest.raises(ModelError, match=r"input_0\.pb is damaged"):
            read(tmp_path, inputs)


@pytest.mark.parametrize(("batch", "order"), [(1, "C"), (4, "C"), (4, "F")])
def test_samples_stacked_on_the_batch_axis(tmp_path, batch, order):
    count, inputs = 8 // batch, {"x": (F32, (batch, 3, 2)), "ids": (U8, (batch,)), "rate": (F32, ())}
    arrays = {"x": noise(8, 3, 2).copy(order), "ids": np.arange(8), "rate": noise(count), "scores": noise(8)}
    np.savez(tmp_path / "a.npz", **arrays)
    for samples in (read(tmp_path, inputs), list(checked_samples([arrays], inputs, OUTPUTS))):
        for name, shape in {"x": (batch, 3, 2), "ids": (batch,), "rate": (), "scores": (batch,)}.items():
            found = np.stack([(sample.feeds | sample.expected)[name] for sample in samples])
            np.testing.assert_array_equal(found, arrays[name].reshape(count, *shape), strict=name != "ids")


@pytest.mark.parametrize(
    ("wanted", "given", "cause"),
    [
        ({"x": (4, 2)}, {"x": (10, 2)}, "10 rows, which do not fill the model's batches of 4; pass 8"),
        ({"x": (4, 2)}, {"x": (2, 2)}, r"shape \[2, 2\]"),
        ({"x": (1, 2)}, {"x": (8, 3)}, r"shape \[8, 3\]"),
        ({"x": (100,)}, {"x": (200,)}, r"shape \[200\]"),
        ({"x": (1, 2), "z": (1, 2)}, {"x": (8, 2), "z": (6, 2)}, "x has 8, z has 6"),
        ({"x": (1, 2), "z": (1, 2)}, {"x": (8, 2), "z": (1, 2)}, "x has 8, z is not stacked"),
    ],
)
def test_rows_that_are_no_batches_are_refused(wanted, given, cause):
    arrays = {name: noise(*shape) for name, shape in given.items()}
    with pytest.raises(ModelError, match=cause):
        list(checked_samples([arrays], {name: (F32, shape) for name, shape in wanted.items()}, {}))


def test_a_generator_may_reuse_its_buffer():
    def refilling():
        buffer = np.empty(1)
        for buffer[0] in range(3):
            yield {"x": buffer}

    assert [sample["x"].item() for sample in arguments.samples(refilling())] == [0, 1, 2]


def test_arrays_of_any_name_are_written():
    arrays = {name: np.arange(6).reshape(2, 3).T + len(name) for name in ["file", "allow_pickle", "/a/b:0", "é"]}
    file = io.BytesIO()
    write_arrays(file, arrays)
    np.testing.assert_equal(dict(np.load(io.BytesIO(file.getvalue()))), arrays)


def test_a_staged_file_appears_on_success_with_normal_permissions(tmp_path):
    path, plain = tmp_path / "model.tflite", tmp_path / "plain"
    plain.touch()
    with staged(path) as temporary:
        temporary.write_text("new")
        assert temporary.suffix == path.suffix and not path.exists()
    assert path.read_text() == "new" and path.stat().st_mode == plain.stat().st_mode
    assert sorted(tmp_path.iterdir()) == [path, plain]


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), ConvkitError)]
)
def test_a_failure_leaves_the_older_file_alone(tmp_path, failure, raised):
    path = tmp_path / "model.tflite"
    path.write_text("old")
    with pytest.raises(raised), staged(path) as temporary:
        temporary.write_text("new")
        raise failure
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize(("name", "cause"), [("", "Is a directory"), ("gone/model.tflite", "gone does not exist")])
def test_an_impossible_path_is_refused_before_the_work(tmp_path, name, cause):
    with pytest.raises(ConvkitError, match=cause), staged(tmp_path / name):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("shapes", "hint"),
    [
        ({"x": (6, 8, 8, 3)}, r"channels first, so transpose it: numpy.moveaxis\(x, -1, -3\)"),
        ({"x": (6, 3, 8, 8), "y": (6,)}, "y is named like an output, so it was taken as the expected results"),
    ],
)
def test_a_wrong_shape_gets_a_hint_at_its_cause(shapes, hint, tmp_path):
    np.savez(tmp_path / "a.npz", **{name: np.zeros(shape, "f") for name, shape in shapes.items()})
    with pytest.raises(ModelError, match=hint):
        list(read_samples(tmp_path / "a.npz", {"x": (np.dtype("f"), (1, 3, 8, 8))}, {"y": 2}))
