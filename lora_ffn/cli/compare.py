"""`lora-ffn compare`"""

from lora_ffn.config.study import StudyConfig


class Command(StudyConfig):
    """Train several strategies on the same rows and seeds, and recommend the cheapest good one."""

    as_json: bool = False
    """Print only what results.json holds."""


def run(command: Command) -> None:
    from lora_ffn.distributed.world import join_world
    from lora_ffn.studies.compare import compare
    from lora_ffn.studies.report import study_json

    result = compare(command, quiet=command.as_json)
    if command.as_json and join_world().is_main:
        print(study_json(result))
