"""LitGPT's commands and options that litcache lacks, and what to use in place of each. See docs/from-litgpt.md."""

from collections.abc import Collection

from litcache.errors import LitCacheError

_ADAPTER = "For an adapter that litcache trained, run `litcache generate FOLDER`. LitGPT's adapter files do not load."

INSTEAD = {
    "download": "Every command downloads a Hugging Face id when it first needs it, as in `litcache generate ID`.",
    "convert_to_litgpt": "Nothing needs converting: give a Hugging Face id or folder to `litcache generate MODEL`.",
    "convert_pretrained_checkpoint": (
        "For a run of LitGPT's, use LitGPT's command, and give its folder as MODEL. "
        "What `litcache finetune` leaves needs no converting."
    ),
    "convert_from_litgpt": "Run `litcache export FOLDER --out_dir DIR`, which writes a folder that transformers loads.",
    "merge_lora": (
        "Run `litcache export FOLDER --out_dir DIR`; to generate, a LoRA needs no merging. "
        "One that LitGPT trained must be merged by `litgpt merge_lora`."
    ),
    "pretrain": "Run `litcache finetune MODEL --init random --data FILE`, which trains from random weights.",
    "generate_full": "Run `litcache generate FOLDER`.",
    "generate_adapter": _ADAPTER,
    "generate_adapter_v2": _ADAPTER,
    "generate_speculatively": "Run `litcache generate MODEL --draft SMALLER_MODEL`.",
    "validate": (
        "Every command checks a model as it loads it. "
        "To check training data, run `litcache finetune MODEL --data FILE --dry_run`."
    ),
}

# Each option, the one of ours that a command must have for the advice to hold, and the advice.
_OPTIONS = {
    "checkpoint_dir": ("model", "Give the folder as MODEL, right after the command."),
    "compile": ("model", "Leave it out."),
    "multiline": (
        "sys_prompt",
        "Leave it out. For a prompt of many lines, use `litcache generate --prompt_file FILE`.",
    ),
    "speculative_k": ("draft_tokens", "Use --draft_tokens."),
    "openai_spec": ("port", "Leave it out: the server always has OpenAI's routes."),
    "save_filepath": ("tasks", "Use --output FILE."),
    "force_conversion": ("tasks", "Leave it out: nothing is converted."),
    "data.json_path": ("data", "Give the file as --data FILE."),
    "data.val_split_fraction": ("val_split_fraction", "Use --val_split_fraction."),
    "train.max_tokens": ("train.max_steps", "Limit the run with --train.max_steps or --train.epochs."),
}


def advice_on_option(name: str, known: Collection[str]) -> str:
    """Sentences to append to the refusal of an option, for a command with the `known` ones. Empty if there are none."""
    ours, advice = _OPTIONS.get(name, (None, ""))
    return f" It is one of LitGPT's. {advice}" if ours in known else ""


def refuse_litgpt_command(name: str) -> None:
    """Raises, with the remedy, if the name is one of those commands."""
    if name in INSTEAD:
        raise LitCacheError(f"{name} is a command of LitGPT that litcache does not have. {INSTEAD[name]}")
