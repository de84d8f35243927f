"""Tuning runs that are filled with made-up samples, and a judge whose replies a test scripts."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from entropy_sampler.config.settings import Settings
from entropy_sampler.files.prompts import Prompt
from entropy_sampler.tuning.findings import find
from entropy_sampler.tuning.grid import parse_axes, plan_configurations
from entropy_sampler.tuning.plan import Plan, load_plan
from entropy_sampler.tuning.store import Sample, Score


def words_with_variety(distinct, start=0, length=40):
    """`distinct` different words, and then the last one again and again."""
    return " ".join(f"w{start + min(index, distinct - 1)}" for index in range(length))


def fill(store, write, *, grid="alpha=0,0.5,1", rivals=("min-p",), prompts=12, seeds=1):
    """`write(family, place in it, prompt)` gives a sample's text and its coherence."""
    if isinstance(prompts, int):
        prompts = [Prompt(f"Tell story {number}.") for number in range(prompts)]
    configurations = plan_configurations(Settings(), parse_axes(grid.split()), rivals)
    store.pin_inputs({"name": "made up", "fingerprint": ""}, prompts)
    numbers = store.settings_ids([each.settings for each in configurations])
    plan = Plan(configurations, numbers, prompts, store.halves(), seeds, seeds, "made up", "")
    plan.save(store)
    families = [each.family for each in configurations]
    with store.transaction():
        for key in plan.keys_to_generate():
            family = families[index := numbers.index(key.settings)]
            text, coherence = write(family, index - families.index(family), key.prompt)
            store.add_sample(Sample(key, 0, text, 50, "length", 50 + index, 5, 1 + index))
            store.add_score("", key, Score(50 * coherence, 50))


def findings_of(store, max_loss=0.3):
    return find("made up", load_plan(store), store.samples(), store.scores(""), max_loss)


def completion(text):
    return 200, {"choices": [{"message": {"content": text}}]}


@contextmanager
def mock_judge(answer):
    """`answer(body)` gives a status and a reply. Yields the URL, and the requests so far."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": "arbiter"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append({"path": self.path, "key": self.headers["Authorization"], **body})
            self.reply(*answer(body))

        def reply(self, status, body):
            data = json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()
