"""Finding a model by name, with a cache of the test's own and a hub on loopback."""

import gc
import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock
from urllib.parse import quote, unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import _http
from transformers import WhisperConfig

from tests.support.engine import open_engine
from tests.support.gguf_file import gguf_checkpoint, split_gguf
from tests.support.tiny import edit_config, save, tiny_model
from whimbrel import LLM, cli
from whimbrel.checkpoint import Source, open_adapter, open_checkpoint, open_config
from whimbrel.checkpoint.hub import locate
from whimbrel.core.errors import CheckpointError, SettingsError
from whimbrel.quantize.job import Job

NAME, COMMIT = "someone/tiny", "0" * 40
TEMPLATE = "additional_chat_templates/tool_use.jinja"
UNWANTED = {
    "checkpoint-500/config.json",
    "checkpoint-500/model.safetensors",
    "consolidated.safetensors",
    "model.fp32.safetensors",
    "modeling.py",
    "pytorch_model.bin",
}


class Hub(ThreadingHTTPServer):
    """Serves `repository`. `trouble` holds the statuses that the next requests get."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repository = save(tiny_model("llama"), root / "repository", max_shard_size="200KB")
        for name in (*UNWANTED, TEMPLATE, "tokenizer.json", "tokenizer_config.json"):
            (self.repository / name).parent.mkdir(exist_ok=True)
            (self.repository / name).write_text("{}")
        self.cache = root / "cache"
        self.snapshot = self.cache / "models--someone--tiny/snapshots" / COMMIT
        self.wanted = files_in(self.repository) - UNWANTED
        self.calls, self.trouble, self.is_gated = 0, [], False

    def fetch(self, names):
        """Download files into the cache one by one, as transformers would."""
        for name in names:
            hf_hub_download(NAME, name)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        held = {name: (hub.repository / name).read_bytes() for name in files_in(hub.repository)}
        tags = {name: hashlib.sha1(name.encode() + held[name]).hexdigest() for name in held}
        hub.calls += 1
        if hub.trouble:
            self.reply(hub.trouble.pop(0), b"", {"Retry-After": "7"})
        elif path.startswith(f"/api/models/{NAME}/tree/"):
            tree = [{"type": "file", "path": n, "size": len(held[n]), "oid": tags[n]} for n in held]
            self.reply(200, json.dumps(tree).encode())
        elif "/revision/" in path and path.split("/revision/")[1] not in ("v/2", COMMIT):
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif path.partition("/revision/")[0] == f"/api/models/{NAME}":
            facts = {"sha": COMMIT, "siblings": [{"rfilename": name} for name in held]}
            self.reply(200, json.dumps(facts).encode())
        elif path.startswith("/api/"):
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif hub.is_gated:  # its list of files is public, but not the files
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif (name := path.split("/", 5)[5]) in held:
            self.reply(200, held[name], {"ETag": f'"{tags[name]}"'})
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, data, headers=None):
        self.send_response(status)
        usual = {"Content-Length": str(len(data)), "X-Repo-Commit": COMMIT}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path) as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def test_only_what_is_used_is_fetched_and_only_once(hub):
    assert locate(NAME) == hub.snapshot
    assert files_in(hub.snapshot) == hub.wanted
    calls = hub.calls
    assert open_checkpoint(NAME).has("lm_head")
    assert hub.calls == calls


@pytest.mark.parametrize(
    "pattern", ["model-00002*", "*.index.json", "tokenizer.json", "config.json", TEMPLATE]
)
def test_a_file_that_was_removed_is_fetched_again(hub, pattern):
    (missing,) = locate(NAME).glob(pattern)
    missing.unlink()
    locate(NAME)
    assert missing.exists()


@pytest.mark.parametrize("lacking", ["generation_config.json", TEMPLATE, "index.json"])
def test_a_cache_that_another_program_partly_filled(hub, lacking):
    hub.fetch(name for name in hub.wanted if not name.endswith(lacking))
    assert files_in(locate(NAME)) == hub.wanted


def test_offline_a_partial_copy_is_refused_and_a_whole_one_used(hub, monkeypatch):
    hub.fetch(hub.wanted - {"generation_config.json"})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"cached copy lacks generation_config\.json$"):
        locate(NAME)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    (hub.repository / "generation_config.json").unlink()
    with pytest.raises(EntryNotFoundError):
        hub.fetch(["generation_config.json"])  # which the cache remembers
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(NAME) == hub.snapshot


def test_a_tiktoken_file_stands_in_for_tokenizer_json(hub, monkeypatch):
    (hub.repository / "tokenizer.json").rename(hub.repository / "tiktoken.model")
    assert (locate(NAME) / "tiktoken.model").exists()
    shutil.rmtree(hub.cache)
    hub.fetch(files_in(hub.repository) - UNWANTED)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(NAME) == hub.snapshot


def test_a_gated_model_that_transformers_cached_needs_no_token(hub):
    for unread in ("LICENSE", "preprocessor_config.json"):
        (hub.repository / unread).write_text("{}")
    hub.fetch(hub.wanted)
    hub.is_gated = True
    assert locate(NAME) == hub.snapshot


def test_a_gated_model_is_checked_against_the_hubs_list(hub):
    hub.fetch(hub.wanted - {TEMPLATE})
    hub.is_gated = True
    with pytest.raises(CheckpointError, match=f"is gated.*cached copy lacks {TEMPLATE}$"):
        locate(NAME)


def test_a_busy_hub_is_asked_again_when_it_says(hub, monkeypatch):
    monkeypatch.setattr(_http, "time", clock := Mock())
    hub.trouble = [429, 429]
    assert files_in(locate(NAME)) == hub.wanted
    assert [call.args[0] >= 7 for call in clock.sleep.call_args_list] == [True, True]


def test_a_draft_may_be_a_pytorch_file(hub):
    for path in hub.repository.glob("model*.safetensors*"):
        path.unlink()
    assert (locate(NAME, is_draft=True) / "pytorch_model.bin").exists()


def test_dummy_weights_download_none(hub):
    open_checkpoint(NAME, "dummy")
    assert not list(hub.snapshot.glob("*.safetensors"))
    assert open_checkpoint(NAME).has("lm_head")


def test_a_failed_download_is_one_line(hub):
    hub.trouble = [500]
    with pytest.raises(CheckpointError, match=r"^could not download 'someone/tiny': .*500.*$"):
        locate(NAME)
    with pytest.raises(CheckpointError, match="neither a folder nor a model"):
        locate("someone/else")


@pytest.mark.parametrize("path", ["./missing", "/no/such/folder", "a/b/c", "model.gguf", ""])
def test_a_missing_path_is_not_taken_for_a_name(hub, path):
    with pytest.raises(CheckpointError, match="there is no file or folder"):
        locate(path)
    assert hub.calls == 0


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"clip_qkv": 8}, "clip_qkv"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
@pytest.mark.parametrize("role", ["model", "draft", "model with that draft", "quantize"])
def test_what_cannot_run_is_refused_before_its_weights_are_fetched(
    hub, tmp_path, changes, text, role
):
    sound, bad = tmp_path / "sound", tmp_path / "bad"
    for folder in sound, bad:
        shutil.copytree(hub.repository, folder)
    edit_config(bad if role == "model with that draft" else hub.repository, **changes)
    with pytest.raises(CheckpointError, match=f"{text}|already quantised"):
        match role:
            case "model":
                LLM(NAME)
            case "draft":
                open_engine(sound, speculative=NAME, device="reference")
            case "model with that draft":
                LLM(NAME, speculative=bad)
            case "quantize":
                Job(NAME)
    assert not list(hub.snapshot.glob("*.safetensors"))


def test_a_check_of_the_config_fetches_nothing_else(hub):
    assert open_config(NAME).config["model_type"] == "llama"
    assert files_in(hub.snapshot) == {"config.json"}
    open_checkpoint(NAME)
    assert files_in(hub.snapshot) == hub.wanted


@pytest.mark.parametrize("revision", ["v/2", COMMIT])
def test_a_revision_in_a_cache_of_ones_own(hub, tmp_path, revision):
    source = Source(revision, download_dir=str(tmp_path / "own"))
    assert locate(NAME, source) == tmp_path / "own" / hub.snapshot.relative_to(hub.cache)
    assert not hub.cache.exists()
    assert not list(tmp_path.glob("own/*/refs/main"))
    calls = hub.calls
    address = f"hf.co/{NAME}/tree/{quote(revision, safe='')}"
    assert locate(address, Source(download_dir=source.download_dir)) == locate(NAME, source)
    assert hub.calls == calls


def test_a_revision_that_cannot_be(hub):
    with pytest.raises(CheckpointError, match="has no revision 'v3'"):
        LLM(NAME, revision="v3")
    with pytest.raises(SettingsError, match="is a path"):
        LLM(hub.repository, revision="v/2")


def test_only_the_tokenizer_of_another_repository_is_fetched(hub, tmp_path):
    (hub.repository / "tokenizer_config.json").write_text('{"eos_token": "theirs"}')
    (tmp_path / "config.json").write_text("{}")
    checkpoint = open_checkpoint(str(tmp_path), source=Source(tokenizer=NAME))
    assert checkpoint.tokenizer_config()["eos_token"] == "theirs"
    assert files_in(hub.snapshot) == {"tokenizer.json", "tokenizer_config.json", TEMPLATE}
    assert files_in(locate(NAME)) == hub.wanted


@pytest.fixture
def ggufs(hub):
    """A repository of GGUF files, of which only the two parts in Q8_0 hold a model."""
    shutil.rmtree(hub.repository)
    (hub.repository / "Q8_0").mkdir(parents=True)
    for name in ("mmproj-F16", "tiny-BF16", "tiny-F16", "tiny-UD-Q4_K_XL", "tiny.q4_k_m"):
        (hub.repository / f"{name}.gguf").touch()
    whole, _ = gguf_checkpoint(hub.cache.parent, "Q8_0", hidden_size=64, intermediate_size=64)
    return split_gguf(whole, hub.repository / "Q8_0/tiny-Q8_0.gguf", 2)


@pytest.mark.parametrize(
    ("suffix", "file"),
    [
        ("", "tiny.q4_k_m.gguf"),
        (":f16", "tiny-F16.gguf"),
        (":Q4_K_XL", "tiny-UD-Q4_K_XL.gguf"),
        ("/tiny-BF16.gguf", "tiny-BF16.gguf"),
    ],
)
def test_one_quantisation_is_fetched(hub, ggufs, suffix, file):
    assert locate(NAME + suffix) == hub.snapshot / file
    assert files_in(hub.snapshot) == {file}


def test_a_split_quantisation_online_and_offline(hub, ggufs, monkeypatch):
    with pytest.raises(CheckpointError, match=r"no GGUF file for 'Q4_K'; it has .*tiny-F16"):
        locate(f"{NAME}:Q4_K")
    assert open_config(f"{NAME}:Q8_0").config["model_type"] == "llama"
    assert not hub.cache.exists()
    open_engine(f"{NAME}:Q8_0", device="reference")
    assert files_in(hub.snapshot) == {f"Q8_0/{path.name}" for path in ggufs}
    address = f"hf.co/{NAME}/resolve/main/Q8_0/{ggufs[1].name}?download=true"
    assert locate(address).name == ggufs[0].name
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.rmtree(hub.snapshot.parents[1] / "trees")
    assert open_checkpoint(f"{NAME}:Q8_0").has("lm_head")
    (hub.snapshot / "Q8_0" / ggufs[1].name).unlink()
    with pytest.raises(CheckpointError, match=f"lacks Q8_0/{ggufs[1].name}"):
        locate(f"{NAME}:Q8_0")


def test_a_gguf_is_refused_by_its_header(hub, ggufs, monkeypatch):
    ggufs[0].write_bytes((sound := ggufs[0].read_bytes()).replace(b"llama", b"mamba"))
    with pytest.raises(CheckpointError, match="architecture 'mamba'"):
        LLM(f"{NAME}:Q8_0")
    ggufs[0].write_bytes(sound)
    monkeypatch.setattr("whimbrel.core.host.free_memory", lambda **_: 10**4)
    with pytest.raises(SettingsError, match="the model needs at least"):
        LLM(f"{NAME}:Q8_0", device="cpu")
    assert not hub.cache.exists()


@pytest.mark.parametrize("role", ["model", "draft", "quantize"])
def test_what_cannot_fit_is_refused_before_its_weights_are_fetched(hub, tmp_path, role):
    sound = shutil.copytree(hub.repository, tmp_path / "sound")
    edit_config(hub.repository, intermediate_size=2**36)
    remedy = {"model": r"--tp \d+", "draft": "no --speculative", "quantize": "--calibration"}[role]
    with pytest.raises(SettingsError, match=rf"at least [\d.]+ GiB, but [\d.]+ GiB.*use {remedy}"):
        match role:
            case "model":
                LLM(NAME, device="cpu")
            case "draft":
                open_engine(sound, speculative=NAME, device="reference")
            case "quantize":
                Job(NAME, writes=True)
    assert not list(hub.snapshot.glob("*.safetensors"))


@pytest.mark.parametrize("text", ["A prompt in the model's place. " * 20, "~nobody-at-all/model"])
def test_what_cannot_be_a_path(hub, text):
    with pytest.raises(CheckpointError, match=r"cannot open the model|neither a folder"):
        locate(text)


def test_an_address_names_a_model(hub):
    for site in ("https://huggingface.co", "http://www.huggingface.co", "huggingface.co", "hf.co"):
        for rest in ("", "/", "?library=vllm", "#use", "/tree/main", "/blob/main/config.json"):
            assert locate(f"{site}/{NAME}{rest}") == hub.snapshot


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (f"{NAME}/tree/main/checkpoint-500", "not the address of a model"),
        ("datasets/squad", "not the address of a model"),
        ("", "not the address of a model"),
    ],
)
def test_an_address_of_something_else_is_refused(path, cause):
    with pytest.raises(CheckpointError, match=cause):
        locate(f"https://huggingface.co/{path}")


def test_no_progress_bar_is_drawn_after_a_download(hub, capsys, monkeypatch):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # which shows them without a terminal
    gc.disable()
    try:
        locate(NAME)
        assert "Fetching" in capsys.readouterr().err
    finally:
        gc.enable()
    gc.collect()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("flags", "package", "advice"),
    [
        ({"device": "cuda"}, "triton", "cuda"),
        ({"cpu_experts": True}, "torch", "cuda"),
        ({"attention_backend": "flashinfer"}, "flashinfer", "flashinfer"),
        ({"device": "torch:cpu"}, "torch", "torch"),
        ({"tp": 2}, "greenlet", "distributed"),
    ],
)
def test_a_missing_extra_is_named_before_any_download(hub, monkeypatch, flags, package, advice):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SettingsError, match=f"package {package}: pip install .*{advice}"):
        LLM(NAME, **flags)
    assert hub.calls == 0


def test_a_speech_model_is_not_downloaded_without_a_decoder(hub, monkeypatch):
    WhisperConfig().save_pretrained(hub.repository)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(SettingsError, match=r"whimbrel\[audio\]"):
        LLM(NAME)
    assert not list(hub.snapshot.glob("*.safetensors"))


def test_a_repository_that_is_only_an_adapter(hub, tmp_path, monkeypatch, capsys):
    from tests.support.adapters import adapted  # PEFT is slow to import

    base = hub.repository.rename(tmp_path / "base")
    adapted(tiny_model("llama"), hub.repository)
    path = hub.repository / "adapter_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(base)})
    )
    (hub.repository / "merged.Q4_0.gguf").write_text("")
    assert open_config(NAME).config["model_type"] == "llama"
    assert command(capsys, "pull", NAME) == f"{hub.snapshot}\n"
    assert open_adapter(NAME).max_rank == 4
    assert files_in(hub.snapshot) == {"adapter_config.json", "adapter_model.safetensors"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    adapted_query = open_checkpoint(NAME).matrix("model.layers.0.self_attn.q_proj", 64, 64)
    plain_query = open_checkpoint(str(base)).matrix("model.layers.0.self_attn.q_proj", 64, 64)
    assert (adapted_query.values != plain_query.values).any()


def command(capsys, *words):
    cli.run(cli.parse(words))
    return capsys.readouterr().out


def listed(capsys):
    return [line.split()[0] for line in command(capsys, "list").splitlines()[1:]]


def test_pull_list_and_rm(hub, capsys):
    assert listed(capsys) == []
    assert command(capsys, "pull", NAME) == f"{hub.snapshot}\n"
    assert files_in(hub.snapshot) == hub.wanted
    hub.trouble = [500]  # unlike other commands, it asks the hub even about a whole copy
    with pytest.raises(CheckpointError, match="could not download"):
        command(capsys, "pull", NAME)

    # These have the same commit.
    kept = ["datasets--someone--tiny", *(f"models--fork{n}--tiny" for n in range(8))]
    for name in kept:
        shutil.copytree(hub.snapshot.parents[1], hub.cache / name, symlinks=True)
    assert listed(capsys) == [*(f"fork{n}/tiny" for n in range(8)), NAME]
    before = files_in(hub.cache)
    for wrong in "someone/tin", "tiny", f"{NAME}:Q8_0", str(hub.snapshot), "..":
        with pytest.raises(CheckpointError):
            command(capsys, "rm", wrong)
    assert files_in(hub.cache) == before
    command(capsys, "rm", NAME)
    assert files_in(hub.cache) == {it for it in before if not it.startswith("models--someone")}


def test_rm_takes_one_gguf_model_and_no_file_of_the_users(hub, capsys, tmp_path):
    split = [f"Q8_0/tiny-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    for name in (*split, "tiny-Q4_0.gguf"):
        (hub.repository / name).parent.mkdir(exist_ok=True)
        (hub.repository / name).write_text(name)
    hub.fetch([*split, "tiny-Q4_0.gguf"])
    (mine := tmp_path / "mine.gguf").write_text("mine")
    (hub.snapshot / "tiny-F16.gguf").symlink_to(mine)
    with pytest.raises(CheckpointError, match="could be any of"):
        command(capsys, "rm", NAME)
    command(capsys, "rm", f"{NAME}:q8_0")
    command(capsys, "rm", f"{NAME}/tiny-F16.gguf")
    assert listed(capsys) == [f"{NAME}/tiny-Q4_0.gguf"] and mine.read_text() == "mine"
    blobs = (hub.snapshot.parents[1] / "blobs").iterdir()
    assert [blob.read_text() for blob in blobs] == ["tiny-Q4_0.gguf"]

    (unfinished := hub.snapshot.parents[1] / "blobs/other.incomplete").write_text("half")
    command(capsys, "rm", f"{NAME}:Q4_0")
    assert files_in(unfinished.parent) == {unfinished.name}


def test_rm_leaves_a_folder_that_is_linked_as_a_snapshot(hub, capsys):
    (hub.repository / "tiny-Q4_0.gguf").touch()
    hub.snapshot.parent.mkdir(parents=True)
    hub.snapshot.symlink_to(hub.repository)
    before = files_in(hub.repository)
    with pytest.raises(CheckpointError, match="leads out of the cache"):
        command(capsys, "rm", NAME)
    assert files_in(hub.repository) == before


def test_pull_of_a_gguf_model(hub, ggufs, capsys):
    first = f"Q8_0/{ggufs[0].name}"
    assert command(capsys, "pull", f"{NAME}:Q8_0") == f"{hub.snapshot / first}\n"
    assert files_in(hub.snapshot) == {f"Q8_0/{path.name}" for path in ggufs}
    assert listed(capsys) == [f"{NAME}/{first}"]
    with pytest.raises(CheckpointError, match="is a path"):
        command(capsys, "pull", str(hub.repository))
