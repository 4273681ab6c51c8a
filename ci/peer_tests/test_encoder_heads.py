"""Heads that claret has trained on generated encoders, against transformers, PEFT and sentence-transformers."""

import numpy as np
import peft
import pytest
import sentence_transformers as st
import tokenizers
import torch
import transformers

import claret
from claret.text import TextEncoder

TEXTS = ["Ada Lovelace left London for the Royal Society.", "we lost a parcel in Reykjavik, didn't we?", "Oslo"]
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
FAMILIES = {
    "bert": "BertWordPiece", "distilbert": "BertWordPiece", "mpnet": "BertWordPiece", "roberta": "ByteLevelBPE",
    "modernbert": "ByteLevelBPE", "xlm-roberta": "SentencePieceBPE",
}  # fmt: skip
OPTIONS = {"validation_share": 0, "progress": False, "epochs": 2, "lr": 1e-3}

pytestmark = pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLARET_DEVICE", "cpu")


def write_encoder(family):
    made = getattr(tokenizers, f"{FAMILIES[family]}Tokenizer")()
    # Words fall into pieces, but no space stands alone: the pipeline would take that for a word.
    stems = [" ".join(word[:3] for word in text.split()) for text in TEXTS] + [
        " ".join(f"x{y}" for y in "".join(TEXTS))
    ]
    made.train_from_iterator(stems, min_frequency=1, special_tokens=SPECIAL, show_progress=False)
    core = tokenizers.Tokenizer.from_str(made.to_str())
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 0), ("[SEP]", 2)]
    )
    names = {f"{name.strip('[]').lower()}_token": name for name in SPECIAL}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=60, **names).save_pretrained("base")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": core.get_vocab_size()}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 16, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes, pad_token_id=1, bos_token_id=0, eos_token_id=2)
    transformers.AutoModel.from_config(config).save_pretrained("base")


def tagged_rows():
    random = np.random.default_rng(0)
    return [{"tokens": x.split(), "ner_tags": random.choice(TAGS, len(x.split())).tolist()} for x in TEXTS]


@pytest.mark.parametrize("family", FAMILIES)
def test_entities_are_those_of_the_pipeline(family):
    write_encoder(family)
    claret.train("base", tagged_rows(), **OPTIONS)
    wanted = transformers.pipeline("token-classification", "tuned", aggregation_strategy="first")(TEXTS)
    # It takes each piece of a SentencePiece word for a whole text, and so loses the spaces between words.
    fields = ["entity_group", "start", "end", *([] if family == "xlm-roberta" else ["word"])]
    assert any(wanted)
    for found, theirs in zip(TextEncoder("tuned").entities(TEXTS), wanted, strict=True):
        assert [[x[key] for key in fields] for x in found] == [[x[key] for key in fields] for x in theirs]
        assert [x["score"] for x in found] == pytest.approx([x["score"] for x in theirs], abs=1e-4)


def test_a_taggers_loss_is_that_of_peft_on_first_tokens():
    write_encoder("bert")
    claret.train("base", rows := tagged_rows(), adapter="adapter", tags=TAGS, **OPTIONS)
    base = transformers.AutoModelForTokenClassification.from_pretrained("base", num_labels=len(TAGS))
    network = peft.PeftModel.from_pretrained(base, "adapter").eval()
    given = transformers.AutoTokenizer.from_pretrained("base")(
        [row["tokens"] for row in rows], is_split_into_words=True, padding=True, return_tensors="pt"
    )
    labels = torch.full_like(given["input_ids"], -100)
    for at, row in enumerate(rows):
        for word, tag in enumerate(row["ner_tags"]):
            labels[at, given.word_ids(at).index(word)] = TAGS.index(tag)
    wanted = network(**given, labels=labels).loss.item()
    assert claret.evaluate("base", rows, adapter="adapter")["loss"] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    ("labels", "loss"),
    [([1, 0, 1], "bce-with-logits"), ([250.5, 900.0, 410.0], None), ([["a"], ["a", "b"], []], None), ([*"aba"], None)],
)
def test_scores_and_losses_of_pairs(labels, loss):
    write_encoder("bert")
    pairs = [("Oslo", text) for text in TEXTS]
    rows = [{"query": a, "passage": b, "label": y} for (a, b), y in zip(pairs, labels, strict=True)]
    claret.train("base", rows, text=["query", "passage"], loss=loss, **OPTIONS)
    network = transformers.AutoModelForSequenceClassification.from_pretrained("tuned")
    given = transformers.AutoTokenizer.from_pretrained("tuned")(pairs, padding=True, return_tensors="pt")
    logits = network(**given).logits.detach()
    functions = torch.nn.functional
    if isinstance(labels[0], list):
        scores = logits.sigmoid()
        wanted = network(**given, labels=torch.tensor([[1.0, 0], [1, 1], [0, 0]])).loss
    elif isinstance(labels[0], str):
        scores = logits.softmax(1)
        wanted = network(**given, labels=torch.tensor([0, 1, 0])).loss
    else:
        scores = st.CrossEncoder("tuned").predict(pairs)
        function = functions.binary_cross_entropy_with_logits if loss else functions.mse_loss
        wanted = function(logits[:, 0], torch.tensor(labels, dtype=torch.float32))
    np.testing.assert_allclose(TextEncoder("tuned").score(pairs), scores, rtol=1e-4)
    assert claret.evaluate("tuned", rows, text=["query", "passage"])["loss"] == pytest.approx(wanted.item(), rel=1e-3)
