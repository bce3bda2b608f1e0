"""`serve` reads the command lines and config files of vLLM, SGLang and llama-server."""

import json
import shlex
from dataclasses import asdict
from importlib.metadata import version

import pytest

from whimbrel.cli import options, parse, run
from whimbrel.core.aliases import ALIASES, WIDENED, keyword_of, translate
from whimbrel.core.errors import SettingsError
from whimbrel.core.logs import LogSettings, request_logger
from whimbrel.core.settings import EngineSettings


@pytest.fixture
def resolve(capsys, monkeypatch, tmp_path):
    """What `serve --dry-run` prints for a line, beside a `c.yaml` that holds `config`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(LogSettings, "apply", lambda _: None)  # which would outlast the test
    monkeypatch.setattr(request_logger, "disabled", False)

    def resolve(line, config=""):
        (tmp_path / "c.yaml").write_text(config)
        run(parse(["serve", "--dry-run", *shlex.split(line)]))
        return json.loads(capsys.readouterr().out)

    return resolve


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("m -tp 2 -dp 4 --enable-expert-parallel", {"tp": 8, "dp": 4, "ep": 8}),
        ("m --tp 4 --dp 2 --ep 2", {"tp": 4, "dp": 2, "ep": 2}),
        ("m --data-parallel-size=4", {"tp": 4, "dp": 4, "ep": 1}),
        ("m --tensor_parallel_size 4 --tp 2 -ep --no-enable-expert-parallel", {"tp": 2, "ep": 1}),
        ("m --tp 2 --tensor-parallel 4", {"tp": 4}),
        ("m --max-model-len 32k --max_num_seqs 10240", {"max_model_len": 32000}),
        ("m --max-model-len 32K --dtype half", {"max_model_len": 32768, "dtype": "float16"}),
        ("m --max-model-len 8 --max-model-len -1", {"max_model_len": None}),
        ("m --kv-cache-dtype fp8_e4m3 -O3 -cc.a.b=1", {"kv_cache_dtype": "fp8"}),
        ("m --kv-cache-dtype bf16", {"kv_cache_dtype": "auto", "require_dtype": "bfloat16"}),
        ("m --kv-cache-dtype fp8 -ctk f16", {"kv_cache_dtype": "fp8", "require_dtype": None}),
        ("m --no-enable-prefix-caching --seed 0", {"prefix_cache": False, "seed": 0}),
        ("m --no-prefix-cache --enable-prefix-caching", {"prefix_cache": True}),
        ("m -q awq_marlin", {"quantization": None, "require_quantization": "awq"}),
        ("m --attention-backend TRITON_ATTN", {"attention_backend": "triton"}),
        ("m --attention-backend FLASHINFER --dtype float32", {"attention_backend": "auto"}),
        ("m --attention_config.use_fp4_indexer_cache=True", {"indexer_dtype": "mxfp4"}),
        ("m --attention_config.use_fp4_indexer_cache False", {"indexer_dtype": "auto"}),
        (
            "m --speculative-config.method qwen3_next_mtp -sc.num_speculative_tokens 2",
            {"speculative": "mtp", "speculative_steps": 2},
        ),
        ("""m --speculative-config '{"method": "eagle3", "model": "d"}'""", {"speculative": "d"}),
        ("""m --speculative-config '{"method": "dspark", "model": "d"}'""", {"speculative": None}),
        ("m --disable-log-requests", {"log_requests": False}),
        ("m --uvicorn-log-level error", {"log_level": "error", "log_requests": True}),
        ("m --tool-call-parser hermes", {"require_tool_format": True}),
        ("m -pp 1 --no-enable-lora --hf-overrides {} --runner auto", {"tp": 1}),
        ("--served-model-name a b --model m", {"model": "m", "served_model_name": ["a", "b"]}),
        ("m --api-key secret --chat-template absent", {"api_key": "(hidden)"}),
        (
            "--model-path m --tp-size 4 --dp 2 --enable-dp-attention --disable-radix-cache",
            {"model": "m", "tp": 4, "dp": 2, "prefix_cache": False},
        ),
        (
            "-m f.gguf -c 0 -np 4 -t2 -ngl 0 -fa on --jinja -a x",
            {"max_model_len": None, "threads": 2, "device": "cpu", "served_model_name": ["x"]},
        ),
        (
            "m --temp 0.5 --override-generation-config.top_k 3",
            {"override_generation_config": {"temperature": 0.5, "top_k": 3}},
        ),
    ],
)
def test_other_engines_flags_become_ours(resolve, line, wanted):
    resolved = resolve(line)
    assert {name: resolved[name] for name in wanted} == wanted


def test_the_command_line_wins_over_the_config_file(resolve):
    config = """
