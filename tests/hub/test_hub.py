"""The hub client against a mock hub, with huggingface_hub as the judge of the cache's layout."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
from dataclasses import replace

import pytest
from filelock import FileLock
from hub_user import FILES, FIRST, INDEX, SECOND, SIDE_FILES, User, contents, index_of, safetensors
from huggingface_hub.utils import HFValidationError, validate_repo_id
from mock_hub import MODEL, MockHub, Reply, blob_name

TOKEN = "hf_madeUpForTheTests"
BUSY = Reply(503, headers={"Retry-After": "0"})

CLUTTER_NAMES = """README.md .gitattributes logo.png model.gguf consolidated.safetensors onnx/model.onnx
consolidated.safetensors.index.json original/tokenizer.model optimizer.pt training_args.bin trainer_state.json
onnx/config.json eval_results.json inference/model.py model-00003-of-00003.safetensors"""
CLUTTER = dict.fromkeys(CLUTTER_NAMES.split(), b"clutter")
SINGLE = {"model.safetensors": safetensors(3)}
SHARDS = {name: FILES[name] for name in (INDEX, FIRST, SECOND)}
PICKLE = {"pytorch_model.bin": b"whole"}
PICKLES = {"pytorch_model.bin.index.json": index_of("a.bin", "b.bin"), "a.bin": b"a", "b.bin": b"b"}


@pytest.fixture
def hub():
    with MockHub() as server:
        server.publish(FILES)
        yield server


@pytest.fixture
def user(hub, tmp_path):
    return User(tmp_path, hub.url)


@pytest.fixture
def dead_endpoint():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def on_file(name, change):
    return lambda request, reply: change(reply) if request.file == name else reply


def on_listing(name, **fields):
    def tamper(request, reply):
        if "/tree/" not in request.target:
            return reply
        entries = [entry | fields if entry["path"] == name else entry for entry in json.loads(reply.body)]
        return replace(reply, body=json.dumps(entries).encode())

    return tamper


def untouched(request, reply):
    return reply


def tokens(server):
    return {request.headers.get("authorization") for request in server.requests}


def partial_blob(user, name):
    (user.model / "blobs").mkdir(parents=True, exist_ok=True)
    return user.model / "blobs" / f"{blob_name(name, FILES[name])}.incomplete"


class TestCache:
    def test_layout_equals_that_of_huggingface_hub(self, hub, user):
        def describe(path):
            if path.is_symlink():
                return os.readlink(path)
            return json.loads(path.read_text()) if path.parent.name == "trees" else path.read_bytes()

        def layout(cache):
            return {name: describe(cache / name) for name in contents(cache) if name != "CACHEDIR.TAG"}

        outcome = user.resolve()
        theirs = user.home / "theirs"
        user.python("hf.snapshot_download(MODEL)", HF_HUB_CACHE=str(theirs))
        assert layout(user.cache) == layout(theirs)
        assert contents(outcome.folder) == FILES
        assert outcome.commit == hub.refs["main"] and outcome.commit in outcome.log

    def test_huggingface_hub_reads_our_cache_offline(self, hub, user):
        hub.publish(FILES | {"config.json": b"{}"}, "refs/pr/1")
        outcome = user.resolve(revision="refs/pr/1")
        code = "print(hf.snapshot_download(MODEL, revision='refs/pr/1'), hf.scan_cache_dir().warnings)"
        assert user.python(code, HF_HUB_OFFLINE="1") == f"{outcome.folder} []"
        assert (outcome.folder / "config.json").read_bytes() == b"{}"

    def test_we_read_its_cache_and_add_only_what_is_missing(self, hub, user):
        user.python(f"hf.snapshot_download(MODEL, ignore_patterns={SECOND!r})")
        assert f"lacks {SECOND}" in user.refusal(HF_HUB_OFFLINE="1")
        hub.requests.clear()
        assert contents(user.resolve().folder) == FILES
        assert hub.fetched() == [SECOND]

    def test_a_cached_commit_needs_no_request_and_a_branch_needs_one(self, hub, user):
        first = user.resolve()
        hub.requests.clear()
        assert user.resolve(revision=first.commit).folder == first.folder
        assert hub.requests == []
        assert user.resolve().progress == []
        assert [request.target for request in hub.requests] == [f"/api/models/{MODEL}/revision/main"]

    def test_a_moved_branch_is_followed_and_shares_its_blobs(self, hub, user):
        user.resolve()
        commit = hub.publish(FILES | {FIRST: safetensors(2)})
        hub.requests.clear()
        assert contents(user.resolve().folder) == hub.commits[commit]
        assert hub.fetched() == [FIRST]
        assert user.resolve(HF_HUB_OFFLINE="1").commit == commit

    def test_fetching_newer_side_files_keeps_the_weights_available_offline(self, hub, user):
        old = user.resolve().commit
        new = hub.publish(FILES | {FIRST: safetensors(2)})
        assert user.resolve("side-files").commit == new
        assert user.resolve(HF_HUB_OFFLINE="1").commit == old

    def test_an_edited_file_is_neither_used_nor_replaced(self, user):
        config = user.resolve().folder / "config.json"
        config.write_text("{}")
        assert f"Delete {config.resolve()}" in user.refusal()
        assert config.read_text() == "{}"
        config.resolve().unlink()
        assert contents(user.resolve().folder) == FILES

    def test_a_corrupt_ref_or_listing_is_rewritten(self, user):
        commit = user.resolve().commit
        (user.model / "refs/main").write_text("../..")
        (user.model / f"trees/{commit}.json").write_text("{")
        assert "does not have" in user.refusal(HF_HUB_OFFLINE="1")
        user.resolve()
        assert "warning" not in user.resolve(HF_HUB_OFFLINE="1").log

    def test_waits_for_the_lock_of_another_client(self, hub, user):
        name = blob_name(FIRST, FILES[FIRST])
        with FileLock(user.cache / ".locks" / user.model.name / f"{name}.lock"):
            process = user.start()
            assert any("Waiting" in line and FIRST in line for line in process.stderr)
            (user.model / "blobs" / name).write_bytes(FILES[FIRST])
        assert contents(user.finish(process).folder) == FILES
        assert FIRST not in hub.fetched()

    def test_jobs_that_start_together_download_each_file_once(self, hub, user):
        for process in [user.start() for _ in range(4)]:
            assert contents(user.finish(process).folder) == FILES
        assert hub.ranges(FIRST) == hub.ranges(SECOND) == [None]


class TestWithoutTheHub:
    @pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
    def test_offline_makes_no_request(self, hub, user, variable):
        assert variable in user.refusal(**{variable: "1"})
        assert hub.requests == []
        folder = user.resolve(**{variable: "0"}).folder
        hub.requests.clear()
        assert user.resolve(**{variable: "True"}).folder == folder
        assert hub.requests == []

    def test_no_network_is_an_error_until_the_model_is_cached(self, user, dead_endpoint):
        assert "Check the network" in user.refusal(HF_ENDPOINT=dead_endpoint)
        folder = user.resolve().folder
        outcome = user.resolve(HF_ENDPOINT=dead_endpoint)
        assert outcome.folder == folder and "warning" in outcome.log and "from the cache" in outcome.log

    @pytest.mark.parametrize("reply", [BUSY, Reply(401), Reply(200, b"<html>", {"Content-Type": "text/html"})])
    def test_the_cache_stands_in_at_once_for_a_failing_hub(self, hub, user, reply):
        user.resolve()
        hub.requests.clear()
        hub.tamper = lambda *_: reply
        assert "from the cache" in user.resolve().log
        assert len(hub.requests) == 1

    def test_a_silent_hub_times_out(self, hub, user):
        user.resolve()
        release = threading.Event()
        hub.tamper = lambda request, reply: release.wait(15) and reply
        assert "from the cache" in user.resolve(HF_HUB_ETAG_TIMEOUT="1").log
        release.set()

    @pytest.mark.parametrize("name", [SECOND, INDEX, "config.json", "tokenizer.json"])
    def test_a_partial_snapshot_is_refused(self, user, name):
        (user.resolve().folder / name).resolve().unlink()
        assert f"lacks {name}" in user.refusal(HF_HUB_OFFLINE="1")

    def test_a_missing_licence_is_only_reported(self, user):
        (user.resolve().folder / "LICENSE").unlink()
        assert "lacks LICENSE" in user.resolve(HF_HUB_OFFLINE="1").log

    def test_a_cache_without_a_listing_is_judged_by_its_index(self, user):
        folder = user.resolve().folder
        shutil.rmtree(user.model / "trees")
        assert "may be missing" in user.resolve(HF_HUB_OFFLINE="1").log
        (folder / SECOND).unlink()
        assert f"lacks {SECOND}" in user.refusal(HF_HUB_OFFLINE="1")


class TestSelection:
    @pytest.mark.parametrize(
        ("wanted", "others"), [(SINGLE, SHARDS | PICKLE), (SHARDS, PICKLE | PICKLES), (PICKLE, PICKLES), (PICKLES, {})]
    )
    def test_takes_one_set_of_weights(self, hub, user, wanted, others):
        hub.publish(CLUTTER | others | SIDE_FILES | wanted)
        assert contents(user.resolve().folder) == SIDE_FILES | wanted

    def test_side_files_alone(self, user):
        assert contents(user.resolve("side-files").folder) == SIDE_FILES
        assert contents(user.resolve("side-files", HF_HUB_OFFLINE="1").folder) == SIDE_FILES
        assert "incomplete" in user.refusal(HF_HUB_OFFLINE="1")

    @pytest.mark.parametrize(
        ("absent", "message"), [("config.json", "no config.json"), (INDEX, "no weights"), (SECOND, f"names {SECOND}")]
    )
    def test_an_unusable_repository_is_refused_before_its_weights_are_fetched(self, hub, user, absent, message):
        hub.publish({name: data for name, data in FILES.items() if name != absent})
        assert message in user.refusal()
        assert FIRST not in hub.fetched()


class TestDownloads:
    def test_progress_rises_to_the_total(self, user):
        done, totals = zip(*user.resolve().progress, strict=True)
        assert list(done) == sorted(done) and done[0] == 0
        assert set(totals) == {done[-1]} == {sum(map(len, set(FILES.values()) - {FILES[INDEX]}))}

    def test_shards_arrive_in_parallel(self, hub, user):
        both = threading.Barrier(2, timeout=5)

        def meet(request, reply):
            if request.file in (FIRST, SECOND):
                both.wait()
            return reply

        hub.tamper = meet
        user.resolve()
        assert not both.broken

    def test_a_broken_connection_resumes(self, hub, user):
        hub.tamper = on_file(FIRST, lambda reply: replace(reply, cut_after=120_000))
        assert contents(user.resolve().folder) == FILES
        last = len(FILES[FIRST]) - 1
        assert hub.ranges(FIRST) == [None, f"bytes=120000-{last}", f"bytes=240000-{last}"]

    def test_a_later_run_resumes(self, hub, user):
        hub.tamper = on_file(FIRST, lambda reply: replace(reply, cut_after=1000) if reply.status == 200 else BUSY)
        assert f"cannot get {FIRST}" in user.refusal()
        assert partial_blob(user, FIRST).read_bytes() == FILES[FIRST][:1000]
        assert not (user.model / "refs").exists()
        hub.requests.clear()
        hub.tamper = untouched
        assert contents(user.resolve().folder) == FILES
        assert hub.ranges(FIRST) == [f"bytes=1000-{len(FILES[FIRST]) - 1}"]

    def test_resumes_from_a_server_that_ignores_ranges(self, hub, user):
        partial_blob(user, FIRST).write_bytes(FILES[FIRST][:200_000])
        hub.tamper = on_file(FIRST, lambda reply: Reply(200, FILES[FIRST]))
        assert contents(user.resolve().folder) == FILES
        assert len(hub.ranges(FIRST)) == 1

    @pytest.mark.parametrize("size", [1000, 400_000])
    def test_a_damaged_partial_file_is_fetched_again(self, user, size):
        partial_blob(user, FIRST).write_bytes(b"x" * size)
        assert contents(user.resolve().folder) == FILES

    def test_every_route_is_retried(self, hub, user):
        def busy_at_first(request, reply):
            first_time = [seen.target for seen in hub.requests].count(request.target) == 1
            return Reply(429, headers={"RateLimit": '"api";r=0;t=0'}) if first_time else reply

        hub.tamper = busy_at_first
        assert contents(user.resolve().folder) == FILES

    @pytest.mark.parametrize("name", [FIRST, "config.json"])
    def test_wrong_bytes_never_enter_the_cache(self, hub, user, name):
        hub.tamper = on_file(name, lambda reply: replace(reply, body=reply.body[::-1]))
        assert f"{name} arrived damaged" in user.refusal()
        assert not list((user.model / "blobs").glob(blob_name(name, FILES[name]) + "*"))

    def test_a_short_file_is_reported(self, hub, user):
        hub.tamper = on_file(FIRST, lambda reply: Reply(200, FILES[FIRST][:10], {"Retry-After": "0"}))
        assert f"ends after 10 of {len(FILES[FIRST])} bytes" in user.refusal()

    def test_disk_space_is_checked_first(self, hub, user):
        size = 4 * 10**12
        if shutil.disk_usage(user.home).free >= size:
            pytest.skip("this disk has room for the largest file")
        hub.tamper = on_listing(FIRST, size=size)
        assert "needs 4 TB" in user.refusal()
        assert hub.fetched() == [INDEX]


class TestDryRun:
    def test_stand_ins_have_the_real_header_and_size(self, hub, user):
        assert user.resolve("headers").folder == user.scratch
        expected = dict(FILES)
        for name in (FIRST, SECOND):
            end = 8 + int.from_bytes(FILES[name][:8], "little")
            expected[name] = FILES[name][:end].ljust(len(FILES[name]), b"\0")
            assert hub.ranges(name) == ["bytes=0-7", f"bytes=8-{end - 1}"]
        assert contents(user.scratch) == expected
        assert "incomplete" in user.refusal(HF_HUB_OFFLINE="1")

    def test_a_shard_may_exceed_4_gib(self, hub, user):
        hub.tamper = on_listing(FIRST, size=5 << 30)
        status = (user.resolve("headers").folder / FIRST).stat()
        assert status.st_size == 5 << 30 and status.st_blocks < 10_000

    def test_cached_weights_are_used(self, user):
        assert user.resolve().folder == user.resolve("headers").folder
        assert not user.scratch.exists()

    @pytest.mark.parametrize(
        ("name", "message"), [("model.safetensors", "not a safetensors file"), ("pytorch_model.bin", "no safetensors")]
    )
    def test_other_formats_are_refused(self, hub, user, name, message):
        hub.publish(SIDE_FILES | {name: b"something else"})
        assert message in user.refusal("headers")


class TestEnvironment:
    @pytest.mark.parametrize(
        "env",
        [
            {"XDG_CACHE_HOME": "~/xdg"},
            {"XDG_CACHE_HOME": "~/xdg", "HF_HOME": "$HOME/hf"},
            {"HF_HOME": "~/hf", "HUGGINGFACE_HUB_CACHE": "${HOME}/$UNSET/old"},
            {"HUGGINGFACE_HUB_CACHE": "~/old", "HF_HUB_CACHE": "~/new"},
        ],
    )
    def test_the_cache_is_where_huggingface_hub_has_it(self, user, env):
        expected = user.python("from huggingface_hub import constants; print(constants.HF_HUB_CACHE)", **env)
        assert str(user.resolve(**env).folder.parents[2]) == expected

    def test_timeouts_may_be_huge_but_must_be_numbers(self, user):
        assert (
            contents(user.resolve(HF_HUB_ETAG_TIMEOUT="1500000000", HF_HUB_DOWNLOAD_TIMEOUT="9" * 30).folder) == FILES
        )
        assert "HF_HUB_ETAG_TIMEOUT" in user.refusal(HF_HUB_ETAG_TIMEOUT="soon")

    def test_a_proxy_is_used(self, hub, user, dead_endpoint):
        hub.url = dead_endpoint  # for the links between pages
        proxy = user.env["HF_ENDPOINT"]
        assert contents(user.resolve(HF_ENDPOINT=dead_endpoint + "/", http_proxy=proxy).folder) == FILES

    def test_https_needs_a_trusted_certificate_and_stays_encrypted(self, hub, user):
        key, certificate = str(user.home / "key.pem"), str(user.home / "certificate.pem")
        options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock -days 1"
        names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
        subprocess.run(["openssl", "req", *options.split(), *names], check=True, capture_output=True)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        with MockHub(tls) as secure:
            secure.publish(FILES)
            user.env["HF_ENDPOINT"] = secure.url
            assert "certificate" in user.refusal()
            for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
                assert contents(user.resolve(HF_HOME=f"~/{variable}", **{variable: certificate}).folder) == FILES
            secure.tamper = lambda request, reply: Reply(302, headers={"Location": hub.url + request.target})
            assert "from https to plain http" in user.refusal(SSL_CERT_FILE=certificate)
            assert hub.requests == []


class TestToken:
    @pytest.mark.parametrize(
        ("env", "sent"),
        [
            ({}, "Bearer stored"),
            ({"HF_TOKEN_PATH": "~/other"}, "Bearer other"),
            ({"HF_TOKEN_PATH": "~/other", "HF_TOKEN": TOKEN}, f"Bearer {TOKEN}"),
            ({"HF_TOKEN": TOKEN, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
        ],
    )
    def test_sources(self, hub, user, env, sent):
        user.cache.mkdir(parents=True)
        (user.cache.parent / "token").write_text("stored\n")
        (user.home / "other").write_text("other")
        user.resolve(**env)
        assert tokens(hub) == {sent}

    def test_does_not_follow_a_redirect_to_another_port(self, hub, user):
        with MockHub() as storage:
            storage.publish(FILES)
            hub.tamper = lambda request, reply: Reply(302, b"moved", {"Location": storage.url + request.target})
            partial_blob(user, FIRST).write_bytes(FILES[FIRST][:1000])
            assert contents(user.resolve(HF_TOKEN=TOKEN).folder) == FILES
            assert tokens(hub) == {f"Bearer {TOKEN}"} and tokens(storage) == {None}
            assert storage.ranges(FIRST) == [f"bytes=1000-{len(FILES[FIRST]) - 1}"]

    @pytest.mark.parametrize(("place", "sent"), [("http://localhost:{}", None), ("", f"Bearer {TOKEN}")])
    def test_follows_a_redirect_only_on_the_same_host(self, hub, user, place, sent):
        def move(request, reply):
            if request.file != FIRST or request.target.endswith("?moved"):
                return reply
            return Reply(307, headers={"Location": f"{place.format(hub.server_port)}{request.target}?moved"})

        hub.tamper = move
        assert contents(user.resolve(HF_TOKEN=TOKEN).folder) == FILES
        assert [seen.headers.get("authorization") for seen in hub.requests if seen.target.endswith("?moved")] == [sent]

    def test_never_appears_in_an_error(self, hub, user):
        assert TOKEN not in user.refusal(HF_TOKEN=f"{TOKEN}\r\nX-Extra: 1")
        assert hub.requests == []
        hub.tamper = lambda request, reply: Reply(401, headers={"X-Error-Message": request.headers["authorization"]})
        log = user.refusal(HF_TOKEN=TOKEN)
        assert "token that was sent" in log and TOKEN not in log


class TestRefusals:
    def test_ids_follow_the_rules_of_huggingface_hub(self, user):
        def is_valid(text):
            try:
                validate_repo_id(text)
            except HFValidationError:
                return False
            return True

        words = "gpt2 a/b _a/b_ A.1/b-2.c a/b/c /a a/ ./a ../a a/.b a/b. -a/b a-/b a--b a..b a/b.git a?b é a@b"
        texts = [*words.split(), "", "a b", "a/" + "b" * 96, "a/" + "b" * 97]
        answers = subprocess.check_output([user.program, "is-id", *texts], text=True).split()
        assert answers == [str(is_valid(text)).lower() for text in texts]

    def test_unknown_model_and_revision(self, user):
        assert "does not exist, or is private. No token was sent" in user.refusal(model="acme/other")
        for revision in ("v9", "0" * 40):
            assert f"no branch, tag or commit '{revision}'" in user.refusal(revision=revision)

    def test_gated_model(self, hub, user):
        hub.tamper = on_listing(FIRST, lfs={"oid": "*" * 64})
        assert "gated" in user.refusal()
        hub.tamper = on_file(INDEX, lambda reply: Reply(401, headers={"X-Error-Code": "GatedRepo"}))
        assert "gated" in user.refusal()

    def test_blocked_storage_is_not_blamed_on_the_model(self, hub, user):
        with MockHub() as storage:
            storage.tamper = lambda *_: Reply(403)
            location = f"{storage.url}/{MODEL}/resolve/x/y?signature=secret"
            hub.tamper = on_file(FIRST, lambda reply: Reply(302, headers={"Location": location}))
            log = user.refusal()
        assert "firewall" in log and "secret" not in log

    @pytest.mark.parametrize("revision", ["..", "../../x", "/x", "a//b", "a\r\nb"])
    def test_a_revision_cannot_leave_the_cache(self, hub, user, revision):
        assert "not the name of a branch" in user.refusal(revision=revision)
        assert hub.requests == []

    def test_a_revision_stays_text_in_the_url(self, hub, user):
        commit = hub.publish(FILES | {"config.json": b"{}"}, "a b/c?d#e%2Fé")
        assert user.resolve(revision="a b/c?d#e%2Fé").commit == commit

    @pytest.mark.parametrize(
        ("tamper", "message"),
        [
            (on_listing("LICENSE", path="../../../x.json"), "unsafe file name"),
            (on_listing("LICENSE", oid="../../../x"), "malformed hash"),
            (on_listing(FIRST, lfs={"oid": "../../../x"}), "malformed hash"),
            (on_listing(FIRST, size=-1), "impossible size"),
            (lambda *_: Reply(body=b'{"sha": "../../../x"}'), "malformed commit"),
            (lambda *_: Reply(body=b"[" * 100_000 + b"]" * 100_000), "not the expected JSON"),
            (lambda *_: Reply(body=b" " * 33_000_000), "over the limit"),
            (lambda request, _: Reply(302, headers={"Location": request.target}), "more than 20 times"),
        ],
    )
    def test_a_bad_answer_writes_nothing(self, hub, user, tamper, message):
        hub.tamper = tamper
        assert message in user.refusal()
        assert list(user.home.iterdir()) == []

    def test_a_redirect_cannot_read_a_local_file(self, hub, user):
        local = user.home / "local.json"
        local.write_text(json.dumps({"sha": hub.refs["main"]}))
        hub.tamper = lambda *_: Reply(302, headers={"Location": local.as_uri()})
        assert "no http or https URL" in user.refusal()

    def test_an_index_cannot_name_a_file_outside(self, hub, user):
        hub.publish(FILES | {INDEX: index_of("../../x.safetensors")})
        assert "unsafe file name" in user.refusal()
