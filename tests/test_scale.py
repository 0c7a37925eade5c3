"""Memory and open files stay bounded on the shapes that large runs leave. Times are the benchmark's business."""

import subprocess

import measure
import synthetic
from resharded import reshard


def test_384_experts_by_61_layers_in_thousands_of_shards(mbridge, tmp_path):
    hf, nothing = synthetic.write_model(tmp_path / "hf", synthetic.MANY_EXPERTS), tmp_path / "nothing"
    assert (
        measure.timed(mbridge.command("import", "--hf-model", hf, "--megatron-path", tmp_path / "run"), nothing)[1]
        <= 256
    )
    run = reshard(tmp_path / "run", tmp_path / "many", files=3000)
    export = mbridge.command("export", "--megatron-path", run, "--hf-path", tmp_path / "back")
    assert measure.timed(["prlimit", "--nofile=256", *export], nothing)[1] <= 256
    assert mbridge.json("verify", "--hf-model", hf, "--megatron-path", tmp_path / "back")["tensors"] > 70_000
    subprocess.run(["rm", "-rf", *tmp_path.iterdir()], check=True)
