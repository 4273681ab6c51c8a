"""A later session takes its plans from the cache, and never answers from one that is stale, damaged or foreign."""

import dataclasses
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import claret
from claret import source_code
from claret.runtime.execution import encoding
from claret.runtime.opencl import cache, devices, tuning
from claret.session.core import saved_models
from claret.session.core.core import SessionCore
from claret.session.tasks.pipelines.decoding_model import read_model
from claret.session.tasks.text.folder import Folder
from tests.session.tasks.test_encoder_decoders import merged_decoder
from tests.support import families, language
from tests.support.language import CACHES, decoder_inputs
from tests.support.models import assert_weights_equal, cnn, mlp, model, normal, on_numpy_and_opencl, serve
from tests.support.processes import ROOT, python

IMAGES = normal(4, 2, 6, 5)
GATHER = "(int64[N] ids) => (float[N, 3] y) { rows = Gather(table, ids)  y = Relu(rows) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache, but for the compiled kernels and the drivers' tests."""
    devices.choose("opencl")
    (own := tmp_path / "cache").mkdir()
    for name in "programs", "drivers", "self_tests":
        (cache.folder() / name).mkdir(parents=True, exist_ok=True)
        (own / name).symlink_to(cache.folder() / name)
    monkeypatch.setenv("CLARET_CACHE_DIR", str(own))
    monkeypatch.delenv("CLARET_MAX_PLAN_BYTES")
    monkeypatch.setattr(claret.limits, "max_plan_bytes", 1 << 27)
    monkeypatch.setattr(source_code, "is_as_imported", lambda: True)
    monkeypatch.setattr(source_code, "digest", lambda: "as it is")
    return own


@pytest.fixture
def traces(monkeypatch):
    """An item for each trace of a model."""
    made, trace = [], SessionCore.trace
    monkeypatch.setattr(SessionCore, "trace", lambda *given: made.append(1) or trace(*given))
    return made


@pytest.fixture
def write(tmp_path):
    def save(proto, name="model.onnx", **options):
        onnx.save(proto, tmp_path / name, **options)
        return tmp_path / name

    return save


def entries(folder):
    return sorted([*folder.glob("plans/*/*"), *folder.glob("models/*")])


def run(source, inputs, *options, **more):
    with claret.Session(source, *options, **more) as session:
        return next(iter(session.run(inputs).values()))


@on_numpy_and_opencl
def test_a_later_session_traces_nothing_and_gives_the_same_bits_at_any_size(device, write, traces):
    path = write(cnn())
    want = [run(cnn(), x, device) for x in (IMAGES, IMAGES[:3])]
    assert run(path, IMAGES, device).tobytes() == want[0].tobytes()
    traces.clear()
    assert [run(path, x, device).tobytes() for x in (IMAGES, IMAGES[:3])] == [x.tobytes() for x in want]
    assert run(claret.load(path), IMAGES, device).tobytes() == want[0].tobytes()
    assert not traces


def test_a_second_process_imports_neither_onnx_nor_the_compiler(write):
    script = f"""
import sys, claret, numpy as np
session = claret.Session({str(write(cnn()))!r}, "opencl")
print(session.run(np.ones((4, 2, 6, 5), "f"))["y"].tolist(), session.placement(), session.inputs)
print([x for x in ("onnx", "claret.runtime.lowering", "claret.runtime.compiler") if x in sys.modules])"""
    first, second = (python("-c", script, cwd=ROOT).stdout.splitlines() for _ in range(2))
    assert (second[0], second[1]) == (first[0], "[]")


def test_a_language_model_answers_again_without_onnx_and_still_trains_and_saves(tmp_path):
    language.write_folder(place := tmp_path / "decoder", language.fused_decoder())
    script = f"""
import sys, claret
chat = claret.text.LanguageModel({str(place)!r}, device="cpu")
print(chat.generate("help with my invoice", max_new_tokens=4))
print([x for x in ("onnx", "claret.runtime.compiler", "claret.session.training.session") if x in sys.modules])
print(chat.fit([{{"prompt": "help", "completion": "desk one"}}], epochs=2)["loss"])
chat.save({str(tmp_path / "tuned")!r})"""
    first, second = (python("-c", script, cwd=ROOT).stdout.splitlines() for _ in range(2))
    assert second == [first[0], "[]", first[2]]


