"""python -m jax_ext: doctor, selftest, bench and tune."""

import json
import os
import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support.programs import run_python

import jax_ext
from jax_ext._cli import doctor, job, libraries, nccl_probe, selftest
from jax_ext._cli.main import main
from jax_ext._ops.collectives.tuning import current_tuning
from jax_ext._testing.cases import collectives

# It joins the job itself, by the flags.
ONE_OF_A_JOB = """
import os, sys
import jax, jax_ext
from jax_ext._cli.main import main
from jax_ext._testing.processes import keep_cpu_collectives_on_loopback

keep_cpu_collectives_on_loopback()
port, count, index, os.environ["JAX_LOCAL_DEVICE_IDS"] = os.environ["LOCAL_RANKS"].split()
exec(os.environ["BEFORE"])
flags = ["--coordinator", "127.0.0.1:" + port, "--processes", count, "--process-id", index]
sys.exit(main(sys.argv[1:] + flags))
"""


def command(*arguments, **settings):
    return run_python("-P", "-m", "jax_ext", *arguments, env=os.environ | settings)


@pytest.fixture
def as_a_job(start_ranks):
    """Runs a command in several processes. Returns their exit codes, and process 0's output."""

    def run(ranks, *arguments, before=""):
        program = ["-P", "-c", ONE_OF_A_JOB, *map(str, arguments)]
        codes, logs = start_ranks(program, ranks, deadline_s=280, environment={"BEFORE": before})
        print(*logs[1:])
        return codes, logs[0]

    return run


@pytest.fixture
def here(monkeypatch, capsys):
    """Runs a command in this process, on its CPU devices."""
    if jax.default_backend() != "cpu":
        pytest.skip("a command takes the GPU if there is one")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(libraries, "why_no_gpu", lambda: None)
    return lambda *arguments: (main(list(map(str, arguments))), capsys.readouterr().out)


def test_doctor_gives_a_fix_for_each_thing_missing():
    run = command("doctor", JAX_PLATFORMS="cpu", JAX_EXT_TIMEOUT_S="soon", NCCL_WIN_ENABLE="0")
    assert run.returncode == 1
    assert re.search(r"MISSING GPU .*\n +Fix: .*unset JAX_PLATFORMS", run.stdout)
    assert re.search(r"MISSING setting +JAX_EXT_TIMEOUT_S=soon", run.stdout)
    assert re.search(r"note +setting +NCCL_WIN_ENABLE=0\n +Fix: unset it", run.stdout)
    assert not re.search(r"MISSING.*\n(?! +Fix: \S)", run.stdout)
    assert re.search(rf"ok +JAX +{jax.__version__}", run.stdout)
    assert re.search(r"ok +NVRTC +13\.\d+ +/.*libnvrtc", run.stdout)
    assert re.search(r"NCCL +2\.\d+\.\d+ +/.*libnccl", run.stdout)


@pytest.mark.parametrize(
    ("answer", "statuses"),
    [
        (nccl_probe.Answer(None, True), ["ok", "ok"]),
        (nccl_probe.Answer(None, False), ["ok", "note"]),
        (nccl_probe.Answer("no peer access", False), ["MISSING", "note"]),
        (RuntimeError("NCCL did not answer"), ["MISSING", "note"]),
        ("exclusive", ["note", "note"]),
    ],
)
def test_doctor_reports_what_nccl_says_of_two_gpus(monkeypatch, answer, statuses):
    def ask(*_):
        if isinstance(answer, Exception):
            raise answer
        return answer

    monkeypatch.setattr(nccl_probe, "ask", ask)
    monkeypatch.setattr(libraries, "is_exclusive", lambda _: answer == "exclusive")
    monkeypatch.setattr(doctor.views, "ordinal", int)
    findings = list(doctor._nccl_support("libnccl.so.2", [0, 1]))
    assert [finding.status for finding in findings] == statuses


