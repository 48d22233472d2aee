"""Runs that were deleted in MLflow, in stores that MLflow itself wrote."""

import pytest

import runlore


@pytest.fixture
def write_store(monkeypatch, tmp_path):
    """Writes a kept run, a restored one, a deleted one, and one in a deleted experiment."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient

    def write(address):
        client, ids = MlflowClient(address), {}
        trashed = client.create_experiment("trashed")
        for name, experiment in {"kept": "0", "restored": "0", "deleted": "0", "trashed": trashed}.items():
            ids[name] = client.create_run(experiment, run_name=name).info.run_id
            for step in (1, 2, 3):
                client.log_metric(ids[name], "loss", 1 / step, step=step)
        client.delete_run(ids["deleted"])
        client.delete_run(ids["restored"])
        client.restore_run(ids["restored"])
        client.delete_experiment(trashed)
        return ids

    return write


def test_the_file_store_hides_deleted_runs_unless_one_is_named(write_store, tmp_path):
    ids = write_store((tmp_path / "mlruns").as_uri())
    with pytest.raises(runlore.RunloreError, match="it holds 2 runs") as refusal:
        runlore.load(tmp_path / "mlruns")
    assert [name for name, run in ids.items() if run in str(refusal.value)] == ["kept", "restored"]
    assert runlore.load(tmp_path / "mlruns" / "0" / ids["deleted"]).source.name == "deleted"


def test_the_database_hides_deleted_runs(write_store, tmp_path):
    write_store(f"sqlite:///{tmp_path}/mlflow.db")
    path = tmp_path / "mlflow.db"
    assert [runlore.load(path, run=number).source.name for number in (1, 2)] == ["kept", "restored"]
    with pytest.raises(runlore.RunloreError, match="2 runs"):
        runlore.load(path, run=3)
