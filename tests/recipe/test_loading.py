import codecs
import json
import pickle

import pydantic
import pytest

from stepwell import RecipeError, load_recipe

DATA = {
    "optimizer": {"name": "adamw", "lr": 5e-5, "betas": [0.9, 0.95], "eps": 1e-8},
    "schedule": {"name": "cosine", "total_steps": 1000, "warmup_steps": 10},
    "clip": {"norm": 1.0},
    "groups": [{"match": "*embed*", "lr_scale": 0.5, "weight_decay": 0, "eps": 1e-6}],
}
YAML = """\
optimizer: {name: adamw, lr: 5e-5, betas: [0.9, 0.95], eps: 1e-8}
schedule: {name: cosine, total_steps: 1000, warmup_steps: 10}
clip: {norm: 1}  # é
groups:
  - {match: "*embed*", lr_scale: .5, weight_decay: 0, eps: 1e-6}
"""
TOML = """\
clip.norm = 1
optimizer = {lr = 5e-5, betas = [0.9, 0.95]}
schedule = {name = "cosine", total_steps = 1_000, warmup_steps = 10}
[[groups]]
match = ["*embed*"]
lr_scale = 0.5
weight_decay = 0
eps = 1e-6
"""


def load(tmp_path, content, name="recipe.yaml", **options):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_recipe(path, **options)


def test_sections_are_attributes_and_numbers_are_numbers(tmp_path):
    recipe = load(tmp_path, YAML)
    assert (recipe.optimizer.lr, recipe.optimizer.eps) == (5e-5, 1e-8)
    assert (recipe.optimizer.betas, recipe.clip.norm) == ((0.9, 0.95), 1.0)
    assert recipe.groups[0].options == {"weight_decay": 0.0, "eps": 1e-6}
    assert (recipe.weight_decay_at(5), recipe.notes) == (0.01, ())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("r.yml", YAML),
        ("r.yaml", YAML.replace("\n", "\r\n")),
        ("r.yaml", codecs.BOM_UTF8 + YAML.encode()),
        ("r.yaml", YAML.encode("utf-16")),
        ("r.yaml", YAML.replace("5e-5", '"5E-5"').replace("1000", "1e3").replace(" 10}", " 010}")),
        ("r.yaml", YAML.replace("adamw", "AdamW").replace("cosine", "COSINE")),
        ("r.JSON", json.dumps(DATA, indent="\t").encode("utf-8-sig")),
        ("r.toml", TOML),
        ("r.toml", TOML.encode("utf-32")),
        ("r.yaml", codecs.BOM_UTF16_BE + YAML.encode("utf-16-be")),
        ("r.yaml", codecs.BOM_UTF32_BE + YAML.encode("utf-32-be")),
    ],
    ids=range(11),
)
def test_files_as_people_save_them_give_one_recipe(tmp_path, name, content):
    assert load(tmp_path, content, name) == load_recipe(DATA)


def test_a_recipe_is_immutable_and_round_trips():
    recipe = load_recipe(DATA)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        recipe.optimizer.lr = 1.0
    assert load_recipe(json.loads(json.dumps(recipe.to_dict()))) == recipe
    assert pickle.loads(pickle.dumps(recipe)) == load_recipe(recipe) == recipe


def test_omitted_sections_are_a_constant_rate_without_clipping(tmp_path):
    recipe = load(tmp_path, "optimizer: {name: adam, lr: 0.1}\nclip:\ngroups:\n")
    assert [recipe.lr_at(k) for k in (0, 10**9)] == [0.1, 0.1]
    assert (recipe.clip.norm, recipe.optimizer.weight_decay) == (None, 0)


