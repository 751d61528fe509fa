import pytest
from distributed import Client, LocalCluster


@pytest.fixture(scope="module")
def client():
    """A client with two local worker processes, which becomes Dask's default scheduler."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    # Without a dashboard the scheduler still serves HTTP: bind it to a free loopback port.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, processes=True, **options) as cluster,
        Client(cluster) as dask_client,
    ):
        yield dask_client
