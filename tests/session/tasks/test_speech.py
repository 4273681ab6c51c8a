"""Transcribing and tuning with a tiny Whisper. ci/peer_tests/test_speech.py compares a real one with transformers."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import soundfile

import claret
from claret import InputError, ModelError
from claret.session.data.audio_files import Waveform, read_blocks
from claret.session.data.audio_folders import clips_of
from claret.session.data.log_mel import LogMel, Spectrogram
from claret.session.data.rows import read_rows
from claret.session.tasks.pipelines import onnx_folder
from claret.session.tasks.speech.decoding import Recording, WindowAnswer
from claret.session.tasks.speech.error_rates import count_edits, error_rates
from claret.speech import SpeechModel
from tests.support.speech import IDS, PITCHES, RATE, tone, write_clips, write_model

QUIET = {"device": "cpu", "progress": False}
NO_TIMES = list(range(IDS["notimestamps"], len(IDS)))


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "whisper")


@pytest.fixture
def clips(tmp_path):
    return write_clips(tmp_path / "clips")


def ids(text):
    return [IDS[x] for x in text.split()]


def logits_of(folder, samples, tokens):
    features = Spectrogram(Waveform(samples, RATE), LogMel(16, chunk_length=1)).window(0)
    inputs = {"input_features": features[None], "decoder_input_ids": np.array([tokens])}
    return claret.Session(folder, "cpu").run(inputs)["logits"][0]


@pytest.mark.parametrize("form", ["checkpoint", "onnx"])
def test_a_batch_is_what_each_clip_gives_without_caches(folder, tmp_path, form):
    if form == "onnx":
        onnx_folder.write(folder, tmp_path / "onnx")
    allowed = [*ids("low middle high"), IDS["endoftext"]]
    model = SpeechModel(folder if form == "checkpoint" else tmp_path / "onnx", device="cpu")
    recordings = [tone("low"), tone("high", 0.9), tone("middle", 0.1)]
    settings = {"suppress_tokens": [x for x in IDS.values() if x not in allowed], "max_new_tokens": 3}
    found = model.transcribe(recordings, sampling_rate=RATE, batch_size=2, repetition_penalty=1, **settings)
    for samples, transcript in zip(recordings, found, strict=True):
        language = max(("en", "de"), key=lambda x: logits_of(folder, samples, ids("startoftranscript"))[0, IDS[x]])
        tokens = ids(f"startoftranscript {language} transcribe notimestamps")
        while len(tokens) < 7 and tokens[-1] != IDS["endoftext"]:
            scores = logits_of(folder, samples, tokens)[-1]
            tokens.append(max(allowed if tokens[4:] else allowed[:-1], key=scores.__getitem__))
        assert (transcript.text, transcript.language) == (model.tokenizer.decode(tokens), language)


@pytest.mark.parametrize(
    ("generation", "language", "prompt"),
    [
        ({}, "German", "de transcribe"),
        ({"language": "<|de|>", "task": "translate"}, None, "de translate"),
        ({"forced_decoder_ids": [[1, IDS["de"]], [2, IDS["translate"]]]}, None, "de translate"),
        ({"language": "german", "lang_to_id": None}, "en-GB", "en transcribe"),
        ({"is_multilingual": False, "forced_decoder_ids": [[1, IDS["notimestamps"]]]}, "en", ""),
    ],
)
def test_the_prompt_follows_the_published_settings(tmp_path, generation, language, prompt):
    model = SpeechModel(write_model(tmp_path / "whisper", **generation), device="cpu")
    wanted = ids(f"startoftranscript {prompt} notimestamps")
    assert model.config.prompt(model.choose_language(language), None, False) == wanted


@pytest.mark.parametrize(
    ("generation", "arguments", "error", "cause"),
    [
        ({}, {"language": "Klingon"}, InputError, "does not know the language 'Klingon'"),
        ({"is_multilingual": False}, {"language": "de"}, InputError, "only English"),
        ({"condition_on_prev_tokens": True}, {}, ModelError, "condition_on_prev_tokens"),
        ({"forced_decoder_ids": [[1, 2]]}, {}, ModelError, "forced_decoder_ids"),
        ({}, {"task": "sing"}, InputError, "task"),
        ({}, {"stop": "."}, InputError, "stop"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, generation, arguments, error, cause):
    model = SpeechModel(write_model(tmp_path / "whisper", **generation), device="cpu")
    with pytest.raises(error, match=cause):
        model.transcribe(tone("low"), sampling_rate=RATE, **arguments)


def test_a_speech_model_is_no_language_model(folder):
    with pytest.raises(ModelError, match="transcribes audio"):
        claret.text.LanguageModel(folder)


def test_silence_has_no_text_and_runs_nothing(folder):
    model = SpeechModel(folder, device="cpu")
    last_bit = np.random.default_rng(0).integers(-1, 2, 3 * RATE) / 32768
    assert [x.text for x in model.transcribe([np.zeros(0), np.zeros(99), last_bit], sampling_rate=RATE)] == [""] * 3
    assert not model.usage.new_tokens
    assert model.transcribe(tone("low") / 1000, sampling_rate=RATE, suppress_tokens=[*range(4, 12), *NO_TIMES]).text
    assert not model.transcribe(tone("low"), sampling_rate=RATE, no_speech_threshold=0).text


@pytest.mark.parametrize(
    ("tokens", "pieces", "position"),
    [
        ("0.00 low 0.40 0.50 high 0.80", [(0, 40), (50, 80)], 100),
        ("0.00 low 0.40 0.40 high 0.80 0.80", [(0, 40), (40, 80)], 80),
        ("0.10 low 0.40 0.60 high", [(10, 40)], 40),
        ("0.00 low 0.60", [(0, 60)], 100),
        ("0.00 low", [(0, 100)], 100),
    ],
)
def test_the_next_window_starts_after_the_last_complete_piece(folder, tokens, pieces, position):
    model = SpeechModel(folder, device="cpu")
    recording = Recording(Spectrogram(Waveform(tone("low", 3), RATE), model.log_mel), "en", model._read_request({}))
    answer = recording.begin_window()
    answer.tokens = [*answer.wanted, *ids(tokens), IDS["endoftext"]]
    recording.end_window(answer)
    assert ([(x.start, x.end) for x in recording.pieces], recording.position) == (pieces, position)


def test_text_stands_between_times_that_never_fall(folder):
    request = SpeechModel(folder, device="cpu")._read_request({})
    random = np.random.default_rng(0)
    closed = 0
    for _ in range(100):
        answer = WindowAnswer(ids("startoftranscript en transcribe"), request)
        while not answer.has_ended:
            answer.extend(random.normal(size=len(IDS)) * 3 + 6 * (np.arange(len(IDS)) <= IDS["endoftext"]))
        kinds = "".join("t" if token >= IDS["0.00"] else "w" for token in answer.new)
        assert re.fullmatch("(tw+t)*(tw*)?", kinds)
        times = [token for token in answer.new if token >= IDS["0.00"]]
        assert times == sorted(times)
        assert times[0] <= IDS["0.10"]
        closed += "wtt" in kinds
    assert closed > 5


def test_a_long_recording_has_segments_but_none_in_its_silence(folder):
    model = SpeechModel(folder, device="cpu")
    samples = np.concatenate([np.zeros(round(2.1 * RATE)), tone("low", 1.5), tone("high", 1)])
    settings = {"sampling_rate": RATE, "sequence_bias": [[ids("low"), 50]]}
    alone = model.transcribe(samples, **settings)
    assert [(round(x.start), x.text.split()[0]) for x in alone.segments] == [(2, "low"), (3, "low"), (4, "low")]
    assert alone.segments[-1].end <= 4.6
    assert model.transcribe([tone("low"), samples], **settings)[1] == alone


def test_it_learns_its_clips_and_the_folder_is_saved(folder, clips, tmp_path):
    options = {"language": "de", "epochs": 60, "lr": 0.02, "adapter": tmp_path / "adapter"}
    claret.train(folder, clips, output=tmp_path / "tuned", **options, **QUIET)
    answers = claret.run(tmp_path / "tuned", clips, tmp_path / "answers.jsonl", **QUIET)
    assert list(answers) == [
        {"file_name": f"{x}.wav", "transcription": x, "answer": x, "language": "de"} for x in PITCHES
    ]
    assert (report := claret.evaluate(folder, clips, adapter=tmp_path / "adapter", **QUIET))["wer"] == 0
    assert SpeechModel(folder, tmp_path / "adapter", device="cpu").evaluate(clips) == report
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["task_type"] is None
    assert "proj_out.weight" not in claret.load(tmp_path / "tuned").weights  # the head is still tied

    (clips / "metadata.jsonl").unlink()
    (clips / "notes.txt").touch()
    answers = claret.run(tmp_path / "tuned", clips, **QUIET)
    assert [(x["file"], x["answer"]) for x in answers] == [(str(clips / f"{x}.wav"), x) for x in sorted(PITCHES)]
    assert answers.notes == ["skipped 1 file(s) that are not audio"]


def test_the_loss_covers_the_prompt_and_the_end_in_each_form_of_data(folder, tmp_path):
    clips = write_clips(tmp_path / "set" / "test", ["low"], language="de")
    write_clips(tmp_path / "set" / "train")
    tokens = ids("startoftranscript de transcribe notimestamps low endoftext")
    logits = logits_of(folder, soundfile.read(clips / "low.wav")[0], tokens[:-1])
    wanted = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(5), tokens[1:]])
    (tmp_path / "rows.csv").write_text("File Name;Sentence;Language\n\n set\\test\\low.wav ;low;German\n")
    embedded = {"audio": {"bytes": (clips / "low.wav").read_bytes(), "path": None}, "text": "low", "language": "de"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([embedded]), tmp_path / "rows.parquet")
    listed = [{"file_name": clips / "low.wav", "transcription": "low", "language": "de"}]
    for data in tmp_path / "set", tmp_path / "rows.csv", tmp_path / "rows.parquet", listed:
        assert claret.evaluate(folder, data, language="en", **QUIET)["loss"] == pytest.approx(wanted, 1e-4)
    assert claret.evaluate(folder, tmp_path / "set", split="train", **QUIET)["samples"] == 3


@pytest.mark.parametrize(
    ("times", "file"),
    [
        ({"offset": 2.5, "duration": 0.5}, "all.wav"),
        ({"Start Time": "2,5", "End Time": "00:00:03,000", "duration": "0,5"}, "all.wav"),
        ({"start": "2,500", "duration": "0,5"}, "all.wav"),
        ({"start_ms": 2500, "end_ms": 3000}, "all.wav"),
        ({"begin_time": 62.5, "end_time": 63}, "low.wav"),
        ({"start": "", "duration": 500}, "low.wav"),
    ],
)
def test_a_row_with_times_means_that_part_of_its_file(clips, times, file):
    low = soundfile.read(clips / "low.wav", dtype="float32")[0]
    soundfile.write(clips / "all.wav", np.concatenate([tone("high", 2.5), low, tone("high")]), RATE, "FLOAT")
    (clip,) = clips_of(read_rows([{"file": file, **times}]), clips)
    np.testing.assert_array_equal(np.concatenate(list(read_blocks(clip.audio, RATE))), low)


def test_parts_of_a_recording_are_learnt_scored_and_answered_as_files_are(folder, clips, tmp_path):
    (parts := tmp_path / "parts").mkdir()
    samples = np.concatenate([soundfile.read(clips / f"{word}.wav", dtype="int16")[0] for word in PITCHES])
    soundfile.write(parts / "all.flac", samples, RATE)
    lines = [f"all.flac,{at / 2},{at / 2 + 0.5},{word}" for at, word in enumerate(PITCHES)]
    (parts / "metadata.csv").write_text("\n".join(["file_name,start,end,text", *lines]))

    def results(data):
        history = claret.train(folder, data, output=tmp_path / "tuned", epochs=1, **QUIET)
        answers = claret.run(folder, data, tmp_path / "answers.jsonl", **QUIET)
        return history["loss"], claret.evaluate(folder, data, **QUIET), [x["answer"] for x in answers]

    assert results(parts) == results(clips)


def test_a_transcription_has_plain_spaces():
    (clip,) = clips_of(read_rows([{"text": " a\N{NO-BREAK SPACE}b\r\n\tc "}]), Path())
    assert clip.transcription() == "a b c"


def test_a_stopped_run_goes_on_with_the_files_that_are_left(folder, clips, tmp_path, monkeypatch):
    """The rows are alike, so only their audio tells which has been answered."""
    rows = [{"audio": {"bytes": (clips / f"{word}.wav").read_bytes(), "path": None}} for word in PITCHES]
    output, partial = tmp_path / "answers.jsonl", tmp_path / "answers.jsonl.partial.jsonl"
    monkeypatch.setattr("claret.session.tasks.partial_answers.PartialAnswers.remove", lambda _: None)
    whole = list(claret.run(folder, rows, output, batch_size=1, **QUIET))
    first, _, middle, _ = map(json.loads, partial.read_text().splitlines())
    partial.write_text("".join(f"{json.dumps(x)}\n" for x in (first, middle | {"answer": "kept"})))
    with pytest.raises(InputError, match="line 2 is for other input"):
        claret.run(folder, rows[::2], output, resume=True, **QUIET)
    with pytest.raises(InputError, match="without --language"):
        claret.run(folder, rows, output, resume=True, language="en", **QUIET)
    resumed = list(claret.run(folder, rows, output, resume=True, **QUIET))
    assert resumed == [whole[0], whole[1] | {"answer": "kept"}, whole[2]]


def test_a_stopped_evaluation_keeps_its_transcripts(folder, clips, tmp_path, monkeypatch):
    monkeypatch.setattr("claret.session.tasks.partial_answers.PartialAnswers.remove", lambda _: None)
    claret.evaluate(folder, clips, tmp_path / "report.json", **QUIET)
    partial = tmp_path / "report.json.answers.partial.jsonl"
    first, *rows = map(json.loads, partial.read_text().splitlines())
    kept = [row | {"answer": row["transcription"]} for row in rows]
    partial.write_text("".join(f"{json.dumps(x)}\n" for x in (first, *kept)))
    assert claret.evaluate(folder, clips, tmp_path / "report.json", resume=True, **QUIET)["wer"] == 0


def test_a_split_of_files_without_metadata_is_not_taken_for_all(folder, clips):
    (clips / "metadata.jsonl").unlink()
    with pytest.raises(InputError, match="--split needs a metadata file"):
        claret.run(folder, clips, split="test", **QUIET)


def test_no_output_replaces_the_metadata(folder, clips):
    file = clips / "metadata.jsonl"
    for job, output in (claret.run, "output"), (claret.evaluate, "output"), (claret.train, "history"):
        with pytest.raises(InputError, match="is read by the same command"):
            job(folder, clips, **{output: file}, **QUIET)


def test_a_long_recording_is_scored_without_a_loss(folder, clips):
    for word in PITCHES:
        soundfile.write(clips / f"{word}.wav", tone(word, 1.2), RATE)
    with pytest.warns(UserWarning, match="3 clip.* too long for a loss"):
        report = claret.evaluate(folder, clips, **QUIET)
    assert list(report) == ["task", "samples", "wer", "cer"]
    assert report["samples"] == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"file_name": "gone.wav"}, r"gone\.wav: No such file"),
        ({"file_name": "long.wav"}, "longer than the model's 1 seconds"),
        ({"file_name": "none.wav"}, "holds no samples"),
        ({"file_name": 7}, "no name of an audio file"),
        ({"transcription": " "}, "nothing in 'transcription'"),
        ({"transcription": "low " * 9}, "more than the 8 tokens"),
        ({"transcription": "low <|endoftext|>"}, "special token"),
        ({"language": "fr"}, "does not know the language 'fr'"),
        ({"offset": 2.5}, "from 2.5 s goes past the file's end, at 0.5 s"),
        ({"start": 100, "end": 400}, "times are in seconds"),
        ({"start": 0.2, "end": 0.9}, "goes past the file's end"),
        ({"start": 0.3, "end": 0.3}, "not after its start"),
        ({"start": -1}, "-1 as its `start`"),
        ({"start": 0, "end": "1,250"}, "no time like"),
        ({"start": "", "end": 0.3}, "no start"),
        ({"start": 0, "end": 0.2, "duration": 0.5}, "disagree"),
        ({"start": 0, "offset": 0.3}, "disagree"),
        ({"file_name": "long.wav", "duration": 0.01}, "no start, but .*long.wav is longer"),
    ],
)
def test_a_bad_row_is_refused_before_training(folder, clips, tmp_path, change, cause):
    soundfile.write(clips / "long.wav", tone("low", 1.02), RATE)
    soundfile.write(clips / "none.wav", np.zeros(0), RATE)
    with (clips / "metadata.jsonl").open("a") as file:
        file.write("\n" + json.dumps({"file_name": "low.wav", "transcription": "low"} | change))
    with pytest.raises(InputError, match=rf"metadata\.jsonl: line 4 .*{cause}"):
        claret.train(folder, clips, output=tmp_path / "tuned", **QUIET)


def test_a_resumed_run_repeats_its_spec_augment_and_holds_out_the_validation_split(tmp_path):
    class Stop(claret.callbacks.Callback):
        def on_epoch_begin(self, progress):
            if progress.epoch == 3:
                raise KeyboardInterrupt

    write_clips(tmp_path / "set" / "train")
    write_clips(tmp_path / "set" / "dev", ["low"])
    masking = write_model(tmp_path / "masking", {"apply_spec_augment": True})

    def train(model, **options):
        options = {
            "epochs": 3,
            "batch_size": 2,
            "lr": 0.05,
            "schedule": "cosine",
            "output": tmp_path / "tuned",
        } | options
        return claret.train(model, tmp_path / "set", **options, **QUIET)

    whole = train(masking)
    with pytest.raises(KeyboardInterrupt):
        train(masking, checkpoint=tmp_path / "run.claret", callbacks=[Stop()])
    resumed = train(masking, resume=tmp_path / "run.claret")
    assert (resumed["loss"], resumed["val_loss"]) == (whole["loss"], whole["val_loss"])
    assert train(write_model(tmp_path / "plain"))["loss"][0] != whole["loss"][0]


def test_error_rates():
    assert count_edits("kitten", "sitting") == count_edits("sitting", "kitten") == count_edits("", "abc") == 3
    assert error_rates([("Don't stop—NOW, Straße!", "don\u2019t stop now strasse")]) == {"wer": 0, "cer": 0}
    assert error_rates([("a b c", "a c"), ("dd", "de x")]) == {"wer": 3 / 4, "cer": 3 / 5}
    assert error_rates([("किताब", "कताब")])["wer"] == 1
