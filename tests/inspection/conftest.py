from tests.studies.conftest import data_file, rows  # noqa: F401
