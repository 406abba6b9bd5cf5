import pytest
import transformers.dynamic_module_utils
from models import publisher


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    with pytest.MonkeyPatch.context() as patch:  # where transformers keeps a model's own code
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(root / "code"))
        yield publisher(root)
