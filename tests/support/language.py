"""Tiny language models and encoders, in the folders and with the names that the exporters give them."""

import json

import numpy as np
import onnx
import tokenizers

from tests.support.models import model, normal, serve

WORDS = "my the is wrong help with invoice password parcel screen desk one two three four good bad film a very".split()  # noqa: SIM905
SPECIAL = ["<pad>", "<end>", "<unknown>", "<user>", "<assistant>", "<system>"]
VOCABULARY, WIDTH, HEADS, SHARED_HEADS, HEAD = len(SPECIAL) + len(WORDS), 32, 4, 2, 16
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
CACHES = {f"past_key_values.0.{part}": f"present.0.{part}" for part in ("key", "value")}

_CACHE = f"float[N, {SHARED_HEADS}, P, {HEAD}]"
_SIGNATURE = f"""(int64[N, T] input_ids, int64[N, S] attention_mask, {_CACHE} pk, {_CACHE} pv @)
    => (float[N, T, {VOCABULARY}] logits, {_CACHE.replace("P", "S")} k, {_CACHE.replace("P", "S")} v)"""
_REST = """
    o = MatMul(attended, wo)
    r = Add(e, o)
    u = MatMul(r, wu)
    g = Tanh(u)
    d = MatMul(g, wd)
    h = Add(r, d)
    logits = MatMul(h, head)
"""
_MODULES = {"o": "attn/o_proj", "u": "mlp/up_proj", "d": "mlp/down_proj", "qkv": "attn/qkv_proj"}


def rename(graph, names):
    """To names that ONNX's text syntax cannot hold."""
    for node in graph.node:
        node.input[:], node.output[:] = ([names.get(x, x) for x in given] for given in (node.input, node.output))
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)


def _named(proto, modules):
    for node in proto.graph.node:
        if node.output[0] in modules:
            node.name = f"/model/layers.0/{modules[node.output[0]]}/MatMul"
    rename(proto.graph, dict(zip(["pk", "pv", "k", "v"], [*CACHES, *CACHES.values()], strict=True)))
    return proto


def _weights():
    shapes = {"wo": (HEADS * HEAD, WIDTH), "wu": (WIDTH, 64), "wd": (64, WIDTH), "head": (WIDTH, VOCABULARY)}
    return {name: normal(*shape) / shape[0] ** 0.5 for name, shape in shapes.items()} | {
        "table": normal(VOCABULARY, WIDTH)
    }


