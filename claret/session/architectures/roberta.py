"""RoBERTa and XLM-RoBERTa: a BERT whose positions count only the tokens that are not padding."""

from dataclasses import dataclass

import numpy as np

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones, bert
from claret.session.architectures.backbones import Features, Outputs
from claret.session.architectures.family import Family
from claret.session.nn import functions
from claret.session.nn.layers import Dense, Dropout, LayerNorm
from claret.session.nn.tensor import Tensor, op


@dataclass
class Config(bert.Config):
    vocab_size: int = 50265
    pad_token_id: int | None = 1


@dataclass
class XLMConfig(Config):
    vocab_size: int = 30522


class Embeddings(bert.Embeddings):
    def __init__(self, config: bert.Config) -> None:
        super().__init__(config)
        if config.pad_token_id is None:
            raise ValueError("its positions start from pad_token_id, which is null")
        self.padding = config.pad_token_id
        self.position_embeddings.padding_idx = self.padding

    def positions(self, ids: Tensor) -> Tensor:
        is_token = (ids != self.padding).astype(np.int64)
        return op("CumSum", is_token, 1) * is_token + self.padding


class RobertaModel(bert.BertModel):
    prefix = "roberta"
    embeddings_class = Embeddings

    def takes_types(self) -> bool:
        return bool(self.config.type_vocab_size > 1)


def _predict_masked_tokens(features: Features, config: Config) -> Outputs:
    x = functions.gelu(Dense(config.hidden_size, name="lm_head.dense")(features.hidden))
    x = LayerNorm(config.layer_norm_eps, name="lm_head.layer_norm")(x)
    return {"logits": bert.score_vocabulary(x, features, config, "lm_head")}


def _classify_text(features: Features, config: Config) -> Outputs:
    x = Dense(config.hidden_size, name="classifier.dense")(Dropout(config.head_dropout)(features.hidden[:, 0]))
    return backbones.classify(functions.tanh(x), config, config.head_dropout, "classifier.out_proj")


def family(stem: str, config: type[bert.Config], backbone: type[bert.BertModel] = RobertaModel) -> Family:
    """A family with RoBERTa's heads."""
    classes = backbones.classes(
        stem,
        backbone,
        ForMaskedLM=_predict_masked_tokens,
        ForSequenceClassification=_classify_text,
        ForTokenClassification=bert.classify_tokens,
        ForQuestionAnswering=backbones.find_answer,
    )
    return Family(
        config,
        classes,
        backbone.prefix,
        keys=SettingsKeys((), refused={"position_embedding_type": ["absolute"]}),
        ignored=["pooler.*", "embeddings.token_type_ids"],
        carried=["lm_head.bias"],  # beside an untied decoder
        ties=bert.decoder_ties(backbone.prefix, "lm_head"),
    )


ROBERTA = family("Roberta", Config)
XLM_ROBERTA = family("XLMRoberta", XLMConfig)