def test_a_small_model_tests_a_new_driver_only_once_a_batch_needs_it(write, folder):
    (folder / "drivers").unlink()
    script = f"""
import claret, numpy as np, pathlib
session = claret.Session({str(path := write(mlp()))!r})
for rows in 2, 50_000, 2:
    y = session.run(np.ones((rows, 5), "f"))["y"]
    print(session.placement()[0].device, pathlib.Path({str(folder / "drivers")!r}).exists(), *y[-1].tolist())"""
    small, large, again = (line.split() for line in python("-c", script, cwd=ROOT).stdout.splitlines())
    assert (small[:2], large[:2], again) == (["cpu", "False"], ["opencl", "True"], ["cpu", "True", *small[2:]])
    want = serve(path, {"x": np.ones((1, 5), "f")})[0][0]
    np.testing.assert_allclose(np.float32([small[2:], large[2:]]), [want, want], atol=1e-5)


def test_a_file_that_numpy_has_opened_keeps_its_narrow_weights_on_a_device(write):
    proto = model("(float16[N, 256] x) => (float16[N, 512] y) { y = MatMul(x, w) }", w=normal(256, 512).astype("f2"))
    path, used = write(proto), []
    run(path, x := normal(1, 256), "cpu")
    for source in proto, path, path:
        with claret.Session(source, "opencl") as session:
            used.append((session.run(x)["y"].tobytes(), session.memory().live, session.export()))
    assert used[0] == used[1] == used[2]


def test_a_restored_session_does_all_else_without_its_file(write):
    path = write(cnn())
    run(path, IMAGES, "opencl")
    session, fresh = claret.Session(path, "opencl"), claret.Session(cnn(), "opencl")
    path.write_bytes(b"gone")
    with session.trace() as timeline:
        session.run(IMAGES)
    assert {"Conv"} <= {op for span in timeline.spans for _, op in span.origins}
    assert "compile" not in {span.activity for span in timeline.spans}
    np.testing.assert_allclose(session.run(IMAGES[:1])["y"], serve(cnn(), {"x": IMAGES[:1]})[0], atol=1e-5)
    assert_weights_equal(session.weights(), fresh.weights())
    assert (session.export(), repr(session)) == (fresh.export(), repr(fresh))
    session.update_weights({name: x * 2 for name, x in fresh.weights().items()})
    np.testing.assert_allclose(session.run(IMAGES)["y"], serve(session.export(), {"x": IMAGES})[0], 1e-4, 1e-5)
    session.close()
    with pytest.raises(claret.ClaretError, match="closed"):
        session.run(IMAGES)


@on_numpy_and_opencl
@pytest.mark.parametrize("edit", ["op", "weight", "constant", "external data"])
def test_an_edit_that_keeps_the_size_and_the_time_is_seen(device, edit, write):
    def build(is_edited):
        op = "Cos" if is_edited and edit == "op" else "Sin"
        number = 3.0 if is_edited and edit == "constant" else 2.0
        text = f"""(float[N, 20] x) => (float[N, 20] y) {{
            k = Constant<value = float {{{number}}}>()  m = MatMul(x, w)  s = Mul(m, k)  y = {op}(s)
        }}"""
        return model(text, w=normal(20, 20, seed=int(is_edited and edit in ("weight", "external data"))))

    options = {"save_as_external_data": True, "location": "data"} if edit == "external data" else {}
    path, x = write(build(False), **options), normal(3, 20)
    run(path, x, device)
    stamps = {file: file.stat() for file in path.parent.iterdir() if file.is_file()}
    (path.parent / "data").unlink(missing_ok=True)
    write(build(True), **options)
    for file, stamp in stamps.items():
        assert file.stat().st_size == stamp.st_size
        os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    np.testing.assert_allclose(run(path, x, device), serve(build(True), {"x": x})[0], atol=1e-4)


@pytest.fixture
def large_files(monkeypatch):
    """Every file counts as too large to hash, and as old enough to go by its time stamps."""
    monkeypatch.setattr(saved_models, "_LARGEST_HASHED", 0)
    monkeypatch.setattr(saved_models, "_COARSEST_CLOCK_NS", 0)
    monkeypatch.setattr(saved_models, "_hash_file", None)


