import shutil
from pathlib import Path

import pytest
import stores
from obstore.store import from_url
from releases import layouts
from support import assert_same_bits

import stepwell


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(layouts.ARCHIVE, tmp_path)
    return tmp_path


def test_a_buckets_folder_with_odd_tensors_opens_in_a_bucket_and_on_a_disk(stored):
    with stores.moto() as port:
        url, options = stores.new_url(), stores.s3_options(port)
        client = from_url(url, **options, client_options={"allow_http": True})
        for path in filter(Path.is_file, (stored / "bucket").rglob("*")):
            client.put(path.relative_to(stored / "bucket").as_posix(), path.read_bytes())
        for root in (url, stored / "bucket"):
            state = {"model": layouts.Odd(1.0)}
            assert stepwell.Checkpoints(root, state, storage_options=options).resume() == 1
            assert_same_bits(state["model"].values(), layouts.Odd(3.0).values())


def test_a_fabric_run_keeps_its_moments(stored):
    stepwell.Checkpoints(stored / "fabric", state := layouts.in_fabric(0)).resume()
    found, expected = (each["optimizer"].state_dict() for each in (state, layouts.in_fabric(2)))
    assert_same_bits(found["state"], expected["state"])


def test_ranks_that_differed_give_one_process_the_first_ranks_values(stored):
    model = layouts.of_rank(0, sharded=False, blank=True)
    with pytest.warns(stepwell.StepwellWarning, match="saved by 2 ranks"):
        stepwell.Checkpoints(stored / "ranks", {"model": model}).resume()
    assert_same_bits(model.state_dict(), layouts.of_rank(0, sharded=False).state_dict())
