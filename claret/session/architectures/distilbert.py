"""DistilBERT: a BERT without token types or a pooler, under other names."""

import dataclasses
from dataclasses import dataclass

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones, bert
from claret.session.architectures.backbones import Features, Outputs
from claret.session.architectures.blocks import activation, fixed
from claret.session.architectures.family import Family
from claret.session.nn import functions
from claret.session.nn.layers import Dense, Dropout, LayerNorm


@dataclass
class Config(bert.Config):
    num_hidden_layers: int = 6
    qa_dropout: float = 0.1
    seq_classif_dropout: float = 0.2
    layer_norm_eps: float = fixed(1e-12)
    type_vocab_size: int = fixed(0)
    classifier_dropout: float | None = fixed(None)


class Layer(bert.Layer):
    attention_names = "q_lin", "k_lin", "v_lin", "out_lin"
    norm_names = "sa_layer_norm", "output_layer_norm"
    mlp_names = "ffn.lin1", "ffn.lin2"

    def __init__(self, config: bert.Config) -> None:
        super().__init__(config)
        self.attention_dropout = Dropout(0)


class DistilBertModel(bert.BertModel):
    prefix = "distilbert"
    stack_name = "transformer"
    layer_class = Layer

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.pooler = None

    def takes_types(self) -> bool:
        return False


def _predict_masked_tokens(features: Features, config: Config) -> Outputs:
    x = activation(config.hidden_act)(Dense(config.hidden_size, name="vocab_transform")(features.hidden))
    x = LayerNorm(config.layer_norm_eps, name="vocab_layer_norm")(x)
    return {"logits": backbones.vocabulary_layer(features, config, "vocab_projector", bias=True)(x)}


def _classify_text(features: Features, config: Config) -> Outputs:
    x = functions.relu(Dense(config.hidden_size, name="pre_classifier")(features.hidden[:, 0]))
    return backbones.classify(x, config, config.seq_classif_dropout)


def _find_answer(features: Features, config: Config) -> Outputs:
    return backbones.find_answer(
        dataclasses.replace(features, hidden=Dropout(config.qa_dropout)(features.hidden)), config
    )


FAMILY = Family(
    Config,
    backbones.classes(
        "DistilBert",
        DistilBertModel,
        ForMaskedLM=_predict_masked_tokens,
        ForSequenceClassification=_classify_text,
        ForTokenClassification=bert.classify_tokens,
        ForQuestionAnswering=_find_answer,
    ),
    DistilBertModel.prefix,
    keys=SettingsKeys((), no_effect=["sinusoidal_pos_embds", "tie_weights_"]),  # the file holds the sines
    old_keys={
        "dim": "hidden_size", "hidden_dim": "intermediate_size", "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads", "activation": "hidden_act", "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    },
    ties={"vocab_projector.weight": "distilbert.embeddings.word_embeddings.weight"},
)  # fmt: skip
