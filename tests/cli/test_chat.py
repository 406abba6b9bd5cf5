"""Conversations: which tokens have a loss, and what they weigh."""

import csv
import json
import shutil
from importlib.resources import files
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ranks
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import llama
from torch.testing import assert_close

import stepwell
from stepwell import StepwellError
from stepwell.cli.train.chat import Padded, Template
from stepwell.cli.train.corpus import Conversation, Corpus
from stepwell.cli.train.sources import find
from stepwell.cli.train.tokens import collate

TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
PLAIN = TURNS + "{% if add_generation_prompt %}assistant:{% endif %}"
TAGGED = (
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
)
SPECIAL = [
    "<|im_end|>",
    "<|eot_id|>",
    "<end_of_turn>",
    "<|end|>",
    "<|return|>",
    "<|END_OF_TURN_TOKEN|>",
]


def new_tokenizer(template):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    core.decoder = tokenizers.decoders.ByteFallback()
    core.add_special_tokens(["<end>", *SPECIAL])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", bos_token="<s>", chat_template=template
    )


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def shown(template, messages):
    return learnt(new_tokenizer(template), Conversation("here", messages))


def learnt(tokenizer, chat):
    """Each sequence, with brackets around what has a loss."""
    stream = Template(tokenizer).tokens(chat)
    texts = []
    for batch in Padded.of(stream, None).scan():
        inputs, labels = (each[0] for each in collate(list(batch)).values())
        kinds, counts = (labels >= 0).unique_consecutive(return_counts=True)
        runs = zip(kinds, map(tokenizer.decode, inputs.split(counts.tolist())), strict=True)
        texts.append("".join(f"[{text}]" if is_answer else text for is_answer, text in runs))
    return texts


@pytest.mark.parametrize("template", [PLAIN, TAGGED, TURNS], ids=["plain", "tagged", "no prompt"])
@given(texts=st.lists(st.text("aé \n:😀", max_size=4), min_size=2, max_size=5))
def test_the_loss_is_on_each_answer_and_its_end(template, texts):
    pairs = zip(texts[::2], texts[1::2], strict=False)
    expected = "".join(f"user:{asked}<end>assistant:[{answer}<end>]" for asked, answer in pairs)
    assert shown(template, turns(*texts)) == [expected]


def test_an_answer_that_the_template_later_rewrites_has_a_sequence_of_its_own():
    forgets = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")
    assert shown(forgets, turns("a", "hm|b", "c", "so|d")) == [
        "user:a<end>assistant:[hm|b<end>]",
        "user:a<end>assistant:b<end>user:c<end>assistant:[so|d<end>]",
    ]


def test_the_model_learns_to_stop_and_sees_one_date():
    template = "{{ strftime_now('%Y') }} " + PLAIN.replace("<end>", "\n")
    assert shown(template, turns("a", "b", "c", "d")) == [
        "2025 user:a\nassistant:[b\n<end>]",
        "2025 user:a\nassistant:b\nuser:c\nassistant:[d\n<end>]",
    ]


@pytest.mark.parametrize(
    "name",
    [
        *["llama3_1", "qwen2_5", "qwen3", "gemma3", "phi3", "mistral", "smollm2", "cohere"],
        *["gptoss", "glm4moe", "deepseek_r1_distill", "qwen3_training"],
    ],
)
@pytest.mark.parametrize("weight", [1, 0])
def test_a_real_template_has_each_answer_once_and_no_question_in_the_loss(name, weight):
    path = files("trl") / "chat_templates" / f"{name}.jinja"
    if not path.is_file():
        pytest.skip("this TRL does not have the template")
    messages = marked(turns("Q1", "{A1", "Q2", "{A2", "Q3", "{A3"), 3, weight=weight)
    texts = shown(path.read_text(encoding="utf-8"), messages)
    texts = [
        text.replace("[INST]", "").replace("[/INST]", "").replace("[gMASK]", "") for text in texts
    ]
    trained = [part.partition("]")[0] for text in texts for part in text.split("[")[1:]]
    assert [part[part.index("{A") :][:3] for part in trained] == ["{A1", *["{A2"] * weight, "{A3"]
    assert not any(word in "".join(trained) for word in ("Q1", "Q2", "Q3", "user", "assistant"))


