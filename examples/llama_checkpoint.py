"""Finds and reads a Llama checkpoint in Hugging Face's layout, and refuses any other."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np
from llama import Config

try:
    from huggingface_hub import hf_hub_download
    from safetensors import SafetensorError, safe_open
    from tokenizers import CompiledTokenizer, Tokenizer
except ImportError as error:
    sys.exit(
        f"{error}. This example needs packages that jax_ext does not; "
        "run pip install safetensors 'tokenizers>=1' huggingface_hub"
    )

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A config.json that omits one of these means this value.
IMPLEMENTED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_scaling": None,
    "rope_type": "default",
    "rope_interleaved": False,
    "quantization_config": None,
}


class Description(NamedTuple):
    config: Config
    context: int  # The most tokens that it was trained on at once.
    stop_tokens: list[int]


def refuse(model: str, problem: str) -> NoReturn:
    sys.exit(
        f"--model {model}: {problem}.\nGive a folder or a hub name with a Llama chat model's "
        f"config.json, tokenizer.json and model.safetensors, such as {DEFAULT_MODEL}."
    )


def find(model: str, file: str) -> Path:
    if Path(model).is_dir():
        if not (path := Path(model, file)).is_file():
            refuse(model, f"the folder has no {file}")
        return path
    try:
        return Path(hf_hub_download(model, file))
    except (OSError, ValueError) as error:
        refuse(model, f"there is no such folder, and the hub gave no {file} ({error})")


def describe(model: str) -> Description:
    try:
        stored: dict[str, Any] = json.loads(find(model, "config.json").read_text())
    except ValueError as error:
        refuse(model, f"config.json is not JSON ({error})")
    stored |= stored.get("rope_parameters") or {}  # Where transformers 5 puts them.
    for key, value in IMPLEMENTED.items():
        if stored.get(key, value) != value:
            found, known = json.dumps(stored[key]), json.dumps(value)
            refuse(model, f"its {key} is {found}, and only {known} is implemented")
    try:
        hidden, heads = stored["hidden_size"], stored["num_attention_heads"]
        tied = stored.get("tie_word_embeddings")
        config = Config(
            layers=stored["num_hidden_layers"],
            hidden=hidden,
            width=stored["intermediate_size"],
            heads=heads,
            kv_heads=stored.get("num_key_value_heads") or heads,
            head_size=stored.get("head_dim") or hidden // heads,
            vocabulary=stored["vocab_size"],
            rope_base=stored.get("rope_theta", 10000),
            eps=stored["rms_norm_eps"],
            output_name="model.embed_tokens.weight" if tied else "lm_head.weight",
        )
        stop_tokens = np.ravel(stored["eos_token_id"]).tolist()
        return Description(config, stored["max_position_embeddings"], stop_tokens)
    except KeyError as error:
        refuse(model, f"config.json has no {error}")


def read_tokenizer(model: str, config: Config) -> CompiledTokenizer:
    path = find(model, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(path).compile()
    except Exception as error:  # It raises nothing narrower.
        refuse(model, f"tokenizer.json cannot be read ({error})")
    # JAX would clamp an index past the embedding's end, silently.
    if (size := tokenizer.get_vocab_size()) > config.vocabulary:
        refuse(model, f"tokenizer.json has {size} tokens, but config.json says {config.vocabulary}")
    return tokenizer


def tensor_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    hidden, width = config.hidden, config.width
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    return {
        "model.embed_tokens.weight": (config.vocabulary, hidden),
        **{f"model.layers.{i}.{n}.weight": layer[n] for i in range(config.layers) for n in layer},
        "model.norm.weight": (hidden,),
        config.output_name: (config.vocabulary, hidden),
    }


def read_tensors(model: str, config: Config) -> dict[str, np.ndarray]:
    """Those that `config` needs, in bfloat16."""
    shapes = tensor_shapes(config)
    try:
        with safe_open(find(model, "model.safetensors"), framework="numpy") as file:
            tensors = {n: file.get_tensor(n).astype(jnp.bfloat16, copy=False) for n in shapes}
    except (OSError, SafetensorError) as error:
        refuse(model, f"model.safetensors cannot be read ({error})")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            refuse(model, f"{name} has shape {tensors[name].shape}, but config.json says {shape}")
    return tensors
