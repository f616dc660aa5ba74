"""examples/train.py."""

import json
import re
import sys
from pathlib import Path

import decoder
import jax
import numpy as np
import pytest
import train
from support.programs import on_cpu, output_of

ROOT = Path(__file__).parents[2]
SMALL = "--text", ROOT / "LICENSE", "--sequence", 64, "--log-every", 1, "--learning-rate", 0.02


def losses(text):
    return [float(x) for x in re.findall(r"step \d+: loss ([\d.]+), [\d,]+ tokens/s", text)]


def on_one_device(model, steps, ops):
    """The script's losses, without the script."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:1], (1, 1, 1)), decoder.AXES)
    rows, found = train.read_rows([ROOT / "LICENSE"], None, 64), []
    with jax.set_mesh(mesh), pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "cpu")
        schedule = train.optax.linear_schedule(0, 0.02, train.WARM_UP)
        training = decoder.Training(decoder.MODELS[model], ops, schedule)
        state, step = jax.jit(training.initial_state)(), jax.jit(training.step)
        for at in range(1, steps + 1):
            state, loss = step(state, rows[np.random.default_rng(at).integers(len(rows), size=8)])
            found.append(float(loss))
    assert found[-1] < found[0] - 1
    return found


def test_it_resumes_on_another_mesh_and_in_plain_jax(platform, tmp_path):
    common = train.__file__, *SMALL, "--save", tmp_path / "a run"
    split = ("--tensor", 2) if platform == "cpu" else ()
    first = output_of(*common, *split, "--steps", 4, platform=platform)
    second = output_of(*common, "--plain", "--steps", 8, platform=platform)
    assert "Resuming after step 4" in second and "kernels: none" in second
    assert ("jax_ext_logits" in first and "jax_ext_rms_norm" in first) == (platform == "gpu")
    want = on_one_device("small", 8, decoder.Ops())
    np.testing.assert_allclose(losses(first + second), want, 2e-3)
    other = on_cpu(*common, "--layers", 1)
    assert other.returncode == 1 and "holds another model" in other.stderr


@pytest.mark.parametrize(
    ("platform", "flags"),
    [
        ("cpu", "--model small-moe --expert 2 --tensor 2"),
        *(
            pytest.param("gpu", flags, marks=pytest.mark.gpu)
            for flags in (
                "--model small-moe --fp8",
                "--model small-moe --plain",
                "--model small --tensor 2 --ranks 4 --hosts 2",
                "--model small-moe --expert 4 --ranks 4 --hosts 2",
            )
        ),
        *(
            pytest.param("gpu", flags, marks=pytest.mark.several_gpus(least=4))
            for flags in ("--model small --tensor 2", "--model small-moe --expert 2 --tensor 2")
        ),
    ],
)
def test_the_losses_are_one_devices(platform, flags):
    text = output_of(train.__file__, *SMALL, *flags.split(), "--steps", 8, platform=platform)
    want = on_one_device(flags.split()[1], 8, decoder.Ops())
    np.testing.assert_allclose(losses(text), want, 0.02 if "fp8" in flags else 5e-3)
    assert ("jax_ext_dispatch" in text) == (platform == "gpu" and "--expert" in flags)


def test_the_first_loss_of_a_real_checkpoint_is_that_of_transformers():
    recorded = json.loads((ROOT / "tests/fixtures/transformers/loss.json").read_text())
    config, parameters, tokenizer = train.pretrained(recorded["model"])
    rows = train.read_rows([ROOT / "LICENSE"], tokenizer, len(recorded["row"]) - 1)[:1]
    assert rows.tolist() == [recorded["row"]]
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:1], (1, 1, 1)), decoder.AXES)
    with jax.set_mesh(mesh):
        model = decoder.Training(config, decoder.with_jax_ext(False), 0).model
        _, loss = jax.jit(model.apply)(parameters, rows)
    print(loss, recorded["loss"])
    assert abs(loss / recorded["loss"] - 1) < 0.01


def test_text_as_editors_save_it(tmp_path):
    clean, saved = tmp_path / "clean.txt", tmp_path / "my text.txt"
    clean.write_bytes("één\ntwo\n".encode() * 9)
    saved.write_bytes("één\r\ntwo\r\n".encode() * 9)
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes())
    np.testing.assert_array_equal(*(train.read_rows([x], None, 8) for x in (clean, saved)))
    saved.write_text(clean.read_text(), "utf-16")
    with pytest.raises(SystemExit, match=r"my text\.txt.*Give files of UTF-8"):
        train.read_rows([saved], None, 8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor 3", "must divide the 4 devices"),
        ("--tensor 4", "kv_heads is 2, but must be a multiple of the tensor axis"),
        ("--batch 6", "--batch is 6; use a multiple of the 4"),
        ("--sequence 100000", "give more than --sequence"),
        ("--save /dev/null", "Give a folder that can be written"),
        ("--learning-rate -1", "between 0 and 1"),
    ],
)
def test_bad_arguments(monkeypatch, flags, message):
    if jax.default_backend() != "cpu":
        pytest.skip("the script takes the GPU if there is one")
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, SMALL), *flags.split()])
    with pytest.raises(SystemExit, match=message):
        train.main()