def fused_decoder(settings="", sinks=False):
    """As onnxruntime-genai's builder writes one: a packed projection, and GroupQueryAttention with its rotation."""
    angles = np.outer(np.arange(2048), 100.0 ** -(np.arange(HEAD // 2) / (HEAD // 2))).astype(np.float32)
    text = f"""{_SIGNATURE.replace("@", "")} {{
        e = Gather(table, input_ids)
        qkv = MatMul(e, wqkv)
        counts = ReduceSum<keepdims = 0>(attention_mask, one)
        lasts = Sub(counts, one)
        lengths = Cast<to = 6>(lasts)
        shape = Shape(attention_mask)
        longest = Gather(shape, second)
        total = Cast<to = 6>(longest)
        attended, k, v = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {SHARED_HEADS}, do_rotary = 1 {settings}>
            (qkv, "", "", pk, pv, lengths, total, cos_cache, sin_cache {', "", "", sinks' * sinks})
        {_REST}
    }}"""
    more = {"wqkv": normal(WIDTH, (HEADS + 2 * SHARED_HEADS) * HEAD) / 5, "one": np.int64([1]), "second": np.int64(1)}
    more |= {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)} | ({"sinks": normal(HEADS)} if sinks else {})
    return _named(model(text, **_weights(), **more), _MODULES)


def decomposed_decoder():
    """As optimum writes one: learnt positions, caches that are concatenated, and a mask that is built from shapes."""
    heads = "".join(
        f"{x}0 = MatMul(e, w{x})  {x}1 = Reshape({x}0, split)  {x}2 = Transpose<perm = [0, 2, 1, 3]>({x}1) "
        for x in "qkv"
    )
    text = f"""{_SIGNATURE.replace("@", ", int64[N, T] position_ids")} {{
        words = Gather(table, input_ids)
        places = Gather(positions, position_ids)
        e = Add(words, places)
        {heads}
        k = Concat<axis = 2>(pk, k2)
        v = Concat<axis = 2>(pv, v2)
        past_shape = Shape(pk)
        past = Gather(past_shape, two)
        all_shape = Shape(k)
        total = Gather(all_shape, two)
        keys = Range(zero, total, step)
        queries = Range(past, total, step)
        column = Unsqueeze(queries, one)
        is_earlier = LessOrEqual(keys, column)
        wide = Unsqueeze(attention_mask, middle)
        is_token = Cast<to = 9>(wide)
        is_seen = And(is_earlier, is_token)
        nothing = Constant<value = float {{0}}>()
        bias = Where(is_seen, nothing, lowest)
        kt = Transpose<perm = [0, 1, 3, 2]>(k)
        products = MatMul(q2, kt)
        scaled = Mul(products, scale)
        scores = Add(scaled, bias)
        shares = Softmax(scores)
        mixed = MatMul(shares, v)
        rows = Transpose<perm = [0, 2, 1, 3]>(mixed)
        attended = Reshape(rows, joined)
        {_REST}
    }}"""
    inner = SHARED_HEADS * HEAD
    numbers = {"zero": 0, "step": 1, "two": 2, "one": [1], "middle": [1, 2], "split": [0, 0, SHARED_HEADS, HEAD]}
    more = {name: np.int64(x) for name, x in (numbers | {"joined": [0, 0, inner]}).items()}
    more |= {"lowest": np.finfo(np.float32).min, "scale": np.float32(0.25)}
    more |= {f"w{x}": normal(WIDTH, inner, seed=ord(x)) / 5 for x in "qkv"} | {"positions": normal(2048, WIDTH) / 3}
    weights = _weights() | more | {"wo": normal(inner, WIDTH) / 6}
    modules = {"o": "self_attn/o_proj", **{f"{x}0": f"self_attn/{x}_proj" for x in "qkv"}}
    return _named(model(text, **weights), _MODULES | modules)


def encoder():
    text = f"""(int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, T, {WIDTH}] last_hidden_state) {{
        e = Gather(table, input_ids)
        q = MatMul(e, wq)
        kt = Transpose<perm = [0, 2, 1]>(e)
        products = MatMul(q, kt)
        wide = Unsqueeze(attention_mask, one)
        is_token = Cast<to = 9>(wide)
        scores = Where(is_token, products, lowest)
        shares = Softmax(scores)
        mixed = MatMul(shares, e)
        sum = Add(mixed, e)
        last_hidden_state = LayerNormalization(sum, gain, shift)
    }}"""
    weights = {"table": normal(VOCABULARY, WIDTH), "wq": normal(WIDTH, WIDTH) / 30, "shift": (WIDTH,)}
    return model(text, **weights, gain=1 + normal(WIDTH) / 9, one=np.int64([1]), lowest=np.float32(-1e9))


def no_past(rows):
    return dict.fromkeys(CACHES, np.zeros((rows, SHARED_HEADS, 0, HEAD), np.float32))


def decoder_inputs(proto, ids, past=0):
    rows, count = ids.shape
    known = {"input_ids": ids, "attention_mask": np.ones((rows, past + count), np.int64)}
    known["position_ids"] = np.tile(np.arange(past, past + count), (rows, 1))
    known |= {} if past else no_past(rows)
    return {value.name: known[value.name] for value in proto.graph.input if value.name in known}


def tokenizer():
    made = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: at for at, x in enumerate(SPECIAL + WORDS)}, "<unknown>")
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(SPECIAL)
    return made


def write_folder(folder, proto, template=TEMPLATE, file="model.onnx"):
    (folder / file).parent.mkdir(parents=True)
    onnx.save(proto, folder / file)
    tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<end>", "pad_token": "<pad>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"eos_token_id": 1, "max_position_embeddings": 64}))
    return folder


def served_answer(path, prompt, most=8):
    """onnxruntime's greedy answer, with no cache: the whole text runs again for each token."""
    proto, words = onnx.load(path), tokenizer()
    asked, answer = words.encode(f"<user> {prompt} <end> <assistant>").ids, []
    while len(answer) < most and answer[-1:] != [1]:
        answer.append(int(serve(proto, decoder_inputs(proto, np.array([asked + answer])))[0][0, -1].argmax()))
    return words.decode(answer)
