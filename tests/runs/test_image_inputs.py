"""The inputs of `predict` other than image files: images in memory, and videos."""

import json
import sys
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import workbench as wb
from tests.support import stub_detector
from tests.support.stub_detector import write_stub_image
from workbench.data.images import video
from workbench.detection.open_vocabulary import OpenVocabularyDetector
from workbench.runs.image_inputs import open_images

PIXELS = np.random.default_rng(0).integers(4, 256, (20, 30, 3), np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)
FRAME_RATE = 10


@pytest.fixture(autouse=True)
def _stub_detector(monkeypatch):
    monkeypatch.setattr(OpenVocabularyDetector, "_detect_batch", stub_detector.detect_objects)


@pytest.fixture(scope="module")
def default_run():
    return wb.Run("default")


def write_video(path, frame_count, codec="libx264", rotation=0, flip=False, pixel_aspect_ratio=1):
    """Write dark 64 x 48 frames with a white top right quarter, and their index as 8 blocks."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=FRAME_RATE)
        context = stream.codec_context
        context.width, context.height, context.gop_size = 64, 48, 6
        context.sample_aspect_ratio = Fraction(pixel_aspect_ratio)
        if rotation or flip:
            stream.set_display_rotation(rotation, hflip=flip)
        for index in range(frame_count):
            pixels = np.full((48, 64, 3), 20, np.uint8)
            pixels[32:40] = 255 * np.unpackbits(np.uint8(index)).repeat(8)[:, None]
            pixels[:24, 32:] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return path


def read_frame_index(frame):
    return np.packbits(np.asarray(frame.open())[36, 4::8, 1] > 128).item()


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(PIXELS),
        PIXELS,
        PIXELS / 255,
        PIXELS[None],
        PIXELS[:, :, ::-1].copy()[:, :, ::-1],
        np.dstack([PIXELS, np.full((20, 30), 255, np.uint8)]),
        TENSOR,
        TENSOR[None].half() / 255,
        (TENSOR / 255).requires_grad_(),
        [[PIXELS]],
    ],
    ids=lambda image: type(image).__name__,
)
def test_every_layout_and_dtype_gives_the_same_pixels(image):
    images = open_images(image)
    assert images.ids.tolist() == ["image-0"]
    np.testing.assert_array_equal(images.images[0].open(), PIXELS)


def test_grayscale_is_repeated_in_each_channel():
    for image in open_images(PIXELS[..., 0], PIXELS[..., :1], TENSOR[:1]).images:
        np.testing.assert_array_equal(image.open(), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 20, 3), np.uint8), r"ambiguous: the shape \(3, 20, 3\)"),
        (np.zeros((5, 20, 30), np.uint8), r"must have the shape.*got \(5, 20, 30\)"),
        (np.zeros(5, np.uint8), "must have the shape"),
        (np.zeros((0, 30, 3), np.uint8), "got 30 × 0"),
        (np.zeros((0, 20, 30, 3), np.uint8), "No image was given"),
        (PIXELS.astype(np.int64), "dtype int64"),
        (PIXELS.astype(np.float32), "from 0 to 1; got 4 to 255"),
        (TENSOR / 255 - 0.5, "undo any normalization"),
        (np.full((20, 30), np.nan), "got nan"),
        ([PIXELS, PIXELS > 0], "input 1 has the dtype bool"),
        (b"\xff\xd8", "got bytes"),
        (None, "got NoneType"),
        ([], "No image was given"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_image_is_rejected(image, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        open_images(image)


def test_mixed_inputs_keep_their_order_and_have_distinct_ids(tmp_path):
    first, second = (write_stub_image(tmp_path / name) for name in ("image-1.png", "b.png"))
    images = open_images(PIXELS, first, torch.stack([TENSOR, TENSOR]), [second, first])
    assert images.ids.tolist() == ["image-0", "image-1", "image-2", "image-3", "b"]
    assert images.images[1] == wb.PhotoFile(str(first))


def test_reused_buffer_does_not_change_earlier_images():
    buffer = PIXELS.copy()

    def generate_frames():
        for level in 10, 20:
            buffer[:] = level
            yield buffer

    images = open_images(generate_frames())
    buffer[:] = 0
    assert [image.open().getpixel((0, 0))[0] for image in images.images] == [10, 20]
    assert len({*images.image_signatures}) == 2


def test_pil_image_gives_the_graph_of_its_file(default_run, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png", exif=exif)
    with Image.open(path) as image:
        graphs = wb.predict(path, image, checkpoint=default_run)
    from_file, from_memory = graphs
    assert from_memory.predictions.objects.boxes.max(0)[2:] == pytest.approx([19.8, 29.7])
    assert from_memory.table().equals(from_file.table())
    assert [path.name for path in graphs.save(tmp_path / "g.svg")] == ["g-a.svg", "g-image-0.svg"]


def test_boxes_are_attached_to_images_in_memory(default_run):
    boxes = [[1, 2, 10, 12], [5, 5, 25, 18]]
    record = {"id": "image-1", "boxes": boxes, "labels": ["person", "horse"]}
    first, second = wb.predict(PIXELS, TENSOR, checkpoint=default_run, boxes={"images": [record]})
    assert not len(first.predictions.objects.boxes)
    assert second.predictions.objects.boxes.tolist() == boxes


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.MKV", "libx264"), ("a.ts", "libx264"), ("a.avi", "mpeg4")],
)
def test_frames_have_their_time_and_pixels_in_any_order(tmp_path, name, codec):
    path = write_video(tmp_path / name, 25, codec)
    frames = open_images(path)
    assert frames.ids.tolist() == ["a@00:00:00.000", "a@00:00:01.000", "a@00:00:02.000"]
    assert [*map(read_frame_index, frames.images)] == [0, 10, 20]
    frames = open_images(path, frame_interval=0.75)
    assert [*map(read_frame_index, frames.images)] == [0, 8, 15, 23]
    assert frames.ids[1] == "a@00:00:00.800"
    frames = open_images(path, frame_interval=0).images
    order = np.random.default_rng(0).permutation(25).tolist()
    assert [read_frame_index(frames[index]) for index in order] == order


def test_time_is_formatted_with_hours():
    assert video.VideoFrame("a", (0, 0), 0, 3_723_045).format_time() == "01:02:03.045"


@pytest.mark.parametrize(
    ("options", "size", "white_corner"),
    [
        ({}, (64, 48), (0, 1)),
        ({"rotation": 90}, (48, 64), (0, 0)),  # counterclockwise
        ({"rotation": -90}, (48, 64), (1, 1)),
        ({"rotation": 180}, (64, 48), (1, 0)),
        ({"flip": True}, (64, 48), (0, 0)),
        ({"pixel_aspect_ratio": 2}, (128, 48), (0, 1)),
    ],
    ids=str,
)
def test_frame_is_decoded_as_a_player_displays_it(tmp_path, options, size, white_corner):
    image = open_images(write_video(tmp_path / "a.mov", 1, **options)).images[0].open()
    corners = np.asarray(image)[np.ix_([4, -4], [4, -4])].mean(2)
    assert (image.size, np.argwhere(corners > 200).tolist()) == (size, [[*white_corner]])


def test_video_is_decoded_once_and_in_constant_memory(default_run, tmp_path, monkeypatch):
    decoded_timestamps, decode_frames = [], video._decode_frames

    def record_frames(*arguments):
        for frame in decode_frames(*arguments):
            decoded_timestamps.append(frame.pts)
            yield frame

    def measure_peak_memory(frame_count):
        path = write_video(tmp_path / f"{frame_count}.mp4", frame_count)
        graphs = wb.predict(path, checkpoint=default_run, frame_interval=0.2)
        decoded_timestamps.clear()
        tracemalloc.start()
        graphs.save(tmp_path / "out.json")
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    monkeypatch.setattr(video, "_decode_frames", record_frames)
    small_peak, large_peak = measure_peak_memory(10), measure_peak_memory(70)
    assert large_peak - small_peak < 30 * 2000  # one frame's JSON alone is ten times that
    assert len(decoded_timestamps) == len({*decoded_timestamps}) == 69


def test_command_predicts_a_video_and_skips_a_damaged_one(cli, tmp_path, caplog):
    path, output_path = write_video(tmp_path / "clip.mp4", 11), tmp_path / "out.json"
    (tmp_path / "cut.mp4").write_bytes(path.read_bytes()[:200])
    error = cli(
        "predict", tmp_path / "cut.mp4", path, frame_interval=0.5, out=output_path, fails=True
    )
    assert "could not be read: cut." in error
    assert "Cannot read the video" in caplog.text
    records = json.loads(output_path.read_text())["images"]
    assert [record["id"][-6:] for record in records] == ["00.000", "00.500", "01.000"]
    assert {len(record["pairs"]) for record in records} == {12}


def test_invalid_video_options_are_rejected(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", 1)
    with pytest.raises(wb.WorkbenchError, match="0 or more seconds; got -1"):
        open_images(path, frame_interval=-1)
    with pytest.raises(wb.WorkbenchError, match="requires a video file"):
        open_images(PIXELS, frame_interval=1)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(wb.WorkbenchError, match=r"\[video\]"):
        open_images(path)