def test_overrides():
    recipe = load_recipe(
        DATA,
        total_steps=50,
        overrides=[
            "optimizer.lr=1e-4",
            "optimizer.betas=(0.8, 0.9)",
            "optimizer.weight_decay = 0",
            "optimizer.amsgrad=True",
            "schedule.total_steps=7",
            "schedule.warmup_ratio=0.1",
            "groups.0.match=*head*",
            "clip.value=2",
            "skip.max_consecutive=null",
        ],
    )
    options = recipe.optimizer
    assert (options.lr, options.betas, options.weight_decay) == (1e-4, (0.8, 0.9), 0)
    assert (options.amsgrad, recipe.schedule.total_steps, recipe.lr_at(5)) == (True, 50, 1e-4)
    assert (recipe.groups[0].match, recipe.clip.norm, recipe.clip.value) == (("*head*",), None, 2)
    assert recipe.skip.max_consecutive is None
    assert DATA["optimizer"]["lr"] == 5e-5


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=fast", "optimizer.lr is 'fast', but should be a number"),
        ("optimizer.lr=-1e-3", "optimizer.lr is '-1e-3', but should be greater than or equal to 0"),
        ("optimizer.lr=nan", "optimizer.lr is 'nan'"),
        ("optimizer.lr=.inf", "optimizer.lr is '.inf'"),
        ("optimizer.lr=yes", "optimizer.lr is True, but should be a number"),
        ("optimizer.lr=__import__('os')", "should be a number"),
        ("optimizer.lr=!!python/name:os.system", "cannot parse the override"),
        ("optimizer.weight_decy=0", "optimizer.weight_decy is not a known key.*'weight_decay'"),
        ("optimiser.lr=1", "optimiser is not a known key; did you mean 'optimizer'"),
        ("optimizer.name=adamww", "unknown name 'adamww'; did you mean 'adamw'"),
        ("optimizer.betas=[0.9]", r"optimizer.betas.1 is missing"),
        ("optimizer.betas=[0.9, 1]", r"optimizer.betas.1 is '1', but should be less than 1"),
        ("optimizer.state_bits=7", "optimizer.state_bits"),
        ("optimizer=adamw", "optimizer is 'adamw', but should be a section"),
        ("schedule.name=cos", "schedule.name is 'cos', but should be .*'cosine'"),
        ("schedule.total_steps=null", "give schedule.total_steps"),
        ("schedule.total_steps=2.5", "should be a whole number"),
        ("schedule.warmup_steps=1001", "warmup_steps=1001, past total_steps=1000"),
        ("clip={norm: 1, value: 1}", "clip has both norm and value"),
        ("groups.0.lr=1", "give lr_scale"),
        ("groups.0.lr_scal=1", "groups.0.lr_scal is not a known key; did you mean 'lr_scale'"),
        ("groups.0.eps=tiny", "groups.0.eps is 'tiny'"),
        ("groups=[{lr_scale: 2}]", "groups.0.match is missing"),
        ("groups.3.eps=1", "the list has 1 entries"),
        ("optimizer.lr.x=1", "a value, not a section"),
        ("optimizer.lr", "not key=value"),
    ],
)
def test_a_bad_value_is_named(override, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(DATA, overrides=[override])


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i},' * 9}]}}\n" for i in range(12)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.yaml", "", "r.yaml is empty"),
        ("r.toml", "\n", "r.toml is empty"),
        ("r.yaml", "- 1", "r.yaml holds"),
        ("r.yaml", "optimizer:\n  name:\xa0sgd\n  lr: 1", "Line 2 has a no-break space"),
        ("r.yaml", "optimizer:\n\tlr: 1", "Line 2 is indented with a tab"),
        ("r.yaml", "optimizer: {name: torch.optim.\uff21dam}", "no class's path"),
        ("r.toml", "```toml\n[clip]\n```", "Line 1 is a Markdown fence"),
        ("r.json", '{\n  // mine\n  "clip": {}}', "Line 2 is a comment"),
        ("r.json", '{\n  "clip": {},\n}', "Line 2 has a comma after the last item"),
        ("r.yaml", "optimizer: {lr: 1\n", "cannot parse .*line 2"),
        ("r.yaml", "optimizer:\n  lr: 1\n  lr: 2", "line 3: the key 'lr' appears twice"),
        ("r.yaml", "groups:\n- match: *embed*", "quote a pattern"),
        ("r.yaml", "optimizer: {lr: slow}", "r.yaml: optimizer.lr is 'slow'"),
        ("r.yaml", "# é".encode("latin-1"), "line 1: byte 0xe9"),
        ("r.yaml", "#" * 2**21, "over the limit"),
        ("r.yaml", "[" * 5000, "nested too deeply"),
        ("r.yaml", "a: &a [*a]", "aliases expanded"),
        ("r.yaml", BOMB, "aliases expanded"),
        ("r.yaml", MERGE_BOMB, "aliases expanded"),
        ("r.json", '{"clip": {}, "clip": {}}', "'clip' appears twice"),
        ("r.json", '{"optimizer": {"lr": NaN}}', "optimizer.lr is nan"),
        ("r.toml", "lr = ", "cannot parse"),
        ("r.yaml", "- 1\n" * 250_000, "over 100,000 values$"),  # met while scanning
        ("r.yaml", "- " * 400_000, "nested too deeply"),
        ("r.json", "[" * 100_000, "nested too deeply"),
        ("r.toml", "a = " + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(26),
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    with pytest.raises(RecipeError, match=message):
        load(tmp_path, content, name)


def test_a_missing_file_a_section_and_a_dialect(tmp_path):
    with pytest.raises(RecipeError, match=r"absent.yaml: No such file"):
        load_recipe(tmp_path / "absent.yaml")
    nested = {"trainer": {"optim": DATA}, "other": 1}
    assert load_recipe(nested, section="trainer.optim", dialect="stepwell") == load_recipe(DATA)
    with pytest.raises(RecipeError, match="did you mean 'optim'"):
        load_recipe(nested, section="trainer.optm")
    with pytest.raises(RecipeError, match="dialect 'klingon'"):
        load_recipe(DATA, dialect="klingon")


def test_a_setting_without_effect_is_noted():
    assert "min_lr_ratio" in load_recipe({"schedule": {"min_lr_ratio": 0.1}}).notes[0]
