"""Properties of the gain and frame number conventions."""

from hypothesis import given
from hypothesis import strategies as st

from rgbwfuse.datasets.clips import group_clips
from rgbwfuse.datasets.naming import format_result_name, parse_name
from rgbwfuse.datasets.numbering import find_consecutive_frames, find_sequences, format_frame_name
from rgbwfuse.datasets.records import FrameRecord
from rgbwfuse.errors import ErrorCollector
from rgbwfuse.storage.files import File

WORDS = st.text("abxyz_-. ", max_size=4)
NUMBERS = st.lists(st.integers(0, 10**7), min_size=2, max_size=8, unique=True)


def make_file(name):
    return File(name, (name,), 0)


def list_sequences(names):
    return [[frame.name for frame in sequence] for sequence in find_sequences(names)]


@given(st.from_regex(r"[a-cx-z0-9_.-]{0,8}[a-cx-z0-9_.-]", fullmatch=True), st.integers(0, 9600))
def test_a_result_name_parses_to_its_scene_and_gain(scene, hundredths):
    name = parse_name(make_file(format_result_name(scene, hundredths / 100)))
    assert (name.scene, name.gain) == (scene, hundredths / 100)


@given(
    st.text("0123456789abcdef", min_size=2, max_size=8), st.integers(10, 99), st.text("0123456789abcdef", max_size=4)
)
def test_a_hexadecimal_identifier_has_no_gain(prefix, number, suffix):
    stem = f"cap_{prefix}{number}db{suffix}"
    name = parse_name(make_file(f"{stem}.bin"))
    assert (name.scene, name.gain) == (stem, None)


@given(WORDS, st.sampled_from(["", "cam2_"]), st.sampled_from(["", "_1800x1200"]), NUMBERS, st.integers(0, 8))
def test_frames_are_in_numeric_order_whatever_surrounds_the_number(word, prefix, suffix, numbers, digit_count):
    names = [f"{prefix}{word}{number:0{digit_count}d}{word}{suffix}" for number in sorted(numbers)]
    assert list_sequences(reversed(names)) == [names]


@given(
    st.integers(1, 6),
    st.integers(2, 9),
    st.sampled_from(["take{take}_{index}", "take{take}_{index}_{time}", "{time}_take{take}_frame{index}"]),
)
def test_takes_are_separate_and_timestamps_are_not(take_count, frame_count, template):
    takes = [
        [
            template.format(take=take, index=index, time=1_700_000_000_000 + 9000 * take + 33 * index)
            for index in range(frame_count)
        ]
        for take in range(take_count)
    ]
    assert list_sequences(name for names in takes for name in names) == takes


@given(st.lists(st.integers(0, 12), min_size=1, unique=True))
def test_each_gap_is_an_error_and_ends_a_run(numbers):
    number_by_name = {format_frame_name("a", number): number for number in numbers}
    problems = ErrorCollector()
    group_clips([FrameRecord(make_file(name), None, name, None, False) for name in number_by_name], problems)
    after_gaps = [number for number in sorted(numbers)[1:] if number - 1 not in numbers]
    assert [number_by_name[message.partition(":")[0]] for message in problems] == after_gaps
    successors = [number_by_name[name] for run in find_consecutive_frames(number_by_name) for name in run[1:]]
    assert successors == [number for number in sorted(numbers) if number - 1 in numbers]


@given(st.lists(st.text(max_size=12) | st.text("0129._", max_size=24), unique=True))
def test_any_name_with_a_number_is_in_exactly_one_sequence(names):
    actual = [name for sequence in list_sequences(names) for name in sequence]
    assert sorted(actual) == sorted(name for name in names if set(name) & set("0123456789"))


def test_numbered_stills_are_not_consecutive_frames():
    assert not find_consecutive_frames(["rgbw_001_halfres", "rgbw_002_halfres", "mainframe1", "mainframe2"])
