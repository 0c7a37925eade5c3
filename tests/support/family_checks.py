"""The checks that every family must pass. Each takes the folder of a Hugging Face model."""

import shutil
from pathlib import Path

import hf_files
import training


class FamilyChecks:
    def __init__(self, mbridge, get_megatron, folder):
        self.mbridge, self.get_megatron, self.folder = mbridge, get_megatron, folder

    def imported(self, hf):
        """The checkpoint, and the Megatron-LM arguments that we give for it if it is of a text model."""
        checkpoint = self.folder / "imported"
        flags = [] if isinstance(hf, Path) and hf_files.takes_images(hf) else ["--megatron-args"]
        report = self.mbridge.json("import", "--hf-model", hf, "--megatron-path", checkpoint, "--overwrite", *flags)
        return checkpoint, report.get("megatron_args")

    def exported(self, checkpoint, *options):
        self.mbridge(
            "export", "--megatron-path", checkpoint, "--hf-path", self.folder / "exported", "--overwrite", *options
        )
        return self.folder / "exported"

    def round_trip(self, hf):
        """Bits, names, dtypes and config all return, with the source gone."""
        checkpoint, _ = self.imported(hf)
        moved = hf.rename(self.folder / "moved")
        back = self.exported(checkpoint)
        hf_files.assert_same_bits(back, moved)
        assert (back / "config.json").read_bytes() == (moved / "config.json").read_bytes()
        moved.rename(hf)

    def runs_in_core(self, hf, **layout):
        """Megatron-Core, set up by an independent reading of the config, gives transformers' logits."""
        checkpoint, _ = self.imported(hf)
        hf_files.assert_same_logits(self.get_megatron().logits(hf, checkpoint, **layout), hf_files.logits(hf))

    def runs_in_megatron_lm(self, hf):
        """So does Megatron-LM, set up by our translation of the config."""
        self.get_megatron().compare(hf, self.imported(hf)[1])

    def runs_natively(self, hf):
        """Our own forward pass gives transformers' logits, and two steps of training give PyTorch's weights."""
        hf_files.assert_same_logits(hf_files.native_logits(self.mbridge, hf, self.folder), hf_files.logits(hf))
        run = training.Run(self.mbridge, self.folder / "run", hf).train()
        model = hf_files.load(hf)
        before = training.state_of(model)
        training.assert_same_metrics(run, training.train_in_pytorch(model, run.rows))
        training.assert_same_update(before, hf_files.load(run.export()).state_dict(), model.state_dict())

    def config_is_inferred(self, hf, *options):
        """With nothing but Megatron's settings to go by, the export gives the same logits. Returns its config."""
        checkpoint, _ = self.imported(hf)
        shutil.rmtree(checkpoint / "iter_0000001/huggingface")
        (checkpoint / "iter_0000001/mbridge.json").unlink()
        back = self.exported(checkpoint, *options)
        hf_files.assert_same_logits(hf_files.logits(back), hf_files.logits(hf))
        return hf_files.config(back)

    def refuses(self, hf, naming, **config_changes):
        hf_files.edit_config(hf, **config_changes)
        self.mbridge.refuses("import", "--hf-model", hf, "--megatron-path", self.folder / "refused", naming=naming)
        assert not list(self.folder.glob("*refused*"))
