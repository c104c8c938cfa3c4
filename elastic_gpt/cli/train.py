"""`elastic-gpt train`, which is also what each of torchrun's workers runs."""

from elastic_gpt.cli.training_flags import parse_training_flags
from elastic_gpt.training.launcher import Launcher


def main(argv: list[str]) -> int:
    data, out, config = parse_training_flags(argv)
    # Before torch's slow import, during which the agent may die.
    launcher = Launcher.from_environment()

    from elastic_gpt.training.worker import Worker

    Worker(data, out, config, launcher).run()