@pytest.mark.parametrize(
    ("gin", "words"),
    [
        ((None, 3, True), "ok by GDAKI; it connects any two"),
        ((None, 2, False), "ok by the proxy; it connects only the ranks of a rail"),
        (("no card; buy one", 0, False), "note no card. Without it"),
    ],
)
def test_doctor_reports_gin_and_the_teams(monkeypatch, gin, words):
    monkeypatch.setattr(nccl_probe, "ask", lambda *_, **__: nccl_probe.Answer(None, True, *gin, 2))
    monkeypatch.setattr(libraries, "is_exclusive", lambda _: False)
    monkeypatch.setattr(doctor.views, "ordinal", int)
    found, teams = doctor._network("libnccl.so.2", [*range(8)])
    assert f"{found.status} {found.text}".startswith(words) and "has 4 rank(s)" in teams.text


@pytest.mark.parametrize(
    ("hosts", "sizes"),
    [([8] * 2, [8, 16]), ([8] * 16, [8, 64]), ([8] * 11, [8, 88]), ([2, 1], [3])],
)
def test_some_team_spans_the_hosts(monkeypatch, hosts, sizes):
    on = np.repeat(range(len(hosts)), hosts)
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(partition_index=x) for x in on])
    monkeypatch.setattr(job, "Mesh", lambda devices, _: devices)
    assert [grid.shape[1] for grid in job.meshes()] == sizes


@pytest.mark.gpu
def test_doctor_on_a_gpu():
    run = command("doctor")
    print(run.stdout)
    assert run.returncode == 0, run.stderr
    for line in [r"driver +\d+.*libcuda", "GPU 0 .*sm_90", "compile +works", "device API +reaches"]:
        assert re.search(f"ok +{line}", run.stdout)
    assert re.search("multimem +(absent|reaches)", run.stdout)
    assert re.search("GIN +(NCCL has no GIN|by ).*teams +on hosts", run.stdout, re.DOTALL)
    assert "device API cannot reach" in command("doctor", NCCL_CUMEM_ENABLE="0").stdout


def test_selftest_reaches_every_public_name():
    tools = {
        "CompileError",
        "GemmConfig",
        "adopt",
        "autotune",
        "checkpoint_policies",
        "explain",
        "testing",
    }
    assert set(jax_ext.__all__) - set(selftest.known_names()) == tools


