"""The Python code that loads a written adapter. Users' text appears in it only as string literals."""

from pathlib import Path

from assets_pkg.io.adapter import AdapterLayout
from assets_pkg.io.adapter_writer import SINGLE_FILE_NAMES


def format_loading_code(
    template: AdapterLayout, directory: Path, base_model: str = "", *, is_causal: bool = False
) -> list[str]:
    """Return a heading, followed by the lines of Python that load the adapter in `directory`.

    Args:
        template: The layout that was written.
        directory: The adapter's directory.
        base_model: The base model that the user named. By default, the one in `template`.
        is_causal: Whether the base is known to be a causal language model, whatever `template` records.
    """
    path = repr(str(directory.absolute()))
    if file_name := SINGLE_FILE_NAMES.get(template.format):
        return [
            "To load it into a diffusers `pipeline`:",
            f"pipeline.load_lora_weights({path}, weight_name={file_name!r})",
        ]
    is_causal = is_causal or template.export_config.get("task_type") == "CAUSAL_LM"
    if not (is_causal and (base_model or template.base_model)):
        return [
            "To load it into the base `model`:",
            "import peft",
            f"model = peft.PeftModel.from_pretrained(model, {path})",
        ]
    arguments = repr(base_model or template.base_model)
    if template.base_model_revision and base_model in ("", template.base_model):
        arguments += f", revision={template.base_model_revision!r}"
    base = f"transformers.AutoModelForCausalLM.from_pretrained({arguments})"
    return ["To load it:", "import peft, transformers", f"model = peft.PeftModel.from_pretrained({base}, {path})"]
