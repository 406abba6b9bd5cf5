"""Every kind of model, in one process, against its own library."""

import pytest
import torch
from models import CASES, assert_opens_alike, marked
from support import assert_same_bits

import stepwell
from stepwell import CheckpointError, Checkpoints

QUICK = (
    r"tied|experts|encoder-decoder|vision-language|own code|unet|torchao\+lora|flux\+.*"
    r"|dense\+(dora|adalora|p-tuning|lora\+added)"
)


def started(case, published, root, seed):
    model = case.build(published, seed)
    optimizer = stepwell.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    return model, optimizer, Checkpoints(root, {"model": model, "optimizer": optimizer})


def trained_state(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("case", marked(CASES, QUICK))
def test_the_library_opens_ours_we_load_the_librarys_and_a_resume_is_exact(
    case, published, tmp_path, subtests
):
    model, optimizer, checkpoints = started(case, published, tmp_path / "run", seed=0)
    case.train(model, optimizer, range(2))
    with checkpoints:
        folder = checkpoints.save(2)
    case.train(model, optimizer, range(2, 5))

    with subtests.test("a resume is bit-exact"):
        resumed, optimizer, checkpoints = started(case, published, tmp_path / "run", seed=1)
        assert checkpoints.resume() == 2
        case.train(resumed, optimizer, range(2, 5))
        assert_same_bits(trained_state(resumed), trained_state(model))
        assert torch.equal(case.outputs(resumed), case.outputs(model))

    with checkpoints:
        folder = checkpoints.save(5)
    case.save(model, control := tmp_path / "control")
    with subtests.test("the library opens the checkpoint"):
        assert_opens_alike(case, published, folder, control)
    for source in (folder, control):
        with subtests.test("the library opens the export", source=source.name):
            stepwell.export_checkpoint(source, out := tmp_path / f"from-{source.name}")
            assert_opens_alike(case, published, out, control)

    with subtests.test("we load what the library wrote"):
        other, _, checkpoints = started(case, published, tmp_path / "new", seed=2)
        if case.method == "p-tuning":
            with pytest.raises(CheckpointError, match="not the encoder"):
                checkpoints.resume(control, weights_only=True)
        else:
            checkpoints.resume(control, weights_only=True)
            assert torch.equal(case.outputs(other), case.outputs(model))