def test_selftest_on_cpu_devices_says_that_no_kernel_ran():
    run = command("selftest", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "1 not checked, 0 faults" in run.stdout
    assert "only the lax route, and no kernel" in run.stdout
    assert "100%" in run.stderr


def test_selftest_that_checks_nothing_fails():
    run = command("selftest", "psum", JAX_PLATFORMS="cpu")
    assert run.returncode == 1
    assert re.search("not checked +psum .*needs 2 devices or more", run.stdout)


@pytest.mark.parametrize("name", ["selftest", "bench"])
def test_the_cpu_is_not_taken_unasked(name):
    run = command(name, JAX_PLATFORMS="", CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 1
    assert "python -m jax_ext doctor" in run.stderr


def test_selftest_goes_on_after_a_wrong_result(here, monkeypatch):
    monkeypatch.setattr(jax_ext, "psum", jax_ext.pmax)
    code, text = here("selftest", "psum", "pmin")
    assert code == 1
    assert re.search(r"FAULT in psum \(4 KiB\): .* values wrong", text)
    assert "3 passed, 0 not checked, 3 faults" in text


def test_selftest_reports_an_exception(here, monkeypatch):
    monkeypatch.setattr(jax_ext, "ppermute", lambda *_, **__: 1 / 0)
    code, text = here("selftest", "ppermute")
    assert code == 1
    assert "ZeroDivisionError" in text


def test_selftest_reports_another_process_fault(as_a_job):
    # Process 1 alone expects something else.
    before = "import numpy\nif index == '1': numpy.roll = lambda x, *_: x"
    codes, text = as_a_job(2, "selftest", "ppermute", "pmin", before=before)
    assert 1 in codes
    assert "FAULT in ppermute (4 KiB): in process 1" in text


def test_selftest_ends_when_one_process_leaves_a_collective(as_a_job):
    before = (
        "from jax_ext._testing import check\nif index == '0': check.on_ranks = lambda *_: 1 / 0"
    )
    codes, text = as_a_job(2, "selftest", "pmax", before=before)
    assert codes[0] == 1
    assert "ZeroDivisionError" in text


def test_processes_may_have_unequal_devices(as_a_job):
    before = "jax.config.update('jax_num_cpu_devices', 2 + 2 * int(index))"
    assert as_a_job(2, "selftest", "ppermute", before=before)[0] == [0, 0]


def test_processes_that_took_the_same_gpu_are_told_what_to_set(monkeypatch):
    monkeypatch.setattr(job, "gather", lambda _: [["GPU-0", "GPU-1"]] * 2)
    monkeypatch.setattr(job, "on_gpus", lambda: False)
    with pytest.raises(SystemExit, match=r"same GPU.*JAX_LOCAL_DEVICE_IDS"):
        job.hardware()


def test_any_team_may_be_the_one_that_spans_hosts():
    devices = [SimpleNamespace(partition_index=at // 8) for at in range(15)]
    assert job.spans_hosts(SimpleNamespace(devices=np.reshape(devices, (3, 5))))


def test_unfused_operations_neither_pass_nor_are_timed(here, monkeypatch):
    monkeypatch.setattr(job, "on_gpus", lambda: True)
    monkeypatch.setattr(libraries, "gpu_uuid", str)
    os.environ["NCCL_HOSTID"] = "one"
    for name, verdict in [("selftest", "FAULT.*cannot run:"), ("bench", "Not timed, as")]:
        code, text = here(name, "psum_rms_norm")
        assert code == 1
        assert re.search(f"{verdict} NCCL_HOSTID is set", text)


@pytest.mark.gpu
def test_selftest_on_a_gpu():
    run = command("selftest")
    assert run.returncode == 0, run.stdout + run.stderr
    for name in ["matmul", "ragged_dot", "gated_matmul", "fp8", "kernel", "symmetric"]:
        assert re.search(f"passed +{name} ", run.stdout)


@pytest.mark.gpu
def test_selftest_in_four_processes(as_a_job):
    codes, text = as_a_job(4, "selftest")
    assert codes == [0] * 4
    assert all("multimem" in line for line in re.findall("^not checked.*", text, re.MULTILINE))


@pytest.mark.gpu
def test_selftest_fails_if_nccl_did_the_work(as_a_job):
    before = "os.environ['NCCL_WIN_ENABLE'] = '0'"
    codes, text = as_a_job(2, "selftest", "ppermute", before=before)
    assert 1 in codes
    assert "our kernels did not run" in text


def wrong_on_the_last_device(x, axis_name):
    return jax.lax.psum(x, axis_name) + (jax.lax.axis_index(axis_name) == 3)


@pytest.mark.parametrize("wrong", [False, True])
def test_bench_writes_a_table_and_json(here, monkeypatch, tmp_path, wrong):
    monkeypatch.setattr(collectives, "TIMED_KIB", [16])
    if wrong:
        monkeypatch.setattr(jax_ext, "psum", wrong_on_the_last_device)
    code, text = here("bench", "psum", "--json", tmp_path / "times.json")
    report = json.loads((tmp_path / "times.json").read_text())
    (row,) = report["results"]
    assert (code, row["results_agree"]) == (wrong, not wrong)
    assert row["speedup"] == row["lax_us"] / row["ours_us"]
    assert re.search(rf"psum +16 KiB +{row['ours_us']:.1f} +{row['lax_us']:.1f}", text)
    assert "no kernel was timed" in report["caveats"][0]


def test_bench_times_a_whole_step(platform, tmp_path):
    sizes = "--model", "Llama-3-8B", "--layers", 1, "--hidden", 128, "--width", 256, "--heads", 8
    sizes += "--vocabulary", 1000, "--sequence", 64, "--json", tmp_path / "times.json"
    run = command("bench", *sizes, **({"JAX_PLATFORMS": "cpu"} if platform == "cpu" else {}))
    assert run.returncode == 0, run.stderr
    ours, _, plain = json.loads((tmp_path / "times.json").read_text())["results"]
    assert ours["speedup"] == plain["step_ms"] / ours["step_ms"]
    assert re.search(rf"jax_ext +{ours['step_ms']:.1f}", run.stdout) and "width=256" in run.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model GPT", "use one of"),
        ("--model small --heads 5", "heads is 5, but must be a multiple"),
    ],
)
def test_bench_refuses_a_model(here, arguments, message):
    with pytest.raises(SystemExit, match=message):
        here("bench", *arguments.split())


LAX_FAILS_IN_PROCESS_1 = """
from jax_ext._testing.cases import matmul
matmul.TIMED = [(8, 8, 8)]
def fail(*_): raise jax.errors.JaxRuntimeError("out of memory")
if index == "1": matmul.jnp = type("Failing", (), {**vars(matmul.jnp), "matmul": fail})
"""


def test_bench_stays_in_step_when_lax_fails_in_one_process(as_a_job):
    codes, text = as_a_job(2, "bench", "matmul", before=LAX_FAILS_IN_PROCESS_1)
    assert codes == [0, 0]
    assert "lax failed: out of memory" in text


@pytest.mark.gpu
def test_bench_in_two_processes(as_a_job, tmp_path):
    before = "from jax_ext._testing.cases import collectives as c, psum_rms_norm as n\n"
    before += "c.TIMED_KIB, n.TIMED_ROWS = [16], [1]"
    arguments = "bench", "psum", "psum_rms_norm", "--json", tmp_path / "times.json"
    codes, _ = as_a_job(2, *arguments, before=before)
    assert codes == [0, 0]
    report = json.loads((tmp_path / "times.json").read_text())
    notes = ["shared GPU"] * (jax.device_count() == 1)
    assert [(row["results_agree"], row["notes"]) for row in report["results"]] == [
        (True, notes)
    ] * 2


def test_tune_needs_gpus(here, tmp_path):
    with pytest.raises(SystemExit, match="two or more GPUs"):
        here("tune", tmp_path / "tuning.json")


@pytest.mark.gpu
def test_tune_in_two_processes(as_a_job, tmp_path):
    path = tmp_path / "tuning.json"
    before = "from jax_ext._cli import tune\ntune._SIZES, tune._BLOCKS = [1 << 13, 1 << 23], [8]"
    codes, text = as_a_job(2, "tune", path, before=before)
    assert codes == [0, 0], text
    with jax_ext.collective_tuning(path):
        assert current_tuning().max_blocks == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("selftest sum", "OPERATION is 'sum'; use some of fp8"),
        ("selftest --processes 2", "give all of --coordinator"),
        ("bench --coordinator localhost --processes 2 --process-id 0", "use HOST:PORT"),
        ("bench --coordinator localhost:1 --processes 0 --process-id 0", "--processes is 0"),
        ("bench --coordinator localhost:1 --processes 2 --process-id 2", "--process-id is 2"),
        ("bench --layers 2", "give --model too"),
        ("bench psum --model small", "give it no OPERATION"),
        ("bench --json /no/such/folder/times.json", "a folder that exists"),
    ],
)
def test_bad_arguments(monkeypatch, capsys, arguments, message):
    monkeypatch.delattr(jax.distributed, "initialize")
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_distributed_leaves_the_detection_to_jax(monkeypatch, here):
    calls = []
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda *a, **k: calls.append([*a, *k.values()])
    )
    assert here("selftest", "from_numpy", "--distributed")[0] == 0
    assert calls == [[None] * 5]
