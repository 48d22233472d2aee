"""`runlore serve`, as a process of its own."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

from click.testing import CliRunner
from playwright.sync_api import expect

from runlore.cli import main

from logs import after, descent, make_state, noisy, save
from pages import chart, drag, ranges


@contextmanager
def served(*paths):
    command = [sys.executable, "-m", "runlore", "serve", *map(str, paths), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.communicate(timeout=20)[1] and server.returncode == 130


def get(address, path="/", **headers):
    connection = HTTPConnection(urlsplit(address).netloc, timeout=20)
    connection.request("GET", path, headers=headers)
    reply = connection.getresponse()
    return reply.status, reply.read().decode()


def job(until):
    return make_state(metrics={"loss": noisy(after(250, 9.0, descent))}, until=until)


def test_rows_findings_and_runs_appear_and_the_zoom_stays(browser, tmp_path):
    with (
        served(tmp_path) as address,
        browser.new_context(viewport={"width": 1200, "height": 1600}) as context,
    ):
        page, troubles = context.new_page(), []
        page.on("pageerror", troubles.append)
        page.goto(address)
        expect(page.locator("h1")).to_have_text("Nothing to show yet.")
        page.evaluate("window.isSameVisit = true")
        save(tmp_path / "job", job(200))
        page.wait_for_selector("#chart-0 .main-svg")
        page.check("#log")
        drag(page)
        zoomed = ranges(page)[0]

        save(tmp_path / "job", job(320))
        expect(page.locator(".finding").first).to_contain_text("divergence", timeout=5000)
        assert chart(page, "data[0].x.at(-1)") == 320 and ranges(page)[0] == zoomed
        colour = chart(page, "data[0].line.color")

        save(tmp_path / "better", make_state())
        expect(page.locator("#runs tbody th")).to_have_text(["better", "job"])
        assert chart(page, "data.find(trace => trace.name === 'job').line.color") == colour
        assert ranges(page)[0] == zoomed and page.is_checked("#log")
        assert page.evaluate("window.isSameVisit") and not troubles


def test_it_serves_nothing_else_and_to_no_other_name(tmp_path):
    folder, private = (
        tmp_path / "runs",
        save(tmp_path / "private", make_state(metrics={"kl_private": descent})),
    )
    save(folder / "job", job(200))
    (folder / "linked").symlink_to(private)
    (folder / "job" / "trainer_log.jsonl").symlink_to(private / "trainer_state.json")
    (folder / "loose.json").symlink_to(private / "trainer_state.json")
    with served(folder) as address:
        status, text = get(address, "/news")
        assert address.startswith("http://127.0.0.1:") and status == 200
        assert "Healthy" in text and "private" not in text and "linked" not in text
        assert get(address, Host="runs.example")[0] == 400
        for path in ("/job/trainer_state.json", "/../private/trainer_state.json", "/news/../../private"):
            assert get(address, path)[0] == 404
        (folder / "job" / "trainer_state.json").write_text('{"log_hi')
        time.sleep(0.4)
        assert get(address, "/news") == (200, text)
        taken = CliRunner().invoke(main, ["serve", str(folder), "--port", str(urlsplit(address).port)])
        assert taken.exit_code == 2 and "already in use" in taken.stderr
    for path, cause in (("-", "only local"), (tmp_path / "gone", "no such file")):
        assert cause in CliRunner().invoke(main, ["serve", str(path)]).stderr