def test_every_format_gives_the_same_messages(tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}
    messages, tools = [*turns("a", "b", "c"), call], [{"name": "f"}]
    pq.write_table(pa.table({"messages": [messages], "tools": [tools]}), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages", "tools"], map(json.dumps, (messages, tools))])
    shared = [{"from": "human", "value": "a"}, {"from": "GPT ", "value": "b"}, *messages[2:]]
    (tmp_path / "a.json").write_text(json.dumps([{"conversations": shared, "tools": tools}]))
    for name, column in [("a.parquet", None), ("a.csv", "messages"), ("a.json", None)]:
        (chat,) = Corpus(name, find(str(tmp_path / name)), column)
        assert (chat.messages, chat.tools) == (messages, tools)


def saved(folder, suffix, records):
    path = folder / f"records{suffix}"
    columns = list(dict.fromkeys(key for record in records for key in record))
    if suffix == ".parquet":
        pq.write_table(pa.table({key: [r.get(key) for r in records] for key in columns}), path)
    elif suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            for record in records:
                writer.writerow(
                    {k: json.dumps(v) if isinstance(v, list) else v for k, v in record.items()}
                )
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    return path


def learnt_from(path, tokenizer, column=None):
    chats = Corpus(path.name, find(str(path)), column)
    return [text for chat in chats for text in learnt(tokenizer, chat)]


def marked(messages, index, **mark):
    return [each | mark if at == index else each for at, each in enumerate(messages)]


TWICE = turns("a", "b", "c", "d")
SHARED = [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate("abcd")]
ONLY_D = "user:a<end>assistant:b<end>user:c<end>assistant:[d<end>]"
ALPACA = [
    {"instruction": "Add.", "input": "1 2", "output": "3"},
    {"instruction": "Greet.", "input": "", "output": "Hi"},
    {"instruction": "Nod.", "output": "Yes", "system": "Be brief.", "history": [["a", "b"]]},
    {"instruction": "Wait.", "output": ""},
]
RECORDS = {
    "strings": (
        [{"prompt": "[1]+1=", "completion": " 2\n"}, {"prompt": "a", "completion": "007"}],
        PLAIN,
        ["[1]+1=[ 2\n<end>]", "a[007<end>]"],
    ),
    "capitals": ([{"Prompt": "a", "COMPLETION": "b"}], None, ["a[b<end>]"]),
    "lists": ([{"prompt": TWICE[:3], "completion": TWICE[3:]}], PLAIN, [ONLY_D]),
    "list and string": ([{"prompt": TWICE[:3], "completion": "d"}], TAGGED, [ONLY_D]),
    "alpaca": (
        ALPACA,
        PLAIN,
        [
            "user:Add.\n\n1 2<end>assistant:[3<end>]",
            "user:Greet.<end>assistant:[Hi<end>]",
            "system:Be brief.<end>user:a<end>assistant:[b<end>]user:Nod.<end>assistant:[Yes<end>]",
        ],
    ),
    "alpaca, no template": (
        ALPACA,
        None,
        [
            "### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n[3<end>]",
            "### Instruction:\nGreet.\n\n### Response:\n[Hi<end>]",
            "Be brief.\n\n### Instruction:\na\n\n### Response:\n[b<end>]",
            "Be brief.\n\n### Instruction:\na\n\n### Response:\nb\n\n"
            "### Instruction:\nNod.\n\n### Response:\n[Yes<end>]",
        ],
    ),
    "weights": (
        [
            {"messages": marked(marked(TWICE, 1, weight=0), 3, weight=1)},
            {"messages": marked(TWICE, 3, weight=0.0)},
            {"messages": marked(TWICE[:2], 1, weight=0)},
        ],
        PLAIN,
        [ONLY_D, "user:a<end>assistant:[b<end>]"],
    ),
    "sharegpt": ([{"conversations": marked(SHARED, 1, weight=0)}], TAGGED, [ONLY_D]),
    "ms-swift": ([{"messages": marked(TWICE, 1, loss=False)}], TURNS, [ONLY_D]),
    "two tags a turn": (
        [{"messages": marked(TWICE, 1, weight=0)}],
        TAGGED.replace("}}<end>{% endg", "}}{% endgeneration %}{% generation %}<end>{% endg"),
        [ONLY_D],
    ),
}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("kind", RECORDS)
def test_only_the_wanted_answers_are_learnt_from_each_kind_of_record(tmp_path, kind, suffix):
    records, template, expected = RECORDS[kind]
    assert learnt_from(saved(tmp_path, suffix, records), new_tokenizer(template)) == expected


def test_two_named_columns_are_a_prompt_and_its_answer(tmp_path):
    path = saved(tmp_path, ".csv", [{"text": "x", "q": "a", "a": "b"}])
    tokenizer = new_tokenizer(None)
    assert learnt_from(path, tokenizer, "q,a") == ["a[b<end>]"]
    start = [("<s>", tokenizer.bos_token_id)]
    adds_start = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    tokenizer.backend_tokenizer.post_processor = adds_start
    assert learnt_from(path, tokenizer, "q,a") == ["<s>a[b<end>]"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": marked(TWICE, 1, weight=0.5)}, "'weight' is 0.5; give 1 to learn"),
        ({"prompt": "a", "completion": 3}, "line 1: the completion is 3; make it a string"),
        ({"prompt": "a", "chosen": "b"}, "only 'prompt', 'chosen';.*--text-field question,answer"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "make it a list of pairs"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, message):
    with pytest.raises(StepwellError, match=message):
        learnt_from(saved(tmp_path, ".jsonl", [record]), new_tokenizer(PLAIN))


CHATS = [turns("q" * (7 - n % 7), "a" * (1 + n * n % 11)) for n in range(12)]
COMMON = ["--model", "base", "--data", "c.jsonl", "--seq-len", 48, "--json"]
TWO_STEPS = [*COMMON, "--steps", 2, "--sample-tokens", 2, "--recipe", "sgd.yaml"]


def write_chats(chats):
    Path("c.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


@pytest.fixture
def base(cli):
    tokenizer = new_tokenizer(PLAIN)
    tokenizer.save_pretrained("base")
    llama(vocab_size=len(tokenizer), max_position_embeddings=64).float().save_pretrained("base")
    Path("sgd.yaml").write_text(
        "optimizer: {name: sgd, lr: 0.5, momentum: 0, weight_decay: 0}\nclip:"
    )
    write_chats(CHATS)


def assert_trained_as_in_plain_torch(result):
    """Two updates on all the conversations but the last, with labels made by hand."""
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def summed_loss(chat):
        prompt = [*f"user:{chat[0]['content']}".encode(), 256, *b"assistant:"]
        answer = [*chat[1]["content"].encode(), 256]
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")

    *counts, last = (len(chat[1]["content"]) + 1 for chat in CHATS)
    for _ in range(2):
        (sum(map(summed_loss, CHATS[:-1])) / sum(counts)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert result["tokens_seen"] == 2 * sum(counts)
    assert result["eval_loss"] == pytest.approx(summed_loss(CHATS[-1]).item() / last, rel=1e-5)
    weights = load_file(f"{result['checkpoint']}/model.safetensors")
    assert_close(weights, {name: model.state_dict()[name] for name in weights})


def test_every_answer_token_weighs_the_same_under_accumulation(cli, base):
    code, out, err = cli("train", *TWO_STEPS, "--batch-size", 3, "--accumulate", 4)
    assert code == 0, err
    assert_trained_as_in_plain_torch(json.loads(out))
    assert json.loads(out)["sample"].startswith("user:Theassistant:")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_every_answer_token_weighs_the_same_on_two_ranks(base, tmp_path, engine):
    """There are three micro-batches, so one rank's window ends in a blank one."""
    more = "--batch-size", 4, "--accumulate", 2, "--engine", engine
    (_, out), _ = ranks.launch(2, "-m", "stepwell", "train", *TWO_STEPS, *more, cwd=tmp_path)
    (line,) = (line for line in out.splitlines() if line.startswith("{"))
    assert_trained_as_in_plain_torch(json.loads(line))


def test_a_template_may_be_given_and_is_saved_with_the_run(cli, base):
    arguments = "train", *COMMON, "--tokenizer", "bytes", "--steps", 1, "--sample-tokens", 0
    code, _, err = cli(*arguments)
    assert (code, "has no chat template; give --chat-template FILE" in err) == (1, True)
    Path("t.jinja").write_text(PLAIN)
    assert cli(*arguments, "--chat-template", "t.jinja")[0] == 0
    stored = transformers.AutoTokenizer.from_pretrained("runs/train/checkpoint-1")
    assert stored.chat_template == PLAIN
    Path("t.jinja").write_text(PLAIN.replace(":", "="))
    assert "another --data or --tokenizer" in cli(*arguments, "--chat-template", "t.jinja")[2]


def test_by_default_no_answer_is_cut_short(cli, base):
    write_chats([turns(f"q{n}", "word " * 60) for n in range(3)])
    Path("t.jinja").write_text(PLAIN)
    arguments = "train", "--data", "c.jsonl", "--epochs", 1, "--sample-tokens", 0, "--json"
    code, _, err = cli(*arguments, "--model", "base")
    assert code == 1
    assert "has 319 tokens, but the model has only 64 positions" in err
    code, out, _ = cli(*arguments, "--tokenizer", "base")
    assert (code, json.loads(out)["tokens_seen"]) == (0, 2 * 301)
    config = transformers.AutoConfig.from_pretrained("runs/train/checkpoint-1")
    assert config.max_position_embeddings == 319


def test_an_alpaca_run_saves_its_headings_as_the_template(cli, tmp_path):
    data = saved(tmp_path, ".jsonl", ALPACA[:2])
    code, out, err = cli("train", "--data", data, "--steps", 1, "--sample-tokens", 1, "--json")
    assert code == 0, err
    tokenizer = transformers.AutoTokenizer.from_pretrained(json.loads(out)["checkpoint"])
    prompt = tokenizer.apply_chat_template(turns("The"), add_generation_prompt=True, tokenize=False)
    assert prompt == "### Instruction:\nThe\n\n### Response:\n"
    assert json.loads(out)["sample"].startswith(prompt)


def test_a_released_run_goes_on_in_its_order_and_at_its_length(cli):
    """The zip holds a model, its data, and step 2 of a run by commit bff7548, which cut
    conversations at 128 tokens. `expected.json` has that release's steps 3 to 12."""
    shutil.unpack_archive(Path(__file__).with_name("released-run.zip"))
    expected = json.loads(Path("expected.json").read_text())
    code, _, err = cli(*expected["command"].split())
    assert (code, "resumed from step 2" in err) == (0, True), err
    rows = stepwell.read_log("runs/train").rows[2:]
    assert [row["tokens_seen"] for row in rows] == expected["tokens_seen"]
    assert [row["loss"] for row in rows] == pytest.approx(expected["loss"], rel=1e-4)


def test_long_conversations_are_cut_and_counted(cli, base):
    write_chats([turns("q", "a" * 60), turns("q" * 60, "a"), turns("q", "a")])
    code, out, err = cli("train", *COMMON, "--steps", 1, "--sample-tokens", 0)
    assert (code, json.loads(out)["tokens_seen"]) == (0, 48 - len("user:q.assistant:"))
    assert "2 of 3 sequences are cut to 48 tokens, and 1 of those are left out" in err
    assert "--seq-len 78 would hold them all" in err


@pytest.mark.parametrize(
    ("chats", "template", "message"),
    [
        ([*CHATS, turns("q")], PLAIN, "line 13: 'messages' has no message with the role 'assis"),
        ([[{"role": "usr", "content": "q"}, CHATS[0][1]]], PLAIN, "not know the role 'usr'"),
        ([[{"role": "user"}]], PLAIN, "line 1: 'messages' holds an object with 'role'"),
        ([turns("q", "\ud800")], PLAIN, "half a surrogate pair"),
        ([turns("q" * 60, "a")] * 3, PLAIN, "has an answer within 48 tokens; --seq-len 78"),
        (CHATS, "{{ raise_exception('no') }}", "line 1: 'messages': the chat template fails on"),
        (CHATS, "{% for", "the chat template fails on"),
        (CHATS, PLAIN.replace("m.content", "m.content.text"), "leaves out what the assistant says"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named(cli, base, chats, template, message):
    write_chats(chats)
    Path("t.jinja").write_text(template)
    code, _, err = cli("train", *COMMON, "--chat-template", "t.jinja")
    assert code == 1
    assert message in err
