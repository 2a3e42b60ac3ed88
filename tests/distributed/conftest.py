from tests.training.conftest import on_the_cpu, options, train, unbroken  # noqa: F401
