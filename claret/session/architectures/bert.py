"""BERT: learnt positions and post-norm layers. RoBERTa, DistilBERT and MPNet vary it."""

from dataclasses import dataclass
from typing import ClassVar

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones
from claret.session.architectures.backbones import Backbone, Features, Outputs, token_input
from claret.session.architectures.blocks import Attention, activation
from claret.session.architectures.family import Family
from claret.session.nn import functions
from claret.session.nn.layers import Dense, Dropout, Embedding, LayerNorm
from claret.session.nn.modules import Module, parameter
from claret.session.nn.tensor import Tensor


@dataclass
class Config:
    vocab_size: int = 30522
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    num_labels: int = 2

    @property
    def head_dropout(self) -> float:
        return self.hidden_dropout_prob if self.classifier_dropout is None else self.classifier_dropout


class Embeddings(Module):
    def __init__(self, config: Config) -> None:
        self.word_embeddings = Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.position_embeddings = Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = LayerNorm(config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def positions(self, ids: Tensor) -> Tensor:
        return functions.arange(ids.shape[1])

    def forward(self, ids: Tensor, types: Tensor | None) -> Tensor:
        x = self.word_embeddings(ids)
        if self.token_type_embeddings.count:
            x = x + (self.token_type_embeddings.weight[0] if types is None else self.token_type_embeddings(types))
        return self.dropout(self.LayerNorm(x + self.position_embeddings(self.positions(ids))))


class Layer(Module):
    attention_names: ClassVar[tuple[str, ...]] = "self.query", "self.key", "self.value", "output.dense"
    norm_names: ClassVar[tuple[str, str]] = "attention.output.LayerNorm", "output.LayerNorm"
    mlp_names: ClassVar[tuple[str, str]] = "intermediate.dense", "output.dense"

    def __init__(self, config: Config) -> None:
        self.attention = Attention(
            self.attention_names,
            config.hidden_size,
            config.num_attention_heads,
            dropout=config.attention_probs_dropout_prob,
        )
        self.attention_dropout = Dropout(config.hidden_dropout_prob)
        self.attention_norm = LayerNorm(config.layer_norm_eps, name=self.norm_names[0])
        self.up = Dense(config.intermediate_size, name=self.mlp_names[0])
        self.activation = activation(config.hidden_act)
        self.down = Dense(config.hidden_size, name=self.mlp_names[1])
        self.mlp_dropout = Dropout(config.hidden_dropout_prob)
        self.mlp_norm = LayerNorm(config.layer_norm_eps, name=self.norm_names[1])

    def forward(self, x: Tensor, mask: Tensor, bias: Tensor | None = None) -> Tensor:
        x = self.attention_norm(x + self.attention_dropout(self.attention(x, mask, bias=bias)))
        return self.mlp_norm(x + self.mlp_dropout(self.down(self.activation(self.up(x)))))


class BertModel(Backbone):
    prefix = "bert"
    stack_name: ClassVar[str] = "encoder"
    embeddings_class: ClassVar[type[Embeddings]] = Embeddings
    layer_class: ClassVar[type[Layer]] = Layer

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embeddings = self.embeddings_class(config)
        layers = [self.layer_class(config) for _ in range(config.num_hidden_layers)]
        setattr(self, self.stack_name, {"layer": layers})
        self.layers = layers
        self.pooler: Dense | None = Dense(config.hidden_size, name="pooler.dense")

    def takes_types(self) -> bool:
        return True

    def score_bias(self, length: int) -> Tensor | None:
        return None

    def forward(self, ids: Tensor, mask: Tensor, types: Tensor | None = None) -> Tensor:
        x = self.embeddings(ids, types)
        bias = self.score_bias(ids.shape[1])
        for layer in self.layers:
            x = layer(x, mask, bias)
        return x

    def features(self, with_caches: bool) -> Features:
        inputs = [token_input("input_ids"), token_input("attention_mask")]
        if self.takes_types():
            inputs.append(token_input("token_type_ids"))
        hidden = self(*inputs)
        pooled = functions.tanh(self.pooler(hidden[:, 0])) if self.pooler else None
        return Features(inputs, hidden, pooled, self.embeddings.word_embeddings.weight)


def score_vocabulary(x: Tensor, features: Features, config: Config, path: str) -> Tensor:
    """A tied decoder keeps its bias beside itself."""
    is_tied = config.tie_word_embeddings
    logits = backbones.vocabulary_layer(features, config, f"{path}.decoder", bias=not is_tied)(x)
    return logits + parameter([config.vocab_size], name=f"{path}.bias") if is_tied else logits


def decoder_ties(prefix: str, path: str) -> dict[str, str]:
    table = f"{prefix}.embeddings.word_embeddings.weight"
    return {f"{path}.decoder.weight": table, f"{path}.decoder.bias": f"{path}.bias"}


def _predict_masked_tokens(features: Features, config: Config) -> Outputs:
    x = Dense(config.hidden_size, name="cls.predictions.transform.dense")(features.hidden)
    x = LayerNorm(config.layer_norm_eps, name="cls.predictions.transform.LayerNorm")(activation(config.hidden_act)(x))
    return {"logits": score_vocabulary(x, features, config, "cls.predictions")}


def _pretrain(features: Features, config: Config) -> Outputs:
    return {
        "prediction_logits": _predict_masked_tokens(features, config)["logits"],
        "seq_relationship_logits": Dense(2, name="cls.seq_relationship")(features.pooler_output),
    }


def _classify_text(features: Features, config: Config) -> Outputs:
    return backbones.classify(features.pooler_output, config, config.head_dropout)


def classify_tokens(features: Features, config: Config) -> Outputs:
    return backbones.classify(features.hidden, config, config.head_dropout)


FAMILY = Family(
    Config,
    backbones.classes(
        "Bert",
        BertModel,
        ForMaskedLM=_predict_masked_tokens,
        ForPreTraining=_pretrain,
        ForSequenceClassification=_classify_text,
        ForTokenClassification=classify_tokens,
        ForQuestionAnswering=backbones.find_answer,
    ),
    BertModel.prefix,
    keys=SettingsKeys(
        (),
        no_effect=[
            "directionality", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers",
            "pooler_size_per_head", "pooler_type",
        ],
        refused={"position_embedding_type": ["absolute"]},
    ),
    ignored=["pooler.*", "cls.seq_relationship.*", "embeddings.token_type_ids"],
    carried=["cls.predictions.bias"],  # beside an untied decoder
    ties=decoder_ties("bert", "cls.predictions"),
)  # fmt: skip
