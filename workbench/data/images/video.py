"""The sampled frames of a video file, which PyAV decodes on demand."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from workbench.common.errors import WorkbenchError
from workbench.common.extras import import_extra

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".ogv", ".ts", ".webm", ".wmv"}
)
DEFAULT_FRAME_INTERVAL = 1.0  # seconds
DISPLAY_TRANSPOSES = {  # by the signs of a, b, c, d in x' = a x + c y, y' = b x + d y
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
MAX_REORDERING_SECONDS = 1  # a frame is missing once the decoder is this far past it
MAX_SKIPPED_SECONDS = 30  # up to this distance, decoding ahead replaces a seek
SEEK_MARGINS = 0, 10, math.inf  # in seconds; in some containers, a seek ends after its target
_decoder_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class VideoFrame:
    """One frame of a video file, as a `LazyImage`.

    Attributes:
        video_path: The absolute path of the file.
        file_signature: Its size and modification time.
        timestamp: The frame's presentation timestamp, in the stream's time base.
        milliseconds: Its time from the start of the video.
    """

    video_path: str
    file_signature: tuple[int, int]
    timestamp: int
    milliseconds: int

    def open(self) -> Image.Image:
        """Decode the frame as a player displays it: upright, and with square pixels.

        Raises:
            WorkbenchError: If the frame is damaged.
        """
        with _decoder_lock, _convert_errors(self.video_path):
            decoder = _get_decoder(self.video_path, self.file_signature, os.getpid())
            if (image := decoder.read_frame(self.timestamp)) is None:
                raise ValueError(f"the frame at {self.format_time()} is damaged")
            return image

    def compute_signature(self) -> str:
        """Return a string that identifies the file's version and the frame."""
        return repr(self)

    def format_time(self) -> str:
        """Return the time as HH:MM:SS.mmm."""
        minutes, milliseconds = divmod(self.milliseconds, 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def sample_frames(path: str, interval: float) -> list[VideoFrame]:
    """List the first frame of each `interval` seconds, without decoding any.

    Args:
        path: A video file.
        interval: Rounded to milliseconds. 0 selects every frame.

    Raises:
        WorkbenchError: If the file is unreadable, or has no video frame with a timestamp.
    """
    path = os.path.abspath(path)  # FFmpeg reads a relative name with a colon as a URL
    step = max(1, round(1000 * interval))
    frames: dict[int, VideoFrame] = {}
    with _convert_errors(path), _open_container(path) as container:
        status = os.stat(path)
        signature = status.st_size, status.st_mtime_ns
        stream = _select_stream(container)
        start = None  # a recording can begin with frames that precede its first keyframe
        for packet in container.demux(stream):
            if packet.pts is None:
                continue
            if start is None and packet.is_keyframe:
                start = max(packet.pts, stream.start_time or 0)
            if start is None or packet.pts < start or packet.is_discard:
                continue
            milliseconds = round(1000 * float(stream.time_base) * (packet.pts - start))
            index = milliseconds // step
            if index not in frames or packet.pts < frames[index].timestamp:  # B-frames come late
                frames[index] = VideoFrame(path, signature, packet.pts, milliseconds)
        if not frames:
            raise ValueError("it has no keyframe with a timestamp")
    return [frames[index] for index in sorted(frames)]


class _Decoder:
    """Reads frames by timestamp. In ascending order, it decodes each packet at most once."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._restart()

    def _restart(self) -> None:
        self._container = _open_container(self._path)
        self._stream = _select_stream(self._container)
        self._frames = _decode_frames(self._container, self._stream)
        self._frame: Any = None  # the latest one

    def read_frame(self, timestamp: int) -> Image.Image | None:
        """Return the frame with this presentation timestamp, or None if it cannot be decoded."""
        second = 1 / float(self._stream.time_base)
        position = self._frame.pts if self._frame else self._stream.start_time or 0
        if 0 <= timestamp - position <= MAX_SKIPPED_SECONDS * second:
            self._advance(timestamp, second)
        for margin in SEEK_MARGINS:
            if self._frame and self._frame.pts == timestamp:
                break
            if (target := timestamp - margin * second) <= (self._stream.start_time or 0):
                self._restart()
                self._advance(timestamp, second)
                break
            self._container.seek(int(target), stream=self._stream)
            self._frames, self._frame = _decode_frames(self._container, self._stream), None
            if self._advance(timestamp, second):
                break
        if not self._frame or self._frame.pts != timestamp:
            return None
        return _convert_frame(self._frame, float(self._stream.sample_aspect_ratio or 1))

    def _advance(self, timestamp: int, second: float) -> bool:
        """Decode up to the frame at `timestamp`. Return whether any frame was before it."""
        has_earlier_frame = False
        while not self._frame or self._frame.pts != timestamp:
            self._frame = next(self._frames, None)
            if not self._frame or self._frame.pts > timestamp + MAX_REORDERING_SECONDS * second:
                break
            has_earlier_frame |= self._frame.pts < timestamp
        return has_earlier_frame


@lru_cache(1)
def _get_decoder(path: str, file_signature: tuple[int, int], process_id: int) -> _Decoder:
    """Keep one open video per process, however many are listed."""
    return _Decoder(path)


def _open_container(path: str) -> Any:
    return import_extra("av", "video").open(path)


def _select_stream(container: Any) -> Any:
    if (stream := container.streams.best("video")) is None:
        raise ValueError("it has no video stream")
    return stream


def _decode_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Yield the frames from the container's position on. As players do, skip damaged packets."""
    for packet in container.demux(stream):
        with suppress(import_extra("av", "video").InvalidDataError):
            yield from (frame for frame in packet.decode() if frame.pts is not None)


def _convert_frame(frame: Any, pixel_aspect_ratio: float) -> Image.Image:
    image = frame.to_image(width=round(frame.width * pixel_aspect_ratio), height=frame.height)
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    matrix = np.frombuffer(side_data, np.int32)[[0, 1, 3, 4]]
    a, b, c, d = (np.sign(matrix) * (np.abs(matrix) > np.abs(matrix).max() / 2)).tolist()
    transpose = DISPLAY_TRANSPOSES.get((a, b, c, d))
    return image if transpose is None else image.transpose(transpose)


@contextmanager
def _convert_errors(path: str) -> Iterator[None]:
    av = import_extra("av", "video")
    try:
        yield
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise WorkbenchError(f"Cannot read the video {path}: {reason}.") from None
