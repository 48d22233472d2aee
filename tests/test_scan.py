"""`runlore scan`, on local processes and on a real Dask cluster."""

import json
import os
import re
import shutil
import signal
import zipfile
from pathlib import Path

import duckdb
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from runlore.cli import main
from runlore.config import Config
from runlore.readers import sources
from runlore.readers.folders import RunFolder
from runlore.readers.trees import Disk
from runlore.scan import scan
from runlore.scan.pools import dask_pool, local_pool, results_of
from runlore.scan.rows import Batch, Task, work

from logs import after, closed, descent, grpo_state, make_state, noisy, save

RUNS = 160


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    healthy = json.dumps(closed(make_state(every=10)))
    for number in range(RUNS - 3):
        save(root / f"team-{number % 3}" / f"run-{number}", healthy)
    for step in (200, 400):
        save(
            root / "blown" / f"checkpoint-{step}",
            make_state(until=step, metrics={"loss": noisy(after(301, 9.0, descent))}),
        )
    save(root / "deep/down/in/a/very/long/path", grpo_state())
    save(root / os.fsdecode(b"bad-\xff"), "<html>")
    (root / "team-0" / "loop").symlink_to(root)
    (root / "latest").symlink_to(root / "blown")
    (root / "self").symlink_to(root / "self")
    return root