model: theirs
tensor_parallel_size: 4
port: 9000
served-model-name: [a, b]
allowed-origins: ["http://a", "http://b"]
no-enable-prefix-caching: true
enable-lora: false
compilation-config: '{"level": 3}'
speculative-config: {method: mtp, num_speculative_tokens: 3}
"""
    names = "model", "tp", "port", "served_model_name", "speculative", "speculative_steps"
    resolved = resolve("--config c.yaml", config)
    assert [resolved[name] for name in names] == ["theirs", 4, 9000, ["a", "b"], "mtp", 3]
    assert (resolved["allowed_origins"], resolved["prefix_cache"]) == (["http://a", "http://b"], 0)
    line = "m --tp 2 --port 1 -a c --speculative-config.num_speculative_tokens 1 --config c.yaml"
    resolved = resolve(line, config)
    assert [resolved[name] for name in names] == ["m", 2, 1, ["c"], "mtp", 1]


def test_each_flag_that_does_nothing_gets_one_line(resolve, caplog):
    assert resolve("m --enforce-eager --block-size 16 --load-format mistral") == resolve("m")
    flags = [line.partition(" is not needed: ")[0] for line in caplog.messages]
    assert flags == ["--enforce-eager", "--block-size", "--load-format"]


@pytest.mark.parametrize(
    ("line", "config", "cause"),
    [
        ("--additional-config.a 1", "", "--additional-config is not supported"),
        ("--lora a.gguf", "", "--lora is not supported"),
        ("--pipeline_parallel_size 2", "", "--pipeline-parallel-size is not supported: use --tp"),
        ("--nnodes 2", "", "torchrun"),
        ("--kv-cache-dtype fp8_e5m2", "", "--kv-cache-dtype fp8_e5m2"),
        ("-ctk q8_0", "", "-ctk is not supported"),
        ("--quantization bitsandbytes", "", "--quantization"),
        ("--tensor-parallel-size 0", "", "--tensor-parallel-size must be at least 1"),
        ("--block-size --port", "", "--block-size takes an integer"),
        ("--speculative-config {method", "", "--speculative-config takes a JSON object"),
        ("--enforce-eager=perhaps", "", "--enforce-eager takes true or false"),
        ("--port.a 1", "", "--port has no keys"),
        ("--tool-call-parser", "", "--tool-call-parser needs a value"),
        ("--enforce-eagre", "", "the closest is --enforce-eager"),
        ("--api-key first secret", "", "--api-key one key"),
        ("--api-key first secret/as/base64", "", "--api-key one key"),
        ("--config absent.yaml", "", "absent.yaml"),
        ("--config c.yaml", "- a", "c.yaml must map"),
        ("--config c.yaml", "api-key: 'secret", "c.yaml is not YAML at line 1"),
        ("--config c.yaml", "api-key: [secret, b]", "--api-key takes one key"),
        ("--config c.yaml", "api-ky: secret", "--api-ky in c.yaml"),
        ("--config c.yaml", "headless: true", "--headless is not supported"),
    ],
)
def test_a_refusal_names_the_flag(resolve, capsys, line, config, cause):
    with pytest.raises(SystemExit) as end:
        resolve(f"o/m {line}", config)
    err = capsys.readouterr().err
    assert (end.value.code, err.count("\n")) == (2, 1) and cause in err and "secret" not in err


@pytest.mark.parametrize(
    ("line", "config", "cause"),
    [
        ("--model-memory 900", "", "is for several models"),
        ("--gpu-memory-utilization 1.5", "", "gpu_memory_utilization must be"),
        ("--override-generation-config.top_p 2", "", "override_generation_config: top_p"),
        ("--override-generation-config.beams 2", "", "no key 'beams'"),
        ("--config c.yaml", "api-key:", "--api-key is empty"),
    ],
)
def test_a_dry_run_checks_the_settings(resolve, line, config, cause):
    with pytest.raises(SettingsError, match=cause):
        resolve(f"m {line}", config)


def test_python_keywords_use_the_same_table():
    given = {"tensor_parallel_size": 2, "speculative_config": None, "swap_space": 0, "threads": 1}
    keywords, (note,) = translate(given)
    assert keywords == {"tp": 2, "threads": 1} and note.startswith("--swap-space")


def test_our_own_settings_pass_through_unchanged():
    given = asdict(EngineSettings(tp=4, dp=2, ep=2))
    assert EngineSettings(**translate(given).keywords) == EngineSettings(**given)


def test_no_two_rows_share_a_keyword():
    keywords = [keyword_of(flag) for alias in (*WIDENED, *ALIASES) for flag in alias.kinds]
    assert len(set(keywords)) == len(keywords)


def test_a_template_may_be_given_as_text():
    assert options.read_template("a//{{ messages }}/") == "a//{{ messages }}/"


def test_the_help_groups_flags_and_ends_with_an_example_that_parses(capsys):
    for command in "generate", "batch", "bench", "serve":
        with pytest.raises(SystemExit):
            parse([command, "--help"])
        shown = capsys.readouterr().out
        assert parse(shlex.split(shown.splitlines()[-1])[1:]).model
    ours, theirs = shown.split("flags of vLLM")
    assert "\nspeculation:\n" in ours and "--enforce-eager" in theirs


def test_version(capsys):
    with pytest.raises(SystemExit) as end:
        parse(["--version"])
    assert (end.value.code, capsys.readouterr().out) == (0, f"whimbrel {version('whimbrel')}\n")
