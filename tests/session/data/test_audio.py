"""Audio files and their log-mel features, against scipy and by hand."""

import sys
import tracemalloc

import numpy as np
import pytest
import scipy.signal
import soundfile

from claret import InputError, ModelError
from claret.session.data.audio_files import Excerpt, Waveform, measure_seconds, read_blocks
from claret.session.data.log_mel import LogMel, Spectrogram
from tests.support.speech import RATE, tone


def read(audio):
    return np.concatenate(list(read_blocks(audio, RATE)))


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "error"),
    [
        ("a.wav", "PCM_16", 16000, 1e-4),
        ("a.WAV", "PCM_24", 44100, 1e-4),
        ("a.wav", "ULAW", 8000, 0.02),
        ("a.flac", None, 22050, 1e-4),
        ("a.mp3", None, 44100, 0.01),
        ("a.ogg", "VORBIS", 32000, 0.03),
        ("a.ogg", "OPUS", 48000, 0.03),
    ],
)
def test_any_format_and_rate_gives_the_mean_of_its_channels(tmp_path, name, subtype, rate, error):
    """The longer files take several blocks."""
    soundfile.write(tmp_path / name, np.stack([tone("low", 4, rate), tone("middle", 4, rate)], 1), rate, subtype)
    samples = read(tmp_path / name)
    assert len(samples) == 4 * RATE
    assert measure_seconds(tmp_path / name) == pytest.approx(4)
    wanted = (tone("low", 4) + tone("middle", 4)) / 2
    assert abs(samples - wanted)[2000:-2000].max() < error


def test_m4a_is_read_with_the_extra(tmp_path, monkeypatch):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "memo.m4a", "w") as container:
        stream = container.add_stream("aac", 44100, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([tone("low", 1, 44100)] * 2), "fltp", "stereo")
        frame.sample_rate, frame.pts = 44100, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert abs(read(tmp_path / "memo.m4a")[:RATE] - tone("low", 1))[2000:-2000].max() < 0.03
    whole, part = (read(x) for x in (tmp_path / "memo.m4a", Excerpt(tmp_path / "memo.m4a", 0.31, 0.71)))
    assert len(part) == 6400
    assert abs(part - whole[4960:11360])[200:-200].max() < 1e-3
    (tmp_path / "misnamed.wav").write_bytes((tmp_path / "memo.m4a").read_bytes())
    np.testing.assert_array_equal(read(tmp_path / "misnamed.wav"), read(tmp_path / "memo.m4a"))
    (tmp_path / "bad.m4a").write_text("no audio")
    with pytest.raises(InputError, match=r"cannot read the audio .*bad\.m4a"):
        read(tmp_path / "bad.m4a")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"memo\.m4a needs claret\[audio\].*pip install"):
        read(tmp_path / "memo.m4a")


@pytest.mark.parametrize(
    ("contents", "cause"), [(None, "No such file"), (b"", "is empty"), (b"text" * 9, "Format not")]
)
def test_a_file_that_is_no_audio_is_refused_by_name(tmp_path, contents, cause):
    if contents is not None:
        (tmp_path / "a.wav").write_bytes(contents)
    with pytest.raises(InputError, match=rf"a\.wav: .*{cause}"):
        read(tmp_path / "a.wav")


@pytest.mark.parametrize(
    ("samples", "rate", "cause"),
    [
        (np.zeros(9, np.int16), RATE, "floats"),
        (np.zeros((2, 9)), RATE, r"\(time, channel\)"),
        (np.zeros(9), None, "sampling_rate"),
        (np.zeros(9), 16, "no rate of audio"),
        (np.full(9, np.nan), RATE, "NaN"),
    ],
)
def test_bad_samples_are_refused(samples, rate, cause):
    with pytest.raises(InputError, match=cause):
        read(Waveform(samples, rate))


def by_hand(samples, bands):
    power = abs(scipy.signal.stft(samples, nperseg=400, noverlap=240, boundary="even", padded=False)[2] * 200) ** 2
    top = 15 + 27 * np.log(8) / np.log(6.4)
    edges = [x * 200 / 3 if x < 15 else 1000 * 6.4 ** ((x - 15) / 27) for x in np.linspace(0, top, bands + 2)]
    corners = [edges[at : at + 3] for at in range(bands)]
    filters = [np.interp(np.arange(201) * 40, x, [0, 2 / (x[2] - x[0]), 0]) for x in corners]
    levels = np.log10(np.maximum(filters @ power[:, :-1], 1e-10))
    return np.maximum(levels, levels.max() - 8) / 4 + 1


@pytest.mark.parametrize(
    ("count", "bands"), [(1, 80), (7000, 128), (16000, 80), (16159, 80), (16160, 80), (150_001, 128)]
)
def test_features_are_those_of_the_whole_recording(count, bands):
    """The loudest part comes last, and sets the floor of the first window too."""
    samples = np.random.default_rng(0).normal(size=count) * np.geomspace(1e-5, 0.3, count)
    wanted = by_hand(np.pad(samples, (0, max(0, RATE - count))), bands)
    spectrogram = Spectrogram(Waveform(samples, RATE), LogMel(bands, chunk_length=1))
    assert (spectrogram.frames, spectrogram.is_long) == (wanted.shape[1], count >= 16160)
    for start in range(0, spectrogram.frames, 77):
        part = wanted[:, start : start + 100]
        np.testing.assert_allclose(spectrogram.window(start), np.pad(part, [(0, 0), (0, 100 - part.shape[1])]), 0, 1e-4)


@pytest.mark.parametrize("count", [100, RATE])
def test_an_odd_window_has_one_frame_fewer(count):
    assert Spectrogram(Waveform(np.ones(count), RATE), LogMel(chunk_length=1, n_fft=401)).frames == 99


def test_memory_does_not_grow_with_a_recording(tmp_path):
    def peak(seconds):
        soundfile.write(tmp_path / "a.wav", tone("low", seconds), RATE)
        tracemalloc.start()
        spectrogram = Spectrogram(tmp_path / "a.wav", LogMel(chunk_length=1))
        for start in range(0, spectrogram.frames, 100):
            spectrogram.window(start)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(20) * 1.1 > peak(120)


@pytest.mark.parametrize("change", [{"dither": 0.1}, {"padding_side": "left"}, {"n_fft": 0}, {"chunk_length": 10**9}])
def test_settings_that_cannot_be_honoured_are_refused(change):
    with pytest.raises(ModelError, match=next(iter(change))):
        LogMel.from_settings(change, "preprocessor_config.json")


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
@pytest.mark.parametrize(("start", "end"), [(0, 1), (1.5, 6), (7.25, 8), (8.5, np.inf)])
def test_an_excerpt_has_the_samples_of_the_whole_file(tmp_path, suffix, start, end):
    soundfile.write(path := tmp_path / f"a.{suffix}", np.random.default_rng(0).uniform(-0.3, 0.3, 160_000), 16_000)
    whole, part = (np.concatenate(list(read_blocks(x, 16_000))) for x in (path, Excerpt(path, start, end)))
    np.testing.assert_allclose(part, whole[round(start * 16_000) : round(min(end, 99) * 16_000)], atol=1e-6)
