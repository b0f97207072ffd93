"""`litcache train_draft`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from litcache.cli.finetune import add_training_options, load_for_training, training_keywords
from litcache.cli.parser import Command
from litcache.finetune.options import DraftArgs
from litcache.finetune.plan import read_plan
from litcache.generate.options import GenerationOptions

_EPOCHS = 6
_REPLIES_AT_ONCE = 16


@dataclass
class DraftFiles:
    """These options name what the training of a drafter reads and writes.

    Args:
        data: Prompts like those to come, in any file that finetune reads. Replies in it are not used.
        out_dir: A new folder for the drafter, the log and the state to resume from.
    """

    data: Path | None = None
    out_dir: str | Path = "out/draft"


def main(argv: Sequence[str]) -> None:
    command = Command("train_draft", "Train a DFlash drafter or an MTP head on a model's own replies.")
    command.add("Files", DraftFiles)
    add_training_options(command, DraftArgs, eval_skip=["max_new_tokens"])
    command.parse(argv)
    if command.values["train.epochs"] is None and command.values["train.max_steps"] is None:
        command.values["train.epochs"] = _EPOCHS
    keywords = training_keywords(command, DraftArgs)
    plan = read_plan(DraftArgs, command.values["data"], command.values["out_dir"], keywords)
    llm = load_for_training(command, batch_size=_REPLIES_AT_ONCE)

    def replies(prompts: list[list[int]], length: int) -> Iterator[list[int]]:
        job = llm.session.job(prompts, GenerationOptions(max_new_tokens=length, temperature=0))
        return (reply.token_ids for reply in llm.session.completions(job))

    from litcache.finetune.drafting import train_draft  # Fabric is slow to import

    train_draft(llm.session.loaded, plan, replies)