@pytest.mark.usefixtures("large_files")
def test_external_data_is_read_from_its_own_file_and_never_stale(write, folder, tmp_path):
    def build(seed):
        return model("(float[N, 200] x) => (float[N, 200] y) { y = MatMul(x, w) }", w=normal(200, 200, seed=seed))

    path, x = write(build(0), save_as_external_data=True, location="data"), normal(3, 200)
    run(path, x, "cpu")
    assert sum(entry.stat().st_size for entry in entries(folder)) < 40_000
    session = claret.Session(path, "cpu")
    stamp = (data := tmp_path / "data").stat()
    data.write_bytes(normal(200, 200, seed=1).tobytes())
    os.utime(data, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert type(session._inference).__name__ == "RestoredInference"
    np.testing.assert_allclose(session.run(x)["y"], serve(build(0), {"x": x})[0], atol=1e-3)
    np.testing.assert_allclose(run(path, x, "cpu"), serve(build(1), {"x": x})[0], atol=1e-3)


@pytest.mark.usefixtures("large_files")
def test_an_encoders_external_data_is_never_stale(tmp_path):
    language.write_folder(place := tmp_path / "pair", merged_decoder(), None, "decoder_model_merged.onnx")
    onnx.save(language.encoder(), place / "encoder_model.onnx", save_as_external_data=True, location="data")
    read_model(Folder(place))
    restored = read_model(Folder(place))
    assert isinstance(restored, saved_models.SavedModel)
    before = claret.load(language.encoder()).values("wq")
    (-np.fromfile(place / "data", "f")).tofile(place / "data")
    np.testing.assert_array_equal(restored.values("encoder.wq"), before)
    np.testing.assert_array_equal(read_model(Folder(place)).values("encoder.wq"), -before)


def test_generating_imports_no_reader_of_data():
    script = """
import sys, claret.session.cli.app, claret.session.cli.chatting, claret.session.tasks.language_model
print([x for x in ("PIL", "claret.session.data") if x in sys.modules])"""
    assert python("-c", script, cwd=ROOT).stdout.split() == ["[]"]


def test_a_checkpoint_is_built_once_until_its_settings_change(tmp_path):
    families.write_checkpoint(place := tmp_path / "llama", "llama")
    inputs = families.inputs_of(claret.load(place))
    want = run(place, inputs, "cpu")
    with claret.Session(place, "cpu") as session:
        assert session.run(inputs)["logits"].tobytes() == want.tobytes()
        assert "skeleton" not in vars(session._inference.model)
        assert session.export() == claret.Session(claret.load(place), "cpu").export()
    settings = json.loads((place / "config.json").read_text()) | {"rms_norm_eps": 0.5}
    (place / "config.json").write_text(json.dumps(settings))
    assert run(place, inputs, "cpu").tobytes() == run(claret.load(place), inputs, "cpu").tobytes() != want.tobytes()


@on_numpy_and_opencl
def test_a_restored_session_keeps_its_state_when_it_needs_its_graph(device, write):
    proto, ids = language.fused_decoder(), np.arange(16).reshape(2, 8)
    path, want = write(proto), serve(proto, decoder_inputs(proto, ids))[0]
    for _ in range(2):
        with claret.Session(path, device, state=CACHES) as session:
            got = [session.run(decoder_inputs(proto, ids[:, :5]))["logits"]]
            for at in range(5, 8):
                got.append(session.run(decoder_inputs(proto, ids[:, at : at + 1], at))["logits"])
                session.weights()
        np.testing.assert_allclose(np.concatenate(got, 1), want, atol=1e-4)


def test_other_options_settings_tuning_devices_and_code_have_plans_of_their_own(write, traces, monkeypatch, simulate):
    def is_traced(device="opencl", **options):
        traces.clear()
        run(path, normal(3, 5), device, **options)
        return bool(traces)

    path = write(mlp())
    assert (is_traced(), is_traced()) == (True, False)
    for options in {"device": "cpu"}, {"device": "auto"}, {"precision": "float16"}, {"pin": {"Gemm": "cpu"}}:
        assert (is_traced(**options), is_traced(**options)) == (True, False), options
    for change in (
        lambda: monkeypatch.setenv("CLARET_CHAINS", "0"),
        lambda: monkeypatch.setattr(claret.limits, "max_nodes", 1000),
        lambda: tuning.store_tiles(devices.choose("opencl"), {"some shape": (6, 2)}),
        lambda: simulate(compute_units=3),
        lambda: monkeypatch.setattr(source_code, "digest", lambda: "another"),
    ):
        change()
        assert (is_traced(), is_traced()) == (True, False)


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "foreign"])
def test_a_damaged_or_foreign_entry_is_made_again(damage, write, folder, traces):
    path, x = write(mlp()), normal(3, 5)
    run(write(model("(float[N, 5] x) => (float[N, 5] y) { y = Neg(x) }"), "other.onnx"), x, "opencl")
    others = {entry.relative_to(folder).parts[0]: entry for entry in entries(folder)}
    want = run(path, x, "opencl")
    for entry in set(entries(folder)) - set(others.values()):
        contents = bytearray(entry.read_bytes())
        contents[len(contents) // 2] ^= 1
        foreign = others[entry.relative_to(folder).parts[0]].read_bytes()
        entry.write_bytes({"cut": contents[:100], "flipped": contents, "empty": b"", "foreign": foreign}[damage])
    for count in 1, 0:
        traces.clear()
        assert (run(path, x, "opencl").tobytes(), len(traces)) == (want.tobytes(), count)


@pytest.mark.parametrize(
    "text",
    [
        {"function": ["os:getcwd"]},
        {"function": ["claret.symbolic.programs:NamedTuple"]},
        {"claret.cl_kernels.codegen.source:read": ["codegen/entry.cl"]},
        {"claret.runtime.opencl.cache:folder": []},
    ],
)
def test_reading_calls_no_function_and_names_none_of_another_package(text):
    with pytest.raises(encoding.NotPlainError):
        encoding.decode(np.frombuffer(json.dumps(text).encode(), np.uint8), [], {})


def test_values_come_back_as_they_were():
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    value = (1, [2, (3.5, [])], {"a": None, ("b",): True}, range(5, -1, -2), b"\0", "é" * 2000, np.int32(7), -np.inf)
    encoder = encoding.Encoder(room=10_000)
    text = encoder.encode((value, matrix.T, np.array(["a", "bc"], object), np.zeros((0, 2), claret.geometry.BFLOAT16)))
    got, turned, strings, empty = encoding.decode(np.frombuffer(text.encode(), np.uint8), encoder.parts, {})
    assert repr(got) == repr(value)
    assert (turned.tolist(), turned.strides) == (matrix.T.tolist(), matrix.T.strides)
    assert (strings.tolist(), empty.shape, empty.dtype.name) == (["a", "bc"], (0, 2), "bfloat16")


@on_numpy_and_opencl
@pytest.mark.parametrize("bad", [np.int64([0, 9]), np.int64([[1]]), np.float32([0.5]), {"id": [1]}])
def test_bad_input_gets_the_same_error_from_a_saved_plan(device, bad, write):
    path, messages = write(model(GATHER, table=(4, 3))), []
    for _ in range(2):
        with claret.Session(path, device) as session:
            want = session.run(np.int64([1, 2]))["y"]
            with pytest.raises(claret.InputError) as raised:
                session.run(bad)
            messages.append(str(raised.value))
            assert raised.value.__context__ is None
            np.testing.assert_array_equal(session.run(np.int64([1, 2]))["y"], want)
    assert messages[0] == messages[1]


@on_numpy_and_opencl
@pytest.mark.parametrize("rows", ["N", 4])
@pytest.mark.parametrize("condition", ["c = Identity(flag)", "s = ReduceSum<keepdims = 0>(x)  c = Greater(s, zero)"])
def test_a_saved_branch_serves_only_its_own_condition(device, rows, condition, write, traces):
    text = f"""(float[{rows}, 3] x, bool flag) => (float[{rows}, 3] y) {{
        {condition}
        y = If(c) <then_branch = a () => (float[N, 3] p) {{ p = Exp(x) }}, else_branch = b () => (float[N, 3] q) {{
            q = Neg(x)
        }}>
    }}"""
    proto = model(text, zero=np.float32(0))
    path = write(proto)
    for signs in [1], [1], [-1, 1], [1, -1, 1, -1], [1]:
        traces.clear()
        with claret.Session(path, device) as session:
            for sign in signs:
                inputs = {"x": sign * np.abs(normal(4, 3)), "flag": np.array(sign > 0)}
                np.testing.assert_allclose(session.run(inputs)["y"], serve(proto, inputs)[0], 1e-5)
    assert not traces


@on_numpy_and_opencl
def test_a_decoder_answers_a_prompt_of_another_length_without_a_trace(device, write, traces):
    proto, ids = language.fused_decoder(), np.arange(24).reshape(2, 12)
    path, want = write(proto), serve(proto, decoder_inputs(proto, ids))[0]
    for length in 5, 7:
        traces.clear()
        with claret.Session(path, device, state=CACHES) as session:
            got = [session.run(decoder_inputs(proto, ids[:, :length]))["logits"]]
            got += [session.run(decoder_inputs(proto, ids[:, at : at + 1], at))["logits"] for at in range(length, 12)]
        np.testing.assert_allclose(np.concatenate(got, 1), want, atol=1e-4)
    assert not traces


def test_a_plan_is_taken_only_where_a_trace_would_choose_its_method(write):
    """Winograd's tiles round differently, and the one that is best depends on the size."""
    text = "(float[1, 64, H, W] x) => (float[1, 64, H, W] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"
    proto = model(text, w=(64, 64, 3, 3))
    path = write(proto)
    for side in 12, 10, 6, 5, 16:
        x = normal(1, 64, side, side)
        assert run(path, x, "opencl").tobytes() == run(proto, x, "opencl").tobytes()


def test_what_cannot_be_saved_is_traced_each_time(write, folder):
    proto = model("(float[3] x) => (float[3] y) { k = Constant<value = float {2}>()  s = saved.Op(k)  y = Mul(x, s) }")
    proto.opset_import.add(domain="saved", version=1)
    for factor in 3, 5:
        claret.register_op("Op", claret.CustomKernel(lambda x, factor=factor: x * factor), domain="saved")
        assert run(write(proto), np.ones(3, "f"), "cpu").tolist() == [2 * factor] * 3
    before = entries(folder)
    run(mlp().SerializeToString(), normal(3, 5), "cpu")
    assert (entries(folder), list(folder.glob("plans/*"))) == (before, [])
    seen = []
    for _ in range(2):
        with claret.Session(write(mlp()), "cpu") as session:
            session.run(normal(3, 5))
            session.add_node_callback(after=lambda event: seen.append(event.node))
            session.run(normal(3, 5))
    assert len(seen) == 2 * len(mlp().graph.node)


def test_a_warning_of_the_trace_comes_in_every_session(write):
    path = write(model("(float[1, 3] x) => (float[1, 3] y) { m = ReduceMax(x)  y = Sub(x, m) }"))
    for _ in range(2):
        with pytest.raises(UserWarning, match="only batches of 1"):
            run(path, normal(2, 3), "cpu")
        with pytest.warns(UserWarning, match="only batches of 1"):
            run(path, normal(2, 3), "cpu")


def test_a_plan_whose_kernels_have_gone_is_traced_again(write, traces, monkeypatch):
    path = write(mlp())
    want = run(path, normal(3, 5), "opencl")
    with claret.Session(path, "opencl") as session:
        monkeypatch.setattr(session._inference.engine.runtime.programs, "load", lambda keys: False)
        assert session.run(normal(3, 5))["y"].tobytes() == want.tobytes()
    assert len(traces) == 2


def test_the_cache_keeps_its_bound_and_only_its_owner_reads_it(write, folder, monkeypatch):
    (folder / "programs").unlink()
    monkeypatch.setattr(claret.limits, "max_cache_bytes", 40_000)
    for seed in range(12):
        run(write(model(GATHER, table=normal(400, 3, seed=seed))), np.int64([1, 2]), "cpu")
    assert 20_000 < sum(max(entry.stat().st_size, 4096) for entry in entries(folder)) <= 40_000
    assert {entry.stat().st_mode & 0o077 for entry in entries(folder)} == {0}
    assert all(any(place.iterdir()) for place in folder.glob("plans/*"))


def test_sessions_may_write_and_delete_the_same_entries_at_once(write, folder):
    def work(number):
        if number % 5 == 4:
            for name in "plans", "models":
                shutil.rmtree(folder / name, ignore_errors=True)
        return run(path, normal(3, 5), "cpu").tobytes()

    path = write(mlp())
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(30))) == {run(mlp(), normal(3, 5), "cpu").tobytes()}


def test_a_back_end_that_a_caller_has_replaced_neither_takes_nor_leaves_a_plan(write, folder, traces):
    path = write(mlp())
    run(path, normal(3, 5), "opencl")
    before = entries(folder)
    with claret.Session(path, "opencl") as session:
        runtime = session._core.engine.runtime
        runtime.backend = dataclasses.replace(runtime.backend, batches_launches=False)
        session.run(normal(3, 5))
    assert (len(traces), entries(folder)) == (2, before)
