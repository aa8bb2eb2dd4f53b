"""`lora-atlas ui` and a browser, on loopback."""

import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

from playwright.sync_api import expect, sync_playwright

from tests.helpers.waiting import wait_until

# An adapter name that must stay text in a page and in a query.
MARKUP_NAME = "<img src=x>\"'; --"
STOP_TIMEOUT_SECONDS = 120

expect.set_options(timeout=30_000)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def run_server(command, **popen_options):
    """Run a command that takes --port until the block ends, and yield its URL."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert process.poll() is None, "the server stopped"
        with suppress(OSError):
            return build_opener(ProxyHandler({})).open(f"{url}/server_info").status == 200

    with subprocess.Popen([*map(str, command), "--port", str(port)], **popen_options) as process:
        try:
            wait_until(is_ready)
            yield url
        finally:
            process.terminate()
            try:
                process.wait(STOP_TIMEOUT_SECONDS)
            finally:
                process.kill()


@contextmanager
def open_page(allowed_url_prefix):
    """Yield a page that can reach only `allowed_url_prefix`, and collects `errors` and `blocked_urls`."""

    def collect_console_error(message):
        if message.type == "error" and "ERR_FAILED" not in message.text:
            page.errors.append(message.text)

    def block_request(route):
        page.blocked_urls.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))
        page = browser.new_page(viewport={"width": 1500, "height": 1100})
        page.set_default_timeout(30_000)
        page.errors = []
        page.blocked_urls = []
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on("console", collect_console_error)
        page.route(lambda url: not url.startswith(allowed_url_prefix), block_request)
        yield page
        browser.close()
