import os

import pytest
from support.tables import Tables
from threadpoolctl import threadpool_limits

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# On a busy machine, OpenMP's threads spend far longer waiting for each other than these small models take.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    # In threads, the libraries are imported once for all the models.
    flags = ("--backend-config=allow-pickle=true", "--hosting=thread")
    with Tables.serve(tmp_path_factory.mktemp("models"), *flags, env=ONE_THREAD) as tables, threadpool_limits(1):
        yield tables
