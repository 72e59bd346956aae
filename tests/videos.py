"""Small RGB test videos."""

import cv2
import numpy as np
from skimage import data


def make_panning_frames(count, step=2, size=(96, 64)):
    """Return `count` RGB frames from a camera that pans by `step` pixels per frame."""
    photo, (width, height) = data.coffee()[150:, 200:], size
    return [photo[:height, index * step : index * step + width] for index in range(count)]


def write_video(path, frames):
    """Write the RGB `frames` and return `path`. An .avi is lossless, so a static scene has equal frames."""
    codec = cv2.VideoWriter.fourcc(*("FFV1" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, 30, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return path


def read_video_frames(path):
    """Return a video's RGB frames and its frame rate."""
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.array(frames), capture.get(cv2.CAP_PROP_FPS)
