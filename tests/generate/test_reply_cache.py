"""A stored reply is reused only where the request itself could have given it."""

from types import SimpleNamespace

import pytest

from gprm_jax.generate.generator import Completion, Message, Request
from gprm_jax.generate.reply_cache import ReplyCache
from gprm_jax.storage.files import as_path


@pytest.mark.parametrize(("limit", "texts"), [(8, []), (9, ["whole", "cut"]), (10, ["whole"])])
def test_no_reply_is_reused_that_another_token_limit_could_change(tmp_path, limit, texts):
    def request(limit):
        return Request((Message("user", "?"),), n=2, max_new_tokens=limit)

    cache = ReplyCache(as_path(tmp_path / "replies"), SimpleNamespace(fingerprint=lambda: "m"))
    cache.keep(request(9), [Completion("whole", "stop"), Completion("cut", "length")])
    assert [each.text for each in cache.recall(request(limit))] == texts