def command(*arguments, status=0):
    result = CliRunner().invoke(main, ["scan", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


@pytest.fixture(scope="module")
def scanned(fleet, tmp_path_factory):
    table = tmp_path_factory.mktemp("table") / "runs.parquet"
    return table, command(fleet, "-o", table, "--workers", 2)


def rows(table):
    return pq.read_table(table).to_pylist()


def test_a_row_for_each_run(fleet, scanned):
    table, said = scanned
    by_name = {row["path"].removeprefix(f"{fleet}/"): row for row in rows(table)}
    assert len(rows(table)) == len(by_name) == RUNS and [path.name for path in table.parent.iterdir()] == [
        table.name
    ]
    blown, healthy = by_name["blown"], by_name["team-1/run-1"]
    assert (blown["findings"], blown["wasted_steps"], blown["checkpoint_to_keep"]) == (
        ["divergence"],
        100,
        300,
    )
    assert (healthy["status"], healthy["learning_rate"], healthy["findings"], healthy["error"]) == (
        "finished",
        1e-4,
        [],
        None,
    )
    assert by_name["deep/down/in/a/very/long/path"]["objective"] == "grpo"
    assert "web page" in by_name["bad-\\udcff"]["error"]
    assert (
        "160 runs: 158 with no fault, 1 gone wrong and 1 unreadable." in said
        and "100 of 400 steps wasted" in said
    )


def test_the_manuals_queries_run(scanned):
    queries = re.findall(
        r"```sql\n(.*?)```", (Path(__file__).parents[1] / "docs" / "scan.md").read_text(), re.S
    )
    results = [duckdb.sql(query.replace("runs.parquet", str(scanned[0]))).fetchall() for query in queries]
    assert len(results) == 3 and all(results) and results[0][0][:3] == ("divergence", 1, 100)


def test_a_rescan_reads_only_what_changed(fleet, tmp_path):
    root, table = Path(shutil.copytree(fleet / "team-1", tmp_path / "root")), tmp_path / "runs.parquet"
    command(root, "-o", table, "--workers", 1)
    before = rows(table)
    assert "Read 0 folders" in command(root, "-o", table, "--workers", 1) and rows(table) == before
    shutil.rmtree(root / "run-1")
    save(root / "run-4", grpo_state())
    save(root / "new", make_state())
    assert "Read 2 folders; 50 had not changed" in command(root, "-o", table, "--workers", 1)
    command(root, "-o", tmp_path / "fresh.parquet", "--workers", 1)
    assert rows(table) == rows(tmp_path / "fresh.parquet")
    assert "Read 52 folders." in command(root, "-o", table, "--workers", 1, "--ignore", "overfitting")


def test_an_interrupted_scan_goes_on(fleet, scanned, tmp_path):
    table = tmp_path / "runs.parquet"
    with pytest.raises(KeyboardInterrupt), local_pool(1) as pool:
        scan(str(fleet), table, Config(), pool, lambda _: signal.raise_signal(signal.SIGINT))
    assert not table.exists()
    assert "Read 144 folders; 16 had not changed" in command(fleet, "-o", table)
    assert rows(table) == rows(scanned[0])


def killing_one(process_ids):
    killed = []

    def advance(_):
        if not killed:
            killed.append(process_ids()[0])
            os.kill(killed[0], signal.SIGKILL)

    return advance


def test_a_killed_local_worker_loses_nothing(fleet, scanned, tmp_path):
    with local_pool(2) as pool:
        first = pool.executor
        scan(
            str(fleet), tmp_path / "runs.parquet", Config(), pool, killing_one(lambda: list(first._processes))
        )
        assert pool.executor is not first
    assert rows(tmp_path / "runs.parquet") == rows(scanned[0])


def test_a_run_that_kills_its_worker_is_one_row(fleet, tmp_path, monkeypatch):
    # A worker has to import the tree's class, under a name that it can find.
    (tmp_path / "fatal.py").write_text(
        "import os\nfrom runlore.readers.trees import Disk\n\nclass Fatal(Disk):\n"
        "    def read(self, path):\n        return os._exit(1) if 'run-4/' in path else super().read(path)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from fatal import Fatal

    folders = [f"{fleet}/team-1/run-{number}" for number in (1, 4, 7)]
    tasks = [Task(RunFolder(folder, [(f"{folder}/trainer_state.json", None)]), None) for folder in folders]
    with local_pool(2) as pool:
        (results,) = results_of(iter([Batch(Fatal(), Config(), tasks)]), pool)
    assert ["died" in result.rows[0].get("error", "") for result in results] == [False, True, False]


def result_of(tree, folder):
    task = Task(RunFolder(str(folder), [(f"{folder}/trainer_state.json", None)]), None)
    return work(Batch(tree, Config(), [task]))[0]


def test_a_long_state_is_never_in_memory_whole(fleet, monkeypatch):
    folder = fleet / "team-1" / "run-1"
    whole = result_of(Disk(), folder)
    monkeypatch.setattr(sources, "_LONG_FILE", 0)
    monkeypatch.delattr(Disk, "read")
    assert result_of(Disk(), folder) == whole and whole.rows[0]["last_step"] == 400


@pytest.mark.parametrize("method", ["stamp", "read", "stream"])
def test_a_file_that_could_not_be_had_is_tried_again(fleet, monkeypatch, method):
    def time_out(*_):
        raise TimeoutError("timed out")

    monkeypatch.setattr(sources, "_LONG_FILE", 0 if method == "stream" else 1 << 22)
    monkeypatch.setattr(Disk, method, time_out)
    result = result_of(Disk(), fleet / "team-1" / "run-1")
    assert result.fingerprint is None and "timed out" in result.rows[0]["error"]


def test_a_dask_cluster_gives_the_same_table_even_when_a_worker_is_killed(fleet, scanned, tmp_path):
    from distributed import Client, LocalCluster

    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster, Client(cluster) as client:
        command(fleet, "-o", tmp_path / "calm.parquet", "--scheduler", cluster.scheduler_address)
        workers = list(client.run(os.getpid).values())
        with dask_pool(cluster.scheduler_address) as pool:
            scan(str(fleet), tmp_path / "struck.parquet", Config(), pool, killing_one(lambda: workers))
        alive = {p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != psutil.STATUS_ZOMBIE}
        assert [worker in alive for worker in workers] == [False, True]
    assert rows(tmp_path / "calm.parquet") == rows(tmp_path / "struck.parquet") == rows(scanned[0])


def test_any_fsspec_url(fleet, tmp_path):
    with zipfile.ZipFile(tmp_path / "runs.zip", "w") as archive:
        for path in (fleet / "blown").rglob("*.json"):
            archive.write(path, path.relative_to(fleet))
    command(f"zip://::{tmp_path}/runs.zip", "-o", tmp_path / "runs.parquet", "--workers", 1)
    assert [(row["findings"], row["last_step"]) for row in rows(tmp_path / "runs.parquet")] == [
        (["divergence"], 400)
    ]


def test_bad_requests_change_nothing(fleet, tmp_path):
    theirs, newer = tmp_path / "theirs.parquet", tmp_path / "newer.parquet"
    pq.write_table(pa.table({"x": [1]}), theirs)
    pq.write_table(pa.table({"x": [1]}, metadata={"runlore.scan.schema_version": "2"}), newer)
    (tmp_path / "empty").mkdir()
    before = sorted(tmp_path.iterdir())
    for root, table, cause in [
        (fleet, theirs, "no scan table"),
        (fleet, newer, "newer runlore"),
        (fleet, tmp_path / "no" / "x.parquet", "no such file"),
        (tmp_path / "missing", tmp_path / "x.parquet", "no such file"),
        (tmp_path / "empty", tmp_path / "x.parquet", "no run under"),
        ("nowhere://x", tmp_path / "x.parquet", "protocol not known"),
    ]:
        assert cause in command(root, "-o", table, status=2)
    assert sorted(tmp_path.iterdir()) == before and rows(theirs) == [{"x": 1}]
