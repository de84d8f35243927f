"""One client cannot tell from the cache what another has sent."""

import http.client
import json

import pytest
from support.driving import drain
from support.serving import assert_error, serving

from entropy_sampler import Settings
from entropy_sampler.engine.request import Request

SECRET = "The letter is under the third stair, and the key is in the well. " * 2


def cached(server, headers=None, source="127.0.0.1", **fields):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, source_address=(source, 0))
    body = {"prompt": SECRET, "n_predict": 1, **fields}
    connection.request("POST", "/completion", json.dumps(body), headers or {})
    count = json.load(connection.getresponse())["tokens_cached"]
    connection.close()
    return count


@pytest.mark.parametrize(
    "start",
    [
        (["--api-key", "one", "--api-key", "two"], {}),
        ([], {"ENTROPY_SAMPLER_API_KEY": "\ufeffone \r\n\ntwo\rfour\n"}),
    ],
)
def test_a_cache_is_shared_only_within_one_key_and_salt(tiny, start):
    one, two = {"Authorization": "Bearer one"}, {"X-Api-Key": "two"}
    with serving(tiny.path, *start[0], env=start[1]) as server:
        assert cached(server, one) == 0
        assert cached(server, two, n_cache_reuse=4) == 0
        assert cached(server, one, cache_salt="a") == 0
        assert cached(server, one, cache_salt="a") > 50
        assert cached(server, {"X-Api-Key": "one"}, source="127.0.0.2") > 50
        assert_error(server.send("/completion", {}, headers={"X-Api-Key": "three"}), 401)


def test_without_a_key_it_is_shared_only_within_one_address(tiny):
    with serving(tiny.path) as server:
        assert cached(server) == 0
        assert cached(server, source="127.0.0.2") == 0
        assert cached(server, {"X-Forwarded-For": "127.0.0.1"}, source="127.0.0.3") == 0
        assert cached(server, {"X-Forwarded-For": "192.0.2.1"}) == 0
        assert cached(server, {"X-Forwarded-For": "192.0.2.1, 192.0.2.2"}) == 0
        assert cached(server, {"X-Forwarded-For": "192.0.2.1"}) > 50
        assert cached(server) > 50


def test_a_prompt_does_not_wait_for_another_clients_prefill(tiny, make_engine):
    engine = make_engine(tiny, n_ctx=1024, parallel=4, cached_prefixes=4)
    requests = (Request([5] * 300, Settings(max_tokens=1), cache_salt=salt) for salt in "aba")
    jobs = [engine.submit(engine.prepare(request, lambda _: None)) for request in requests]
    engine.step()
    assert list(engine.running) == jobs[:2]
    drain(engine)
    assert [job.stats.cached_tokens for job in jobs] == [0, 0, 300]
