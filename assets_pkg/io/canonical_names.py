"""Reduce the spellings of a module's name that follow a rule to one canonical form."""

import re
from functools import lru_cache

# Applied in order. They leave dots in a dotted name, and underscores in a kohya name.
SPELLING_SUBSTITUTIONS = (
    # kohya's prefixes, with the wrappers that follow them
    (re.compile(r"^(lora_unet|lora_transformer|lycoris)_(?=[^.]+$)"), ""),
    (re.compile(r"^lora_te1?_((text_|language_)?model_)*(?=[^.]+$)"), "text_encoder_"),
    (re.compile(r"^lora_te(\d)_((text_|language_)?model_)*(?=[^.]+$)"), r"text_encoder_\1_"),
    # Only a CLIP-like tower is wrapped. In `vision_model.model.layers`, it is what distinguishes the vision layers.
    (re.compile(r"(?<![^.])vision_model\.(?=(encoder|embeddings|head)\.)"), ""),
    (re.compile(r"(?<![^.])((base_|language_|text_|diffusion_)?model|module|transformer|unet)\."), ""),
    # Gemma 4 wraps each projection in a module that clips its activations.
    (re.compile(r"(?<=_proj)[._]linear$"), ""),
    # Experts, as MLX and Mixtral name them
    (re.compile(r"\.switch_mlp\.(\w+)\.(\d+)$"), r".experts.\2.\1"),
    (re.compile(r"\.block_sparse_moe\."), ".mlp."),
    (re.compile(r"(\.experts\.\d+)\.w1$"), r"\1.gate_proj"),
    (re.compile(r"(\.experts\.\d+)\.w2$"), r"\1.down_proj"),
    (re.compile(r"(\.experts\.\d+)\.w3$"), r"\1.up_proj"),
)
MODALITY_PATTERNS = {
    "vision": re.compile(r"(?<![a-z])(vision|visual|vit|image|video)(?![a-z])"),
    "audio": re.compile(r"(?<![a-z])(audio|speech)(?![a-z])"),
}


@lru_cache(maxsize=2**17)
def get_canonical_name(module_name: str) -> str:
    """Return the name without wrappers and with underscores for dots, such as `layers_3_mlp_up_proj`."""
    for pattern, replacement in SPELLING_SUBSTITUTIONS:
        module_name = pattern.sub(replacement, module_name)
    return module_name.replace(".", "_")


def get_modality(module_name: str) -> str:
    """Return "vision" or "audio" if the name belongs to such a tower of a multimodal model, and otherwise ""."""
    return next((modality for modality, pattern in MODALITY_PATTERNS.items() if pattern.search(module_name)), "")
