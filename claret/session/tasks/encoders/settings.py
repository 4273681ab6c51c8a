"""What an encoder's folder states about its inputs, in the files of transformers and sentence-transformers."""

from typing import Any

from claret.errors import InputError, ModelError, suggest
from claret.runtime.model import sources
from claret.runtime.model.formats.settings import SettingsKeys
from claret.runtime.model.formats.text_files import read_json
from claret.session.tasks.encoders.sentence_modules import SCORES, TOKENS
from claret.session.tasks.text.folder import Folder

MODEL_FILE = "config_sentence_transformers.json"
MODEL_KEYS = SettingsKeys(
    honoured=["prompts", "default_prompt_name", "truncate_dim", "activation_fn"],
    no_effect=["__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules"],
    refused={"model_type": ["SentenceTransformer", "CrossEncoder"]},
)
TRANSFORMER_KEYS = SettingsKeys(
    honoured=["max_seq_length", "do_lower_case", "processor_kwargs", "tokenizer_args"],
    # These shaped the network before it was exported, or choose how PyTorch runs it.
    no_effect=["model_kwargs", "model_args", "config_kwargs", "config_args", "backend", "unpad_inputs"],
    refused={
        "transformer_task": ["feature-extraction", "sequence-classification"],
        "module_output_name": [TOKENS, SCORES],
        "modality_config": [
            {"text": {"method": "forward", "method_output_name": name}} for name in ("last_hidden_state", "logits")
        ],
        "processing_kwargs": [{}],
        **dict.fromkeys(("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"), ()),
    },
)

_TOKENIZER_ARGUMENTS = "model_max_length", "padding_side", "trust_remote_code", "use_fast"
# Their positions count on from the id of the padding token.
_OFFSET_FAMILIES = (
    "roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "data2vec-text", "xmod", "ibert",
    "roberta-prelayernorm", "luke", "esm",
)  # fmt: skip
_USUAL_LENGTH = 512
_NO_LIMIT = 10**9  # transformers writes 1e30 for a tokenizer without one


class EncoderSettings:
    """The settings that hold for any job. config.json's other keys describe the network, which is in the graph.

    Attributes:
        config: config.json, with a cross-encoder's activation from sentence-transformers' own file.
        excludes_prompt: Whether the pooling leaves out a prompt's tokens.
        first_position: The position id of a text's first token.
    """

    def __init__(self, folder: Folder) -> None:
        self._file = folder.top / MODEL_FILE
        self._model = read_json(self._file) if self._file.is_file() else {}
        MODEL_KEYS.check(self._model, self._file)
        self._transformer = _transformer_settings(folder)
        self.config = folder.json("config.json")
        self.is_cross_encoder = self._model.get("model_type") == "CrossEncoder"
        if self.is_cross_encoder and (activation := self._model.get("activation_fn")):
            self.config |= {"sentence_transformers": {"activation_fn": activation}}
        self.lower_case = bool(self._transformer.get("do_lower_case"))
        self.has_own_head = self._transformer.get("transformer_task") == "sequence-classification"
        self.truncate_dim: int | None = self._model.get("truncate_dim")
        if self.truncate_dim is not None and not (isinstance(self.truncate_dim, int) and self.truncate_dim > 0):
            raise ModelError(f"{self._file} sets truncate_dim to {self.truncate_dim!r}, which is no number of columns")
        has_offset = self.config.get("model_type") in _OFFSET_FAMILIES
        self.first_position: int = self.config.get("pad_token_id", 1) + 1 if has_offset else 0
        self._prompts = self._read_prompts()
        places = [folder.top / entry["path"] for entry in sources.read_modules(folder.top)[1:]]
        files = (place / "config.json" for place in places or [folder.top / "1_Pooling"])
        self.excludes_prompt = any(read_json(x).get("include_prompt") is False for x in files if x.is_file())

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [""])[0])

    @property
    def default_pooling(self) -> str:
        """In a causal model, only the last token has seen the whole text."""
        is_causal = self.architecture.endswith("ForCausalLM") and self.config.get("is_causal", True)
        return "lasttoken" if is_causal else "mean"

    def max_length(self, tokenizer_limit: int | None) -> int:
        """The most tokens of a text. sentence-transformers' limit wins, unless a table of positions ends sooner."""
        stated = self._transformer.get("model_max_length") or self._transformer.get("max_seq_length")
        positions = (self.config.get("max_position_embeddings") or 0) - self.first_position
        is_rotary = any("rope" in key or "rotary" in key for key in self.config)
        has_table = not is_rotary and self.config.get("position_embedding_type", "absolute") == "absolute"
        limits = (stated or tokenizer_limit or 0, positions if has_table or not stated else 0)
        return int(min((x for x in limits if 0 < x < _NO_LIMIT), default=_USUAL_LENGTH))

    def prompt(self, name: str | None) -> str:
        """The prompt of this name, or the default one."""
        if name is None:
            return self._prompts.get(self._model.get("default_prompt_name") or "", "")
        if name not in self._prompts:
            raise InputError(f"the model has no prompt {name!r}; {suggest(name, self._prompts)}")
        return self._prompts[name]

    def _read_prompts(self) -> dict[str, str]:
        given = self._model.get("prompts") or {}
        if not isinstance(given, dict) or not all(isinstance(x, str | None) for x in given.values()):
            raise ModelError(f"{self._file} must give prompts as texts by name, but gives {given!r:.80}")
        prompts = {"query": "", "document": ""} | {name: text or "" for name, text in given.items()}
        if (default := self._model.get("default_prompt_name")) and default not in prompts:
            raise ModelError(f"{self._file} sets default_prompt_name to {default!r}, which is none of its prompts")
        return prompts


def _transformer_settings(folder: Folder) -> dict[str, Any]:
    """sentence_bert_config.json, and beside its keys those that it hands to the tokenizer."""
    files = (sources.transformer_folder(folder.top) / name for name in sources.TRANSFORMER_SETTINGS)
    if not (file := next((x for x in files if x.is_file()), None)):
        return {}
    settings = read_json(file)
    TRANSFORMER_KEYS.check(settings, file)
    arguments = settings.get("tokenizer_args") or settings.get("processor_kwargs") or {}
    if strays := [key for key in arguments if key not in _TOKENIZER_ARGUMENTS]:
        raise ModelError(f"{file} gives the tokenizer the argument {strays[0]}, which claret does not support")
    return settings | dict(arguments)
