"""Converts SmolLM2's published bfloat16 weights to 8-bit GGUF, holding one tensor at a time.

llama.cpp's own converter needs PyTorch, and the safetensors library reads bfloat16 only with it.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from numpy.typing import NDArray

SOURCE_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
"""What `to_gguf` reads. The last is the large one."""

SIZE_RATIO = 34 / 64
"""Q8_0 holds 32 weights in 34 bytes, and bfloat16 in 64."""

_Q8_0 = gguf.GGMLQuantizationType.Q8_0
_ROWS_AT_ONCE = 1024


def to_gguf(source: Path, target: Path, *, progress: Callable[[list[str]], Iterable[str]] = iter) -> None:
    """Write the model in the folder `source` to `target`. `progress` wraps the loop over its tensors."""
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    _describe_model(writer, config)
    _describe_tokenizer(writer, source)
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])

    with (source / "model.safetensors").open("rb") as file:
        tensors = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        tensors.pop("__metadata__", None)
        data_start = file.tell()
        for name, tensor in tensors.items():
            gguf_name = gguf_names.get_name(name, (".weight",))
            if gguf_name is None or tensor["dtype"] != "BF16":
                raise ValueError(f"unexpected tensor {name} of type {tensor['dtype']}")
            _describe_tensor(writer, gguf_name, tensor["shape"])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in progress(list(tensors)):
            file.seek(data_start + tensors[name]["data_offsets"][0])
            writer.write_tensor_data(_read_tensor(file, name, tensors[name]["shape"], config))
    writer.close()


def _describe_model(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _describe_tokenizer(writer: gguf.GGUFWriter, source: Path) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    control = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in control else gguf.TokenType.NORMAL for i in range(len(ids))]
    )
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)
    writer.add_add_bos_token(False)


def _describe_tensor(writer: gguf.GGUFWriter, name: str, shape: list[int]) -> None:
    if len(shape) == 1:
        writer.add_tensor_info(name, shape, np.dtype(np.float32), shape[0] * 4)
    else:
        rows, row_bytes = gguf.quant_shape_to_byte_shape(shape, _Q8_0)
        writer.add_tensor_info(name, (rows, row_bytes), np.dtype(np.uint8), rows * row_bytes, _Q8_0)


def _read_tensor(file: BinaryIO, name: str, shape: list[int], config: dict[str, Any]) -> NDArray[Any]:
    bits = np.frombuffer(file.read(2 * int(np.prod(shape))), "<u2").reshape(shape)
    if len(shape) == 1:
        return _to_float32(bits)
    if "q_proj" in name or "k_proj" in name:
        # Transformers rotates a head's two halves against each other; llama.cpp rotates neighbouring rows.
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        bits = bits.reshape(heads, 2, -1, shape[1]).swapaxes(1, 2).reshape(shape)
    slices = (bits[row : row + _ROWS_AT_ONCE] for row in range(0, len(bits), _ROWS_AT_ONCE))
    return np.concatenate([gguf.quantize(_to_float32(rows), _Q8_0) for rows in slices])


def _to_float32(bfloat16_bits: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(bfloat16_bits.astype("<u4") << 16).view(np.float32)
