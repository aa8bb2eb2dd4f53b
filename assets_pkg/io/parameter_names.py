"""Classify a model's tensors by their names, since a weights file does not record the types of its layers."""

import re

from assets_pkg.io.adapter import TensorInfo

UNQUANTIZED_DTYPES = ("F64", "F32", "F16", "BF16")
TOKEN_EMBEDDING_PATTERN = re.compile(
    r"(^|\.)(wte|shared|embed_tokens|embed_in|tokens_embed|(word_|token_|tok_)?embeddings?)\.weight$"
)
EMBEDDING_PATTERN = re.compile(
    r"(^|\.)(wte|wpe|shared|embed_(tokens\w*|in|positions)|(\w+_)?(emb|embed|embeddings?)|relative_attention_bias)"
    r"\.weight$"
)
OUTPUT_LAYER_PATTERN = re.compile(
    r"((^|\.)(lm_head(\.decoder)?|embed_out|predictions\.decoder|vocab_projector)|^proj_out|^output_projection)\.weight$"
)
# BERT and RoBERTa register the bias of their output layer under two names.
OUTPUT_BIAS_PATTERN = re.compile(r"(^|\.)(lm_head|predictions)(\.decoder)?\.bias$")
CONV1D_PATTERN = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
BUFFER_PATTERN = re.compile(
    r"(^|\.)(\w*inv_freq|(cos|sin)_cached|masked_bias|causal_mask|attn_mask|position_ids|token_type_ids"
    r"|relative_position_index|running_(mean|var)|num_batches_tracked|_float_tensor|_extra_state)$"
)
QUANTIZATION_STATE_PATTERN = re.compile(r"\.(qweight|weight_packed|weight_scale\w*|absmax|SCB)$|_proj_blocks$")


def is_buffer(tensor: TensorInfo) -> bool:
    """Return whether the tensor is state that no optimizer trains. GPT-2 names its causal mask `attn.bias`."""
    return bool(BUFFER_PATTERN.search(tensor.key)) or (tensor.key.endswith(".bias") and len(tensor.shape) == 4)


def is_quantized(tensor: TensorInfo) -> bool:
    """Return whether the tensor is a quantized weight or part of one."""
    is_quantized_weight = tensor.key.endswith(".weight") and tensor.dtype not in UNQUANTIZED_DTYPES
    return is_quantized_weight or bool(QUANTIZATION_STATE_PATTERN.search(tensor.key))


def has_vocabulary_axis(parameter_name: str) -> bool:
    """Return whether the parameter has one row per token, so that it may be resized or tied to another."""
    patterns = (TOKEN_EMBEDDING_PATTERN, OUTPUT_LAYER_PATTERN, OUTPUT_BIAS_PATTERN)
    return any(pattern.search(parameter_name) for pattern in patterns)
