from tests.training.conftest import on_the_cpu, options, train  # noqa: F401
